"""The one order of a sweep's configurations and trials, which halving and the results share."""

import math
import statistics
from typing import Any

from jaxcnn.core.geometry import ceil_div
from jaxcnn.sweeps.space import hashable, partition, seed_of, without_seed
from jaxcnn.training.digests import stable_text
from jaxcnn.training.run import Run
from jaxcnn.training.stopping import Monitor
from jaxcnn.training.trial import Trial

#: The trials that differ only in their seed.
Configuration = list[Trial]

_LOSSES = Monitor("val_loss", False), Monitor("loss", False)


class Ranking:
    """Orders by the monitor, then by the losses, then by the settings: never by position."""

    def __init__(self, trials: list[Trial], monitor: Monitor) -> None:
        self.monitor = monitor
        #: The runs that halving stopped.
        self.dropped: set[Run] = set()
        self._configurations = partition(trials, lambda t: hashable(without_seed(t.run.config)))
        self._contenders = self._configurations
        self._names = {
            seeds[0]: stable_text(without_seed(seeds[0].run.config))
            for seeds in self._configurations
        }

    def configurations(self) -> list[Configuration]:
        """The configurations, best first, each with its best seed first."""

        def seed_order(trial: Trial) -> Any:
            return self._costs(trial, None) or (math.inf,), seed_of(trial.run.config)

        ordered = sorted(self._configurations, key=lambda seeds: self._order(seeds, None))
        return [sorted(seeds, key=seed_order) for seeds in ordered]

    def trials(self) -> list[Trial]:
        """The seeds of each configuration in turn. Those that have no score come last."""
        ordered = [trial for seeds in self.configurations() for trial in seeds]
        return sorted(ordered, key=lambda trial: not self.is_sound(trial))

    def is_sound(self, trial: Trial) -> bool:
        return self._costs(trial, None) is not None

    def halve(self, epoch: int, factor: int) -> list[Run]:
        """The runs that go no further than `epoch`. It reads only histories, so a resume agrees."""
        reached = [s for s in self._contenders if any(trial.run.epochs >= epoch for trial in s)]
        reached.sort(key=lambda seeds: self._order(seeds, epoch))
        kept = ceil_div(len(reached), factor)
        self._contenders = reached[:kept]
        # One that a smaller sweep trained to its end keeps the rank of its final score.
        unfinished = [s for s in reached[kept:] if any(t.run.status == "running" for t in s)]
        runs = [trial.run for seeds in unfinished for trial in seeds]
        self.dropped.update(runs)
        return runs

    def _order(self, seeds: Configuration, epoch: int | None) -> Any:
        """What sorts a configuration, as things stand or as they stood after `epoch`."""
        begun = [trial for trial in seeds if trial.run.epochs or trial.run.status == "diverged"]
        costs = [cost for trial in begun if (cost := self._costs(trial, epoch))]
        # fsum makes a mean independent of the seeds' order.
        means = [statistics.fmean(column) for column in zip(*costs, strict=True)]
        failures = 1 - len(costs) / len(begun) if begun else 1
        is_dropped = seeds[0].run in self.dropped
        stage = -max(trial.run.epochs for trial in seeds) if is_dropped else -math.inf
        return failures, stage, means, self._names[seeds[0]]

    def _costs(self, trial: Trial, epoch: int | None) -> tuple[float, ...] | None:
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


def halving_rungs(factor: int, epochs: int) -> list[int]:
    """The powers of `factor` below `epochs`."""
    rungs, rung = [], 1
    while rung < epochs:
        rungs.append(rung)
        rung *= factor
    return rungs
