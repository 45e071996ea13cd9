import csv
import json
import os
import random
import subprocess
import sys
from contextlib import nullcontext
from pathlib import Path

import fsspec
import numpy as np
import psutil
import pytest
import pytorch_lightning as pl
import torch
from pytorch_lightning.callbacks import EarlyStopping, ModelCheckpoint
from pytorch_lightning.loggers import CSVLogger
from torch import nn
from torch.utils.data import DataLoader, IterableDataset, SubsetRandomSampler, TensorDataset

from certlight import (
    Box,
    ExactCertification,
    InputError,
    LipschitzCertification,
    PropertyCertification,
    Record,
    Smoothing,
    SmoothingCertification,
    Verifier,
)

pytestmark = pytest.mark.filterwarnings("ignore::pytorch_lightning.utilities.warnings.PossibleUserWarning")

# One pixel decides: the class is 1 above 0.5. Sorted by class, and each image's distance is known.
LEVELS = torch.tensor([0.0, 0.05, 0.1, 0.45, 0.47, 0.53, 0.55, 0.9, 0.95, 1.0])
X, Y = LEVELS.view(-1, 1, 1, 1).repeat(1, 1, 2, 2), (LEVELS > 0.5).long()
EXACT, SMOOTH = "val/exact/certified_acc", "val/smoothing/certified_acc_0.1"


class Threshold(pl.LightningModule):
    def __init__(self, middle=None, lr=0.0):
        super().__init__()
        self.net = nn.Sequential(nn.Flatten(), nn.Linear(4, 1), middle or nn.ReLU(), nn.Dropout(), nn.Linear(1, 2))
        self.net[1].weight.data, self.net[1].bias.data = torch.eye(1, 4), torch.ones(1)
        self.net[4].weight.data, self.net[4].bias.data = torch.tensor([[0.0], [1.0]]), torch.tensor([1.5, 0.0])
        self.lr, self.steps = lr, 0

    def forward(self, x):
        return self.net(x)

    def training_step(self, batch, _):
        self.steps += 1
        return nn.functional.cross_entropy(self(batch[0]), batch[1]) * (1 + random.random() + np.random.rand())

    def validation_step(self, batch, batch_idx, dataloader_idx=0):
        pass

    def test_step(self, batch, _):
        pass

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), self.lr)


def loader(x=X, y=Y, **options):
    return DataLoader(TensorDataset(x, y), batch_size=4, **options)


def exact(**options):
    return ExactCertification(0.1, **options)


def smoothing(**options):
    return SmoothingCertification(0.1, n=300, **options)


def trainer(root, *callbacks, **options):
    defaults = {
        "max_epochs": 1,
        "accelerator": "cpu",
        "logger": False,
        "enable_progress_bar": False,
        "enable_model_summary": False,
        "enable_checkpointing": any(isinstance(c, ModelCheckpoint) for c in callbacks),
    }
    return pl.Trainer(default_root_dir=root, callbacks=list(callbacks), **defaults | options)


def records(root, method, epoch=0):
    path = Path(root, "certificates", f"epoch_{epoch:03d}", f"{method}.jsonl")
    return [Record.from_row(json.loads(line)) for line in path.read_text().splitlines()]


def assert_true_metrics(metrics):
    for name in (EXACT, "val/exact/upper_acc", SMOOTH):
        assert float(metrics[name]) == pytest.approx(0.6)  # six images lie 0.4 or more from the boundary
    assert metrics["val/exact/unstable_relus"] == 0
    assert metrics["val/smoothing/predict_acc"] >= 0.6
    assert float(metrics["val/smoothing/predict_acc"] + metrics["val/smoothing/abstain"]) == pytest.approx(1)


@pytest.mark.parametrize("precision", ["32-true", "bf16-mixed", "bf16-true", "64-true"])
def test_fit_and_validate_log_the_true_values_and_keep_records(tmp_path, precision):
    model = Threshold()
    run = trainer(tmp_path, exact(), smoothing(), precision=precision, logger=CSVLogger(tmp_path), max_epochs=2)
    run.fit(model, loader(), loader())
    assert_true_metrics(run.callback_metrics)
    assert set(run.progress_bar_metrics) == {EXACT, SMOOTH}
    for method in ("exact", "smoothing", "predict"):
        assert [[r.index for r in records(run.log_dir, method, epoch)] for epoch in (0, 1)] == [list(range(10))] * 2
    about = json.loads(Path(run.log_dir, "certificates", "smoothing.json").read_text())
    assert (about["norm"], about["settings"]["n"], about["max_radius"]) == ("2", 300, pytest.approx(0.2, abs=1e-3))
    assert_true_metrics(run.validate(model, loader(), verbose=False)[0])
    # Under inference mode too, the attack found the counterexamples.
    assert [r.verdict for r in records(run.log_dir, "exact", 2)[3:7]] == ["falsified"] * 4


