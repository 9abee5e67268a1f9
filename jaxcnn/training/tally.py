"""What the steps of one epoch measured, for each trial."""

import jax
import numpy as np

from jaxcnn.training.accumulation import Accumulators
from jaxcnn.training.run import StepLog
from jaxcnn.training.step import StepRecord
from jaxcnn.training.trial import Trial


class Tally:
    """The scores of an epoch's steps for each trial, and the step at which any diverged."""

    def __init__(self, trials: list[Trial], skips_bad_steps: bool) -> None:
        self.skips_bad_steps = skips_bad_steps
        #: Counted from 1 within the epoch; 0 for a trial that is sound.
        self.diverged_at = [0] * len(trials)
        self.batch_sizes: list[int] = []
        self.recent_loss = float("nan")
        self._scores: list[dict[str, np.ndarray]] = []
        self._logged: list[dict[str, np.ndarray]] = []
        self._accumulators = Accumulators([trial.trainer.objective.metrics for trial in trials])

    @property
    def steps(self) -> int:
        return len(self.batch_sizes)

    def has_unexplained(self, table: StepRecord, ended_finite: np.ndarray) -> bool:
        """Whether a trial left the floats in these steps, and no loss shows in which."""
        losses = np.asarray(table.scores["loss"])
        return any(not (ended_finite[i] or self._bad_losses(losses[i]).size) for i in self.sound)

    def add(self, table: StepRecord, finite: np.ndarray, batch_size: int) -> None:
        """Count some steps. `finite` says whether the state was still so after each.

        It and the arrays of `table` begin with an axis of trials and one of steps.
        """
        losses = np.asarray(table.scores["loss"])
        steps = losses.shape[1]
        for trial in self.sound:
            bad_steps = [*self._bad_losses(losses[trial]), *np.flatnonzero(~finite[trial])]
            if bad_steps:
                self.diverged_at[trial] = self.steps + int(bad_steps[0]) + 1
        # Copies, so that the whole table is not kept for a few of its rows.
        self._scores.append(jax.tree.map(np.array, table.scores))
        self._logged.append(jax.tree.map(np.array, table.logged))
        if table.statistics:
            self._accumulate(table.statistics, np.isfinite(losses))
        self.batch_sizes += [batch_size] * steps
        self.recent_loss = sum(losses[0].tolist()) / steps

    def scores(self) -> dict[str, np.ndarray]:
        """Each score over the samples of steps that were not skipped."""
        table = _joined(self._scores)
        counted = np.isfinite(table["loss"])
        samples = (counted * self.batch_sizes).sum(1)
        with np.errstate(invalid="ignore"):
            means = {
                name: (np.where(counted, values, 0) * self.batch_sizes).sum(1) / samples
                for name, values in table.items()
            }
        return means | self._accumulators.results(self.sound)

    @property
    def sound(self) -> list[int]:
        """The trials that have not diverged."""
        return [trial for trial, step in enumerate(self.diverged_at) if not step]

    def logs(self, steps_before: int, intervals: list[int | None]) -> list[StepLog]:
        """Each trial's values at the steps of the run that its interval divides."""
        table = {"loss": _joined(self._scores)["loss"]} | _joined(self._logged)
        logs: list[StepLog] = []
        for trial, every in enumerate(intervals):
            numbers = steps_before + 1 + np.arange(self.diverged_at[trial] or self.steps)
            rows = np.flatnonzero(numbers % every == 0) if every else np.arange(0)
            columns = {name: values[trial, rows].tolist() for name, values in table.items()}
            logs.append({"step": numbers[rows].tolist()} | columns if every else {})
        return logs

    def _bad_losses(self, losses: np.ndarray) -> np.ndarray:
        """The steps whose loss means that the trial has diverged."""
        return np.flatnonzero(~np.isfinite(losses) & (not self.skips_bad_steps))

    def _accumulate(self, statistics: dict[str, np.ndarray], counted: np.ndarray) -> None:
        # Step by step, so that the lengths of the calls cannot change a sum's rounding.
        for trial in self.sound:
            for step in np.flatnonzero(counted[trial]):
                own = jax.tree.map(lambda column, at=(trial, step): column[at], statistics)
                self._accumulators.add(trial, own)


def _joined(parts: list[dict[str, np.ndarray]]) -> dict[str, np.ndarray]:
    return jax.tree.map(lambda *columns: np.concatenate(columns, 1, dtype=float), *parts)
