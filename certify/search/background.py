"""A process that takes paused problems through the rest of the cascade, while its parent does something else."""

from __future__ import annotations

import os
import pickle
import queue
import sys
import threading
from collections.abc import Iterator
from contextlib import closing, suppress
from itertools import count
from pathlib import Path
from tempfile import TemporaryDirectory
from time import monotonic
from typing import Any, NamedTuple

import torch
from torch import Tensor

from certlight.certify.devices import CPU
from certlight.certify.graph.graph import Graph
from certlight.certify.graph.modules import GraphModule
from certlight.certify.methods.exact import SearchSettings
from certlight.certify.search.cascade import Cascade, Paused
from certlight.certify.search.findings import Finding
from certlight.certify.search.problem import Network
from certlight.certify.solvers.pool import Pool, end, spawn
from certlight.certify.solvers.worker import conversation


class Task(NamedTuple):
    """Each of the `rounds` asks about a smaller ε. Its clock starts when the process takes it up."""

    graph: Graph
    rounds: list[list[Paused]]
    settings: SearchSettings
    seconds: float


News = tuple[int, Finding] | None  # a round's number with a finding, or the end of a task


class Background:
    """Works through tasks in turn, on `cores` cores. It has only the graph, so its counterexamples are unconfirmed."""

    def __init__(self, cores: int) -> None:
        self._folder, self._numbers = TemporaryDirectory(prefix="certlight-"), count()
        self._process = spawn(__name__, str(cores))
        self._inboxes: queue.SimpleQueue[queue.SimpleQueue[News] | None] = queue.SimpleQueue()
        threading.Thread(target=self._sort_mail, daemon=True).start()

    @property
    def alive(self) -> bool:
        return self._process.poll() is None

    def submit(self, task: Task) -> queue.SimpleQueue[News]:
        """Returns where the task's news will arrive. If the process dies, the task ends early."""
        assert self._process.stdin
        path, inbox = Path(self._folder.name, f"{next(self._numbers)}.pt"), queue.SimpleQueue[News]()
        torch.save(task, path)
        self._inboxes.put(inbox)
        with suppress(OSError):
            pickle.dump(path, self._process.stdin)
            self._process.stdin.flush()
        return inbox

    def _sort_mail(self) -> None:
        assert self._process.stdout
        while inbox := self._inboxes.get():
            with suppress(OSError, ValueError, EOFError, pickle.UnpicklingError):
                while news := pickle.load(self._process.stdout):
                    inbox.put(news)
            inbox.put(None)

    def close(self) -> None:
        self._inboxes.put(None)
        end(self._process)
        self._folder.cleanup()


class _StandIn(GraphModule):
    def original(self, x: Tensor) -> Tensor:
        return self.graph(x.double())


def _findings(task: Task, pool: Pool) -> Iterator[tuple[int, Finding]]:
    network, certified = Network(_StandIn(task.graph), task.graph), set[int]()
    cascade = Cascade(network, task.settings, lambda: pool, monotonic() + task.seconds)

    def still_open(batches: list[Paused]) -> Iterator[Paused]:
        for problem, stages in batches:
            problem.model = network.model
            if any(wanted := [key not in certified for key in problem.question.keys.tolist()]):
                yield Paused(problem.take(torch.tensor(wanted)), stages)

    for number, batches in enumerate(task.rounds):
        for finding in cascade.run(still_open(batches)):
            certified |= {finding.key} if finding.verdict == "certified" else set()
            yield number, finding


def main(cores: int) -> None:
    if hasattr(os, "nice"):
        os.nice(10)  # training comes first
    torch.set_num_threads(cores)
    paths, answer = conversation()
    with closing(Pool(cores)) as pool, torch.no_grad():
        for path in paths:
            task: Any = torch.load(path, map_location=CPU, weights_only=False)
            path.unlink()
            for news in _findings(task, pool):
                answer(news)
            answer(None)


if __name__ == "__main__":
    main(int(sys.argv[1]))
