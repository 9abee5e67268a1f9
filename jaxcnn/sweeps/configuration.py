"""A configuration's scores over its seeds and folds."""

import math
import statistics
from dataclasses import dataclass

from jaxcnn.sweeps.space import Config, hashable, seed_of, without_repeats
from jaxcnn.training.run import Run


@dataclass(frozen=True, eq=False)
class Configuration:
    """The trials of a sweep that differ only in `seed` and `fold`.

    Attributes:
        trials: All of them, best first.
        scored: Those that have begun, and have not diverged. Means are taken over these.
        is_dropped: Whether halving stopped them.
    """

    trials: list[Run]
    scored: list[Run]
    is_dropped: bool

    @property
    def config(self) -> Config:
        """The settings that the trials share."""
        return without_repeats(self.trials[0].config)

    @property
    def seeds(self) -> int:
        return len({seed_of(trial.config) for trial in self.trials})

    @property
    def folds(self) -> int:
        return len({hashable(trial.config.get("fold")) for trial in self.trials})

    @property
    def failed(self) -> list[Run]:
        """The trials that diverged, or whose monitor is not a finite number."""
        scored = set(self.scored)
        begun = [trial for trial in self.trials if trial.epochs or trial.status == "diverged"]
        return [trial for trial in begun if trial not in scored]

    @property
    def is_cut_short(self) -> bool:
        """Whether halving or an interruption stopped it."""
        return self.is_dropped or any(trial.status == "interrupted" for trial in self.trials)

    def mean(self, score: str) -> float:
        values = self._values(score)
        return statistics.fmean(values) if values else math.nan

    def std(self, score: str) -> float:
        """The sample's standard deviation, which is NaN for one trial."""
        values = self._values(score)
        return statistics.stdev(values) if len(values) > 1 else math.nan

    def _values(self, score: str) -> list[float]:
        """None at all if a trial lacks the score, since a mean over the rest would mislead."""
        values = [trial.scores.get(score, math.nan) for trial in self.scored]
        return values if all(map(math.isfinite, values)) else []
