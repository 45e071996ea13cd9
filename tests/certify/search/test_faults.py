"""Inputs and accidents that have made other verifiers wrong."""

import copy
import pickle
import signal
from dataclasses import replace
from pathlib import Path

import numpy as np
import psutil
import pytest
import torch
from torch import nn

import certlight
from certlight import InputError, Verifier
from certlight.certify.graph import programs
from certlight.certify.graph.modules import eval_mode
from certlight.certify.solvers.pool import Pool
from certlight.certify.solvers.program import Program, Rows
from tests.certify.search.enumeration import case
from tests.certify.search.plans import BARE

SOLVERS = ["cbc", "highs"]
WAYS = [
    *({"method": method} for method in ("ibp", "crown", "lp", "smt")),
    *({"search": "milp", "solver": solver} for solver in SOLVERS),
    {"search": "branching"},
]
COMPLETE = WAYS[3:]


def network(*layers):
    """Dense layers from (weight, bias) pairs, with ReLUs between them."""
    modules = []
    for weight, bias in layers:
        modules += [nn.Linear(len(weight[0]), len(weight)), nn.ReLU()]
        modules[-2].weight.data, modules[-2].bias.data = torch.tensor(weight).float(), torch.tensor(bias).float()
    return nn.Sequential(*modules[:-1])


def test_eps_may_be_an_array_and_indices_may_not_repeat():
    assert Verifier(np.array([0.2, 0.1])).eps == (0.1, 0.2)
    with pytest.raises(InputError, match="only once"):
        Verifier(0.1)(nn.Linear(1, 2), torch.zeros(2, 1), torch.tensor([0, 0]), [3, 3])


@pytest.mark.parametrize("method", ["ibp", "crown"])
def test_a_proof_is_never_credited_to_the_attack(verify, method):
    record = verify(*case("narrow", 0, 0.3, 50.0)[:2], 0.3, method=method, objective="margin")
    assert record.verdict == "certified" and record.decided_by in ("ibp", "crown", "alpha_crown")


@pytest.mark.parametrize("way", WAYS, ids=str)
@pytest.mark.parametrize("attack", [False, True])
def test_a_tie_is_neither_proof_nor_counterexample(verify, way, attack):
    record = verify(network(([[1], [0]], [0, 0])), [[0.5]], 0.5, attack=attack, **way)
    assert record.verdict == "unknown"
    assert record.reason


@pytest.mark.parametrize("method", ["ibp", "crown", "lp", "exact"])
def test_equal_last_rows_leave_the_gap_of_the_biases(verify, method):
    model = network(([[1, -2], [3, 1]], [0, -1]), ([[2, -1], [2, -1]], [0.75, 0.25]))
    record = verify(model, [[0.5, 0.5]], 0.4, method=method, arithmetic="real")
    assert record.verdict == "certified" and 0.5 - 1e-11 < record.margin_lower <= 0.5


@pytest.mark.parametrize("search", ["milp", "branching"])
@pytest.mark.parametrize(("bias", "verdict"), [(0.51, "certified"), (0.49, "falsified")])
def test_one_input_free_and_one_fixed(search, bias, verdict):
    model = network(([[1, 1]], [-1]), ([[-1], [0]], [bias, 0]))
    box = certlight.Box([[0.0, 0.5]], [[1.0, 0.5]])
    assert certlight.verify(model, box, certlight.Label([0]), attack=False, search=search)[0].verdict == verdict


@pytest.mark.parametrize("way", COMPLETE, ids=str)
@pytest.mark.parametrize(("weight", "eps"), [(1e6, 1e-6), (1, 1)])
def test_no_box_is_too_narrow_or_too_wide(verify, way, weight, eps):
    model = network(([[weight]], [-0.25]), ([[-1], [0]], [0.25, 0]))
    assert verify(model, [[0.0]], eps, **way).verdict == "falsified"


@pytest.mark.parametrize("way", WAYS, ids=str)
@pytest.mark.parametrize("size", [1e8, 1e17, 1e38])
def test_huge_weights_that_cancel_are_never_certified(verify, way, size):
    # The margin is 0.5 in real numbers. Float32 loses the 1 beside the large terms, and gets −0.5.
    model = network(([[size], [0], [size]], [0, 1, 0]), ([[1, 1, -1], [0, 0, 0]], [0, 0.5]))
    record = verify(model, [[0.0]], 1.0, **way)
    assert record.verdict in ("falsified", "unknown")
    # Intervals cannot see the terms cancel.
    assert record.verdict == "falsified" or ("loose" if way == WAYS[0] else "rounding") in record.reason


