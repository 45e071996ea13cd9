"""Solver processes that outlive a call, and are killed at a deadline."""

import os
import pickle
import subprocess
import sys
import threading
import weakref
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Any

import certlight
from certlight.certify.results.records import SOLVER_DIED
from certlight.certify.solvers.program import Formula, Program, Solution


def cores() -> frozenset[int]:
    """Those that this process may run on."""
    return frozenset(os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else range(os.cpu_count() or 1))


def fair_share() -> int:
    """This process's part of the cores, when torchrun has started several on a machine."""
    return max(1, len(cores()) // int(os.environ.get("LOCAL_WORLD_SIZE", "1")))


def spawn(module: str, *arguments: str) -> subprocess.Popen[bytes]:
    """A fresh interpreter, and not multiprocessing: that would import the user's script, and torch with it."""
    command = [sys.executable, "-P", "-m", module, *arguments]
    path = os.pathsep.join(filter(None, [str(Path(certlight.__file__).parents[1]), os.environ.get("PYTHONPATH")]))
    env = os.environ | {"PYTHONPATH": path, "OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}
    return subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, env=env)


def end(worker: subprocess.Popen[bytes]) -> None:
    worker.kill()
    with suppress(OSError):
        worker.__exit__(None, None, None)


def _end_all(workers: list[subprocess.Popen[bytes]]) -> None:
    while workers:
        end(workers.pop())


class Pool:
    """Runs tasks on `size` threads. A task may call `solve`, which lends it a worker process."""

    def __init__(self, size: int) -> None:
        self.size = size
        self._threads = ThreadPoolExecutor(size, thread_name_prefix="solver")
        self._idle: list[subprocess.Popen[bytes]] = []
        self._closed = threading.Event()
        weakref.finalize(self, _end_all, self._idle)

    @property
    def warm(self) -> bool:
        """Whether a worker is waiting for a program."""
        return bool(self._idle)

    def submit(self, task: Callable[..., Any], *args: Any) -> Future[Any]:
        return self._threads.submit(task, *args)

    def solve(self, program: Program | Formula, stop: Callable[[], bool]) -> Solution:
        """The program's solution. Once `stop()` holds the worker is killed, and the solution claims nothing."""
        solution = self._ask(program, stop)
        return self._ask(program, stop) if solution.failure == SOLVER_DIED else solution

    def _ask(self, program: Program | Formula, stop: Callable[[], bool]) -> Solution:
        try:
            worker = self._idle.pop()
        except IndexError:
            worker = spawn("certlight.certify.solvers.worker")
        assert worker.stdin and worker.stdout
        answered, killed = threading.Event(), threading.Event()

        def watch() -> None:
            while not answered.wait(0.02):
                if stop() or self._closed.is_set() or not threading.main_thread().is_alive():
                    killed.set()
                    worker.kill()
                    return

        watcher = threading.Thread(target=watch, daemon=True)
        watcher.start()
        try:
            pickle.dump(program, worker.stdin)
            worker.stdin.flush()
            solution: Solution | None = pickle.load(worker.stdout)
        except (OSError, EOFError, pickle.UnpicklingError):
            solution = None
        finally:
            answered.set()
            watcher.join()
        if solution and not killed.is_set():
            self._idle.append(worker)
        else:
            end(worker)
        return solution or Solution(failure="timeout" if killed.is_set() else SOLVER_DIED)

    def close(self) -> None:
        self._closed.set()
        self._threads.shutdown(cancel_futures=True)
        _end_all(self._idle)
