"""The progress bar of `fit`, and the live table of `sweep`."""

import math
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.console import Console, Group
from rich.live import Live
from rich.progress import BarColumn, Progress, TextColumn, TimeRemainingColumn
from rich.text import Text

from jaxcnn.tables import make_table
from jaxcnn.training.run import Run

_ROWS = 10
_SECONDS_BETWEEN_TABLES = 0.5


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
    def epoch(self, run: Run, steps: int | None) -> Iterator["Bar"]:
        """Show the bar while `run` trains for an epoch of `steps`."""
        label = f"epoch {run.epochs + 1}/{self.epochs}"
        self.progress = Progress(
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
            yield self
        if run.status != "diverged":
            scores = "  ".join(f"{name} {values[-1]:.4f}" for name, values in run.history.items())
            self.console.print(
                f"{label}  {scores}  {time.perf_counter() - began:.1f} s", soft_wrap=True
            )

    def advance(self, steps: int, samples: int, loss: float) -> None:
        seconds, self.last = time.perf_counter() - self.last, time.perf_counter()
        text = f"loss {loss:.4f}  {samples / seconds:,.0f} images/s"
        self.progress.update(self.task, advance=steps, description=text, refresh=True)


@contextmanager
def live_table(
    console: Console, table: Callable[[int], tuple[list[str], list[list[str]]]]
) -> Iterator[Callable[[str], None]]:
    """Show the top of `table`. The function that this yields redraws it, under a caption."""
    drawn = -math.inf

    def show(caption: str) -> None:
        nonlocal drawn
        if not console.quiet and time.perf_counter() - drawn > _SECONDS_BETWEEN_TABLES:
            live.update(Group(make_table(*table(_ROWS), left=0), Text(caption)), refresh=True)
            drawn = time.perf_counter()

    with Live(
        console=console,
        auto_refresh=False,
        redirect_stdout=not console.quiet,
        redirect_stderr=not console.quiet,
    ) as live:
        show("compiling")
        yield show
        drawn = -math.inf
        show("")
