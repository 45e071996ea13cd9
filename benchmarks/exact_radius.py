"""The least ℓ∞ distortions on WK17a, against the 14 that MIPVerify published. The exit status is 1 past 1e-4.

python -m benchmarks.exact_radius
"""

import sys
import time

from benchmarks.reference import mipverify_rows, network_and_mnist, parser, print_header, print_row
from certlight import Verifier


def main() -> None:
    args = parser(__doc__).parse_args()
    network, x, y = network_and_mnist("WK17a", args)
    rows = {int(row["index"]): row for row in mipverify_rows(args.data) if row["min_linf"]}
    began, errors = time.perf_counter(), []
    with Verifier(objective="radius") as verifier:
        records = verifier(network, x[list(rows)], y[list(rows)], list(rows))
    seconds = time.perf_counter() - began
    print_header("Image", "Published", "Proved", "Witness", "Proved for float32", "Seconds")
    for record in records:
        published = float(rows[record.index]["min_linf"])
        ends = record.radius_real or 0.0, record.radius_upper or 1.0  # MIPVerify computes in real arithmetic
        errors += [abs(end - published) for end in ends]
        distances = (f"{value:.6f}" for value in (published, *ends, record.radius or 0.0))
        print_row([record.index, *distances, f"{record.seconds:.1f}"])
    print(f"largest difference {max(errors):.1e}; {seconds:.0f} s in all")
    sys.exit(max(errors) > 1e-4)


if __name__ == "__main__":
    main()
