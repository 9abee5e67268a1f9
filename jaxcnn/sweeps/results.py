"""What a sweep found."""

import math
import statistics
from collections.abc import Iterable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxcnn.core.layer import Layer
from jaxcnn.core.printing import format_settings
from jaxcnn.core.settings import require_int
from jaxcnn.core.shapes import PyTree
from jaxcnn.sweeps.ranking import Ranking
from jaxcnn.sweeps.space import without_seed
from jaxcnn.tables import format_table
from jaxcnn.training import checks, scoring
from jaxcnn.training.batches import open_inputs
from jaxcnn.training.objective import SIGMOID_LOSSES, SOFTMAX_LOSSES, bare
from jaxcnn.training.pixel_range import check_pixel_range
from jaxcnn.training.run import DivergenceError, Run
from jaxcnn.training.trial import Trial


class Sweep:
    """The outcome of `sweep`. Printing it shows the ranking.

    Attributes:
        trials: A `Run` for each entry of the search space, in its order. Equal entries share one.
        monitor: The score that ranks them.
        dropped: The trials that halving stopped.
    """

    def __init__(self, entries: list[Trial], ranking: Ranking) -> None:
        self.trials = [trial.run for trial in entries]
        self.monitor, self.dropped = ranking.monitor, ranking.dropped
        self._ranking = ranking
        self._models = {trial.run: trial.trainer.model for trial in entries}

    @property
    def ranking(self) -> list[Run]:
        """The trials by their configuration's mean, and then by their own score, best first.

        Configurations that halving stopped follow, then those with a seed that diverged, and then
        the diverged trials.
        """
        return [trial.run for trial in self._ranking.trials()]

    @property
    def best(self) -> Run:
        """The best seed of the configuration with the best mean. It never diverged."""
        return self._top(1)[0].run

    def model(self, trial: Run | None = None) -> Layer:
        """The model that `trial`, or the best, was trained as."""
        if trial is not None and trial not in self._models:
            raise ValueError(f"Expected one of this sweep's trials, but got {trial!r:.80}.")
        return self._models[trial or self.best]

    def labels(self, name: str) -> dict[Run, str]:
        """Each trial's value of a setting, as short text that differs where the values do."""
        having = [trial for trial in self.trials if name in trial.config]
        texts = format_settings([trial.config[name] for trial in having])
        return dict(zip(having, texts, strict=True))

    def records(self) -> list[dict[str, Any]]:
        """One flat dict for each trial, all with the same keys, for pandas or `csv.DictWriter`."""
        settings, scores = self._settings(), _keys(trial.history for trial in self.trials)
        taken = {"trial", "status", "epochs", *scores}
        return [
            {
                "trial": number,
                **{f"config_{k}" if k in taken else k: trial.config.get(k) for k in settings},
                "status": trial.status,
                "epochs": trial.epochs,
                **{name: _final(trial, name) for name in scores},
            }
            for number, trial in enumerate(self.trials)
        ]

    def over_seeds(self) -> list[dict[str, Any]]:
        """For each `config`, best first: the monitor's `mean` and `std` over its `seeds`.

        The standard deviation is the sample's, so it is NaN for one seed. Seeds that diverged are
        counted in `diverged`, and put their configuration last.
        """
        rows = []
        for seeds in self._ranking.configurations():
            sound = [trial.run for trial in seeds if self._ranking.is_sound(trial)]
            values = [run.scores[self.monitor.name] for run in sound]
            unstarted = [t for t in seeds if not t.run.epochs and t.run.status != "diverged"]
            rows.append(
                {
                    "config": without_seed(seeds[0].run.config),
                    "mean": statistics.fmean(values) if values else math.nan,
                    "std": statistics.stdev(values) if len(values) > 1 else math.nan,
                    "seeds": len(seeds),
                    "diverged": len(seeds) - len(sound) - len(unstarted),
                }
            )
        return rows

    def predict(self, x: Any, top: int = 1, *, batch_size: int = 128) -> PyTree:
        """The outputs of an ensemble of the `top` trials.

        For a cross-entropy their probabilities are averaged, and given as logits. Otherwise their
        outputs are averaged.
        """
        trials = self._top(require_int("top", top))
        batches, forwards = open_inputs(x, batch_size), []
        for trial in trials:
            checks.check_layout(trial.trainer.model, batches.example[0])
            check_pixel_range(trial.trainer.model, batches)
            forwards.append(scoring.Forward(trial.trainer.model, trial.run.params, trial.run.state))
        outputs = scoring.collect_outputs(batches, lambda x: [forward(x) for forward in forwards])
        loss = bare(trials[0].trainer.objective.loss)

        def combine(*members: np.ndarray) -> np.ndarray:
            stacked = jnp.stack(members).astype(jnp.float32)
            if len(members) > 1 and loss in SOFTMAX_LOSSES:
                return np.asarray(
                    jax.nn.logsumexp(jax.nn.log_softmax(stacked), 0) - math.log(len(members))
                )
            if len(members) > 1 and loss in SIGMOID_LOSSES:
                yes, no = (jax.nn.logsumexp(jax.nn.log_sigmoid(s * stacked), 0) for s in (1, -1))
                return np.asarray(yes - no)
            return np.asarray(stacked.mean(0))

        return jax.tree.map(combine, *outputs)

    def table(self, most: int | None = None) -> tuple[list[str], list[list[str]]]:
        """The header and the rows of the ranking, as text."""
        settings = {name: self.labels(name) for name in self._settings()}
        scores = list(dict.fromkeys([self.monitor.name, "loss"]))
        rows = [
            [
                str(rank),
                *(labels.get(trial, "") for labels in settings.values()),
                *(f"{_final(trial, name):.4f}" if trial.epochs else "" for name in scores),
                str(trial.epochs),
                trial.status,
            ]
            for rank, trial in enumerate(self.ranking[:most], start=1)
        ]
        return ["rank", *settings, *scores, "epochs", "status"], rows

    def __repr__(self) -> str:
        lost = all(trial.status == "diverged" for trial in self.trials)
        return format_table(*self.table(), left=0) + ("\nAll trials diverged." if lost else "")

    def _top(self, count: int) -> list[Trial]:
        sound = list(filter(self._ranking.is_sound, self._ranking.trials()))
        if not sound and any(trial.status == "interrupted" for trial in self.trials):
            raise ValueError("The sweep was interrupted before any trial had a score.")
        if not sound:
            raise DivergenceError(
                f"All {len(self.trials)} trials diverged. Try lower learning rates."
            )
        return sound[:count]

    def _settings(self) -> list[str]:
        return _keys(trial.config for trial in self.trials)


def _final(trial: Run, name: str) -> float:
    return math.nan if trial.status == "diverged" else trial.scores.get(name, math.nan)


def _keys(dicts: Iterable[dict[str, Any]]) -> list[str]:
    return list(dict.fromkeys(name for entries in dicts for name in entries))
