"""A loss with its metrics, and the rule that each gives one value per sample."""

import dataclasses
import functools
import inspect
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

from jaxcnn.core.printing import format_value
from jaxcnn.core.shapes import PyTree
from jaxcnn.kernels.dtypes import widen
from jaxcnn.training import losses
from jaxcnn.training.accumulation import Metric
from jaxcnn.training.ignored import find_ignored_pixels, replace_ignored_pixels
from jaxcnn.training.labels import as_pairs, as_probabilities
from jaxcnn.training.losses import (
    Score,
    Sum,
    bare,
    ignored_label,
    ignoring,
    is_built_in,
    settings,
    terms,
)
from jaxcnn.training.metrics import ClassMetric
from jaxcnn.training.totals import Totals
from jaxcnn.training.user_scores import first_length, users_statistics, users_totals

Metrics = Mapping[str, Score | Metric] | Iterable[Score | Metric]

#: optax's losses, with ours that give the same for labels in any form.
_OURS_FOR = (
    (optax.softmax_cross_entropy, losses.cross_entropy),
    (optax.softmax_cross_entropy_with_integer_labels, losses.cross_entropy),
    (optax.sigmoid_binary_cross_entropy, losses.binary_cross_entropy),
)
SOFTMAX_LOSSES = (
    losses.cross_entropy,
    losses.focal,
    losses.dice,
    optax.softmax_cross_entropy,
    optax.softmax_cross_entropy_with_integer_labels,
)
SIGMOID_LOSSES = (
    losses.binary_cross_entropy,
    losses.binary_focal,
    losses.binary_dice,
    optax.sigmoid_binary_cross_entropy,
)


@dataclass(frozen=True)
class Objective:
    """The loss and the metrics, by name."""

    scores: tuple[tuple[str, Score], ...]

    @classmethod
    def of(cls, loss: Score, metrics: Metrics) -> "Objective":
        named = _name_metrics(metrics)
        _check_scores(loss, named)
        scores = {"loss": loss}
        if bare(loss) in SOFTMAX_LOSSES:
            scores["accuracy"] = losses.accuracy
        if bare(loss) in SIGMOID_LOSSES:
            scores["accuracy"] = losses.binary_accuracy
        scores |= dict(named)
        return cls(tuple((name, _adapted(fn, loss)) for name, fn in scores.items()))

    @property
    def loss(self) -> Score:
        return self.scores[0][1]

    @property
    def names(self) -> list[str]:
        return [name for name, _ in self.scores]

    @property
    def metrics(self) -> dict[str, Metric]:
        """The scores that are not means over samples."""
        return {name: fn for name, fn in self.scores if isinstance(fn, Metric)}

    @property
    def directions(self) -> dict[str, bool]:
        """Whether more is better, for the scores that know."""
        accuracies = losses.accuracy, losses.binary_accuracy
        ours = {name: bare(fn) in accuracies for name, fn in self.scores if is_built_in(fn)}
        return ours | {name: metric.maximize for name, metric in self.metrics.items()}

    @property
    def is_built_in(self) -> bool:
        """Whether all its functions are ours, whose `totals` depend on their own sample alone."""
        return all(is_built_in(fn) for _, fn in self.scores)

    @property
    def identity(self) -> tuple[Any, ...] | None:
        """A value that decides all that it computes, or `None` if only a trace could tell."""
        leaves, structure = jax.tree.flatten([settings(fn) for _, fn in self.scores])
        # The order of a pandas series is in its keys, which its array leaves out.
        is_opaque = any(isinstance(one, jax.core.Tracer) or hasattr(one, "keys") for one in leaves)
        if not self.is_built_in or is_opaque:
            return None
        values = [(type(leaf), np.asarray(leaf)) for leaf in leaves]
        contents = tuple((kind, a.dtype, a.shape, a.tobytes()) for kind, a in values)
        return tuple((name, bare(fn)) for name, fn in self.scores), str(structure), contents

    def measure(
        self, outputs: PyTree, targets: PyTree, before_augment: PyTree = None
    ) -> dict[str, PyTree]:
        """For each score, values whose mean is the batch's; for a `Metric`, its statistics.

        `before_augment` has the targets as they were, if an augmentation may have marked some.
        """
        totals = self._totals(outputs, targets, before_augment)
        return {
            name: total if name in self.metrics else sum(term.per_sample() for term in total)
            for name, total in totals.items()
        }

    def totals(self, outputs: PyTree, targets: PyTree) -> dict[str, PyTree]:
        """What adds up over batches: a `Metric`'s statistics, or the `Totals` of a score's terms.

        Outputs past the targets are padding.
        """
        padded, count = first_length(outputs, targets), first_length(targets, outputs)
        if padded > count:
            outputs = jax.tree.map(lambda y: y[:count] if y.shape[:1] == (padded,) else y, outputs)
        return self._totals(outputs, targets, None)

    def _totals(
        self, outputs: PyTree, targets: PyTree, before_augment: PyTree
    ) -> dict[str, PyTree]:
        outputs = jax.tree.map(lambda y: widen(y) if y.dtype.kind in "fV" else y, outputs)
        unmarked = functools.cache(lambda: self._unmarked(outputs, targets, before_augment))

        def of_terms(name: str, fn: Score) -> list[Totals]:
            if isinstance(fn, Sum):
                return [
                    Totals(factor * value, weight)
                    for term, factor in zip(fn.terms, fn.factors, strict=True)
                    for value, weight in of_terms(name, term)
                ]
            if is_built_in(fn):
                return [losses.TOTALS[bare(fn)](outputs, targets, **settings(fn))]
            return [users_totals(name, fn, *unmarked())]

        totals: dict[str, PyTree] = {}
        for name, fn in self.scores:
            if isinstance(fn, ClassMetric):
                totals[name] = fn.statistics(jax.lax.stop_gradient(outputs), targets)
            elif isinstance(fn, Metric):
                totals[name] = users_statistics(name, fn, *jax.lax.stop_gradient(unmarked()))
            else:
                totals[name] = of_terms(name, fn)
        return totals

    def _unmarked(
        self, outputs: PyTree, targets: PyTree, before_augment: PyTree
    ) -> tuple[PyTree, PyTree, Array]:
        """Outputs and targets for a user's function, and which samples or pixels count."""
        kept = jnp.ones(first_length(targets, outputs), bool)
        ignore = ignored_label(self.loss)
        marked = None if before_augment is None else find_ignored_pixels(targets)
        if ignore is not None and bare(self.loss) in SIGMOID_LOSSES:
            kept = as_pairs(outputs, targets, ignore)[2]
            kept = kept.any(-1) if kept.ndim > 1 else kept
        elif ignore is not None:
            kept = (as_probabilities(outputs, targets, ignore) != 0).any(-1)
        elif marked is not None:
            kept = ~marked
        if marked is not None:
            outputs, targets = replace_ignored_pixels((outputs, targets), marked)
            targets = _restore_booleans(targets, before_augment)
        return outputs, targets, kept


