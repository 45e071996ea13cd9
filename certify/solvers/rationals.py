"""A worker's side of the method `smt`: the network as linear real arithmetic for z3."""

from fractions import Fraction
from typing import Any, NamedTuple

import numpy as np
import z3

from certlight.certify.solvers.program import Formula, Solution


class _Neuron(NamedTuple):
    """An expression, with exact interval bounds that spare z3 the choices which are already made."""

    value: Any
    lower: Fraction
    upper: Fraction


def _real(number: float | Fraction) -> Any:
    return z3.RealVal(str(Fraction(number)))


def _sum(constant: float, terms: list[tuple[int, float]], x: list[_Neuron]) -> _Neuron:
    products = [(Fraction(factor), x[i]) for i, factor in terms if factor]
    ends = [sorted((factor * neuron.lower, factor * neuron.upper)) for factor, neuron in products]
    lower, upper = (Fraction(constant) + sum(end[side] for end in ends) for side in (0, 1))
    if lower == upper:
        return _Neuron(_real(lower), lower, upper)
    return _Neuron(
        z3.Sum(_real(constant), *(_real(factor) * neuron.value for factor, neuron in products)), lower, upper
    )


def _largest(candidates: list[_Neuron], solver: Any) -> _Neuron:
    first = max(candidates, key=lambda neuron: neuron.lower)
    rivals = [first, *(neuron for neuron in candidates if neuron is not first and neuron.upper > first.lower)]
    if len(rivals) == 1:
        return first
    z, upper = z3.FreshReal(), max(neuron.upper for neuron in rivals)
    solver.add(z <= _real(upper), *(z >= n.value for n in rivals), z3.Or(*(z <= n.value for n in rivals)))
    return _Neuron(z, first.lower, upper)


def decide(formula: Formula) -> Solution:
    solver = z3.SolverFor("QF_LRA")
    inputs = [
        _Neuron(z3.FreshReal(), Fraction(a), Fraction(b)) for a, b in zip(formula.lower, formula.upper, strict=True)
    ]
    solver.add(*(z3.And(_real(x.lower) <= x.value, x.value <= _real(x.upper)) for x in inputs))
    values = [inputs]
    for sources, layer in formula.layers:
        x = values[sources[0]]
        if layer.sums:
            values.append([_sum(constant, terms, x) for constant, terms in layer.sums])
        elif layer.choices:
            chosen = [(sign, _largest([_sum(0, [term], x) for term in terms], solver)) for sign, terms in layer.choices]
            values.append([_sum(0, [(0, sign)], [neuron]) for sign, neuron in chosen])
        else:
            columns = zip(*(values[i] for i in sources), strict=True)
            values.append([_sum(0, [(i, 1) for i in range(len(column))], list(column)) for column in columns])
    margins = [_sum(constant, terms, values[-1]).value for constant, terms in formula.terms]
    # z3's witnesses lie on the very boundary, where float32 may not follow. So once there is one, ask for more room.
    solution = Solution(bound=0.0)
    for room in (0, 1e-6, 1e-3):
        solver.add(*(margin <= _real(-room) for margin in margins))
        answer = solver.check()
        if answer != z3.sat:
            return solution if room or answer == z3.unsat else Solution(failure=f"z3: {solver.reason_unknown()}")
        model = solver.model()
        point = np.array([float(model.eval(x.value, True).as_fraction()) for x in inputs])
        solution = Solution(value=-room, point=point)
    return solution
