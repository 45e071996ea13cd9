"""Verification that answers at once with what the quick stages prove, and settles the rest in the background."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import fields, replace
from functools import partial
from itertools import chain
from queue import SimpleQueue
from time import monotonic
from typing import Any

import torch
from torch import Tensor, nn
from torch.func import functional_call

from certlight.certify.certifier import Run, Samples, Task
from certlight.certify.devices import CPU
from certlight.certify.graph.modules import device_of, dtype_of, evaluating
from certlight.certify.methods.exact import SearchSettings
from certlight.certify.results.records import PENDING, SOLVER_DIED, Record
from certlight.certify.search import background
from certlight.certify.search.background import Background, News
from certlight.certify.search.cascade import Paused
from certlight.certify.search.distances import EpsSearch
from certlight.certify.search.driver import Driver
from certlight.certify.search.findings import Finding
from certlight.certify.search.verifier import Group, Verifier
from certlight.certify.solvers.pool import fair_share
from certlight.certify.wrappers import lead_of


class DeferringVerifier(Verifier):
    """Has the guarantee of `Verifier`, for the weights that the model had at `begin`. Its objective is `decide`."""

    _background: Background | None = None

    def __getstate__(self) -> dict[str, object]:
        return super().__getstate__() | {"_background": None}

    def close(self) -> None:
        super().close()
        if self._background:
            self._background.close()
            self._background = None

    def begin(self, task: Task, samples: Samples, run: Run) -> Answers:
        """Run the quick stages. The model may change as soon as this returns."""
        with evaluating(task.model):
            driver = self._driver(task, run)
            group = self._group(task, self._samples(*samples))
            answers = Answers(task.model, group, partial(self._search_so_far, group), partial(self._remember, group))
            rounds = self._quick_rounds(driver, group, answers)
        if any(rounds):
            settings = SearchSettings(**{each.name: getattr(self, each.name) for each in fields(SearchSettings)})
            work = background.Task(
                driver.network.graph, rounds, driver.arithmetic, settings, driver.deadline - monotonic()
            )
            answers.expect(self._process(run.cores).submit(work))
        return answers

    def _process(self, cores: int | None) -> Background:
        if self._background and not self._background.alive:
            self.close()
        self._background = self._background or Background(self.workers or max(1, (cores or fair_share()) - 1))
        return self._background

    def _search_so_far(self, group: Group, key: int, findings: dict[float, Finding]) -> EpsSearch:
        search = self._start(group, key)
        while (eps := search.next_eps()) is not None and eps in findings:
            self._note(search, group, findings[eps], eps)
        return search

    def _quick_rounds(self, driver: Driver, group: Group, answers: Answers) -> list[list[Paused]]:
        rounds: list[list[Paused]] = []
        while asked := answers.next_round():
            rounds.append([])
            questions = self._questions(driver, group, {key: (eps, self.timeout) for key, eps in asked.items()})
            for finding in driver.findings(questions, pause=rounds[-1].append):
                answers.enter(len(rounds) - 1, finding)
        return rounds


class Answers:
    """The findings so far. A later one only ever replaces a pending one, so no ε is needed that was not asked about."""

    def __init__(
        self,
        model: nn.Module,
        group: Group,
        search: Callable[[int, dict[float, Finding]], EpsSearch],
        remember: Callable[[Finding], None],
    ) -> None:
        self._model = model
        self._group = group
        self._search = search
        self._remember = remember
        self._findings: list[dict[float, Finding]] = [{} for _ in group.indices]
        self._rounds: list[dict[int, float]] = []
        self._inbox: SimpleQueue[News] | None = None
        self._weights: dict[str, Tensor] = {}

    @property
    def final(self) -> bool:
        return self._inbox is None

    def records(self) -> list[Record]:
        return [self._search(key, findings).record() for key, findings in enumerate(self._findings)]

    def next_round(self) -> dict[int, float]:
        """The ε to ask about, for each sample that has one left."""
        wanted = (self._search(key, findings).next_eps() for key, findings in enumerate(self._findings))
        self._rounds.append({key: eps for key, eps in enumerate(wanted) if eps is not None})
        return self._rounds[-1]

    def enter(self, round_number: int, finding: Finding) -> None:
        self._findings[finding.key][self._rounds[round_number][finding.key]] = finding
        self._remember(finding)

    def expect(self, inbox: SimpleQueue[News]) -> None:
        weights = chain(self._model.named_parameters(), self._model.named_buffers())
        self._inbox = inbox
        self._weights = {name: tensor.detach().to(CPU, copy=True) for name, tensor in weights}

    def update(self) -> None:
        """Take in what has arrived."""
        arrived: list[tuple[int, Finding]] = []
        while self._inbox and not self._inbox.empty():
            if news := self._inbox.get():
                arrived.append(news)
            else:
                self._inbox = None
        device = device_of(self._model)
        to_confirm = any(finding.verdict == "falsified" for _, finding in arrived)
        weights = {name: tensor.to(device) for name, tensor in self._weights.items()} if to_confirm else {}
        for round_number, finding in arrived:
            self.enter(round_number, self._confirmed(finding, weights))
        for findings in self._findings if self.final else ():
            findings |= {eps: replace(f, reason=SOLVER_DIED) for eps, f in findings.items() if f.reason == PENDING}

    def _confirmed(self, finding: Finding, weights: dict[str, Tensor]) -> Finding:
        """A counterexample counts once the model itself, with the `weights` that it had then, fails on it."""
        if finding.counterexample is None:
            return finding
        x = finding.counterexample[None].to(device_of(self._model), dtype_of(self._model), copy=True)
        with evaluating(self._model):
            outputs = functional_call(self._model, weights, x).flatten(1).double()
        specification = self._group.specification.take(torch.tensor([finding.key]))
        if replace(specification.clauses(outputs.shape[1]), lead=lead_of(self._model)).broken_by(outputs):
            return replace(finding, outputs=outputs[0].cpu())
        nothing: dict[str, Any] = dict.fromkeys(("decided_by", "counterexample", "outputs", "parameters"))
        return replace(finding, verdict="unknown", reason="rounding could exceed the margin", **nothing)
