"""Which score judges a run, and when it has stopped improving."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

from jaxcnn.training.run import History, Run


@dataclass(frozen=True)
class Monitor:
    """The entry of the history that judges a run."""

    name: str
    maximize: bool

    @classmethod
    def of(
        cls, name: str, maximize: bool | None, known: list[str], directions: Mapping[str, bool]
    ) -> "Monitor":
        """`directions` says whether more is better, for the scores that know."""
        if name not in known:
            raise ValueError(f"monitor must be one of {known}, but got {name!r}.")
        if maximize is None:
            maximize = directions.get(name.removeprefix("val_"))
        if maximize is None:
            if not name.endswith(("loss", "error", "accuracy")):
                raise ValueError(f"Say whether more {name} is better: maximize=True or False.")
            maximize = name.endswith("accuracy")
        return cls(name, bool(maximize))

    def cost(self, value: float) -> float:
        """`value` such that less is better, and NaN is worst."""
        if not math.isfinite(value):
            return math.inf
        return -value if self.maximize else value


@dataclass(frozen=True)
class EarlyStopping:
    """Keep the best epoch, and stop after `patience` more that do not beat it."""

    patience: int
    monitor: Monitor

    def improves(self, history: History, best_epoch: int) -> bool:
        """Whether the last epoch of `history` beats `best_epoch`. Any beats one with no score."""
        values = history[self.monitor.name]
        best = self.monitor.cost(values[best_epoch - 1])
        return best == math.inf or self.monitor.cost(values[-1]) < best

    def best_epoch(self, history: History, among: int) -> int:
        """The best of the first `among` epochs, or the last if none has a score."""
        costs = [self.monitor.cost(value) for value in history[self.monitor.name][:among]]
        return len(costs) if min(costs) == math.inf else costs.index(min(costs)) + 1

    def is_due(self, run: Run) -> bool:
        return run.best is not None and run.epochs - run.best.epoch >= self.patience


def main_loss(names: list[str]) -> str:
    """The loss that shows progress best, of the scores with these names."""
    return "val_loss" if "val_loss" in names else "loss"
