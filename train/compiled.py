"""The terms of the loss as one compiled function of a batch and the position in the run."""

from collections.abc import Callable, Sequence
from types import FunctionType

import torch
from torch import Tensor

from certlight.certify.errors import InputError, first_line
from certlight.certify.graph.modules import eval_mode
from certlight.train.step import Step, Term
from certlight.train.tracing import TracedNetwork

MODES = ("default", "reduce-overhead", "max-autotune", "max-autotune-no-cudagraphs")


class CompiledLosses:
    """Gives each term's loss. Those whose `compiles` is false run after the others, as they are.

    Args:
        terms: The terms of the loss.
        mode: A mode of `torch.compile`.
    """

    def __init__(self, terms: Sequence[Term], mode: str) -> None:
        if mode not in MODES:
            raise InputError(f"compile is true, false or one of torch's modes ({', '.join(MODES)}), not {mode}")
        self._terms = terms
        self._mode = mode
        self._compiled: Callable[[Sequence[Term], Step], list[Tensor | None]] | None = None
        self._traced: TracedNetwork | None = None
        self._batch_size = 0

    def __call__(self, step: Step) -> list[Tensor | None]:
        if len(step.x) < self._batch_size:  # an epoch's last batch is not worth a second compilation
            return [term.loss(step) for term in self._terms]
        self._batch_size = len(step.x)
        epoch = torch.full((), float(step.epoch), device=step.x.device)
        if self._compiled is None or (self._traced and not self._traced.fits(step.network, step.x)):
            self._rehearse(step.at(epoch))
        if self._compiled is None:
            # torch compiles one piece of code only a few times in all, which a sweep in one process would use up.
            own = FunctionType(_losses.__code__.replace(), globals())
            self._compiled = torch.compile(own, fullgraph=True, dynamic=False, mode=self._mode)
        inner = step.at(epoch)
        inner.traced = self._traced
        try:
            losses = self._compiled(self._terms, inner)
        except (torch._dynamo.exc.TorchDynamoException, torch._dynamo.exc.FailOnRecompileLimitHit) as error:
            raise _refusal(first_line(error)) from error
        step.inputs = inner.inputs
        return [loss if term.compiles else term.loss(step) for term, loss in zip(self._terms, losses, strict=True)]

    def __getstate__(self) -> dict[str, object]:
        """A copy, as for averaged weights or another process, compiles for itself."""
        return vars(self) | {"_compiled": None, "_traced": None}

    def _rehearse(self, step: Step) -> None:
        """Run the terms once and to no effect, for all that they do only at their first step, such as tracing."""
        devices = [] if step.x.is_cpu else [step.x.device]
        with eval_mode(step.network), torch.random.fork_rng(devices, device_type=step.x.device.type):
            _losses(self._terms, step)
        self._traced = step.traced
        if step.traced and not step.traced.is_reusable:
            raise _refusal("the network must be traced anew at each step")


def _losses(terms: Sequence[Term], step: Step) -> list[Tensor | None]:
    return [term.loss(step) if term.compiles else None for term in terms]


def _refusal(cause: str) -> InputError:
    return InputError(
        f"the training step cannot be compiled ({cause}); switch compile off, or if a term of your own is at fault, "
        "set compiles = False in it"
    )
