"""Deterministic certification of samples in a ball, under changes of lighting or geometry, or with a patch."""

from collections.abc import Callable, Iterator, Sequence
from copy import copy
from dataclasses import replace
from math import inf
from typing import Any, NamedTuple, Self, cast

import torch
from torch import Tensor

from certlight.certify.bounds.ledger import step
from certlight.certify.certifier import Certifier, Run, Samples, Sizes, Task
from certlight.certify.devices import CPU, in_batches
from certlight.certify.errors import InputError
from certlight.certify.graph.modules import replay
from certlight.certify.methods.exact import ExactSettings
from certlight.certify.moves import moves_of
from certlight.certify.network import Network
from certlight.certify.regions.ball import Ball
from certlight.certify.regions.base import Region
from certlight.certify.regions.geometry import Geometry
from certlight.certify.regions.lighting import Lighting
from certlight.certify.regions.patch import Patch
from certlight.certify.regions.pictures import Pictures
from certlight.certify.regions.rows import check_rows, moved
from certlight.certify.results.records import Record
from certlight.certify.samples import pixels
from certlight.certify.search.cascade import Unposed
from certlight.certify.search.distances import Bisection, Descent, EpsSearch, with_margins
from certlight.certify.search.driver import Driver, solver_pool
from certlight.certify.search.findings import Finding
from certlight.certify.search.memory import Memory
from certlight.certify.search.plan import DEFAULT, Plan
from certlight.certify.search.problem import Question
from certlight.certify.settings import Arithmetic
from certlight.certify.solvers.pool import Pool
from certlight.certify.specs.base import Specification
from certlight.certify.specs.label import Label
from certlight.certify.specs.within import Within

_GROUP = 512  # samples that go through their rounds of ε together
_FARTHEST = 1e6  # where a search for a radius ends, if the range does not end it

_Asked = dict[int, tuple[float, float]]  # by a sample's row: its ε, and its seconds


class Group(NamedTuple):
    task: Task
    x: Tensor
    specification: Specification
    indices: Sequence[int]
    labels: list[int] | list[None]
    predictions: list[int] | list[None]
    setup: float = 0.0  # each sample's share of the seconds that lowering took


