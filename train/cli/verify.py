"""`verify`: VNN-LIB queries, answered as VNN-COMP or the command line of VNN-LIB 2.0 expects."""

from __future__ import annotations

import _thread
import argparse
import csv
import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from functools import lru_cache
from pathlib import Path
from time import monotonic
from typing import TYPE_CHECKING, Any

from certlight.certify.errors import InputError, RunError
from certlight.train.cli import importing
from certlight.train.cli.instances import Instance, read_instances
from certlight.train.cli.options import add_options
from certlight.train.cli.parsing import Parser, number

if TYPE_CHECKING:
    from certlight.certify.search.queries import Answer
    from certlight.certify.specs.vnnlib2 import Signature

_SEARCH = ("search", "solver", "trust_solver", "attack", "workers", "seed")
TIMEOUT = 300
GRACE = 0.5  # seconds in which the search may notice its deadline by itself


def _parser() -> Parser:
    parser = Parser(
        prog="certlight verify",
        usage="%(prog)s NET.onnx SPEC.vnnlib | SPEC.vnnlib --network NAME=NET.onnx | instances.csv [OPTIONS]",
        description="Print sat, unsat, unknown or timeout. After sat follows an input that satisfies the query.",
    )
    parser.add_argument("files", nargs="+", metavar="FILE", help="networks and queries may be gzipped")
    parser.add_argument("--network", metavar="NAME=NET.onnx", help="the network that a query of VNN-LIB 2.0 declares")
    parser.add_argument(
        "--timeout", type=number, help=f"seconds for the command, or the most for each instance [{TIMEOUT}]"
    )
    parser.add_argument("--out", metavar="FILE", help="write the answer to this file too")
    parser.add_argument("--proofs", metavar="DIR", help="keep the network, the query and a proof here, for `check`")
    add_options(parser, _SEARCH)
    return parser


def _forget_answer(argv: list[str]) -> None:
    """Whatever goes wrong later, an earlier answer in `--out` must not pass for this query's."""
    first = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    first.add_argument("--out", nargs="?")
    if (out := Path(first.parse_known_args(argv)[0].out or "").expanduser()).is_file():
        with out.open("rb+") as file:
            if file.readline(16).strip() in (b"sat", b"unsat", b"unknown", b"timeout", b"timed-out"):
                file.truncate(0)


def main(argv: list[str]) -> None:
    started = monotonic()
    _forget_answer(argv)
    args = _parser().parse_args(argv)
    name, _, network = (args.network or "").partition("=")
    paths = [Path(path).expanduser() for path in ([network] if args.network else []) + args.files]
    out, proofs = (Path(path).expanduser() if path else None for path in (args.out, args.proofs))
    many = len(paths) == 1 and paths[0].suffix.lower() == ".csv"
    if args.timeout == 0:
        raise InputError("--timeout must be positive")
    if not many and (len(paths) != 2 or (args.network and not network)):
        raise InputError("give NET.onnx and then SPEC.vnnlib, or SPEC.vnnlib --network NAME=NET.onnx, or instances.csv")
    for path in paths:
        if not path.exists() or path.is_dir():
            raise InputError(f"{path} is not a file; give NET.onnx, and then SPEC.vnnlib")
    instances = read_instances(paths[0]) if many else []
    for path in (*paths, *(path for each in instances for path in each.paths)):
        if out and out.exists() and out.samefile(path):
            raise InputError(f"--out would overwrite {path}; name another file")
    if out:
        out.parent.mkdir(parents=True, exist_ok=True)
        out.open("a").close()  # fail now, not after the search

    verifier = _Verifier({option: args[option] for option in _SEARCH if args[option] is not None})
    if many:
        return _answer_all(verifier, instances, args.timeout, out, proofs)
    answer, signature = verifier.answer(paths[0], paths[1], started + (args.timeout or TIMEOUT), proofs, name)
    text = answer.in_version_2(signature) if args.network else str(answer)
    if out:
        out.write_text(f"{text}\n")
    print(text, flush=True)
    if answer.reason:
        print(answer.reason, file=sys.stderr)
    return None


class _Verifier:
    """Keeps the latest network, since a benchmark asks about one many times in a row."""

    def __init__(self, options: dict[str, Any]) -> None:
        with importing():
            from certlight.certify.devices import best_device
            from certlight.certify.onnx_model import load_onnx
            from certlight.certify.search import queries

        self._queries, self._options = queries, options
        self._load = lru_cache(1)(lambda path: load_onnx(path).to(best_device()))

    def answer(
        self, network: Path, query_path: Path, deadline: float, proofs: Path | None, name: str = ""
    ) -> tuple[Answer, Signature | None]:
        """`name` is the one that the query must give the network."""
        from certlight.certify.results.answers import AnswerFolder
        from certlight.certify.specs.vnnlib import read_query

        folder = AnswerFolder(proofs, network, query_path) if proofs else None
        answer, signature = self._queries.Answer("timeout"), None
        with _until(deadline):
            model, query = self._load(network), read_query(query_path)
            if name and (not (signature := query.signature) or signature.network != name):
                raise InputError(
                    f"{query_path} declares no network {name}; a query of version 1 takes NET.onnx before it"
                )
            answer = self._queries.answer_query(model, query, deadline=deadline, proofs=folder, **self._options)
        if folder:
            folder.finish(answer.verdict, answer.x, trusted=answer.verdict == "unsat" and answer.reason is not None)
        return answer, signature


@contextmanager
def _until(deadline: float) -> Iterator[None]:
    """The search watches the clock. This alarm is for what does not, such as reading a huge file."""
    alarm = threading.Timer(min(max(deadline - monotonic(), 0) + GRACE, threading.TIMEOUT_MAX), _thread.interrupt_main)
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job inherits one that ignores the alarm
    try:
        try:
            alarm.start()
            yield
        finally:
            alarm.cancel()
            alarm.join()
    except KeyboardInterrupt:
        if monotonic() < deadline:
            raise


def _answer_all(
    verifier: _Verifier, instances: list[Instance], most: float | None, out: Path | None, proofs: Path | None
) -> None:
    """A line for each, as soon as it is known. One that is refused does not stop the others."""
    from certlight.certify.results.summary import as_text

    refused = 0
    with out.open("w", newline="", encoding="utf-8") if out else nullcontext() as file:

        def write(*cells: str) -> None:
            for each in filter(None, (sys.stdout, file)):
                csv.writer(each, lineterminator="\n").writerow(map(as_text, cells))
                each.flush()

        write("onnx", "vnnlib", "answer", "seconds", "reason")
        for row, (names, paths, timeout) in enumerate(instances, 1):
            started, limit = monotonic(), min(filter(None, (timeout, most)), default=TIMEOUT)
            try:
                answer, _ = verifier.answer(*paths, started + limit, proofs and proofs / str(row))
                verdict, reason = str(answer.verdict), answer.reason or ""
            except InputError as error:
                verdict, reason, refused = "error", str(error), refused + 1
            write(*names, verdict, f"{monotonic() - started:.2f}", reason)
    if refused:
        raise RunError(f"{refused} of {len(instances)} instances were refused; their lines say why")
