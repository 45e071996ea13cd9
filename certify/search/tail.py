"""CROWN through the last layers alone. In a network that was trained for robustness, that closes most targets."""

from dataclasses import replace

from certlight.certify.graph.graph import Graph
from certlight.certify.search.problem import Problem
from certlight.certify.search.stages import BatchStage, Context, bound_margins
from certlight.certify.search.timed import TimedCrown


class TailBounds(BatchStage):
    """Takes the interval bounds of a late node for the input's box. Proofs have no step for this."""

    name = "crown"

    def improve(self, problem: Problem, context: Context, deadline: float) -> None:
        start = _start_of_tail(problem.graph)
        if not start or problem.ledger:
            return
        bounds = problem.bounds[start:]
        # The intervals at `start` enclose every rounded run, so the errors up to there are paid. As the tail's input,
        # that node owes only our own float64. Each later node keeps its error, which holds on these same intervals.
        errors = [problem.rounding.own * bounds[0].magnitude, *problem.rounding.errors[start + 1 :]]
        rounding = replace(problem.rounding, errors=errors, allowances=problem.rounding.allowances[start:])
        bound_margins(problem, TimedCrown(problem.graph.after(start), bounds, deadline, rounding=rounding))


def _start_of_tail(graph: Graph) -> int:
    """The last node that all paths pass, and that two weighted layers follow; or 0 if that would save little."""
    layers = 0
    earliest_read = graph.last  # by any later node; if that lies before a node, some path goes around it
    for i in range(graph.last, 0, -1):
        if layers >= 2 and earliest_read >= i:
            # A tail of over half the neurons costs nearly what the whole network does.
            return i if 2 * graph.after(i).neurons < graph.neurons else 0
        op, inputs = graph.nodes[i]
        layers += op.affine and op.mixes
        earliest_read = min((earliest_read, *inputs))
    return 0