class Verifier(ExactSettings, Certifier):
    """Proves or refutes that a network keeps its label, or its outputs within `tolerance`, around each sample.

    The allowed set is the ball of radius `eps`, cut to `range`; or else a `Lighting`, a `Geometry` or a `Patch`,
    or the box that `change` allows.
    `certified` means that the label's logit exceeds every other on that whole set, in the chosen `arithmetic`. Every
    bound is computed here, in float64 with its rounding error charged, and solvers only propose multipliers for it. It
    assumes that the traced graph is the network. `falsified` comes with an input of the set on which the model itself,
    run again, failed. Any doubt is `unknown`.

    A least margin and a least distortion are found in real arithmetic, whatever the certificate's: see `margin_lower`
    and `radius_real` in the records. The arguments are described in `ExactSettings` and its bases.
    """

    def __post_init__(self) -> None:
        super().__post_init__()
        whole_range = self.norm == "inf" and self.limits and self.eps_scale is None
        most = self.limits[1] - self.limits[0] if self.limits and whole_range else 1e30
        unsaid = None if self.has_radius else 0.0
        if self.objective == "radius":
            unsaid = min(most, _FARTHEST)
        self.sizes = Sizes(unsaid if self.eps is None else self.eps, most, "0.1 or 2/255")
        self.eps = self.sizes if self.has_radius or self.eps is not None else None
        if not self.sizes:
            raise InputError(f"eps must be given, in the inputs' units from 0 to {most:g}, such as 0.1 or 2/255")
        if len(self.sizes) > 1 and self.objective != "decide":
            raise InputError(f"the objective {self.objective} takes one eps")
        if len(self.sizes) > 1 and self.warps:
            raise InputError("rotate, shift and scale take one eps on top")
        self._plan = DEFAULT
        self._pool: Pool | None = None
        self._memory: Memory | None = None

    def _remembering(self, memory: Memory) -> Self:
        """A copy that looks first where its last search of each sample ended. For the callback."""
        other = copy(self)
        other._memory = memory
        return other

    def _with(self, plan: Plan = DEFAULT, pool: Pool | None = None) -> Self:
        """A copy that follows another plan, or shares a pool of solvers. For tests and benchmarks."""
        other = copy(self)
        other._plan = plan
        other._pool = pool
        return other

    def settings(self) -> dict[str, Any]:
        return super().settings() | {"eps": None if self.eps is None else self.sizes.recorded()}

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"_pool": None}

    def close(self) -> None:
        if self._pool:
            self._pool.close()
            self._pool = None

    def check_samples(self, x: Tensor) -> None:
        super().check_samples(x)
        if self.change:
            check_rows(x, moves_of(self.change))

    def _check(self, task: Task) -> None:
        self.sizes.check(task.example)
        region_of(task, task.example, 0)
        if self.target is not None and self.target >= task.network.graph.outputs:
            raise InputError(f"target is {self.target}, but the network has {task.network.graph.outputs} classes")
        self._plan.check(self.method, task.network.graph)

    def _driver(self, task: Task, run: Run) -> Driver:
        """The solvers' processes outlive the call."""
        self._pool = self._pool or solver_pool(self, run)
        arithmetic = cast(Arithmetic, task.claim.arithmetic)
        return Driver(task.network, arithmetic, self, run, plan=self._plan, pool=self._pool)

    def _records(self, task: Task, samples: Samples, run: Run) -> Iterator[Record]:
        driver = self._driver(task, run)
        # The least margin needs a pass of its own if it is against one class, or in other arithmetic than the verdict.
        two_passes = self.objective == "margin" and (self.target is not None or driver.arithmetic != "real")
        minimise = self.objective == "margin" and not two_passes
        one_round = len(self.sizes) == 1 and self.objective != "radius" and not two_passes
        if one_round:
            driver.expect(len(samples.x))
        for chunk in samples.chunks(len(samples.x) if one_round else _GROUP):
            group = self._group(task, chunk)._replace(setup=run.setup / len(samples.x))
            records = self._search(driver, group, minimise)
            if two_passes:
                records = self._with_margins(driver, group, list(records))
            yield from _with_limits(group, records) if self.tolerance and run.proofs else records

    def _group(self, task: Task, samples: Samples) -> Group:
        x, y, indices = samples
        network = task.network
        device = task.example.device

        def over_batches(answer: Callable[[Samples], Tensor]) -> Tensor:
            size = 8 * network.batch_size(device)  # a plain run keeps few layers at a time
            return torch.cat(list(in_batches(len(x), size, lambda rows: answer(samples.part(rows)))))

        if tolerance := task.claim.condition.tolerance:
            outputs = over_batches(lambda some: replay(network.model, task.inputs(some.x)).double())
            nothing = [None] * len(x)
            if not outputs.isfinite().all():
                raise InputError("the network's output is not finite for some sample; look for a NaN in its weights")
            return Group(task, x, Within(outputs - tolerance, outputs + tolerance), indices, nothing, nothing)
        predictions = over_batches(lambda some: _predictions(network, task.inputs(some.x), some.y))
        labels = predictions if y is None else y.to(device)
        return Group(task, x, Label(labels), indices, labels.tolist(), predictions.tolist())

    def _questions(self, driver: Driver, group: Group, asked: _Asked) -> Iterator[Question | Unposed]:
        def regions(keys: Tensor) -> Region:
            x = group.task.inputs(group.x[keys])
            eps = torch.tensor([asked[key][0] for key in keys.tolist()], dtype=torch.float64, device=x.device)
            return region_of(group.task, x, eps)

        seconds = {key: seconds for key, (_, seconds) in asked.items()}
        for question in driver.questions(seconds, regions, group.specification):
            if self._memory is not None and isinstance(question, Question) and not question.region.in_cells:
                indices = [group.indices[key] for key in question.keys.tolist()]
                question.recalled = self._memory.points(indices, question.region)
            yield question

    def _remember(self, group: Group, finding: Finding) -> None:
        if self._memory is not None and finding.to_remember is not None:
            self._memory.note(group.indices[finding.key], finding.to_remember)

    def _start(self, group: Group, key: int) -> EpsSearch:
        common = group.indices[key], group.labels[key], group.predictions[key], self.timeout - group.setup
        if self.objective == "radius":
            return Bisection(*common, ceiling=self.sizes[0])
        return Descent(*common, values=self.sizes, has_radius=self.has_radius)

    def _note(self, search: EpsSearch, group: Group, finding: Finding, eps: float) -> None:
        distance = inf
        if finding.counterexample is not None and self.has_radius:
            x = pixels(group.x[finding.key, None], CPU, group.task.example.dtype)
            distance = float(
                Ball(x, 0, self.norm, range=None, eps_scale=self._scale(x)).distance(finding.counterexample)
            )
        search.note(finding, eps, distance)

    def _search(self, driver: Driver, group: Group, minimise: bool) -> Iterator[Record]:
        """Each round asks about the next ε of every sample whose search goes on."""
        searches = {key: self._start(group, key) for key in range(len(group.x))}
        while searches:
            asked = {key: (search.next_eps() or 0.0, search.limit()) for key, search in searches.items()}
            for finding in driver.findings(self._questions(driver, group, asked), minimise=minimise):
                self._remember(group, finding)
                self._note(searches[finding.key], group, finding, asked[finding.key][0])
                if searches[finding.key].next_eps() is None:
                    yield searches.pop(finding.key).record()

    def _with_margins(self, driver: Driver, group: Group, records: list[Record]) -> Iterator[Record]:
        """The records with their least margins in real arithmetic. A sample of the target's class has none."""
        all_classes = self.target is None
        keys = {index: key for key, index in enumerate(group.indices)}
        waiting = {keys[record.index]: record for record in records if all_classes or record.label != self.target}
        for record in records:
            if keys[record.index] not in waiting:
                yield replace(record, margin_lower=None, margin_upper=None)
        # A target's margin is another question, with a time limit of its own.
        spent = {key: record.seconds if all_classes else 0.0 for key, record in waiting.items()}
        asked = {key: (self.sizes[0], self.timeout - seconds) for key, seconds in spent.items()}
        if not all_classes:
            group = group._replace(specification=Label(group.specification.labels, against=self.target))
        for finding in driver.findings(self._questions(driver, group, asked), minimise=True, arithmetic="real"):
            record = waiting[finding.key]
            if finding.verdict == "falsified" and all_classes:  # the worst counterexample, and not the first
                search = self._start(group, finding.key)
                self._note(search, group, finding, self.sizes[0])
                record = replace(search.record(), arithmetic=record.arithmetic, seconds=record.seconds)
            yield with_margins(record, finding, all_classes)


