"""Writes a composite call out as the kernels that torch runs for it. Those are the run, so they round as it does."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map

from certlight.certify.graph.calls import Call


class KernelWatch(TorchDispatchMode):
    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # or torch imports its compiler, which takes longer than most proofs


class Recorder(KernelWatch):
    """Keeps every kernel. One whose result goes unused may still have steered the run, by its shape or an error."""

    def __init__(self, examples: list[Tensor]) -> None:
        super().__init__()
        self.examples = examples
        self.kernels: list[tuple[Call, Any]] = []  # holding the results keeps their ids from being reused

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        if func is torch.ops.aten.lift_fresh.default:  # a literal, which each run makes anew
            func, args = torch.ops.aten.clone.default, (result.clone(),)
        self.kernels.append((Call(func.overloadpacket, None, args, kwargs or {}), result))
        return result


def as_kernels(
    call: Call, operands: list[Tensor], watch: Callable[[list[Tensor]], Recorder] = Recorder
) -> Callable[[list[Tensor]], Any]:
    """A function of tensors like the `operands`, which runs each of the call's kernels in Python's sight.

    No kernel is left out, so the tracer also meets one that reads a value to branch on it.
    """
    recorder = watch([operand.clone() for operand in operands])
    example = call.replacing(operands, recorder.examples)
    with torch.no_grad(), recorder:
        result = example.function(*example.args, **example.kwargs)

    def run(fresh: list[Tensor]) -> Any:
        tensors = dict(zip(map(id, recorder.examples), fresh, strict=True))

        def of_this_run(recorded: Any) -> Any:
            return tensors.get(id(recorded), recorded)

        for recorded, results in recorder.kernels:
            kernel = recorded.map(of_this_run)
            pairs = zip(tree_leaves(results), tree_leaves(kernel.function(*kernel.args, **kernel.kwargs)), strict=True)
            tensors.update({id(old): new for old, new in pairs if isinstance(old, Tensor)})
        return tree_map(of_this_run, result)

    return run
