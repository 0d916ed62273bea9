"""Showing a run as it goes, on stderr: a bar in a terminal, and a line now and then in a log."""

import sys
import time
from contextlib import AbstractContextManager

from rich.console import Console
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

from np_cli.cli.output import printable, say
from np_cli.report.tables import show_seconds
from np_cli.runner.tasks import Done

_LINE_SECONDS = 10


class ProgressDisplay(AbstractContextManager["ProgressDisplay"]):
    def __init__(self) -> None:
        self._live: Live | None = None
        self._console = Console(stderr=True)
        self._label = ""
        self._done = self._total = self._first_done = 0
        self._began = self._updated = self._said = 0.0

    def __exit__(self, *error: object) -> None:
        self._clear()

    def progressed(self, task: str, activity: str, done: int, total: int) -> None:
        now, label = time.monotonic(), printable(f"{task}: {activity}")
        is_new_task = not self._label.startswith(f"{task}: ")
        if label != self._label or done < self._done:
            self._label, self._began, self._first_done = label, now, done
        self._done, self._total, self._updated = done, total, now
        if not sys.stderr.isatty():
            if is_new_task or now - self._said >= _LINE_SECONDS:
                say(f"{label} {self._figures()}" if total else label)
                self._said = now
        elif self._live is None:
            self._live = Live(console=self._console, get_renderable=self._bar, transient=True, redirect_stdout=False)
            self._live.start()

    def finished(self, task: str, done: Done) -> None:
        self._clear()
        say(f"{task}: {done.ending}")

    def noted(self, message: str) -> None:
        say(f"Note: {message}")

    def _clear(self) -> None:
        if self._live:
            self._live.stop()
        self._live, self._label = None, ""

    def _bar(self) -> Table:
        row = Table.grid(padding=(0, 1))
        bar = ProgressBar(self._total or None, self._done, width=24)
        row.add_row(bar, Text(f"{self._label}  {self._figures()}", no_wrap=True, overflow="ellipsis"))
        return row

    def _figures(self) -> str:
        if not self._total:
            return show_seconds(time.monotonic() - self._began)
        count, advanced = f"{self._done}/{self._total}", self._done - self._first_done
        if not advanced:
            return count
        left = (self._total - self._done) * (self._updated - self._began) / advanced
        return f"{count}, about {show_seconds(left)} left"