@pytest.mark.parametrize("way", WAYS, ids=str)
@pytest.mark.parametrize("poison", [torch.nan, torch.inf])
def test_weights_that_are_no_numbers_prove_nothing(verify, way, poison):
    model = network(([[1], [poison]], [0, 0]), ([[1, 0], [0, 0]], [1, 0]))
    assert verify(model, [[0.5]], 0.1, **way).verdict == "unknown"


@pytest.mark.parametrize("way", COMPLETE, ids=str)
@pytest.mark.parametrize("inputs", [1, 20])
def test_a_narrow_counterexample_is_found_without_the_attack(verify, way, inputs):
    row = [1] + [0] * (inputs - 1)  # a spike 0.002 wide at 0.731
    model = network(([row] * 3, [-0.73, -0.731, -0.732]), ([[-1000, 2000, -1000], [0, 0, 0]], [0.5, 0]))
    record = verify(model, [[0.5] * inputs], 0.4, **way)
    assert record.verdict == "falsified"
    assert abs(record.counterexample[0] - 0.731) < 0.001


def test_a_model_in_train_mode_is_certified_in_eval_mode_and_left_as_it_was(pool):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Dropout(), nn.ReLU(), nn.Linear(8, 3))
    model[0].eval()
    x, before = torch.rand(6, 4), copy.deepcopy(model)
    logits = copy.deepcopy(model).eval()(x)
    with torch.inference_mode():
        records = Verifier(0.0)(model, x, logits.argmax(1))
    assert [r.margin_lower for r in records] == pytest.approx((-logits.topk(2).values.diff()[:, 0]).tolist(), abs=1e-5)
    assert [module.training for module in model.modules()] == [module.training for module in before.modules()]
    assert torch.equal(model[1].running_mean, before[1].running_mean)


@pytest.mark.parametrize("objective", ["decide", "margin", "radius"])
def test_a_misclassified_image(verify, objective):
    record = verify(network(([[1], [0]], [0, 2])), [[0.5]], 0.1, objective=objective)
    assert (record.verdict, record.prediction, record.radius) == ("misclassified", 1, None)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"eps": -0.1}, "eps"),
        ({"eps": float("nan")}, "eps"),
        ({"eps": 8}, "2/255"),
        ({}, "eps"),
        ({"eps": 0.1, "method": "milp"}, "exact"),
        ({"eps": 0.1, "timeout": 0}, "timeout"),
        ({"eps": 0.1, "timeout": None}, "timeout"),
        ({"eps": 0.1, "brightness": (-0.1, 0.1)}, "without eps"),
        ({"brightness": (0.1, -0.1)}, "low and a high"),
        ({"contrast": 1.2}, "low and a high"),
    ],
)
def test_bad_settings_are_refused(options, message):
    with pytest.raises(InputError, match=message):
        Verifier(**options)


@pytest.mark.parametrize(("x", "y", "message"), [(255.0, 0, "255"), (-0.4, 0, "-0.4"), (0.5, 2, "2 outputs")])
def test_bad_data_is_refused(x, y, message):
    with pytest.raises(InputError, match=message):
        Verifier(0.1)(nn.Linear(1, 2), torch.tensor([[x]]), torch.tensor([y]))


def program(constant, *, relus, **options):
    """Minimise constant + x − 2·ReLU(2x − 1), or constant − x without the ReLU: either way constant − 1, at x = 1."""
    objective = [constant, 1.0, -2.0] if relus else [constant, -1.0]
    return Program(
        inputs=1,
        preactivations=Rows(np.array([0, 2][: relus + 1]), np.arange(2 * relus), np.array([-1.0, 2.0] * relus)),
        errors=np.zeros(relus),
        lower=-np.ones(relus),
        upper=np.ones(relus),
        side=np.zeros(relus, dtype=int),
        ball=None,
        objective=Rows(np.array([0, len(objective)]), np.arange(len(objective)), np.array(objective)),
        **{"enough": -np.inf, "gap": 1e-7, "seconds": 60} | options,
    )


