"""What `--change`, `--whole`, `--limits` and the model's run say about a table's columns."""

from __future__ import annotations

from copy import copy
from functools import cached_property
from typing import Any

import torch
from jsonargparse import Namespace
from torch import Tensor

from certlight.certify.devices import CPU
from certlight.certify.errors import InputError
from certlight.certify.graph.modules import dtype_of
from certlight.certify.samples import pixels
from certlight.train.cli.inputs import Inputs, load_inputs
from certlight.train.cli.kinds import Kinds


class Columns(Kinds):
    """The inputs of the table that is certified, for the `option` that names some of them."""

    def __init__(self, option: str, args: Namespace, given: dict[str, Any], inputs: Inputs) -> None:
        if not inputs.data.get("columns"):
            raise InputError(
                f"--{option} names columns, but the data is no table; for other inputs, use Python's verify"
            )
        self._args = args
        self._given = given
        super().__init__(inputs.data["columns"], inputs.data.get("categories", {}), args.limits)
        self.whole = self._whole(inputs)

    def _whole(self, inputs: Inputs) -> set[str]:
        names = self._args.whole
        if names is None:
            names = inputs.run.trained_on.get("whole", [])
            if names and self._args.require is not None:
                raise InputError(
                    "the model's file lists whole columns, which makes the claim weaker; with --require, say what you "
                    f"mean: --whole {' '.join(names)[:200]}, or --whole alone for none"
                )
        for name, place in zip(names, self.places("whole", names), strict=True):
            if any((block.flatten(1)[:, place] % 1).any() for block in inputs.x.blocks()):
                raise InputError(f"{name} holds a fraction, so it is not whole; list only the others with --whole")
        return {*names, *self.categories}

    @cached_property
    def _rows(self) -> Tensor:
        """All the test rows, whichever are certified."""
        every = copy(self._args)
        every.samples = every.indices = None
        inputs = load_inputs(every, self._given, labelled=False)
        return torch.cat([pixels(block, CPU, dtype_of(inputs.network)).flatten(1) for block in inputs.x.blocks()])


def with_change_by_place(args: Namespace, given: dict[str, Any], inputs: Inputs) -> dict[str, Any]:
    """The options, with an entry of `change` for every column, as a certifier takes it."""
    if "change" not in given:
        return given
    return given | {"change": Columns("change", args, given, inputs).change(given["change"])}
