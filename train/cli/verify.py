"""`verify NET.onnx SPEC.vnnlib`: one VNN-LIB query, answered as VNN-COMP expects."""

import _thread
import argparse
import signal
import sys
import threading
from pathlib import Path
from time import monotonic

from certlight.certify.errors import InputError
from certlight.train.cli import importing
from certlight.train.cli.options import add_options
from certlight.train.cli.parsing import Parser, number

_SEARCH = ("search", "solver", "trust_solver", "attack", "workers", "seed")
GRACE = 0.5  # seconds in which the search may notice its deadline by itself


def _parser() -> Parser:
    parser = Parser(
        prog="certlight verify",
        description="Print sat, unsat, unknown or timeout. After sat follows an input that satisfies the query.",
    )
    parser.add_argument("network", metavar="NET.onnx", help="the network")
    parser.add_argument("query", metavar="SPEC.vnnlib", help="the query, plain or gzipped")
    parser.add_argument("--timeout", type=number, default=300, help="seconds for the whole command")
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
            if file.readline(16).strip() in (b"sat", b"unsat", b"unknown", b"timeout"):
                file.truncate(0)


def main(argv: list[str]) -> None:
    started = monotonic()
    _forget_answer(argv)
    args = _parser().parse_args(argv)
    deadline, out = started + args.timeout, args.out and Path(args.out).expanduser()
    paths = [Path(path).expanduser() for path in (args.network, args.query)]
    if not args.timeout:
        raise InputError("--timeout must be positive")
    for path in paths:
        if not path.exists() or path.is_dir():
            raise InputError(f"{path} is not a file; give NET.onnx, and then SPEC.vnnlib")
        if out and out.exists() and out.samefile(path):
            raise InputError(f"--out would overwrite {path}; name another file")
    if out:
        out.parent.mkdir(parents=True, exist_ok=True)
        out.open("a").close()  # fail now, not after the search

    with importing():
        from certlight.certify.devices import best_device
        from certlight.certify.onnx_model import load_onnx
        from certlight.certify.results.answers import AnswerFolder
        from certlight.certify.search.queries import Answer, answer_query
        from certlight.certify.specs.vnnlib import read_query

    proofs = AnswerFolder(Path(args.proofs).expanduser(), *paths) if args.proofs else None
    # The search watches the clock. The alarm is for what does not, such as reading a huge file.
    alarm = threading.Timer(min(max(deadline - monotonic(), 0) + GRACE, threading.TIMEOUT_MAX), _thread.interrupt_main)
    answer = Answer("timeout")
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job inherits one that ignores the alarm
    try:
        try:
            alarm.start()
            model = load_onnx(paths[0]).to(best_device())
            options = {name: args[name] for name in _SEARCH if args[name] is not None}
            answer = answer_query(model, read_query(paths[1]), deadline=deadline, proofs=proofs, **options)
        finally:
            alarm.cancel()
            alarm.join()
    except KeyboardInterrupt:
        if monotonic() < deadline:
            raise
    if proofs:
        proofs.finish(answer.verdict, answer.x, trusted=answer.verdict == "unsat" and answer.reason is not None)
    if out:
        out.write_text(f"{answer}\n")
    print(answer, flush=True)
    if answer.reason:
        print(answer.reason, file=sys.stderr)
