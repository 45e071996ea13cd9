"""A solver process: reads programs from standard input, and writes their solutions to standard output.

It sets no time limit, since solvers overrun them and have mistaken them for infeasibility: the pool kills it instead.
"""

import os
import pickle
import queue
import signal
import sys
import threading
from collections.abc import Iterator
from typing import Any

import numpy as np

from certify.errors import first_line
from certify.exact.program import Formula, Program, Rows, Solution


def _each(rows: Rows) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    for start, stop in zip(rows.indptr[:-1], rows.indptr[1:], strict=True):
        yield rows.indices[start:stop], rows.data[start:stop]


def _check_feasible(program: Program) -> None:
    """Run the centre through the program. With it feasible, "infeasible" can only come of the cutoff or the splits."""
    centre = program.ball.centre if program.ball else np.full(program.inputs, 0.5)
    point = np.concatenate([[1.0], centre, np.zeros(len(program.lower))])
    rows = zip(_each(program.preactivations), program.lower, program.upper, strict=True)
    for j, ((columns, values), lower, upper) in enumerate(rows):
        p, slack = values @ point[columns], 1e-9 * (upper - lower)
        if not lower - slack <= p <= upper + slack:
            raise ArithmeticError("the bounds exclude an actual input")
        point[1 + program.inputs + j] = max(p, 0) / upper


def _build(program: Program) -> tuple[Any, list[Any]]:
    import mip

    model = mip.Model(solver_name={"cbc": mip.CBC, "highs": mip.HIGHS}[program.solver])
    model.verbose, model.threads, model.max_mip_gap, model.max_mip_gap_abs = 0, 1, 0.0, 1e-6
    model.preprocess = 0  # CBC's has been reported to call feasible models infeasible
    if program.solver == "cbc":  # on these programs its cuts and its feasibility pump cost more than they give
        model.cuts = model.pump_passes = 0
    variables = np.array([None] + [model.add_var(ub=1) for _ in range(program.inputs + len(program.lower))])

    def constrain(columns: np.ndarray, values: np.ndarray, extra: dict[Any, float], sense: str) -> None:
        free = columns > 0
        terms = dict(zip(variables[columns[free]], values[free].tolist(), strict=True)) | extra
        model.add_constr(mip.LinExpr(expr=terms, const=float(values[~free].sum()), sense=sense))

    inputs, outputs = list(variables[1 : 1 + program.inputs]), variables[1 + program.inputs :]
    if program.ball:
        distances = [model.add_var() for _ in inputs]
        for x, distance, centre in zip(inputs, distances, program.ball.centre.tolist(), strict=True):
            model.add_constr(distance - x >= -centre)
            model.add_constr(distance + x >= centre)
        model.add_constr(mip.LinExpr(distances, program.ball.width.tolist(), -program.ball.radius, "<"))
    rows = zip(_each(program.preactivations), program.lower, program.upper, program.side, outputs, strict=True)
    for (columns, values), lower, upper, side, z in rows:
        # Big-M with one long row: p = u·z + l·s, z ≤ a, s ≤ 1 − a. The row is scaled to the neuron's range.
        s, width = model.add_var(ub=1), upper - lower
        constrain(columns, values / width, {z: -upper / width, s: -lower / width}, "=")
        if side:
            model.add_constr((s if side > 0 else z) <= 0)
        elif program.relax:
            model.add_constr(z + s <= 1)
        else:
            a = model.add_var(var_type=mip.BINARY)
            model.add_constr(z <= a)
            model.add_constr(s + a <= 1)
    # The objective is a variable of its own, because the solvers disagree on whether a cutoff includes a constant.
    reach = float(np.abs(program.objective.data).sum()) + 1
    margin = model.add_var(lb=-reach, ub=reach)
    for columns, values in _each(program.objective):
        constrain(columns, values, {margin: -1.0}, "<")
    model.objective = mip.minimize(margin)
    return model, inputs


def solve(program: Program) -> Solution:
    from mip import INT_MAX
    from mip import OptimizationStatus as Status

    _check_feasible(program)
    linear = program.relax or bool(program.side.all())
    # The first solution under the cutoff usually settles the matter. If it is a near tie, look for the best.
    for limit in (1, INT_MAX) if np.isfinite(program.enough) and not linear else (INT_MAX,):
        model, inputs = _build(program)  # afresh: a second solve keeps the limits and values of the first
        if not linear:
            model.cutoff = program.cutoff
        status = model.optimize(max_solutions=limit)
        if status in (Status.INFEASIBLE, Status.INT_INFEASIBLE, Status.CUTOFF) and (not linear or program.side.any()):
            return Solution(bound=program.cutoff)
        if status not in (Status.OPTIMAL, Status.FEASIBLE):
            continue
        value, point = float(model.objective_value), np.array([x.x for x in inputs], dtype=float)
        if status == Status.OPTIMAL and (linear or limit == INT_MAX or value >= program.cutoff):
            # HiGHS may call a value above the cutoff optimal when it is not. Its `objective_bound` is wrong for an LP.
            return Solution(value if linear else min(value, program.cutoff), value, point)
        if value < program.enough:
            return Solution(value=value, point=point)
    return Solution(failure=f"the solver ended with status {status.name}")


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
        program = programs.get()
        try:
            if isinstance(program, Formula):
                from certify.exact.rationals import decide

                solution = decide(program)
            else:
                solution = solve(program)
        except Exception as error:
            solution = Solution(failure=f"the solver failed: {first_line(error)}")
        pickle.dump(solution, answers)
        answers.flush()


if __name__ == "__main__":
    main()
