"""A solver process: reads programs from standard input, and writes their solutions to standard output."""

import os
import pickle
import queue
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from typing import Any

from certlight.certify.errors import first_line
from certlight.certify.solvers.program import Formula, Program, Solution


def solve(program: Program | Formula) -> Solution:
    """Each engine is imported on first use, so that neither needs the other."""
    try:
        if isinstance(program, Formula):
            from certlight.certify.solvers.rationals import decide

            return decide(program)
        from certlight.certify.solvers.tree import minimise

        return minimise(program)
    except Exception as error:
        return Solution(failure=f"the solver failed: {first_line(error)}")


def conversation() -> tuple[Iterator[Any], Callable[[Any], None]]:
    """What the parent sends, and the way to answer. This process ends when the parent does."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent decides
    answers = os.fdopen(os.dup(1), "wb")
    os.dup2(os.open(os.devnull, os.O_WRONLY), 1)  # CBC prints even when told not to
    received: queue.SimpleQueue[Any] = queue.SimpleQueue()

    def listen() -> None:
        try:
            while True:
                received.put(pickle.load(sys.stdin.buffer))
        finally:
            os._exit(0)  # the parent is gone, however it went

    def answer(value: Any) -> None:
        pickle.dump(value, answers)
        answers.flush()

    threading.Thread(target=listen, daemon=True).start()
    return iter(received.get, None), answer


def main() -> None:
    programs, answer = conversation()
    for program in programs:
        answer(solve(program))


if __name__ == "__main__":
    main()
