"""The MILP, solved with proof: a tree of LP relaxations, in which only a bound that we recompute closes a node."""

import heapq
from dataclasses import replace
from itertools import count
from math import inf
from time import monotonic
from typing import NamedTuple

import numpy as np

from certlight.certify.graph import TINY
from certlight.certify.solvers.engines import Proposal, Simplex, hunt
from certlight.certify.solvers.program import Leaf, Program, Solution
from certlight.certify.solvers.relaxation import Relaxation

_PRICES = (1e3, 1e7)  # of leaving a node, in units of the objective's largest coefficient
_EXACT = 1e-9  # a ReLU whose z and s are not both above this needs no split
_PATIENCE = 64  # nodes, after which a solver that is trusted takes over


class Node(NamedTuple):
    bound: float  # proved
    order: int
    side: np.ndarray
    path: tuple[tuple[int, bool], ...] = ()


class Tree:
    """The open nodes and those that have ended, whose least bound is `floor`, cover the program."""

    def __init__(self, program: Program) -> None:
        self.program, self.lp = program, Relaxation(program)
        self._simplex, self._order = Simplex(self.lp), count()
        self.open = [Node(-inf, 0, program.side.astype(np.int8))]
        self.floor, self.value, self.failed, self.nodes = inf, inf, False, 0
        self._best: tuple[float, np.ndarray | None] = inf, None
        self._leaves: list[Leaf] = []

    @property
    def cutoff(self) -> float:
        """A node whose bound is above this holds no counterexample, or none much better than the best."""
        improvement = self.value - self.program.gap
        return min(self.program.cutoff, max(improvement, TINY) if self.value > 0 else improvement)

    @property
    def done(self) -> bool:
        return not self.open or self.failed or self.value < self.program.enough

    def solution(self, failure: str | None = None) -> Solution:
        bound = min([self.floor, *(node.bound for node in self.open)])
        return Solution(bound, self.value, self._best[1], failure, leaves=tuple(self._leaves))

    def note(self, variables: np.ndarray) -> None:
        """Run the network on a proposal's inputs."""
        inputs = variables[: self.program.inputs].clip(0, 1)
        if (value := self.lp.run(inputs)) < self._best[0]:
            self._best, self.value = (value, inputs), min(self.value, value)

    def dive(self, deadline: float) -> None:
        """Follow the least open node down, by the side that its LP leans to, until a node ends."""
        node: Node | None = heapq.heappop(self.open)
        while node:
            if self.value < self.program.enough or monotonic() > deadline:
                heapq.heappush(self.open, node)
                return
            node = self._expand(node)

    def _expand(self, node: Node) -> Node | None:
        """End the node, or else split it and return one of the halves."""
        bound, proposal = (node.bound, None) if node.bound > self.cutoff else self._bound(node)
        if bound <= self.cutoff and proposal is None:
            self.failed = True
        elif bound <= self.cutoff and proposal is not None:
            self.note(proposal.variables)
            if bound <= self.cutoff and not self.program.relax:
                if (relu := self._choose(node, proposal)) is not None:
                    return self._split(node._replace(bound=bound), relu, proposal)
                self.value = min(self.value, self.lp.claimed(proposal.variables))  # no ReLU is relaxed here
        self.floor = min(self.floor, bound)
        return None

    def _choose(self, node: Node, proposal: Proposal) -> int | None:
        """The ReLU whose relaxation is used the most, and is worth the most by the dual of its row z + s ≤ 1."""
        z, s = proposal.variables[self.lp.z], proposal.variables[self.lp.s]
        (relaxed,) = np.nonzero((node.side == 0) & (np.minimum(z, s) > _EXACT))
        worth = np.abs(proposal.duals[len(z) + relaxed]) + 1e-6
        return int(relaxed[(np.sqrt((z * s)[relaxed]) * worth).argmax()]) if len(relaxed) else None

    def _split(self, node: Node, relu: int, proposal: Proposal) -> Node:
        on = bool(proposal.variables[self.lp.z[relu]] > proposal.variables[self.lp.s[relu]])
        heapq.heappush(self.open, self._half(node, relu, not on))
        return self._half(node, relu, on)

    def _half(self, node: Node, relu: int, on: bool) -> Node:
        side = node.side.copy()
        side[relu] = 1 if on else -1
        return Node(node.bound, -next(self._order), side, (*node.path, (relu, on)))

    def _raised(self, node: Node, bound: float, duals: np.ndarray, upper: np.ndarray) -> float:
        found = self.lp.bound(duals, upper)
        if bound <= self.program.keep_above < found:
            self._leaves.append(Leaf(node.path, *self.lp.multipliers(duals, upper, self.program.keep_above)))
        return max(bound, found)

    def _bound(self, node: Node) -> tuple[float, Proposal | None]:
        """A proved bound, and the solver's solution. "Infeasible" proves nothing, so then a priced LP is asked."""
        self.nodes += 1
        upper = self.lp.upper_at(node.side)
        proposal, bound = self._simplex.solve(upper), node.bound
        if proposal is not None:
            return self._raised(node, bound, proposal.duals, upper), proposal
        for price in _PRICES:
            if (proposal := self._simplex.solve_at_a_price(upper, price)) is not None:
                bound = self._raised(node, bound, proposal.duals, upper)
            if bound > self.cutoff:
                break
        return bound, proposal


def minimise(program: Program) -> Solution:
    """The solution's bound holds whatever the solver does, unless it is marked as trusted."""
    deadline, tree = monotonic() + program.seconds, Tree(program)
    may_trust = program.trust_solver
    while not tree.done:
        if monotonic() > deadline:
            return tree.solution("timeout")
        if may_trust and tree.nodes >= _PATIENCE:
            may_trust = False
            if (solution := _with_solvers_search(tree)).trusted:
                return solution
        else:
            tree.dive(deadline)
    return _with_solvers_search(tree) if tree.failed and not program.relax else _ended(tree)


def _ended(tree: Tree) -> Solution:
    return tree.solution("the solver failed on an LP" if tree.failed else None)


def _with_solvers_search(tree: Tree) -> Solution:
    """What the solver's own search adds: a point, and if it is trusted its bound."""
    opinion = hunt(tree.lp, tree.cutoff, first=tree.program.enough > -inf)
    if opinion.variables is not None:
        tree.note(opinion.variables)
    proved = _ended(tree)
    if tree.program.trust_solver and opinion.bound > proved.bound:
        return replace(proved, bound=opinion.bound, failure=None, trusted=True)
    return proved
