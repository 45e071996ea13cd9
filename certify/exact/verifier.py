"""Deterministic certification of a classifier in a ball, or under changes of lighting."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from importlib.util import find_spec
from math import inf
from numbers import Real
from time import monotonic
from typing import Any, Literal, NamedTuple, get_args

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from certify.bounds.ball import Ball
from certify.bounds.rounding import Arithmetic
from certify.certifier import Certifier, check_labels, device_of, pixels
from certify.errors import InputError
from certify.exact.cascade import Cascade, Method, Queries, Search
from certify.exact.findings import Finding
from certify.exact.lighting import Lighting
from certify.exact.pool import Pool, fair_share
from certify.exact.problem import Specification
from certify.exact.searches import Bisection, Descent, Inquiry, with_margins
from certify.exact.smt import check_size
from certify.exact.stages import Stages
from certify.graph.lowering import replay
from certify.graph.values import Interval
from certify.records import Record

Objective = Literal["decide", "margin", "radius"]
Solver = Literal["cbc", "highs"]
Norm = Literal["inf", "2", "1"]

_UNABLE: dict[str, tuple[Method, ...]] = {"2": ("exact", "lp", "smt"), "1": ("smt",)}
_GROUP = 512  # samples that go through their rounds of ε together

_Asked = dict[int, tuple[float, float]]  # by a sample's row: its ε, and its seconds


class _Samples(NamedTuple):
    x: Tensor
    y: Tensor
    indices: Sequence[int]


class Verifier(Certifier):
    """Proves or refutes that a network keeps its label within distance `eps` of an image, inside [0, 1].

    `certified` means that the label's logit exceeds every other on that whole set, in the chosen `arithmetic`. Every
    bound is computed here, in float64 with its rounding error charged, and solvers only propose multipliers for it. It
    assumes that the traced graph is the network. `falsified` comes with an input of the set that the model itself, run
    again, misclassified. Any doubt is `unknown`.

    Args:
        eps: In pixel units. With several, the verdict speaks of the largest, and `radius` is the largest proved.
            For the objective `radius` it is where the search ends; by default it covers all images.
        method: The last resort: intervals, CROWN with optimised slopes, the triangle LP, the MILP together with
            branching, or z3, which computes in exact rationals and is believed.
        norm: Of the distance. `lp` and `exact` take `inf` and `1`; `smt` takes `inf`.
        brightness: In place of `eps`, the range of b in x′ = clip(c·x + b).
        contrast: The range of c.
        search: What `exact` does with the samples that bounds leave open. `auto` chooses for each.
        objective: `decide` stops at the margin's sign, `margin` finds its least value, and `radius` the least
            distortion that changes the prediction. Both are found in real arithmetic, whatever the certificate's:
            see `margin_lower` and `radius_real` in the records.
        target: For the objective `margin`, the one class that the margin is against. The verdict covers all classes.
        arithmetic: `float32` covers every float32 run that does the network's operations one by one, with its sums in
            any order. `real` covers the network in real numbers, as papers do.
        solver: For the LP and the MILP.
        trust_solver: Whether to accept a MILP solver's unconfirmed verdict where the proof is slow. Records say so.
        attack: Whether to look for counterexamples by gradient descent before the solver does.
        timeout: Seconds for each sample and ε, or for a whole search for a radius.
        workers: Solver processes; by default one for each core that falls to this process.
        budget: Seconds for a whole call. Samples that interval bounds do not settle after that are `unknown`.
        seed: For the attack's random starts.
    """

    def __init__(
        self,
        eps: float | Sequence[float] | None = None,
        *,
        method: Method = "exact",
        norm: Norm = "inf",
        brightness: Sequence[float] | None = None,
        contrast: Sequence[float] | None = None,
        search: Search = "auto",
        objective: Objective = "decide",
        target: int | None = None,
        arithmetic: Arithmetic = "float32",
        solver: Solver = "cbc",
        trust_solver: bool = False,
        attack: bool = True,
        timeout: float = 60.0,
        workers: int | None = None,
        budget: float | None = None,
        seed: int = 0,
    ) -> None:
        for name, value, kind in (
            ("method", method, Method),
            ("objective", objective, Objective),
            ("arithmetic", arithmetic, Arithmetic),
            ("solver", solver, Solver),
            ("norm", str(norm), Norm),
            ("search", search, Search),
        ):
            if value not in get_args(kind):
                raise InputError(f"{name} must be one of {', '.join(get_args(kind))}, not {value!r}")
        if not isinstance(trust_solver, bool):  # or "false" would turn it on
            raise InputError(f"trust_solver must be true or false, not {trust_solver!r}")
        self.norm, self.search = str(norm), search
        if method in (unable := _UNABLE.get(self.norm, ())):
            others = " or ".join(name for name in get_args(Method) if name not in unable)
            raise InputError(
                f"the method {method} cannot express norm {norm}; use {others}"
                + ", lipschitz or smoothing" * (self.norm == "2")
            )
        if method == "smt" and objective != "decide":
            raise InputError("the method smt takes only the objective decide")
        if method == "smt" and not find_spec("z3"):
            raise InputError("the method smt needs z3; run `pip install z3-solver`, or install certlight's extra smt")
        self.lighting = None if brightness is None and contrast is None else Lighting.of(brightness, contrast)
        if self.lighting and (eps is not None or self.norm != "inf" or objective == "radius" or target is not None):
            raise InputError("brightness and contrast go without eps, norm, target and the objective radius")
        most = 1.0 if self.norm == "inf" else 1e6
        eps = 0.0 if self.lighting else most if eps is None and objective == "radius" else eps
        values: Any = np.array(eps).ravel().tolist()
        if not values or not all(isinstance(value, Real) and 0 <= float(value) <= most for value in values):
            raise InputError(f"eps must be given, in pixel units from 0 to {most:g}, such as 0.1 or 2/255; got {eps}")
        if len(values) > 1 and objective != "decide":
            raise InputError(f"the objective {objective} takes one eps")
        if target is not None and (objective != "margin" or target < 0):
            raise InputError("target must be a class number, and goes with the objective margin")
        for name, amount in (("timeout", timeout), ("workers", workers), ("budget", budget)):
            if amount is not None and not 0 < amount < inf:
                raise InputError(f"{name} must be positive and finite, not {amount}")
        self.eps = tuple(sorted({float(value) for value in values}))
        self.method: Method = method
        self.arithmetic: Arithmetic = arithmetic
        self.trust_solver = trust_solver
        self.objective, self.target, self.solver, self.attack = objective, target, solver, attack
        self.timeout, self.workers, self.budget, self.seed = timeout, workers, budget, seed
        self._pool: Pool | None = None

    def settings(self) -> dict[str, Any]:
        names = ("method", "norm", "search", "objective", "target", "solver", "attack", "timeout", "seed")
        threat: dict[str, Any] = {"eps": list(self.eps) if len(self.eps) > 1 else self.eps[0]}
        if self.lighting:
            threat = {"eps": None} | {name: list(ends) for name, ends in self.lighting._asdict().items()}
        return threat | {name: getattr(self, name) for name in (*names, "arithmetic", "trust_solver")}

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"_pool": None}

    def close(self) -> None:
        if self._pool:
            self._pool.close()
            self._pool = None

    def _solvers(self) -> Pool:
        self._pool = self._pool or Pool(self.workers or fair_share())
        return self._pool

    def _check(self, model: nn.Module, x: Tensor) -> None:
        self._stages(model, x)

    def _stages(self, model: nn.Module, x: Tensor) -> Stages:
        stages = Stages(model, x, strict=True, seed=self.seed)
        if self.method == "smt":
            check_size(stages.graph)
        return stages

    def _records(self, model: nn.Module, x: Tensor, y: Tensor, indices: Sequence[int]) -> Iterator[Record]:
        deadline = monotonic() + (self.budget or inf)
        stages = self._stages(model, pixels(x[:2], device_of(model)))
        (classes,) = stages.graph.nodes[-1].shape
        check_labels(y, classes)
        if self.target is not None and self.target >= classes:
            raise InputError(f"target is {self.target}, but the network has {classes} classes")
        options = self.solver, self.attack, deadline, self.search, self.arithmetic, self.trust_solver
        cascade = Cascade(stages, self._solvers, self.method, *options)
        # The least margin needs a pass of its own if it is against one class, or in other arithmetic than the verdict.
        two_passes = self.objective == "margin" and (self.target is not None or self.arithmetic != "real")
        minimise = self.objective == "margin" and not two_passes
        one_round = len(self.eps) == 1 and self.objective != "radius" and not two_passes
        size = len(x) if one_round else _GROUP
        for group in (slice(start, start + size) for start in range(0, len(x), size)):
            samples = _Samples(x[group], y[group], indices[group])
            records = self._search(cascade, samples, minimise)
            yield from self._with_margins(cascade, samples, list(records)) if two_passes else records

    def _ask(
        self, cascade: Cascade, samples: _Samples, asked: _Asked, minimise: bool, target: int | None = None
    ) -> Iterator[Finding]:
        if not self.lighting:
            yield from cascade.run(_queries(cascade, samples.x, samples.y, asked, target, self.norm), minimise)
            return
        device, (classes,) = device_of(cascade.stages.model), cascade.stages.graph.nodes[-1].shape
        for key, (_, seconds) in asked.items():
            specification = _specification(samples.y[key, None], classes, None, device)
            finding = self.lighting.ask(cascade, pixels(samples.x[key], device), specification, seconds, minimise)
            yield replace(finding, key=key)

    def _inquiry(self, index: int, label: int, prediction: int | None) -> Inquiry:
        common = index, label, prediction, self.timeout, float(self.norm)
        if self.objective == "radius":
            return Bisection(*common, ceiling=self.eps[0])
        return Descent(*common, values=self.eps, has_radius=not self.lighting)

    def _search(self, cascade: Cascade, samples: _Samples, minimise: bool) -> Iterator[Record]:
        """Each round asks about the next ε of every sample whose search goes on."""
        x, y, indices = samples
        rows = zip(indices, y.tolist(), _predictions(cascade, x, y), strict=True)
        searches = {key: self._inquiry(*row) for key, row in enumerate(rows)}
        while searches:
            asked = {key: (search.next_eps() or 0.0, search.limit()) for key, search in searches.items()}
            for finding in self._ask(cascade, samples, asked, minimise):
                search = searches[finding.key]
                search.note(finding, asked[finding.key][0], pixels(x[finding.key], torch.device("cpu")))
                if search.next_eps() is None:
                    yield searches.pop(finding.key).record()

    def _with_margins(self, cascade: Cascade, samples: _Samples, records: list[Record]) -> Iterator[Record]:
        """The records with their least margins in real arithmetic. A sample of the target's class has none."""
        keys = {index: key for key, index in enumerate(samples.indices)}
        waiting = {keys[record.index]: record for record in records if record.label != self.target}
        yield from (replace(r, margin_lower=None, margin_upper=None) for r in records if r.label == self.target)
        spent = 1 if self.target is None else 0  # a target's margin is another question, with a time limit of its own
        asked = {key: (self.eps[0], self.timeout - spent * record.seconds) for key, record in waiting.items()}
        for finding in self._ask(replace(cascade, arithmetic="real"), samples, asked, True, self.target):
            record = waiting[finding.key]
            if finding.verdict == "falsified" and self.target is None:  # the worst counterexample, and not the first
                inquiry = self._inquiry(record.index, record.label, record.prediction)
                inquiry.note(finding, self.eps[0], pixels(samples.x[finding.key], torch.device("cpu")))
                record = replace(inquiry.record(), arithmetic=record.arithmetic, seconds=record.seconds)
            yield with_margins(record, finding, all_classes=self.target is None)