@pytest.mark.parametrize(("options", "share"), [({}, 0.4), ({"arithmetic": "real"}, 0.6)])
def test_the_arithmetic_decides_samples_that_rounding_blurs(tmp_path, options, share):
    model, eps = Threshold(), 0.3999  # two images lie 0.4 from the boundary
    model.net[4].bias.data += 4096  # whose last bit is worth 5e-4
    run = trainer(tmp_path, ExactCertification(eps, **options), LipschitzCertification(eps, **options))
    (metrics,) = run.validate(model, loader(), verbose=False)
    assert [metrics[EXACT], metrics["val/lipschitz/certified_acc"]] == pytest.approx([share, share])
    assert metrics["val/exact/upper_acc"] == pytest.approx(0.6)
    assert {record.arithmetic for record in records(tmp_path, "exact")} == {options.get("arithmetic", "float32")}


@pytest.mark.gpu
def test_on_a_gpu(tmp_path):
    run = trainer(tmp_path, exact(), smoothing(), accelerator="cuda", devices=1, precision="16-mixed")
    run.fit(Threshold(), loader(), loader())
    assert_true_metrics(run.callback_metrics)


@pytest.mark.parametrize(
    ("threat", "certified"),
    [
        ({"eps": 0.42, "norm": 1}, 0.4),
        ({"eps": 0.04, "norm": "2", "method": "crown"}, 0.8),
        ({"brightness": [0, 0.1]}, 0.8),  # only the two images just below the boundary cross it
        ({"contrast": [0.4, 1]}, 0.5),  # every bright one does
    ],
)
def test_other_threat_models(tmp_path, threat, certified):
    metrics = trainer(tmp_path, ExactCertification(**threat)).validate(Threshold(), loader(), verbose=False)[0]
    assert metrics[EXACT] == metrics["val/exact/upper_acc"] == pytest.approx(certified)


def test_the_lipschitz_callback_logs_true_distances(tmp_path):
    best = ModelCheckpoint(monitor="val/lipschitz/certified_acc", mode="max")
    run = trainer(tmp_path, best, LipschitzCertification(0.1), precision="bf16-mixed")
    run.fit(Threshold(), loader(), loader())
    assert float(best.best_model_score) == pytest.approx(0.6)
    distances = (LEVELS - 0.5).abs()
    assert float(run.callback_metrics["val/lipschitz/mean_radius"]) == pytest.approx(float(distances.mean()), abs=1e-4)
    assert [r.radius for r in records(tmp_path, "lipschitz")] == pytest.approx(distances.tolist(), abs=1e-4)


def test_training_is_the_same_with_and_without_callbacks(tmp_path):
    def weights(*callbacks):
        model = Threshold(nn.BatchNorm1d(1), lr=0.1)
        model.net[1].eval()
        pl.seed_everything(1, verbose=False)
        trainer(tmp_path, *callbacks, max_epochs=3).fit(model, loader(shuffle=True), loader(shuffle=True))
        assert [module.training for module in model.net] == [True, False, True, True, True]
        return model.state_dict(), torch.get_rng_state(), torch.backends.cudnn.allow_tf32 * 1

    torch.testing.assert_close(weights(exact(), smoothing(), LipschitzCertification(0.1)), weights(), rtol=0, atol=0)


