"""What each method certifies on one network, and at what cost, beside the textbook MILP.

python -m benchmarks.exact_methods 256x2 --eps 0.03 --count 50 --timeout 5
"""

import time
from collections import Counter
from functools import partial
from math import inf

import numpy as np
import torch
from torch import Tensor, nn

from benchmarks.reference import NETWORKS, network_and_mnist, parser, print_header, print_row
from certify import Verifier
from certify.bounds.intervals import interval_bounds, margin_matrix
from certify.exact.encoding import Encoder
from certify.exact.pool import Pool, fair_share
from certify.exact.program import Program, Rows
from certify.graph.lowering import lower
from certify.graph.values import Interval

METHODS = {
    "IBP": {"method": "ibp"},
    "CROWN": {"method": "crown"},
    "LP": {"method": "lp"},
    "MILP": {"search": "milp"},
    "MILP and branching": {},
}


def textbook(network: nn.Module, x: Tensor, y: Tensor, eps: float, timeout: float) -> list[str]:
    """Interval bounds, and every target solved to optimality. It does get our compact encoding."""
    encoder, pool = Encoder(lower(network, x[:2] / 255, torch.float64)), Pool(fair_share())

    def verdict(image: Tensor, label: Tensor) -> str:
        deadline, image = time.monotonic() + timeout, image[None].double() / 255
        if (logits := encoder.graph(image)).argmax() != label:
            return "misclassified"
        encoding, solutions = encoder(interval_bounds(encoder.graph, Interval.around(image, eps))), []
        for row in np.delete(margin_matrix(label[None], logits)[0].numpy(), int(label), 0):
            matrices = encoding.preactivations, encoding.objective(row[None], np.zeros(1))
            preactivations, objective = (Rows(m.indptr, m.indices, m.data) for m in matrices)
            program = Program(
                inputs=len(encoding.free),
                preactivations=preactivations,
                lower=encoding.lower,
                upper=encoding.upper,
                side=np.zeros(len(encoding.lower), dtype=int),
                ball=None,
                objective=objective,
                cutoff=1e9,
                enough=-inf,
                relax=False,
                solver="cbc",
            )
            solutions.append(pool.solve(program, lambda: time.monotonic() > deadline))
            if solutions[-1].failure:
                break
        if any(solution.value < 0 for solution in solutions):
            return "falsified"
        return "certified" if all(solution.bound > 0 for solution in solutions) else "unknown"

    try:
        return [future.result() for future in [pool.submit(verdict, *sample) for sample in zip(x, y, strict=True)]]
    finally:
        pool.close()


def ours(options: dict, network: nn.Module, x: Tensor, y: Tensor, eps: float, timeout: float) -> list[str]:
    with Verifier(eps, timeout=timeout, **options) as verifier:
        return [record.verdict for record in verifier(network, x, y)]


def main() -> None:
    options = parser(__doc__)
    options.add_argument("network", choices=NETWORKS)
    options.add_argument("--eps", type=float, default=0.03)
    options.add_argument("--count", type=int, default=50)
    options.add_argument("--timeout", type=float, default=5)
    args = options.parse_args()
    network, x, y = network_and_mnist(args.network, args)
    runs = {name: partial(ours, options) for name, options in METHODS.items()} | {"Textbook MILP": textbook}
    print_header("Method", "Certified", "Broken or misclassified", "Unknown", "Seconds")
    for name, run in runs.items():
        began = time.perf_counter()
        counts = Counter(run(network, x[: args.count], y[: args.count], args.eps, args.timeout))
        broken, seconds = counts["falsified"] + counts["misclassified"], time.perf_counter() - began
        print_row([name, counts["certified"], broken, counts["unknown"], f"{seconds:.1f}"])


if __name__ == "__main__":
    main()