def _predictions(cascade: Cascade, x: Tensor, y: Tensor) -> list[int]:
    """The original model's classes. The graph stands in for it, where the label wins clearly."""
    stages, predictions = cascade.stages, []
    device = device_of(stages.model)
    size = cascade.batch_size(device)
    for batch, labels in zip(x.split(size), y.to(device).split(size), strict=True):
        images = pixels(batch, device)
        logits = stages.graph32(images)
        first, second = logits.topk(2).values.unbind(1)
        classes = logits.argmax(1)
        doubtful = ~(first - second > 1e-3 * logits.abs().amax(1).clamp(min=1)) | (classes != labels)
        if doubtful.any():
            classes[doubtful] = replay(stages.model, images[doubtful]).argmax(1)
        predictions += classes.tolist()
    return predictions


def _queries(cascade: Cascade, x: Tensor, y: Tensor, asked: _Asked, target: int | None, norm: str) -> Iterator[Queries]:
    device, (classes,) = device_of(cascade.stages.model), cascade.stages.graph.nodes[-1].shape
    size = min(cascade.batch_size(device), max(1, 2**22 // classes**2))
    for keys in torch.tensor(list(asked), dtype=torch.long).split(size) if asked else ():
        images = pixels(x[keys], device).double()
        eps, limit = images.new_tensor([asked[key] for key in keys.tolist()]).unbind(1)
        box = Interval.around(images, eps.view(-1, *[1] * (images.dim() - 1)))
        ball = None if norm == "inf" else Ball(images, eps, int(norm))
        yield Queries(keys.to(device), images, box, _specification(y[keys], classes, target, device), limit, ball)


def _specification(y: Tensor, classes: int, target: int | None, device: torch.device) -> Specification:
    labels, others = y.to(device)[:, None], torch.arange(classes - 1, device=device)
    rivals = others + (others >= labels) if target is None else torch.full_like(labels, target)
    rows = (F.one_hot(labels, classes) - F.one_hot(rivals, classes)).double()[:, :, None]
    return Specification(rows, torch.zeros_like(rows[..., 0]))
