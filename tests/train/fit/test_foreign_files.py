"""A checkpoint from elsewhere runs no code and writes nowhere of its own choice, unless it is trusted."""

from pathlib import Path

import pytest
import torch


class Payload:
    def __reduce__(self):
        return Path.touch, (Path("ran"),)


@pytest.fixture
def edited(trained, tmp_path):
    """Saves the trained run's checkpoint, with its settings changed, beside a module that tells when it is imported."""
    (tmp_path / "telltale.py").write_text("open('ran', 'w').close()\nclass Thing: ...\n")

    def save(change):
        saved = torch.load(trained / "checkpoints/last.ckpt")
        change(saved["certlight"]["config"])
        torch.save(saved, tmp_path / "foreign.ckpt")
        return "foreign.ckpt"

    return save


@pytest.mark.parametrize("command", ["fit", "test"])
@pytest.mark.parametrize("option", [["--trust=false"], ["--trust", "false"], ["--trust=0"], ["--trust="]], ids=str)
def test_only_a_yes_turns_trust_on(cli, edited, command, option):
    path = edited(lambda config: config.update(extra=Payload()))
    assert "--trust" in cli(command, "--ckpt_path", path, *option, status=2).err
    assert not Path("ran").exists()


NESTED = {"args": {"trainer.callbacks": "telltale.Thing"}, "trainer_defaults": {"telltale.Thing": 1}}
CHANGES = {
    "the command line's class": lambda c: c["model"]["network"].update(class_path="train.fit.CLI", init_args=NESTED),
    "the same by its new path": lambda c: c["model"].update(decay={"class_path": "certlight.train.cli.fit.CLI"}),
    "a class in a key": lambda c: c["trainer"].update({"callbacks.class_path": "telltale.Thing"}),
    "a bare class": lambda c: c["model"].update(objective="telltale.Thing"),
    "a class of ours that is not listed": lambda c: c["model"].update(objective={"class_path": "certlight.load"}),
    "a listed name in another module": lambda c: c["model"]["network"].update(class_path="telltale.MLP"),
    "a profiler": lambda c: c["trainer"].update(profiler={"class_path": "telltale.Thing"}),
}


@pytest.mark.parametrize("change", CHANGES)
def test_settings_build_only_listed_classes(cli, edited, change):
    path = edited(CHANGES[change])
    for command in ("fit", "test"):
        assert "--trust" in cli(command, "--ckpt_path", path, status=2).err
    assert not Path("ran").exists()


def test_its_root_folder_is_not_obeyed(cli, edited, tmp_path_factory):
    target = tmp_path_factory.mktemp("victim")
    path = edited(lambda config: config["trainer"].update(default_root_dir=str(target), max_epochs=5))
    cli("fit", "--ckpt_path", path)
    cli("test", "--ckpt_path", path)
    assert not list(target.iterdir()) and Path("runs/resumed/version_0/checkpoints/last.ckpt").exists()


@pytest.mark.parametrize(
    ("part", "kind", "key", "value"),
    [
        ("logger", "loggers.CSVLogger", "save_dir", "{target}"),
        ("callbacks", "callbacks.ModelCheckpoint", "dirpath", "{target}"),
        ("callbacks", "callbacks.ModelCheckpoint", "filename", "../../../../../{name}/file"),
    ],
)
def test_nor_is_any_other_folder(cli, edited, tmp_path_factory, part, kind, key, value):
    target = tmp_path_factory.mktemp("victim")
    arguments = {key: value.format(target=target, name=target.name)}
    path = edited(
        lambda c: c["trainer"].update({part: [{"class_path": f"pytorch_lightning.{kind}", "init_args": arguments}]})
    )
    assert "would have us write" in cli("fit", "--ckpt_path", path, status=2).err
    assert not list(target.iterdir())
