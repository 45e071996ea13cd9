"""A solver process: reads programs from standard input, and writes their solutions to standard output."""

import os
import pickle
import queue
import signal
import sys
import threading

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


def main() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent decides
    answers = os.fdopen(os.dup(1), "wb")
    os.dup2(os.open(os.devnull, os.O_WRONLY), 1)  # CBC prints even when told not to
    programs: queue.SimpleQueue[Program | Formula] = queue.SimpleQueue()

    def listen() -> None:
        try:
            while True:
                programs.put(pickle.load(sys.stdin.buffer))
        finally:
            os._exit(0)  # the parent is gone, however it went

    threading.Thread(target=listen, daemon=True).start()
    while True:
        pickle.dump(solve(programs.get()), answers)
        answers.flush()


if __name__ == "__main__":
    main()
