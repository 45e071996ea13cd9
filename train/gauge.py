"""A progress bar on standard error that fits 80 columns, and estimates the time that is left. Imports no torch."""

import time
from bisect import bisect_right
from typing import Self

from rich.console import Console, Group
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

LOG_EVERY = 10  # seconds between lines of progress, where no terminal shows a bar
_UNITS = {"years": 365.25 * 86400, "days": 86400, "h": 3600, "min": 60}


def duration(seconds: float) -> str:
    """In the largest unit of which there are at least two."""
    unit = next((unit for unit, size in _UNITS.items() if seconds >= 2 * size), "s")
    return f"{seconds / _UNITS.get(unit, 1):,.0f} {unit}"


class Gauge:
    """It shows while it is entered, and leaves nothing behind.

    Attributes:
        note: A second line, such as a tally.
        waiting: Set while other work runs, of unknown length. The bar then pulses.
    """

    def __init__(self, caption: str, total: int | None, done: int = 0, *, logs: bool = True) -> None:
        self.caption, self.total, self.done, self.note, self.waiting = caption, total, done, "", False
        self._console = Console(stderr=True, markup=False, highlight=False, emoji=False)
        self._live = Live(self, console=self._console, transient=True, redirect_stdout=False)
        self._began = self._logged = time.monotonic()
        self._history = [(self._began, float(done))]
        self._work, self._logs = float(done), logs and not self._console.is_terminal

    def __enter__(self) -> Self:
        if self._console.is_terminal:
            self._live.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._live.stop()

    def update(self, done: int, work: float = 0.0) -> None:
        """`work` also counts the parts of items that are not done yet."""
        now, self.done, self._work = time.monotonic(), done, max(self._work, done, work)
        if now > self._history[-1][0] + 0.5:
            self._history.append((now, self._work))
        if self._logs and now > self._logged + LOG_EVERY:
            self._logged = now
            line = f"{self.caption}: {self._counts()}" + f" ({self.note})" * bool(self.note)
            self._console.print(line, soft_wrap=True)

    def seconds_left(self) -> float | None:
        """At the pace of the later half of the time so far, since easy samples end first."""
        now = time.monotonic()
        middle = bisect_right(self._history, (self._began + now) / 2, key=lambda entry: entry[0]) - 1
        then, before = self._history[middle]
        if self._work == before:
            then, before = self._history[0]
        if self.total is None or self._work == before or now < self._began + 1:
            return None
        return max(0, self.total - self._work) * (now - then) / (self._work - before)

    def _counts(self) -> str:
        counts = f"{self.done}/{self.total or '?'} in {duration(time.monotonic() - self._began)}"
        left = None if self.waiting else self.seconds_left()
        return counts if left is None else f"{counts}, about {duration(left)} left"

    def __rich__(self) -> Group:
        line = Table.grid(padding=(0, 1))
        bar = ProgressBar(self.total, self._work, width=20, pulse=self.waiting)
        line.add_row(Text(self.caption), bar, self._counts())
        return Group(line, *[Text(self.note)] * bool(self.note))
