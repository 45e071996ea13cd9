"""A compiled step is one graph for a whole ramp, with nothing that waits for the device, and is the eager step."""

from copy import deepcopy

import pytest
import pytorch_lightning as pl
import torch
from pytorch_lightning.callbacks import LambdaCallback
from torch.utils.data import DataLoader, TensorDataset

import certlight
from certlight import CNN, MLP, Classifier, InputError

pytestmark = pytest.mark.filterwarnings("ignore::pytorch_lightning.utilities.warnings.PossibleUserWarning")
RAMP = (0.5, 2)
MOVES = [0.2, {"any": True, "least": 0, "most": 1, "whole": True}]


@pytest.fixture
def graphs(monkeypatch):
    """What torch would hand to inductor. They run as they are, and so draw the eager step's random numbers."""
    seen, compile = [], torch.compile

    def backend(graph, inputs):
        seen.append(graph)
        return graph

    monkeypatch.setattr(
        torch, "compile", lambda function, mode, **options: compile(function, backend=backend, **options)
    )
    return seen


def fit(network, terms, shape, compile):
    """The loss of each step. The last batch of an epoch is smaller."""
    torch.manual_seed(0)
    data = TensorDataset(torch.rand(14, *shape).round(), torch.arange(14) % 3)
    objective, *others = deepcopy(terms)
    model = Classifier(
        deepcopy(network), objective, others, lambda weights: torch.optim.SGD(weights, 0.01), None, compile
    )
    losses = []
    watch = LambdaCallback(on_before_backward=lambda _, __, loss: losses.append(loss.detach()))
    quiet = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False)
    pl.Trainer(accelerator="cpu", max_epochs=3, callbacks=[watch], **quiet).fit(model, DataLoader(data, 4))
    return torch.stack(losses), model.network.state_dict()


def images():
    network = CNN([2], [3], [2], [4], batch_norm=True, shape=[1, 4, 4], classes=3, mean=[0.5])
    terms = [certlight.MTLIBP(0.1, 0.3, RAMP, steps=2), certlight.CrownIBP(0.05, RAMP, warmup=0), certlight.L1(1e-3)]
    return network, terms, [1, 4, 4], 1


def table():
    network = MLP([4], shape=[2], classes=3, categories=[0, 2])
    terms = [certlight.SABR(alpha=0.3, ramp=RAMP, warmup=0, change=MOVES), certlight.ReluStability(0.1, 0.1, RAMP)]
    return network, terms, [2], 1


def pruned():
    """Pruning changes the network once, and runs outside the graph."""
    terms = [
        certlight.SmoothAdv(0.2, 0.1, RAMP, steps=1),
        certlight.IBP(0.1, RAMP, warmup=0),
        certlight.ReluPruning(1, 0.6),
    ]
    return MLP([4], shape=[2], classes=3), terms, [2], 2


@pytest.mark.parametrize("case", [images, table, pruned])
def test_the_step_compiles_whole_and_once_and_trains_as_the_eager_one(case, graphs, monkeypatch):
    # An eager step skips the attack at a radius of 0, so random starts would fall out of step.
    monkeypatch.setattr(torch, "rand_like", lambda x, **_: torch.full_like(x, 0.3))
    torch.manual_seed(0)
    network, terms, shape, compilations = case()
    eager = fit(network, terms, shape, False)
    assert not graphs
    torch.testing.assert_close(fit(network, terms, shape, True), eager, rtol=1e-4, atol=1e-5)
    assert len(graphs) == compilations
    # A number that is read from a tensor, or a size that depends on values, would show as a symbol.
    values = [node.meta.get("example_value") for graph in graphs for node in graph.graph.nodes]
    sizes = [size for value in values if isinstance(value, torch.Tensor) for size in value.shape]
    assert sizes and not any(isinstance(each, torch.SymInt | torch.SymFloat | torch.SymBool) for each in values + sizes)


class Branching(certlight.Standard):
    def loss(self, step):
        return super().loss(step) * (2 if step.epoch > 1 else 1)


def test_a_term_that_branches_on_the_epoch_is_refused_unless_it_stays_outside(graphs):
    network, term = MLP([], shape=[2], classes=3), Branching()
    with pytest.raises(InputError, match=r"cannot be compiled .* compiles = False"):
        fit(network, [term], [2], True)
    term.compiles = False
    terms = [certlight.Standard(), term]
    torch.testing.assert_close(fit(network, terms, [2], True), fit(network, terms, [2], False))


def test_an_unknown_mode_is_refused():
    with pytest.raises(InputError, match="reduce-overhead"):
        Classifier(MLP(), compile="fast")