def test_monitors_get_this_epochs_value_and_the_sanity_check_is_skipped(tmp_path):
    class Shifting(Threshold):
        def on_train_epoch_start(self):
            self.net[4].bias.data[0] = 1.5 if self.current_epoch == 1 else 9.0

        def on_train_start(self):
            assert not (tmp_path / "certificates").exists()

    best, stop = ModelCheckpoint(monitor=EXACT, mode="max"), EarlyStopping(SMOOTH, mode="max", patience=1)
    run = trainer(tmp_path, best, stop, exact(), smoothing(), max_epochs=9)
    run.fit(Shifting(), loader(), loader())
    saved = torch.load(best.best_model_path, weights_only=True)
    assert (saved["epoch"], float(best.best_model_score), stop.stopped_epoch) == (1, pytest.approx(0.6), 2)

    tracked = {s["certlight"]["method"]: s["certlight"] for s in saved["callbacks"].values() if "certlight" in s}
    assert json.loads(json.dumps(tracked)) == tracked
    assert tracked["exact"]["radii"] == tracked["smoothing"]["radii"] == [0.1]
    assert Verifier(**tracked["exact"]["settings"]).settings() == tracked["exact"]["settings"]
    # The noise that chose a checkpoint must not be the noise that certifies it.
    again = Smoothing(**tracked["smoothing"]["settings"])(Threshold(), X, Y)
    assert [r.radius for r in again] != [r.radius for r in records(tmp_path, "smoothing", 1)]


@pytest.mark.parametrize(
    ("watcher", "period", "options", "message"),
    [
        (ModelCheckpoint(monitor=SMOOTH), 2, {}, "every_n_epochs=2"),
        (ModelCheckpoint(monitor=SMOOTH, every_n_epochs=3), 2, {}, "stale"),
        (ModelCheckpoint(monitor=SMOOTH, every_n_train_steps=1), 1, {}, "stale"),
        (ModelCheckpoint(monitor=SMOOTH, save_on_train_epoch_end=True), 1, {"check_val_every_n_epoch": 2}, "stale"),
        (EarlyStopping(SMOOTH), 2, {}, "stale"),
        (EarlyStopping("val/smoothing/certified_acc_0.2"), 1, {}, f"choose from {SMOOTH}"),
    ],
)
def test_a_monitor_that_would_read_a_stale_value_is_refused(tmp_path, watcher, period, options, message):
    with pytest.raises(InputError, match=message):
        trainer(tmp_path, watcher, smoothing(every_n_epochs=period), **options).fit(Threshold(), loader(), loader())


@pytest.mark.parametrize(("saves", "validates"), [(2, 1), (1, 2)])
def test_matching_periods_skip_epochs(tmp_path, saves, validates):
    watcher = ModelCheckpoint(monitor=SMOOTH, every_n_epochs=saves)
    run = trainer(tmp_path, watcher, smoothing(every_n_epochs=2), max_epochs=4, check_val_every_n_epoch=validates)
    run.fit(Threshold(), loader(), loader())
    assert sorted(path.name for path in (tmp_path / "certificates").glob("epoch*")) == ["epoch_001", "epoch_003"]


def test_a_run_that_ends_before_the_first_certification_is_reported(tmp_path):
    with pytest.warns(UserWarning, match="will certify nothing, since every_n_epochs is 2 and max_epochs is 1"):
        trainer(tmp_path, smoothing(every_n_epochs=2)).fit(Threshold(), loader(), loader())


class NoForward(Threshold):
    forward = pl.LightningModule.forward


@pytest.mark.filterwarnings("ignore:You defined a `validation_step`")
@pytest.mark.parametrize(
    ("model", "callback", "validation", "options", "message"),
    [
        (Threshold(nn.Softshrink()), exact, loader(), {"check_val_every_n_epoch": 5}, r"net\.2.*Softshrink"),
        (Threshold(), exact, None, {}, "validation"),
        (Threshold(), smoothing, loader(), {"limit_val_batches": 0}, "validation"),
        (Threshold(), smoothing, loader(X[:0], Y[:0]), {}, "empty"),
        (Threshold(), smoothing, loader(X * 2 - 1), {}, r"\[-1, 1\]"),
        (Threshold(), smoothing, loader(y=torch.eye(2)[Y]), {}, "one integer from 0"),
        (Threshold(), smoothing, loader(y=Y + 1), {}, "2 outputs"),
        (Threshold(), exact, loader(y=Y + 1), {}, "2 outputs"),
        (Threshold(), smoothing, DataLoader(X), {}, r"\(images, labels\)"),
        (NoForward(), smoothing, loader(), {}, "forward"),
        (NoForward(), exact, loader(), {}, "forward"),
    ],
)
def test_refusals_come_before_the_first_step(tmp_path, model, callback, validation, options, message):
    with pytest.raises(InputError, match=message):
        trainer(tmp_path, callback(), **options).fit(model, loader(), validation)
    assert model.steps == 0


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: SmoothingCertification(0.25, radii=[0.25, 0.5], n=100), "use n = 301 or more"),
        (lambda: SmoothingCertification(0.25, predict_n=10), "use n = 11 or more"),
        (lambda: smoothing(samples=0), "samples"),
        (lambda: smoothing(radii=[-1]), "radii"),
        (lambda: ExactCertification(), "eps"),
        (lambda: exact(brightness=[0, 0.1]), "without eps"),
        (lambda: LipschitzCertification(-1), "eps"),
        (lambda: exact(budget=3600), "budget"),
        (lambda: ExactCertification(-0.1), "eps|ε"),
    ],
)
def test_bad_settings(build, message):
    with pytest.raises(InputError, match=message):
        build()