@pytest.mark.parametrize("solver", SOLVERS)
@pytest.mark.parametrize("relus", [0, 1])
@pytest.mark.parametrize("constant", [-7.0, 4.0, 70.0])
def test_cutoffs_constants_and_programs_without_integers(pool, capfd, solver, relus, constant):
    minimum = constant - 1
    for cutoff in (minimum + 2, minimum - 0.5, minimum + 0.5):  # a solve after an infeasible one too
        solution = pool.solve(program(constant, relus=relus, cutoff=cutoff, solver=solver), lambda: False)
        assert min(cutoff, minimum) - 1e-6 <= solution.bound <= minimum + 1e-6
        if cutoff > minimum:
            assert solution.point == pytest.approx([1.0])
    assert capfd.readouterr() == ("", "")


@pytest.mark.parametrize("solver", SOLVERS)
def test_an_infeasible_program_that_no_split_explains_proves_nothing(pool, solver):
    wrong = program(0.0, relus=1, cutoff=9.0, solver=solver)
    wrong = replace(wrong, preactivations=wrong.preactivations._replace(data=np.array([5.0, 2.0])))
    solution = pool.solve(wrong, lambda: False)
    assert solution.bound == -np.inf
    assert "solver failed" in solution.failure


def test_a_worker_is_light_reused_and_killed_at_its_deadline():
    pool, easy = Pool(1), program(0.0, relus=1, cutoff=9.0, solver="cbc")
    pool.solve(easy, lambda: False)
    (worker,) = pool._idle
    assert pool.solve(easy, lambda: False).bound == pytest.approx(-1)
    assert pool._idle == [worker]
    if Path("/proc").exists():
        assert not any("libtorch" in region.path for region in psutil.Process(worker.pid).memory_maps())
    psutil.Process(worker.pid).suspend()  # as a solver that ignores its limit
    solution = pool.solve(easy, lambda: True)
    assert (solution.bound, solution.failure) == (-np.inf, "timeout")
    assert not worker.alive
    pool.close()


class Fatal:
    """Kills the worker that receives it, as a crash of the solver would."""

    def __reduce__(self):
        return signal.raise_signal, (signal.SIGTERM,)


@pytest.mark.parametrize(("accident", "reason"), [("died", None), ("dies", "died (signal 15"), ("raises", "failed")])
def test_a_failing_solver_costs_only_its_own_sample(monkeypatch, accident, reason):
    model, x, _ = case("wide", 0, 0.3, 0.002)
    calls, solve = [], Pool.solve

    def sabotaged(pool, program, stop):
        calls.append(pool)
        if len(calls) == 2:
            program = {"died": program, "dies": Fatal(), "raises": replace(program, solver="")}[accident]
            if accident == "died":
                pool._idle[0].kill()
        return solve(pool, program, stop)

    monkeypatch.setattr(Pool, "solve", sabotaged)
    with Verifier(0.3, attack=False, search="milp", workers=1)._with(BARE) as verifier:
        records = verifier(model, x.expand(3, -1), torch.zeros(3, dtype=torch.long))
        assert pickle.loads(pickle.dumps(verifier)).settings() == verifier.settings()
        workers = list(calls[0]._idle)
    left = [record.reason for record in records if record.verdict != "certified"]
    assert len(left) == bool(reason) and all(reason in each for each in left)
    assert workers and not any(worker.alive for worker in workers)


@pytest.mark.parametrize("limit", [{"timeout": 1e-9}, {"budget": 1e-9}])
@pytest.mark.parametrize("way", WAYS[1:], ids=str)
def test_out_of_time_is_unknown(verify, limit, way):
    record = verify(*case("wide", 0, 0.3, 0.002)[:2], 0.3, **limit, **way)
    assert (record.verdict, record.reason) == ("unknown", "timeout")


@pytest.mark.parametrize(("binaries", "entries"), [(1, programs.MAX_ENTRIES), (5000, 1)])
def test_a_problem_past_the_size_limits_is_unknown(verify, monkeypatch, binaries, entries):
    monkeypatch.setattr(programs, "MAX_ENTRIES", entries)
    record = verify(*case("wide", 0, 0.3, 0.002)[:2], 0.3, BARE.with_knobs(most_binaries=binaries), search="milp")
    assert record.verdict == "unknown"
    assert "for the solver" in record.reason


def test_a_mode_that_eval_switches_on_is_restored_too():
    class KeepsDropout(torch.nn.Sequential):
        def eval(self):
            super().eval()[0].train()
            return self

    model = KeepsDropout(torch.nn.Dropout().eval())
    with eval_mode(model):
        assert [model.training, model[0].training] == [False, True]
    assert [model.training, model[0].training] == [True, False]
