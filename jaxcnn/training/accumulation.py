"""Scores that are not means over samples: measured batch by batch, and scored at the end."""

import inspect
import math
from collections.abc import Callable, Container
from dataclasses import dataclass
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np

from jaxcnn.core.printing import format_value
from jaxcnn.core.settings import require_flag
from jaxcnn.core.shapes import PyTree, describe


@dataclass(frozen=True)
class Metric:
    """A score of a whole data set, for `metrics=`. Calling it scores arrays that are in memory.

    Attributes:
        name: Its entry in the history.
        measure: `measure(outputs, targets, kept)` gives a tree of sums over one batch, in JAX.
            `kept` is false for the samples or pixels to skip, and is shaped like the outputs
            without their last axis.
        score: Gets those sums over all batches, as float64 NumPy arrays, and gives a number.
        maximize: Whether more is better.
        gather: `measure` gives a row for each sample instead, and `score` gets all the rows.

    Example:
        >>> def measure(outputs, targets, kept):
        ...     return ((outputs - targets)[..., 0] ** 2).sum(where=kept), kept.sum()
        >>> rmse = jc.metrics.Metric("rmse", measure, lambda s: (s[0] / s[1]) ** 0.5, False)
        >>> rmse(np.zeros((2, 1)), np.array([[1.0], [7.0]]))
        5.0
    """

    name: str
    measure: Callable[..., PyTree]
    score: Callable[[PyTree], Any]
    maximize: bool = True
    gather: bool = False

    _MEASURE_TAKES: ClassVar[tuple[str, ...]] = ("outputs", "targets", "kept")

    def __post_init__(self) -> None:
        if not (isinstance(self.name, str) and callable(self.measure) and callable(self.score)):
            given = format_value((self.name, self.measure, self.score))
            raise TypeError(f"A Metric takes a name and two functions, but got {given:.120}.")
        try:
            inspect.signature(self.measure).bind(*self._MEASURE_TAKES)
        except TypeError:
            takes = ", ".join(self._MEASURE_TAKES)
            raise TypeError(f"The measure of {self.name!r} must take ({takes}).") from None
        require_flag("maximize", self.maximize)
        require_flag("gather", self.gather)

    def __call__(self, outputs: PyTree, targets: PyTree) -> float:
        outputs, targets = jax.tree.map(jnp.asarray, (outputs, targets))
        kept = spread_over_pixels(jnp.ones(len(jax.tree.leaves(outputs)[0]), bool), outputs)
        return self.score_of_batch(self.measure(outputs, targets, kept))

    def score_of_batch(self, statistics: PyTree) -> float:
        """The score of what `measure` gave for one batch."""
        accumulator = Accumulator(self)
        accumulator.add(statistics)
        return accumulator.result()

    def score_in_program(self, statistics: PyTree) -> jax.Array:
        """`score_of_batch` for traced statistics."""
        return jax.pure_callback(
            lambda own: np.float32(self.score_of_batch(own)),
            jax.ShapeDtypeStruct((), jnp.float32),
            statistics,
            vmap_method="sequential",
        )


class Accumulator:
    """A metric's statistics so far, on the host. float64 counts exactly up to 2**53."""

    def __init__(self, metric: Metric) -> None:
        self.metric = metric
        self._parts: list[PyTree] = []

    def add(self, statistics: PyTree) -> None:
        if self.metric.gather:
            self._parts.append(jax.tree.map(np.array, statistics))
        else:
            wide = jax.tree.map(lambda leaf: np.array(leaf, np.float64), statistics)
            self._parts = [jax.tree.map(np.add, *self._parts, wide) if self._parts else wide]

    def result(self) -> float:
        if not self._parts:
            return math.nan
        whole = self._parts[0]
        if self.metric.gather:
            whole = jax.tree.map(lambda *rows: np.concatenate(rows), *self._parts)
        with np.errstate(invalid="ignore", divide="ignore"):
            score = self.metric.score(whole)
        if np.shape(score) != () or score is None:
            raise ValueError(
                f"The score of {self.metric.name} must be one number, but is {describe(score)}."
            )
        return float(score)


class Accumulators:
    """An accumulator for each metric of each trial. Trials' metrics have the same names."""

    def __init__(self, trials: list[dict[str, Metric]]) -> None:
        self._of_name = {name: [Accumulator(own[name]) for own in trials] for name in trials[0]}

    def add(self, trial: int, statistics: dict[str, PyTree]) -> None:
        for name, of_trial in self._of_name.items():
            of_trial[trial].add(statistics[name])

    def results(self, sound: Container[int] | None = None) -> dict[str, np.ndarray]:
        """Each metric's score for each trial; NaN for those that are not among the `sound`."""

        def result(trial: int, accumulator: Accumulator) -> float:
            return accumulator.result() if sound is None or trial in sound else math.nan

        return {
            name: np.array([result(trial, own) for trial, own in enumerate(of_trial)])
            for name, of_trial in self._of_name.items()
        }


def spread_over_pixels(kept: jax.Array, outputs: PyTree) -> jax.Array:
    """`kept`, with a value for each pixel of `outputs` if it has only one for each sample."""
    shape: tuple[int, ...] = getattr(outputs, "shape", ())[:-1]
    if shape[: kept.ndim] != kept.shape:
        return kept
    return jnp.broadcast_to(jnp.expand_dims(kept, range(kept.ndim, len(shape))), shape)
