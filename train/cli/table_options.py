"""`fit --tolerance` and `fit --change`, which say one thing to the loss and to the callbacks alike."""

from functools import cached_property

from jsonargparse import Namespace
from torch import Tensor

from certlight.certify.errors import InputError
from certlight.datamodules.images import ImageData
from certlight.datamodules.tables import TableData
from certlight.train.cli.kinds import Kinds
from certlight.train.cli.parsing import by_name
from certlight.train.trust import entries_of


class _TrainingColumns(Kinds):
    def __init__(self, data: TableData, limits: list[str] | None) -> None:
        state = data.state_dict()
        super().__init__(state["columns"], state.get("categories", {}), limits)
        self.whole = {*state.get("whole", ()), *self.categories}
        self._data = data

    @cached_property
    def _rows(self) -> Tensor:
        return self._data.typical


def set_tolerance(config: Namespace, tolerance: float) -> None:
    for arguments in _takers(config, "tolerance", "--config regression"):
        arguments.tolerance = tolerance


def set_change(config: Namespace, data: ImageData | None, words: list[str], limits: list[str] | None) -> None:
    """It takes the place of each ε."""
    if not isinstance(data, TableData) or "columns" not in data.certlight_names:
        raise InputError("--change names columns, but the data is no table; give a .csv file as --data")
    change = _TrainingColumns(data, limits).change(by_name("change", "MOVE", words))
    for arguments in _takers(config, "change", "the objective MTLIBP, IBP or PGD"):
        arguments.change = change
        arguments.eps = None


def _takers(config: Namespace, name: str, remedy: str) -> list[Namespace]:
    """The arguments of the objective, which must have this one, and of all else that has it."""
    objective = config.model.objective
    if not objective or name not in objective.get("init_args", ()):
        raise InputError(f"the recipe's objective takes no --{name}; give {remedy}")
    entries = [objective, *entries_of(config.model.regularizers), *entries_of(config.trainer.callbacks)]
    return [entry.init_args for entry in entries if name in entry.get("init_args", ())]