class Stream(IterableDataset):
    def __iter__(self):
        return ({"image": x, "label": y} for x, y in zip(X, Y, strict=True))


@pytest.mark.parametrize(
    ("validation", "allowed"),
    [
        (loader(shuffle=True), range(10)),
        (loader(sampler=SubsetRandomSampler([1, 2, 3, 7, 8, 9])), [1, 2, 3, 7, 8, 9]),
        (DataLoader(Stream(), batch_size=3), range(10)),
        ([loader((X * 255).byte()), loader(X * 0)], range(10)),
    ],
)
def test_the_subset_is_random_seeded_and_from_the_validation_split(tmp_path, validation, allowed):
    def subset(seed):
        trainer(tmp_path, smoothing(samples=4, seed=seed)).validate(Threshold(), validation, verbose=False)
        found = records(tmp_path, "smoothing")
        assert all(r.index in allowed and r.label == Y[r.index] and r.verdict != "misclassified" for r in found)
        return [r.index for r in found]

    first = subset(0)
    assert len(set(first)) == 4
    assert first == subset(0) != subset(1)
    assert first != list(allowed)[:4]


def test_batch_hooks_apply_as_in_validation(tmp_path):
    class Inverted(pl.LightningDataModule):
        def train_dataloader(self):
            return loader()

        def val_dataloader(self):
            return loader(1 - X)

        def on_after_batch_transfer(self, batch, dataloader_idx):
            return (1 - batch[0], batch[1]) if self.trainer.validating else batch

    run = trainer(tmp_path, exact(), smoothing(sequential=True), num_sanity_val_steps=0)
    run.fit(Threshold(), Inverted())
    assert_true_metrics(run.callback_metrics)
    assert records(tmp_path, "smoothing")[0].draws < 200


@pytest.mark.filterwarnings("ignore:Be aware that when using `ckpt_path`")
def test_a_resumed_run_keeps_its_subset_and_its_earlier_records(tmp_path):
    last = ModelCheckpoint(tmp_path, "last")
    trainer(tmp_path, last, smoothing(samples=4)).fit(Threshold(), loader(), loader())
    resumed = trainer(tmp_path, smoothing(samples=4), max_epochs=2)
    resumed.fit(Threshold(), loader(), loader(), ckpt_path=last.best_model_path)
    before, after = ([(r.index, r.radius) for r in records(tmp_path, "smoothing", epoch)] for epoch in (0, 1))
    assert before == after


def test_the_test_split_is_never_certified(tmp_path):
    assert trainer(tmp_path, exact(), smoothing()).test(Threshold(), loader(), verbose=False) == [{}]
    assert not (tmp_path / "certificates").exists()


def test_what_the_budget_leaves_open_lies_between_the_metrics(tmp_path):
    metrics = trainer(tmp_path, exact(budget=1e-9)).validate(Threshold(), loader(), verbose=False)[0]
    unknown = sum(r.verdict == "unknown" for r in records(tmp_path, "exact"))
    assert unknown >= 4
    assert metrics["val/exact/upper_acc"] - metrics[EXACT] == pytest.approx(unknown / 10)


def test_the_pool_lives_across_epochs_and_ends_on_an_error(tmp_path):
    class Failing(Threshold):
        def on_train_epoch_end(self):
            alive.append(set(psutil.Process().children()) - others)
            if self.current_epoch == 1:
                raise ZeroDivisionError

    alive = []
    others = set(psutil.Process().children())
    torch.manual_seed(0)
    model = Failing()
    model.net = nn.Sequential(nn.Flatten(), nn.Linear(4, 20), nn.ReLU(), nn.Linear(20, 20), nn.ReLU(), nn.Linear(20, 2))
    run = trainer(tmp_path, ExactCertification(0.5, attack=False, search="milp", workers=1), max_epochs=3)
    with pytest.raises(ZeroDivisionError):
        run.fit(model, loader(), loader())
    assert alive[0] and alive[0] == alive[1]
    assert not any(worker.is_running() for worker in alive[0])


