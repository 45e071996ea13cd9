"""Processes that certify together, started by `--devices` or by torchrun.

They meet in a key-value store, and never in a collective, so a slow MILP times nobody out. Rank 0 alone touches the
result folder: the others need no shared file system. A thread in each process sends a heartbeat and watches the rest.
"""

from __future__ import annotations

import io
import json
import multiprocessing
import os
import signal
import socket
import threading
import time
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from datetime import timedelta
from itertools import pairwise
from typing import TYPE_CHECKING, Any, NoReturn

import numpy as np

from certlight.certify.errors import InputError, first_line
from certlight.certify.results.records import Record
from certlight.certify.solvers.pool import fair_share

if TYPE_CHECKING:
    from multiprocessing.process import BaseProcess

    from torch.distributed import Store

LOOPBACK = "127.0.0.1"
POLL, BEAT = 0.02, 0.5  # seconds
SILENCE, START_UP = 60, 600  # seconds without a heartbeat, or before the first, after which a process counts as dead


class TeamError(OSError):
    """Another process failed, or cannot be reached."""


def chunks(todo: list[int], ranks: int, cores: int) -> list[list[int]]:
    """Large chunks first, since certifiers batch across samples, and small ones last, so that ranks end together.

    Even the smallest can keep a rank's solver workers busy, one on each of its `cores`.
    """
    smallest, edges = max(1, min(4 * cores, len(todo) // ranks)), [0]
    while (left := len(todo) - edges[-1]) > 0:
        edges.append(edges[-1] + max(smallest, left // (2 * ranks)))
    return [todo[start:stop] for start, stop in pairwise(edges)]


class Team:
    """A single process: it leads, and does all the work in one piece."""

    rank, local_rank, local_size = 0, 0, 1
    failure: Exception | None = None

    def agree(self, fingerprint: Callable[[], dict[str, str]]) -> None:
        """Call `fingerprint`, which loads the inputs, and make sure that every rank has the same."""
        fingerprint()

    def run(
        self,
        method: str,
        todo: list[int],
        work: Callable[[list[int]], Iterator[Record]],
        write: Callable[[Record], None],
    ) -> None:
        """Have `work` done on the indices `todo`, and return once every record went to `write`."""
        for record in work(todo):
            write(record)


class Ranks(Team):
    """One of several processes. Only rank 0's `todo` and `write` count."""

    def __init__(self, store: Store, rank: int, size: int, local_rank: int, local_size: int) -> None:
        self.store, self.rank, self.size, self.local_rank, self.local_size = store, rank, size, local_rank, local_size
        self.children: Sequence[BaseProcess] = ()
        self._write: Callable[[Record], None] | None = None
        self._received, self._writing, self._stopped = 0, threading.Lock(), threading.Event()
        self._watcher = threading.Thread(target=self._watch, daemon=True)
        self._heard = {peer: (0, time.monotonic()) for peer in ([0] if rank else range(1, size))}

    def agree(self, fingerprint: Callable[[], dict[str, str]]) -> None:
        if not self.rank:
            self._put("fingerprint", fingerprint())
            self._wait(lambda: self.store.add("agreed", 0) == self.size - 1)
            return
        # Rank 0 loads first, so that it alone downloads the data and reports bad input.
        theirs = self._get("fingerprint")
        for what, digest in fingerprint().items():
            if digest != theirs[what]:
                raise InputError(f"the {what} differ from rank 0's; give every machine the same files and options")
        self.store.add("agreed", 1)

    def run(
        self,
        method: str,
        todo: list[int],
        work: Callable[[list[int]], Iterator[Record]],
        write: Callable[[Record], None],
    ) -> None:
        if self.rank:
            for record in self._my_share(method, self._get(f"{method}/chunks"), work):
                self.store.set(f"record/{self.store.add('sent', 1)}", _pack(record))  # type: ignore[arg-type]
            return
        goal, self._write = self._received + len(todo), write
        try:
            self._put(f"{method}/chunks", parts := chunks(todo, self.size, fair_share()))
            for record in self._my_share(method, parts, work):
                with self._writing:
                    write(record)
                goal -= 1
            self._wait(lambda: self._received == goal)
        finally:
            with self._writing:
                self._write = None

    def _my_share(
        self, method: str, parts: list[list[int]], work: Callable[[list[int]], Iterator[Record]]
    ) -> Iterator[Record]:
        number = self.rank
        while number < len(parts):
            yield from work(parts[number])
            number = self.size - 1 + self.store.add(f"{method}/taken", 1)

    def _put(self, key: str, value: Any) -> None:
        self.store.set(key, zlib.compress(json.dumps(value).encode()))  # type: ignore[arg-type]

    def _get(self, key: str) -> Any:
        self._wait(lambda: self.store.check([key]))
        return json.loads(zlib.decompress(self.store.get(key)))

    def _wait(self, ready: Callable[[], bool]) -> None:
        """Polls, because the store's own wait has a time limit and is deaf to signals."""
        while not ready():
            if self.failure:
                raise self.failure
            time.sleep(POLL)

    def _watch(self) -> None:
        try:
            while not self._stopped.is_set():
                self._check_peers()
                until = time.monotonic() + BEAT
                while time.monotonic() < until and (self._collect() or not self._stopped.wait(POLL)):
                    pass
        except Exception as error:
            self.failure = error
            if not self._stopped.is_set():
                os.kill(os.getpid(), signal.SIGTERM)  # wakes the main thread, whose handler raises the failure

    def _collect(self) -> bool:
        key = f"record/{self._received + 1}"
        with self._writing:
            if self._write is None or not self.store.check([key]):
                return False
            self._write(_unpack(self.store.get(key)))
            self.store.delete_key(key)
            self._received += 1
        return True

    def _check_peers(self) -> None:
        self.store.add(f"beat/{self.rank}", 1)
        ended = [(rank, child.exitcode) for rank, child in enumerate(self.children, 1) if child.exitcode]
        if self.store.check(["failure"]):
            bad_input, message = self._get("failure")
            raise InputError(message) if bad_input else TeamError(message)
        for rank, status in ended:
            raise TeamError(f"rank {rank} ended with status {status}")
        for peer, (beats, when) in self._heard.items():
            if (now := self.store.add(f"beat/{peer}", 0)) != beats:
                self._heard[peer] = now, time.monotonic()
            elif time.monotonic() - when > (SILENCE if beats else START_UP):
                raise TeamError(f"rank {peer} has stopped answering")

    @contextmanager
    def working(self) -> Iterator[Team]:
        """Every rank succeeds only if all do."""
        from torch.distributed import DistError

        self._watcher.start()
        try:
            yield self
            if self.rank:
                self._get("done")
                self._stop()
                self.store.add("left", 1)
            else:
                self._put("done", True)
                self._wait(lambda: self.store.add("left", 0) == self.size - 1)
        except DistError as error:
            raise TeamError(f"rank {self.rank} lost its connection to the others ({first_line(error)})") from None
        except BaseException as error:
            self._stop()
            with suppress(DistError):
                if not self.store.check(["failure"]):
                    cause = first_line(error) if isinstance(error, Exception) else "stopped by a signal"
                    self._put("failure", [isinstance(error, InputError), f"rank {self.rank}: {cause}"])
            raise
        finally:
            self._stop()

    def _stop(self) -> None:
        self._stopped.set()
        self._watcher.join(5)


def _pack(record: Record) -> bytes:
    array = io.BytesIO()
    if record.counterexample is not None:
        np.save(array, record.counterexample)
    return json.dumps(record.to_row()).encode() + b"\n" + array.getvalue()


def _unpack(message: bytes) -> Record:
    row, _, array = message.partition(b"\n")
    return replace(Record.from_row(json.loads(row)), counterexample=np.load(io.BytesIO(array)) if array else None)


@contextmanager
def _unwinding_on_sigterm(team: Team) -> Iterator[None]:
    """SIGTERM raises, so that workers are stopped and the other ranks are told."""

    def unwind(number: int, _: object) -> NoReturn:
        raise team.failure or SystemExit(128 + number)

    with ExitStack() as stack:
        if threading.current_thread() is threading.main_thread():
            stack.callback(signal.signal, signal.SIGTERM, signal.signal(signal.SIGTERM, unwind))
        yield


def _work(team: Team, job: Callable[[Team], None]) -> None:
    with _unwinding_on_sigterm(team), team.working() if isinstance(team, Ranks) else ExitStack():
        job(team)


def under_torchrun() -> bool:
    return all(name in os.environ for name in ("RANK", "WORLD_SIZE", "LOCAL_RANK", "MASTER_ADDR", "MASTER_PORT"))


def launch(job: Callable[[Team], None], devices: int) -> None:
    """Run `job`, which must be picklable, on `devices` processes; under torchrun, as one of its processes."""
    if under_torchrun() and int(os.environ["WORLD_SIZE"]) > 1:
        from torch.distributed import PrefixStore, rendezvous

        store, rank, size = next(rendezvous("env://", timeout=timedelta(seconds=START_UP)))
        store = PrefixStore(f"certlight/{os.environ.get('TORCHELASTIC_RESTART_COUNT')}", store)
        _work(Ranks(store, rank, size, int(os.environ["LOCAL_RANK"]), int(os.environ.get("LOCAL_WORLD_SIZE", 1))), job)
    elif devices > 1 and not under_torchrun():
        _lead(job, devices)
    else:
        _work(Team(), job)


def _lead(job: Callable[[Team], None], size: int) -> None:
    with ExitStack() as stack:
        # On its own socket the store would listen on every interface.
        listener = stack.enter_context(socket.create_server((LOOPBACK, 0)))
        port = listener.getsockname()[1]
        stack.callback(os.environ.pop, "LOCAL_WORLD_SIZE")
        os.environ["LOCAL_WORLD_SIZE"] = str(size)  # solver pools size themselves by it
        spawn = multiprocessing.get_context("spawn")
        children = [spawn.Process(target=_follow, args=(job, port, rank, size)) for rank in range(1, size)]
        for child in children:  # before torch is imported, so that all import it at once
            child.start()
            stack.callback(child.join)
            stack.callback(child.kill)
        from torch.distributed import TCPStore

        store = TCPStore(LOOPBACK, port, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach())
        team = Ranks(store, 0, size, 0, size)
        team.children = children
        _work(team, job)


def _follow(job: Callable[[Team], None], port: int, rank: int, size: int) -> None:
    """A process started by `--devices`. Rank 0 reports its errors, and takes Ctrl-C for it."""

    def die_with_parent() -> None:
        if parent := multiprocessing.parent_process():
            parent.join()
            os._exit(1)

    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=die_with_parent, daemon=True).start()
    from torch.distributed import TCPStore

    try:
        _work(Ranks(TCPStore(LOOPBACK, port, timeout=timedelta(seconds=START_UP)), rank, size, rank, size), job)
    except (InputError, OSError):
        raise SystemExit(1) from None
