"""A short run of the fuzzer. `python -m benchmarks.fuzz` is the long one."""

from collections import Counter
from contextlib import closing

import pytest

from certlight.certify.bounds.rounding import rounded_bounds
from certlight.certify.search import problem
from certlight.certify.solvers.pool import Pool
from tests.certify import discrete, wrappings
from tests.certify.fuzzer import fuzz

pytestmark = pytest.mark.filterwarnings("ignore:Using padding='same'")


@pytest.fixture(scope="module")
def pool():
    with closing(Pool(1)) as shared:
        yield shared


def tally_without_faults(fuzzer, seeds):
    seen = Counter()
    for seed in seeds:
        tally, faults = fuzzer(seed)
        assert not faults
        seen += tally
    return seen


@pytest.mark.parametrize("first", range(0, 40, 20))
def test_no_false_claim(pool, first):
    seen = tally_without_faults(lambda seed: fuzz(seed, pool, count=12), range(first, first + 20))
    verdicts = Counter(verdict for verdict, _ in seen.elements())
    assert verdicts["certified"] and verdicts["falsified"] > 40


def test_the_fuzzer_notices_when_float32_is_ignored(pool, monkeypatch):
    monkeypatch.setattr(problem, "rounded_bounds", lambda graph, box, arithmetic: rounded_bounds(graph, box, "real"))
    assert any(fault.startswith("false") for seed in range(80) for fault in fuzz(seed, pool, count=12)[1])


@pytest.mark.filterwarnings("ignore")
def test_no_false_claim_about_a_wrapped_network():
    seen = tally_without_faults(wrappings.fuzz, range(50))
    assert all(seen[verdict, kind] for verdict in ("certified", "falsified") for kind in ("outputs", "attributes"))
    assert seen["certified", "layouts"]


def test_no_false_claim_about_members_that_can_be_listed():
    seen = tally_without_faults(discrete.fuzz, range(6))
    assert all(seen[kind.__name__, "falsified"] for kind in discrete.REGIONS) and seen["tokens", "certified"]
