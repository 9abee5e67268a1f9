"""What a sweep found."""

import math
import statistics
from collections.abc import Hashable, Iterable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxcnn.core.layer import Layer
from jaxcnn.core.printing import format_setting
from jaxcnn.core.settings import require_int
from jaxcnn.core.shapes import PyTree
from jaxcnn.inference import compiled_forward, over_samples
from jaxcnn.sweeps.groups import Builder, hashable
from jaxcnn.tables import format_table
from jaxcnn.training.batches import open_inputs
from jaxcnn.training.objective import SIGMOID_LOSSES, SOFTMAX_LOSSES, bare
from jaxcnn.training.run import DivergenceError, Monitor, Run


class Sweep:
    """The outcome of `sweep`. Printing it shows the ranking.

    Attributes:
        trials: A `Run` for each entry of the search space, in its order.
        monitor: The score that ranks them.
    """

    def __init__(self, trials: list[Run], monitor: Monitor, builder: Builder) -> None:
        self.trials, self.monitor, self._builder = trials, monitor, builder
        #: The trials that halving stopped.
        self.dropped: set[Run] = set()

    @property
    def ranking(self) -> list[Run]:
        """The trials, best first. Those that halving stopped follow, and then the diverged."""

        def place(trial: Run) -> tuple[float, ...]:
            scores = trial.scores
            cost = self.monitor.cost(scores.get(self.monitor.name, math.nan))
            tie = Monitor("loss", False).cost(scores.get("val_loss", scores.get("loss", math.nan)))
            stage = -trial.epochs if trial in self.dropped else -math.inf
            return trial.status == "diverged", math.inf in (cost, tie), stage, cost, tie

        return sorted(self.trials, key=place)

    @property
    def best(self) -> Run:
        """The first of the ranking, which is never one that diverged."""
        return self._top(1)[0]

    def model(self, trial: Run | None = None) -> Layer:
        """The model of `trial`, or of the best."""
        return self._builder((trial or self.best).config)[0].model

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
        for trials in by_configuration(self.ranking):
            values = [v for t in trials if math.isfinite(v := _final(t, self.monitor.name))]
            row: dict[str, Any] = {
                "config": {
                    name: value for name, value in trials[0].config.items() if name != "seed"
                },
                "mean": statistics.fmean(values) if values else math.nan,
                "std": statistics.stdev(values) if len(values) > 1 else math.nan,
                "seeds": len(trials),
                "diverged": len(trials) - len(values),
            }
            stage = -trials[0].epochs if trials[0] in self.dropped else -math.inf
            rows.append(((row["diverged"] > 0, stage, self.monitor.cost(row["mean"])), row))
        return [row for _, row in sorted(rows, key=lambda entry: entry[0])]

    def predict(self, x: Any, top: int = 1, *, batch_size: int = 128) -> PyTree:
        """The outputs of an ensemble of the `top` trials.

        For a cross-entropy their probabilities are averaged, and given as logits. Otherwise their
        outputs are averaged.
        """
        trials = self._top(require_int("top", top))
        recipes = [self._builder(trial.config)[0] for trial in trials]
        feed = open_inputs(x, batch_size)
        forwards = [
            compiled_forward(recipe.model, trial.params, trial.state, feed)
            for recipe, trial in zip(recipes, trials, strict=True)
        ]
        outputs = over_samples(feed, lambda batch: [forward(batch[0]) for forward in forwards])
        loss = bare(recipes[0].objective.loss)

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
        settings = self._settings()
        scores = list(dict.fromkeys([self.monitor.name, "loss"]))
        rows = [
            [
                str(rank),
                *(format_setting(trial.config.get(name, "")) for name in settings),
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

    def _top(self, count: int) -> list[Run]:
        sound = [t for t in self.ranking if math.isfinite(_final(t, self.monitor.name))]
        if not sound:
            raise DivergenceError(
                f"All {len(self.trials)} trials diverged. Try lower learning rates."
            )
        return sound[:count]

    def _settings(self) -> list[str]:
        return _keys(trial.config for trial in self.trials)


def by_configuration(trials: Iterable[Run]) -> list[list[Run]]:
    """The trials in groups that differ only in their seed."""
    groups: dict[Hashable, list[Run]] = {}
    for trial in trials:
        settings = {name: trial.config[name] for name in sorted(trial.config) if name != "seed"}
        groups.setdefault(hashable(settings), []).append(trial)
    return list(groups.values())


def _final(trial: Run, name: str) -> float:
    return math.nan if trial.status == "diverged" else trial.scores.get(name, math.nan)


def _keys(dicts: Iterable[dict[str, Any]]) -> list[str]:
    return list(dict.fromkeys(name for entries in dicts for name in entries))