def test_ddp_certifies_each_sample_once_and_agrees_across_ranks(tmp_path):
    env = os.environ | {"PYTHONPATH": str(Path(__file__).parents[2])}
    subprocess.run([sys.executable, __file__], cwd=tmp_path, env=env, check=True, timeout=300)
    ranks = [json.loads((tmp_path / f"rank{rank}.json").read_text()) for rank in (0, 1)]
    assert ranks[0] == ranks[1]
    assert ranks[0][SMOOTH] == pytest.approx(3 / 5)  # padding would count a sample twice
    assert len(records(tmp_path, "exact")) == 1  # one rank had nothing to do
    states = torch.load(tmp_path / "last.ckpt", weights_only=True)["callbacks"]
    assert set(states[exact(name="all").state_key]["memory"]) == {3, 4}  # each rank has falsified one
    drifting = json.loads((tmp_path / "drifting1.json").read_text())
    assert (drifting[EXACT], drifting["val/property/certified"], drifting["shift"]) == pytest.approx((0.6, 1, 1))
    alone = tmp_path / "alone"
    trainer(alone, smoothing()).validate(Threshold(), loader(X[:5], Y[:5]), verbose=False)
    assert [(r.index, r.radius) for r in records(tmp_path, "smoothing")] == [
        (r.index, r.radius) for r in records(alone, "smoothing")
    ]


class Drifting(Threshold):
    """As with batch norm under manual optimisation, DDP leaves each rank a buffer of its own."""

    def __init__(self):
        super().__init__()
        self.shift = nn.Buffer(torch.zeros(()))

    def forward(self, x):
        return self.net(x + self.shift)

    def validation_step(self, batch, batch_idx):
        self.shift.fill_(self.global_rank)

    def on_train_batch_end(self, *_):
        self.shift.fill_(self.global_rank)


def ranks_with_buffers_of_their_own():
    """Returns the metrics, and this rank's buffer afterwards."""
    dark = Box(torch.zeros(1, 1, 2, 2), torch.full((1, 1, 2, 2), 0.4))
    stays_dark = PropertyCertification(lambda model: lambda x: model(x).argmax(1) == 0, dark, cells=2)
    ddp = trainer(Path("drifting"), exact(), stays_dark, strategy="ddp", devices=2)
    ddp.fit(model := Drifting(), loader(), loader())
    return {name: float(value) for name, value in ddp.callback_metrics.items()} | {"shift": float(model.shift)}


if __name__ == "__main__":
    ddp = trainer(Path.cwd(), exact(samples=1), exact(name="all"), smoothing(), strategy="ddp", devices=2)
    ddp.fit(Threshold(), loader(), loader(X[:5], Y[:5]))
    ddp.save_checkpoint("last.ckpt")
    logged = {name: float(value) for name, value in ddp.callback_metrics.items()}
    Path(f"rank{ddp.global_rank}.json").write_text(json.dumps(logged))
    Path(f"drifting{ddp.global_rank}.json").write_text(json.dumps(ranks_with_buffers_of_their_own()))


class TwoOptimizers(Threshold):
    def __init__(self):
        super().__init__()
        self.automatic_optimization = False

    def training_step(self, batch, batch_idx):
        self.manual_backward(super().training_step(batch, batch_idx))
        for optimizer in self.optimizers():
            optimizer.step()

    def configure_optimizers(self):
        return [torch.optim.SGD(self.net[layer].parameters(), 0.0) for layer in (1, 4)]


@pytest.mark.parametrize(
    ("module", "options"),
    [(TwoOptimizers, {}), (Threshold, {"accumulate_grad_batches": 3, "val_check_interval": 1})],
)
def test_the_backgrounds_final_figures_are_logged_at_the_step_of_the_first(tmp_path, module, options):
    logger = CSVLogger(tmp_path)
    callback = ExactCertification(0.001, background=True)
    trainer(tmp_path, callback, logger=logger, max_epochs=2, **options).fit(module(), loader(), loader())
    rows = list(csv.DictReader(Path(logger.log_dir, "metrics.csv").read_text().splitlines()))
    first = [(row["epoch"], row["step"]) for row in rows if row["val/exact/seconds"]]
    final = [(row["epoch"], row["step"]) for row in rows if not row["val/exact/seconds"]]
    assert first and final == first


