"""What the exact callback remembers of earlier epochs saves work, and never changes a verdict."""

import pytest
import pytorch_lightning as pl
import torch
from pytorch_lightning.callbacks import ModelCheckpoint
from torch import nn

from certlight import ExactCertification
from tests.callbacks.test_callbacks import loader, records, trainer
from tests.certify.search.enumeration import case

pytestmark = pytest.mark.filterwarnings(
    "ignore::pytorch_lightning.utilities.warnings.PossibleUserWarning",
    "ignore:.*(returned `None`|exists and is not empty)",
)

EPS = 0.3
LABEL = torch.zeros(1, dtype=torch.long)


class Fixed(pl.LightningModule):
    def __init__(self, net):
        super().__init__()
        self.net = net

    def forward(self, x):
        return self.net(x)

    def training_step(self, batch, _):
        pass

    def validation_step(self, batch, _):
        pass

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.0)


def without_attack(eps=EPS, **options):
    return ExactCertification(eps, **{"attack": False, "search": "milp", "workers": 1} | options)


def validated(root, callback, net, x):
    trainer(root, callback).validate(Fixed(net), loader(x, LABEL.repeat(len(x))), verbose=False)
    return records(root, "exact")


def fitted(root, callback, net, x, epochs, ckpt_path=None):
    run = trainer(root, callback, ModelCheckpoint(root, "last", enable_version_counter=False), max_epochs=epochs)
    run.fit(Fixed(net), loader(x, LABEL), loader(x, LABEL), ckpt_path=ckpt_path, weights_only=True)
    return [records(root, "exact", epoch)[0] for epoch in range(epochs)]


@pytest.mark.parametrize("attack", [False, True])
def test_verdicts_are_true_while_the_weights_and_the_architecture_change(tmp_path, attack):
    callback = without_attack(attack=attack, search="auto" if attack else "milp")
    for kind in ("wide", "leaky", "grouped"):
        for margin in (-0.002, 0.002):  # so the second is tried where the first had its counterexample
            net, x, _ = case(kind, 0, EPS, margin)
            (record,) = validated(tmp_path, callback, net, x)
            assert record.verdict == ("certified" if margin > 0 else "falsified"), (kind, record)
            assert record.margin_lower <= margin + 1e-6 <= record.margin_upper + 2e-6


def test_a_counterexample_for_another_radius_or_sample_does_not_count(tmp_path):
    net, x, _ = case("wide", 0, EPS, 0.002)
    wider = without_attack(2 * EPS)
    assert validated(tmp_path, wider, net, x)[0].verdict == "falsified"
    callback = without_attack()
    callback.load_state_dict(wider.state_dict())
    assert validated(tmp_path, callback, net, x)[0].verdict == "certified"
    other_net, other_x, _ = case("leaky", 0, EPS, 0.002)
    callback.load_state_dict(wider.state_dict())
    assert validated(tmp_path, callback, other_net, other_x)[0].verdict == "certified"


def test_a_damaged_memory_is_harmless(tmp_path):
    half = torch.ones(18, dtype=torch.float16)
    entries = [half * torch.nan, half * torch.inf, half * -6e4, half[:5], half[0], half.long(), half.to_sparse(), "x"]
    net, x, _ = case("wide", 0, EPS, 0.002)
    callback = without_attack()
    for memory in (None, 3, [half], {"0": half}, dict(enumerate(entries))):
        callback.load_state_dict({"memory": memory})
    found = validated(tmp_path, callback, net, x.repeat(len(entries), 1))
    assert [record.verdict for record in found] == ["certified"] * len(entries)


def test_the_last_counterexample_is_tried_first_also_after_a_resume(tmp_path):
    net, x, _ = case("wide", 0, EPS, -0.002)
    fitted(tmp_path, without_attack(), net, x, 2)
    found = fitted(tmp_path, without_attack(), net, x, 3, tmp_path / "last.ckpt")
    assert [record.decided_by for record in found] == ["milp", "attack", "attack"]
    assert {record.verdict for record in found} == {"falsified"}

    saved = torch.load(tmp_path / "last.ckpt", weights_only=True)
    assert [state.pop("memory") for state in saved["callbacks"].values() if "memory" in state]
    torch.save(saved, tmp_path / "without.ckpt")
    assert fitted(tmp_path, without_attack(), net, x, 4, tmp_path / "without.ckpt")[3].decided_by == "milp"


def test_what_the_background_finds_is_remembered(tmp_path):
    net, x, _ = case("wide", 0, EPS, -0.002)
    callback = without_attack(background=True)
    assert fitted(tmp_path / "first", callback, net, x, 1)[0].decided_by == "milp"
    assert fitted(tmp_path / "second", callback, net, x, 1)[0].decided_by == "attack"


def test_a_checkpoint_keeps_at_most_a_megabyte_of_it(tmp_path):
    net = nn.Linear(2**16, 2).requires_grad_(False)
    net.weight.copy_(torch.tensor([[0.0], [2.0**-16]]))
    net.bias.copy_(torch.tensor([0.6, 0.0]))
    callback = ExactCertification(EPS)
    assert {r.verdict for r in validated(tmp_path, callback, net, torch.full((12, 2**16), 0.5))} == {"falsified"}
    torch.save(callback.state_dict(), tmp_path / "state.pt")
    assert 0.9 * 2**20 < (tmp_path / "state.pt").stat().st_size < 1.1 * 2**20
