"""What a sweep found."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxcnn.core.layer import Layer
from jaxcnn.core.printing import format_settings
from jaxcnn.core.settings import require_int
from jaxcnn.core.shapes import PyTree
from jaxcnn.io.paths import PathLike
from jaxcnn.sweeps import tabulating
from jaxcnn.sweeps.configuration import Configuration
from jaxcnn.sweeps.opening import open_folder
from jaxcnn.sweeps.ranking import Ranking
from jaxcnn.sweeps.space import setting_names
from jaxcnn.tables import format_table
from jaxcnn.training import checks, scoring
from jaxcnn.training.batches import open_inputs
from jaxcnn.training.objective import SIGMOID_LOSSES, SOFTMAX_LOSSES, bare
from jaxcnn.training.pixel_range import check_pixel_range
from jaxcnn.training.run import DivergenceError, Run
from jaxcnn.training.step import Trainer


class Sweep:
    """The outcome of `sweep`. Printing it shows the ranking, with a row for each configuration.

    A configuration is the trials that differ only in `seed` and `fold`.

    Attributes:
        trials: A `Run` for each entry of the search space, in its order. Equal entries share one.
        monitor: The score that ranks them.
        dropped: The trials that halving stopped.
    """

    def __init__(
        self,
        trials: list[Run],
        ranking: Ranking,
        trainers: Mapping[Run, Trainer],
        notes: Sequence[str] = (),
    ) -> None:
        self.trials, self.monitor, self.dropped = trials, ranking.monitor, ranking.dropped
        self._ranking, self._trainers, self._notes = ranking, trainers, notes

    @classmethod
    def open(
        cls, folder: PathLike, *, monitor: str | None = None, maximize: bool | None = None
    ) -> "Sweep":
        """The sweep that last ran with `checkpoint=folder`, to rank and plot. Nothing is written.

        Every file is checked, but a trial's weights are loaded only when they are asked for. A
        trial with epochs still to go is `"interrupted"`. There are no models, which only `build`
        can make, and settings that are not plain data come back as text.

        Args:
            folder: The sweep's `checkpoint`.
            monitor: The score to rank by; by default the sweep's own.
            maximize: Whether more of it is better, where the files do not say.
        """
        trials, ranking, notes = open_folder(folder, monitor, maximize)
        return cls(trials, ranking, {}, notes)

    @property
    def ranking(self) -> list[Run]:
        """The trials by their configuration's mean, and then by their own score, best first.

        Configurations that halving stopped follow, then those with a trial that diverged, and then
        the diverged trials.
        """
        return [trial.run for trial in self._ranking.trials()]

    @property
    def configurations(self) -> list[Configuration]:
        """Each configuration with its trials, best first."""
        return [
            Configuration(
                trials=[trial.run for trial in repeats],
                scored=[trial.run for trial in repeats if self._ranking.is_sound(trial)],
                is_dropped=repeats[0].run in self.dropped,
            )
            for repeats in self._ranking.configurations()
        ]

    @property
    def best(self) -> Run:
        """The best trial of the configuration with the best mean. It never diverged."""
        return self._top(1)[0]

    def model(self, trial: Run | None = None) -> Layer:
        """The model that `trial`, or the best, was trained as."""
        if trial is not None and trial not in self.trials:
            raise ValueError(f"Expected one of this sweep's trials, but got {trial!r:.80}.")
        if not self._trainers:
            raise ValueError(
                "A sweep that was opened from its folder has no models. Make one from trial.config "
                "as build did, and use it with trial.params and trial.state."
            )
        return self._trainers[trial or self.best].model

    def labels(self, name: str) -> dict[Run, str]:
        """Each trial's value of a setting, as short text that differs where the values do."""
        having = [trial for trial in self.trials if name in trial.config]
        texts = format_settings([trial.config[name] for trial in having])
        return dict(zip(having, texts, strict=True))

    def records(self) -> list[dict[str, Any]]:
        """One flat dict for each trial, all with the same keys, for pandas or `csv.DictWriter`."""
        return tabulating.trial_records(self.trials)

    def over_seeds(self) -> list[dict[str, Any]]:
        """One dict for each configuration, best first, all with the same keys.

        It has the settings, one by one and as `config`; the monitor's `mean` and `std`; each
        score's, such as `val_loss_mean` and `val_loss_std`; and how many `seeds`, `folds` and
        `trials` there are. The deviation is the sample's, so it is NaN for one trial. Trials that
        diverged are left out of both, are counted in `diverged`, and put their configuration last.
        """
        return tabulating.configuration_records(self.configurations, self.trials, self.monitor.name)

    def predict(self, x: Any, top: int = 1, *, batch_size: int = 128) -> PyTree:
        """The outputs of an ensemble of the `top` trials.

        For a cross-entropy their probabilities are averaged, and given as logits. Otherwise their
        outputs are averaged.
        """
        trials = self._top(require_int("top", top))
        batches, forwards = open_inputs(x, batch_size), []
        for trial in trials:
            model = self.model(trial)
            checks.check_layout(model, batches.example[0])
            check_pixel_range(model, batches)
            forwards.append(scoring.Forward(model, trial.params, trial.state))

        def bind_all(x: PyTree) -> scoring.Call:
            calls = [forward.bind(x) for forward in forwards]
            return lambda: [call() for call in calls]

        outputs = scoring.collect_outputs(batches.batches(), bind_all)
        loss = bare(self._trainers[trials[0]].objective.loss)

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
        names = setting_names(trial.config for trial in self.trials)
        labels = {name: self.labels(name) for name in names}
        return tabulating.ranking_table(self.configurations, labels, self.monitor.name, most)

    def __repr__(self) -> str:
        lines = [format_table(*self.table(), left=0)]
        statuses = [trial.status for trial in dict.fromkeys(self.trials)]
        if set(statuses) == {"diverged"}:
            lines.append("All trials diverged.")
        if unfinished := statuses.count("interrupted"):
            lines.append(
                f"The sweep is unfinished: {unfinished} of {len(statuses)} trials have more to do."
            )
        return "\n".join([*lines, *self._notes])

    def _top(self, count: int) -> list[Run]:
        sound = [trial.run for trial in self._ranking.trials() if self._ranking.is_sound(trial)]
        if sound:
            return sound[:count]
        statuses = {trial.status for trial in self.trials}
        if "interrupted" in statuses:
            raise ValueError("The sweep was interrupted before any trial had a score.")
        if statuses != {"diverged"}:
            raise DivergenceError(
                f"No trial has a finite {self.monitor.name} and loss, so there is no best."
            )
        raise DivergenceError(f"All {len(self.trials)} trials diverged. Try lower learning rates.")
