"""Each method and threat model on one network and the same images: what it settles, and in what time.

python -m benchmarks.method_costs
"""

import time
from collections import Counter

from benchmarks.reference import network_and_mnist, parser, print_header, print_row
from certlight import Lipschitz, Smoothing, Verifier


def main() -> None:
    options = parser(__doc__)
    options.add_argument("--count", type=int, default=50)
    options.add_argument("--timeout", type=float, default=5)
    args = options.parse_args()
    network, x, y = network_and_mnist("WK17a", args)
    limit = {"timeout": args.timeout}
    certifiers = {
        ("ibp, no attack", "ℓ∞ 0.1"): Verifier(0.1, method="ibp", attack=False),
        **{(method, "ℓ∞ 0.1"): Verifier(0.1, method=method, **limit) for method in ("crown", "lp", "exact")},
        ("exact", "ℓ1 0.2"): Verifier(0.2, norm="1", **limit),
        ("exact", "brightness ±0.3"): Verifier(brightness=(-0.3, 0.3), **limit),
        ("crown", "ℓ2 0.2"): Verifier(0.2, method="crown", norm="2", **limit),
        ("lipschitz", "ℓ2 0.2"): Lipschitz(0.2),
        ("smoothing", "ℓ2 0.2"): Smoothing(0.25),
        ("smoothing, sequential", "ℓ2 0.2"): Smoothing(0.25, radius=0.2),
    }
    print_header("Method", "Threat", "Certified", "Falsified", "Seconds an image")
    for (method, threat), certifier in certifiers.items():
        began = time.perf_counter()
        with certifier:
            records = certifier(network, x[: args.count], y[: args.count])
        seconds, counts = time.perf_counter() - began, Counter(record.verdict for record in records)
        if isinstance(certifier, Smoothing):
            counts["certified"] = sum(record.certified_at(0.2) for record in records)
        print_row([method, threat, counts["certified"], counts["falsified"], f"{seconds / args.count:.2g}"])


if __name__ == "__main__":
    main()