def _name_metrics(metrics: Any) -> list[tuple[str, Score]]:
    if isinstance(metrics, Mapping):
        return list(metrics.items())
    if isinstance(metrics, str) or not isinstance(metrics, Iterable):
        metrics = [metrics]
    return [
        (fn.name if isinstance(fn, Metric) else getattr(bare(fn), "__name__", "metric"), fn)
        for fn in metrics
    ]


def _check_scores(loss: Score, metrics: list[tuple[str, Score]]) -> None:
    for term in terms(loss):
        if isinstance(term, Metric):
            raise TypeError(f"{term.name} has no gradient, so it is no loss. Put it in metrics.")
    for name, fn in [("loss", loss), *metrics]:
        if inspect.isfunction(fn) and fn.__module__ == ClassMetric.__module__:
            raise TypeError(f"Call it to make the metric: jc.metrics.{fn.__name__}(...).")
        if not callable(fn):
            raise TypeError(
                f"The {name} must be a function of (outputs, targets), such as those in "
                f"jc.losses, but got {format_value(fn):.60}."
            )
    names = [name for name, _ in metrics]
    if len({"loss", *names}) <= len(names) or any(name.startswith("val_") for name in names):
        raise ValueError(
            f"Metrics need names of their own, not 'loss' or 'val_…', but got {names}. "
            f"Name them in a dict."
        )


def _adapted(fn: Score, loss: Score) -> Score:
    """`fn`, made to take labels in any form and to skip the one that `loss` ignores."""
    ignore = ignored_label(loss)
    if isinstance(fn, Sum):
        return Sum(tuple(_adapted(term, loss) for term in fn.terms), fn.factors)
    if isinstance(fn, ClassMetric):
        is_known = bare(loss) in SIGMOID_LOSSES + SOFTMAX_LOSSES
        sigmoid = bare(loss) in SIGMOID_LOSSES if is_known else None
        return dataclasses.replace(fn, reader=fn.reader.for_loss(sigmoid, ignore))
    return ignoring(next((ours for theirs, ours in _OURS_FOR if fn is theirs), fn), ignore)


def _restore_booleans(targets: PyTree, before_augment: PyTree) -> PyTree:
    """Marking turns a boolean mask into integers, on which `~mask` would mean something else."""
    if len({jax.tree.structure(tree) for tree in (targets, before_augment)}) > 1:
        return targets

    def restore(now: Array, before: Array) -> Array:
        return now.astype(bool) if (before.dtype, now.dtype) == ("bool", "int32") else now

    return jax.tree.map(restore, targets, before_augment)
