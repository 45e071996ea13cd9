"""CBC and HiGHS, through python-mip. All that they say is a proposal.

They get no time limit, since they overrun it and have mistaken it for infeasibility: the pool kills them instead.
"""

from typing import Any, NamedTuple

import mip
import numpy as np
from mip import OptimizationStatus as Status

from certlight.certify.solvers.relaxation import Relaxation

_NEGLIGIBLE = 1e-9  # smaller entries, in rows of size 1, only upset a solver
_COST = 64.0  # of the objective, so that the solvers' absolute tolerance on reduced costs is a finer one


class Proposal(NamedTuple):
    variables: np.ndarray
    duals: np.ndarray


def _model(lp: Relaxation, upper: np.ndarray, rows: np.ndarray) -> tuple[Any, list[Any]]:
    """The model of these `rows`, and its variables."""
    solver = lp.program.solver
    model = mip.Model(solver_name={"cbc": mip.CBC, "highs": mip.HIGHS}[solver])
    model.verbose, model.threads = 0, 1
    if solver == "cbc":  # with entries of very different sizes, its scaling makes it call feasible programs infeasible
        mip.cbc.cbc_set_parameter(model.solver, "scaling", "off")
    variables = [model.add_var(lb=low, ub=high) for low, high in zip(lp.lower.tolist(), upper.tolist(), strict=True)]
    variables[-1].obj = _COST
    (kept,) = np.nonzero(np.abs(lp.values) > _NEGLIGIBLE)
    kept = kept[lp.rows[kept].argsort(kind="stable")]
    starts = np.searchsorted(lp.rows[kept], np.arange(len(lp.rhs) + 1))
    columns, values = np.array(variables)[lp.columns[kept]].tolist(), lp.values[kept].tolist()
    for row in rows.tolist():
        entries = slice(starts[row], starts[row + 1])
        sense = mip.EQUAL if row < lp.equalities else mip.GREATER_OR_EQUAL
        model.add_constr(mip.LinExpr(columns[entries], values[entries], -float(lp.rhs[row]), sense))
    return model, variables


class Simplex:
    """Solves one relaxation under changing bounds, each time from the last basis."""

    def __init__(self, lp: Relaxation) -> None:
        self._lp, self._upper = lp, lp.upper
        self._model, self._variables = _model(lp, lp.upper, np.arange(len(lp.rhs)))
        self._rows = list(self._model.constrs)

    def solve(self, upper: np.ndarray) -> Proposal | None:
        for column in np.flatnonzero(upper != self._upper).tolist():
            self._variables[column].ub = float(upper[column])
        self._upper = upper
        try:
            # Only with `relax` does CBC keep its basis; HiGHS would spend its time on looking for integers.
            status = self._model.optimize(relax=self._lp.program.solver == "cbc")
        except mip.InterfacingError:  # HiGHS gives up on some bases
            return None
        if status != Status.OPTIMAL:
            return None
        variables = np.array([variable.x for variable in self._variables], dtype=float)
        duals = np.array([row.pi for row in self._rows], dtype=float) / _COST
        return Proposal(variables, duals) if np.isfinite(variables).all() else None

    def solve_at_a_price(self, upper: np.ndarray, price: float) -> Proposal | None:
        """The same where a variable may pass `upper` at this `price`.

        That is always feasible. Where `upper` is not, its duals stand in for the ray that python-mip does not give.
        """
        priced = [self._variables[column] for column in np.flatnonzero(upper != self._lp.upper).tolist()]
        for variable in priced:
            variable.obj = price * _COST
        proposal = self.solve(self._lp.upper)
        for variable in priced:
            variable.obj = 0.0
        return proposal


class Opinion(NamedTuple):
    """The best `variables` that a solver found, and the bound that it believes, or −∞."""

    variables: np.ndarray | None
    bound: float


def hunt(lp: Relaxation, cutoff: float, *, first: bool) -> Opinion:
    """The solver's own search of the MILP for a value under `cutoff`: the `first` that it meets, or the least."""
    program, m = lp.program, lp.equalities
    rows = np.delete(np.arange(len(lp.rhs)), np.s_[m : 2 * m])
    model, variables = _model(lp, lp.upper_at(program.side), rows)
    for z, s in zip(lp.z.tolist(), lp.s.tolist(), strict=True):
        a = model.add_var(var_type=mip.BINARY)
        model.add_constr(variables[z] <= a)
        model.add_constr(variables[s] + a <= 1)
    model.preprocess, model.max_mip_gap, model.max_mip_gap_abs = 0, 0.0, 1e-6
    if program.solver == "cbc":  # on these programs its cuts and its feasibility pump cost more than they give
        model.cuts = model.pump_passes = 0
    step = 2e-5  # CBC's cutoff moves in steps of 1e-5
    model.cutoff = min(_COST * (cutoff - lp.shift) / lp.scale + step, 1e20)
    status = model.optimize(max_solutions=1 if first else mip.INT_MAX)
    if status in (Status.INFEASIBLE, Status.INT_INFEASIBLE, Status.CUTOFF):
        return Opinion(None, np.nextafter(cutoff, np.inf))
    if status not in (Status.OPTIMAL, Status.FEASIBLE):
        return Opinion(None, -np.inf)
    found = np.array([variable.x for variable in variables], dtype=float)
    # HiGHS may call a value above the cutoff optimal when it is not.
    believed = min(lp.claimed(found) - step * lp.scale / _COST, np.nextafter(cutoff, np.inf))
    return Opinion(found, believed if status == Status.OPTIMAL and (not first or believed > cutoff) else -np.inf)