def region_of(task: Task, x: Tensor, eps: Any) -> Region:
    """The claim's allowed sets around the samples `x`, with balls of radius `eps`."""
    changes = task.claim.region
    if changes.moves:
        return moved(x, changes.moves, changes.range)
    geometry: dict[str, Any] = dict(changes.geometry)
    if changes.patch or geometry.keys() & {"rotate", "shift", "scale"}:
        images = x if task.layout is None else task.layout.images(x)
        if changes.patch:
            pictures: Pictures = Patch(images, changes.patch, range=changes.range)
        else:
            pictures = Geometry(images, **geometry, eps=max(changes.eps, default=0.0), range=changes.range)
        return pictures if task.layout is None else pictures.laid_out(task.layout.places)
    if geometry:
        return Lighting(x, **geometry)
    return Ball(x, eps, changes.norm, range=changes.range, eps_scale=changes.eps_scale)


def _with_limits(group: Group, records: Iterator[Record]) -> Iterator[Record]:
    """A regression's limits come from a run of the model, so its evidence begins with them."""
    within = group.specification
    keys = {index: key for key, index in enumerate(group.indices)}
    assert isinstance(within, Within)
    for record in records:
        limits = step("limits", low=within.low[keys[record.index]], high=within.high[keys[record.index]])
        yield record if record.proof is None else replace(record, proof=limits + record.proof)


def _predictions(network: Network, x: Tensor, y: Tensor | None) -> Tensor:
    """The user's model's classes. The graph stands in for it, where the label wins clearly."""
    logits = network.graph(x) if x.dtype == torch.float64 else network.graph.float32(x)
    first, second = logits.topk(2).values.unbind(1)
    classes = logits.argmax(1)
    close_call = ~(first - second > 1e-3 * logits.abs().amax(1).clamp(min=1))
    close_call |= network.graph.jumps
    if y is not None:
        close_call |= classes != y.to(x.device)
    if close_call.any():
        classes[close_call] = replay(network.model, x[close_call]).argmax(1)
    return classes
