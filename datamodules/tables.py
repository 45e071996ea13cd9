"""Tables, and arrays whose numbers are no pixels."""

from collections.abc import Mapping
from functools import cached_property
from typing import Any, Literal

from torch import Tensor

from certlight.datamodules import lazy
from certlight.datamodules.images import ImageData
from certlight.datamodules.reading import Reading
from certlight.datamodules.rows import by_column
from certlight.datamodules.sources import DATA_DIR


class TableData(ImageData):
    """A table, or arrays of any shape, in seeded train, validation and test splits, with their numbers as they are.

    The losses and the callbacks take `range` and `eps_scale` from here.

    Args:
        source: A .csv file with a header, or an .npz file.
        label: The table's column that holds the classes.
        range: Where the inputs lie; by default anywhere.
        eps_scale: A factor on ε and σ for each input: a list, or factors by the names of columns, or std for each
            column's standard deviation. It is 1 where it is not given, and 0 fixes an input.
        batch_size: Rows in one step, over all devices together.
        val_size: Training rows to hold out for validation; by default a tenth, and at most 5,000.
        seed: Chooses the splits.
    """

    def __init__(
        self,
        source: str,
        label: str | None = None,
        range: list[float] | None = None,
        eps_scale: Literal["std"] | list[float] | dict[str, float] | None = None,
        batch_size: int = 64,
        val_size: int | None = None,
        seed: int = 0,
    ) -> None:
        super().__init__(source, DATA_DIR, batch_size, val_size, seed=seed)
        self.reading, self._range, self._eps_scale = Reading(label, raw=True), range, eps_scale

    @cached_property
    def certlight_domain(self) -> dict[str, Any]:
        scale: Any = self._eps_scale
        if isinstance(scale, Mapping):
            scale = by_column(scale, self.state_dict().get("columns"))
        elif scale == "std":
            scale = self._typical.std(0).tolist()
        return {"range": self._range, "eps_scale": scale}

    @property
    def _typical(self) -> Tensor:
        """The training samples, or evenly spaced ones if they are too many for the memory."""
        x = self.opened["train"][0]
        return x.load() if x.nbytes <= lazy.IN_MEMORY else x.spread()

    def network_arguments(self) -> dict[str, Any]:
        """They standardise each column, or each channel, as their first layer."""
        columns = self._typical.transpose(0, 1).flatten(1)
        std = columns.std(1).nan_to_num()
        return super().network_arguments() | {"mean": columns.mean(1).tolist(), "std": (std + (std == 0)).tolist()}
