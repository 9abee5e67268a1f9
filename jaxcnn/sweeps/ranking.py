"""The one order of a sweep's configurations and trials, which halving and the results share."""

import math
import statistics
from collections.abc import Sequence
from typing import Any, Protocol

from jaxcnn.core.geometry import ceil_div
from jaxcnn.sweeps.space import hashable, partition, seed_of, without_repeats
from jaxcnn.training.digests import stable_text
from jaxcnn.training.run import Run
from jaxcnn.training.stopping import EarlyStopping, Monitor

_LOSSES = Monitor("val_loss", False), Monitor("loss", False)


class Ranked(Protocol):
    """What ranking needs of a trial, whether it is being trained or was read from a folder."""

    run: Run
    score_names: list[str]
    stopping: EarlyStopping | None


#: The trials of one configuration, which differ only in their seed and fold.
Repeats = list[Ranked]


class Ranking:
    """Orders by the monitor, then by the losses, then by the settings: never by position."""

    def __init__(self, trials: Sequence[Ranked], monitor: Monitor) -> None:
        self.monitor = monitor
        #: The runs that halving stopped.
        self.dropped: set[Run] = set()
        self._configurations = partition(trials, lambda t: hashable(without_repeats(t.run.config)))
        self._contenders = self._configurations
        self._names = {
            repeats[0]: stable_text(without_repeats(repeats[0].run.config))
            for repeats in self._configurations
        }
        self._folds = {trial: stable_text(trial.run.config.get("fold")) for trial in trials}

    def configurations(self) -> list[Repeats]:
        """The configurations, best first, each with its best trial first."""

        def trial_order(trial: Ranked) -> Any:
            costs = self._costs(trial, None) or (math.inf,)
            return costs, seed_of(trial.run.config), self._folds[trial]

        ordered = sorted(self._configurations, key=lambda repeats: self._order(repeats, None))
        return [sorted(repeats, key=trial_order) for repeats in ordered]

    def trials(self) -> list[Ranked]:
        """The trials of each configuration in turn. Those that have no score come last."""
        ordered = [trial for repeats in self.configurations() for trial in repeats]
        return sorted(ordered, key=lambda trial: not self.is_sound(trial))

    def is_sound(self, trial: Ranked) -> bool:
        return self._costs(trial, None) is not None

    def halve(self, epoch: int, factor: int) -> list[Run]:
        """The runs that go no further than `epoch`. It reads only histories, so a resume agrees."""
        reached = [r for r in self._contenders if any(trial.run.epochs >= epoch for trial in r)]
        reached.sort(key=lambda repeats: self._order(repeats, epoch))
        kept = ceil_div(len(reached), factor)
        self._contenders = reached[:kept]
        # One that a smaller sweep trained to its end keeps the rank of its final score.
        unfinished = [r for r in reached[kept:] if any(t.run.status == "running" for t in r)]
        runs = [trial.run for repeats in unfinished for trial in repeats]
        self.dropped.update(runs)
        return runs

    def _order(self, repeats: Repeats, epoch: int | None) -> Any:
        """What sorts a configuration, as things stand or as they stood after `epoch`."""
        begun = [trial for trial in repeats if trial.run.epochs or trial.run.status == "diverged"]
        costs = [cost for trial in begun if (cost := self._costs(trial, epoch))]
        # fsum makes a mean independent of the trials' order.
        means = [statistics.fmean(column) for column in zip(*costs, strict=True)]
        failures = 1 - len(costs) / len(begun) if begun else 1
        is_dropped = repeats[0].run in self.dropped
        stage = -max(trial.run.epochs for trial in repeats) if is_dropped else -math.inf
        # A mean over only some of the folds cannot be compared with one over all.
        unfinished = statistics.fmean(trial.run.status == "interrupted" for trial in repeats)
        return failures, stage, unfinished, means, self._names[repeats[0]]

    def _costs(self, trial: Ranked, epoch: int | None) -> tuple[float, ...] | None:
        """The monitor and then the losses, such that less is better; `None` if it has failed."""
        run = trial.run
        is_past = epoch is not None and run.epochs >= epoch
        if not run.epochs or (run.status == "diverged" and not is_past):
            return None
        if epoch is None:
            judged = run.epoch
        elif trial.stopping:
            judged = trial.stopping.best_epoch(run.history, epoch)
        else:
            judged = min(epoch, run.epochs)
        costs = tuple(
            one.cost(run.history[one.name][judged - 1]) if one.name in trial.score_names else 0
            for one in (self.monitor, *_LOSSES)
        )
        return None if math.inf in costs else costs


def default_monitor(score_names: list[str]) -> str:
    return next(name for name in ("val_accuracy", "val_loss", "loss") if name in score_names)


def shared_scores(trials: Sequence[Ranked]) -> list[str]:
    """The names of the scores that every trial has."""
    return [n for n in trials[0].score_names if all(n in trial.score_names for trial in trials)]


def halving_rungs(factor: int, epochs: int) -> list[int]:
    """The powers of `factor` below `epochs`."""
    rungs, rung = [], 1
    while rung < epochs:
        rungs.append(rung)
        rung *= factor
    return rungs
