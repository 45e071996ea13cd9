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


@pytest.mark.parametrize("first", range(0, 40, 20))
def test_no_false_claim(pool, first):
    verdicts = Counter()
    for seed in range(first, first + 20):
        tally, faults = fuzz(seed, pool, count=12)
        assert not faults
        verdicts.update(verdict for verdict, _ in tally.elements())
    assert verdicts["certified"] and verdicts["falsified"] > 40


def test_the_fuzzer_notices_when_float32_is_ignored(pool, monkeypatch):
    monkeypatch.setattr(problem, "rounded_bounds", lambda graph, box, arithmetic: rounded_bounds(graph, box, "real"))
    assert any(fault.startswith("false") for seed in range(80) for fault in fuzz(seed, pool, count=12)[1])


@pytest.mark.filterwarnings("ignore")
def test_no_false_claim_about_a_wrapped_network():
    seen = Counter()
    for seed in range(50):
        tally, faults = wrappings.fuzz(seed)
        assert not faults
        seen += tally
    assert all(seen[verdict, kind] for verdict in ("certified", "falsified") for kind in ("outputs", "attributes"))
    assert seen["certified", "layouts"]


def test_no_false_claim_about_members_that_can_be_listed():
    seen = Counter()
    for seed in range(6):
        tally, faults = discrete.fuzz(seed)
        assert not faults
        seen += tally
    assert all(seen[kind.__name__, "falsified"] for kind in discrete.REGIONS) and seen["tokens", "certified"]