def test_a_run_folder_may_be_a_url(tmp_path):
    root = f"memory://{tmp_path.name}"
    trainer(root, exact()).validate(Threshold(), loader(), verbose=False)
    with fsspec.open(f"{root}/certificates/epoch_000/exact.jsonl", "r") as file:
        assert [json.loads(line)["index"] for line in file] == list(range(len(X)))


def test_records_are_never_written_through_a_link(tmp_path):
    own = tmp_path / "own"
    own.mkdir()
    (tmp_path / "certificates").symlink_to(own)
    with pytest.raises(InputError, match="link"):
        trainer(tmp_path, exact()).validate(Threshold(), loader(), verbose=False)
    assert not list(own.iterdir())


def test_an_eps_over_1_is_judged_by_the_data_modules_range(tmp_path):
    data = pl.LightningDataModule.from_datasets(val_dataset=TensorDataset(X, Y), batch_size=4)
    with pytest.raises(InputError, match="from 0 to 1"):
        trainer(tmp_path, ExactCertification(2)).validate(Threshold(), data, verbose=False)
    data.certlight_domain = {"range": None, "eps_scale": 0.21}
    (metrics,) = trainer(tmp_path, ExactCertification(2)).validate(Threshold(), data, verbose=False)
    assert metrics[EXACT] == pytest.approx(((LEVELS - 0.5).abs() > 0.42).float().mean())


class Preparing(Threshold):
    def __init__(self, in_forward, in_step):
        super().__init__()
        self.in_forward, self.in_step = in_forward, in_step

    def forward(self, x):
        return self.net(self.in_forward(x))

    def validation_step(self, batch):
        self.net(x := self.in_forward(self.in_step(batch[0])))
        self.net(x + torch.randn_like(x))  # as for a robust accuracy


STEPS = {
    "nothing": lambda x: x,
    "divides": lambda x: x.float() / 255,
    "widens": lambda x: x.float(),
    "normalises": lambda x: (x - 0.45) / 0.27,
    "normalises under noise": lambda x: (x + 0.01 * torch.randn_like(x) - 0.45) / 0.27,
    "adds noise": lambda x: x + 0.25 * torch.randn_like(x),
}


@pytest.mark.parametrize(
    ("is_uint8", "in_forward", "in_step", "options", "is_refused"),
    [
        (True, "divides", "nothing", {}, True),
        (False, "nothing", "normalises", {}, True),
        (False, "nothing", "normalises", {"mean": 0.45, "std": 0.27}, True),
        (True, "nothing", "widens", {}, True),
        (False, "nothing", "normalises under noise", {}, True),
        (True, "divides", "nothing", {"std": 1 / 255}, False),
        (True, "nothing", "divides", {}, False),
        (False, "nothing", "adds noise", {}, False),
        (False, "nothing", "nothing", {}, False),
    ],
)
def test_a_step_that_scales_otherwise_than_the_callback_is_refused(
    tmp_path, is_uint8, in_forward, in_step, options, is_refused
):
    model = Preparing(STEPS[in_forward], STEPS[in_step])
    data = loader((X * 255).round().byte() if is_uint8 else X)
    run = trainer(tmp_path, exact(**options), smoothing(**options))
    with pytest.raises(InputError, match="divided by 255") if is_refused else nullcontext():
        assert run.validate(model, data, verbose=False)[0][EXACT] == pytest.approx(0.6)
    assert not torch.overrides.has_torch_function([X])  # nothing is still watching


def test_each_callbacks_way_of_feeding_is_compared(tmp_path):
    run = trainer(tmp_path, exact(std=1 / 255), smoothing())
    with pytest.raises(InputError, match="another scale"):
        run.validate(Preparing(STEPS["nothing"], STEPS["widens"]), loader((X * 255).round().byte()))


def test_a_lazy_layer_and_a_mean_for_uint8_are_named(tmp_path):
    with pytest.raises(InputError, match="lazy layer"):
        trainer(tmp_path, exact()).fit(Threshold(nn.LazyLinear(1)), loader(), loader())
    with pytest.raises(InputError, match="gives uint8"):
        trainer(tmp_path, exact(mean=0.5, std=0.5)).validate(Threshold(), loader((X * 255).byte()))
