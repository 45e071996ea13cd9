"""What people see at 80 columns."""

import re
from itertools import count

import pytest

from certlight.train import gauge
from certlight.train.cli.main import TRAINER_COMMANDS


@pytest.fixture
def terminal(monkeypatch):
    """Gives each state of each bar, as a terminal would show it."""
    monkeypatch.setenv("COLUMNS", "80")
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("TERM", "xterm")
    screens = []

    def show(bar, name, value):
        vars(bar)[name] = value
        if "_logs" in vars(bar) and name in ("done", "waiting"):
            lines = bar._console.render_lines(bar, pad=False)
            screens.append("\n".join("".join(part.text for part in line) for line in lines))

    monkeypatch.setattr(gauge.Gauge, "__setattr__", show)
    return screens


def test_fit_shows_a_whole_bar_and_what_it_certifies(cli, linear, terminal):
    small = ["--data", linear.data, "--model.network", "certlight.MLP", "--data.shift", 0, "--trainer.max_epochs", 1]
    error = cli("fit", *small, "--trainer.accelerator", "cpu").err
    assert all(len(re.findall("[━╸╺]", screen)) == 20 and "…" not in screen for screen in terminal)
    notes = [screen.partition("\n")[2] for screen in terminal]
    assert {"certifying 4 samples: exact", "certifying 4 samples: smoothing"} <= set(notes)
    assert re.search(r"Epoch 0: acc=\S+%, exact=\S+%, smoothing@0.25=\S+%, smoothing@0.5=\S+%\n", error)


@pytest.mark.parametrize("command", TRAINER_COMMANDS)
def test_help_is_one_screen_and_leads_to_the_rest(cli, command):
    lines = cli(command, "--help").out.splitlines()
    assert len(lines) <= 24 and max(map(len, lines)) <= 80 and "--help_all" in lines[-1]


def test_the_whole_help(cli):
    assert "--trainer.gradient_clip_val" in cli("fit", "--help_all").out


def test_the_time_left_follows_the_later_pace(monkeypatch):
    now = 0
    monkeypatch.setattr(gauge.time, "monotonic", lambda: now)
    bar = gauge.Gauge("exact", 1000, logs=False)
    for now in range(1, 21):  # 900 easy samples, and then one a second
        bar.update(900 + now)
    assert bar.seconds_left() == pytest.approx(80)
    assert list(map(gauge.duration, (80, 600, 1e5, 1e9))) == ["80 s", "10 min", "28 h", "32 years"]


def test_endless_smoothing_says_so_before_any_sample_is_done(cli, linear, monkeypatch):
    clock, update = count(), gauge.Gauge.update

    def until_logged(bar, *arguments):
        update(bar, *arguments)
        if bar._logged > bar._began:
            raise KeyboardInterrupt

    monkeypatch.setattr(gauge, "time", type("Clock", (), {"monotonic": lambda: next(clock)}))
    monkeypatch.setattr(gauge.Gauge, "update", until_logged)
    error = cli(*linear.command, "--sigma", 0.1, "--n", 10**12, status=130).err
    assert re.search(r"smoothing: 0/40 in \d+ s, about [\d,]+ (years|days) left", error)
