"""The progress bar of `fit`, and the live table of `sweep`."""

import math
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Protocol

from rich.console import Console, Group
from rich.live import Live
from rich.progress import BarColumn, TextColumn, TimeRemainingColumn
from rich.progress import Progress as RichProgress
from rich.text import Text

from jaxcnn.tables import make_table
from jaxcnn.training.calls import OnSteps
from jaxcnn.training.run import Run

_ROWS = 10
_SECONDS_BETWEEN_TABLES = 0.5


class Progress(Protocol):
    """What the loop reports to."""

    def epoch(self, runs: list[Run], steps: int | None) -> AbstractContextManager[OnSteps]:
        """Entered while `runs` train for an epoch of `steps`."""


def open_console(verbose: bool | None, leads: bool) -> Console:
    """A console that treats all text as text. By default it is quiet except on a screen."""
    console = Console(markup=False, highlight=False, emoji=False)
    on_screen = console.is_terminal or console.is_jupyter
    console.quiet = not (leads and (on_screen if verbose is None else verbose))
    return console


class Bar:
    """Shows the loss, the speed and the time left, and prints a line for each epoch."""

    def __init__(self, console: Console, epochs: int) -> None:
        self.console, self.epochs = console, epochs

    @contextmanager
    def epoch(self, runs: list[Run], steps: int | None) -> Iterator[OnSteps]:
        (run,) = runs
        label = f"epoch {run.epochs + 1}/{self.epochs}"
        self.progress = RichProgress(
            TextColumn(label),
            BarColumn(bar_width=24),
            TextColumn("{task.description}"),
            TimeRemainingColumn(compact=True),
            TextColumn("left"),
            console=self.console,
            transient=True,
            auto_refresh=False,
            disable=self.console.quiet or not (self.console.is_terminal or self.console.is_jupyter),
        )
        # The total runs to the end of the last epoch, so that the time left is the whole run's.
        total = None if steps is None else steps * self.epochs
        self.task = self.progress.add_task(
            "starting", total=total, completed=(steps or 0) * run.epochs
        )
        began = self.last = time.perf_counter()
        with self.progress:
            yield self._advance
        if run.status != "diverged":
            scores = "  ".join(f"{name} {values[-1]:.4f}" for name, values in run.history.items())
            self.console.print(
                f"{label}  {scores}  {time.perf_counter() - began:.1f} s", soft_wrap=True
            )

    def _advance(self, steps: int, samples: int, loss: float) -> None:
        seconds, self.last = time.perf_counter() - self.last, time.perf_counter()
        text = f"loss {loss:.4f}  {samples / seconds:,.0f} images/s"
        self.progress.update(self.task, advance=steps, description=text, refresh=True)


class LiveTable:
    """Shows the top of a table while it is entered, and redraws it after epochs."""

    def __init__(
        self,
        console: Console,
        table: Callable[[int], tuple[list[str], list[list[str]]]],
        runs: list[Run],
    ) -> None:
        self.console, self.table = console, table
        self.numbers = {run: number for number, run in enumerate(runs, start=1)}
        self.trials, self.drawn = len(runs), -math.inf
        self.live = Live(
            console=console,
            auto_refresh=False,
            redirect_stdout=not console.quiet,
            redirect_stderr=not console.quiet,
        )

    def __enter__(self) -> "LiveTable":
        self.live.start()
        self._draw("compiling")
        return self

    def __exit__(self, *error: object) -> None:
        self._draw("")
        self.live.stop()

    @contextmanager
    def epoch(self, runs: list[Run], steps: int | None) -> Iterator[OnSteps]:
        yield lambda steps, samples, loss: None
        if time.perf_counter() - self.drawn > _SECONDS_BETWEEN_TABLES:
            self._draw(f"trial {self.numbers[runs[-1]]}/{self.trials}, epoch {runs[-1].epochs}")

    def _draw(self, caption: str) -> None:
        if not self.console.quiet:
            table = make_table(*self.table(_ROWS), left=0)
            self.live.update(Group(table, Text(caption)), refresh=True)
            self.drawn = time.perf_counter()
