"""Scores of a whole data set, for `metrics=`. They are exact for any batch size.

They take logits, for each sample or pixel: one for each class, one for each of several independent
labels, or a single one for the classes 0 and 1. The loss tells which, and what label to ignore;
`multilabel=` and `ignore=` say so where it does not. A soft target counts as its likeliest class.
"""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array
from numpy.typing import ArrayLike

from jaxcnn.core.settings import require_choice, require_int
from jaxcnn.core.shapes import PyTree
from jaxcnn.training.accumulation import Accumulator, Metric
from jaxcnn.training.decisions import Decisions, Reader

__all__ = ["Metric", "auroc", "f1", "iou", "precision", "recall", "top_k"]

Average = Literal["macro", "weighted", "micro", "binary"]


def f1(
    average: Average = "macro", *, ignore: int | None = None, multilabel: bool | None = None
) -> Metric:
    """The harmonic mean of precision and recall. Over pixels it is the Dice coefficient.

    Args:
        average: As in scikit-learn. `"macro"` is the mean over the classes that are present or
            predicted, `"weighted"` weights them by their samples, `"micro"` pools their counts,
            and `"binary"` is class 1's score. A class's 0 / 0 counts as 0.
        ignore: A label to skip; by default, the loss's. It is left out of the average too.
        multilabel: Whether each output is a yes or no of its own; by default, as the loss has it.

    Example:
        >>> logits = np.array([[2.0, 0.0], [2.0, 0.0], [0.0, 2.0], [2.0, 0.0]])
        >>> round(jc.metrics.f1()(logits, np.array([0, 0, 1, 1])), 3)
        0.733
    """
    return _from_counts("f1", average, Reader(multilabel, ignore))


def precision(
    average: Average = "macro", *, ignore: int | None = None, multilabel: bool | None = None
) -> Metric:
    """The share of a class's predictions that are right. The arguments are `f1`'s."""
    return _from_counts("precision", average, Reader(multilabel, ignore))


def recall(
    average: Average = "macro", *, ignore: int | None = None, multilabel: bool | None = None
) -> Metric:
    """The share of a class's samples that are found. The arguments are `f1`'s."""
    return _from_counts("recall", average, Reader(multilabel, ignore))


def iou(
    average: Average = "macro", *, ignore: int | None = None, multilabel: bool | None = None
) -> Metric:
    """Intersection over union, or the Jaccard index: by default mIoU. The arguments are `f1`'s."""
    return _from_counts("iou", average, Reader(multilabel, ignore))


def auroc(
    average: Literal["macro", "weighted"] = "macro",
    *,
    ignore: int | None = None,
    multilabel: bool | None = None,
) -> Metric:
    """The area under the ROC curve of each class against the rest. A tie counts as half.

    Classes that lack positives or negatives are left out, and with none left it is NaN. It keeps
    every logit until the end, so its memory grows with the data.
    """
    require_choice("average", average, ("macro", "weighted"))
    score = functools.partial(_mean_area, average)
    reader = Reader(multilabel, ignore)
    return ClassMetric("auroc", _rankings, score, gather=True, reader=reader, setting=average)


def top_k(k: int, *, ignore: int | None = None) -> Metric:
    """The share of samples whose class is among the `k` largest outputs.

    Of equal outputs the later class comes first, as in scikit-learn.
    """
    measure = functools.partial(_count_in_top, require_int("k", k))
    return ClassMetric("top_k", measure, _ratio, reader=Reader(False, ignore), setting=k)


@dataclass(frozen=True, kw_only=True)
class ClassMetric(Metric):
    """One of ours. Its `measure` takes `Decisions` and the ignored label."""

    reader: Reader
    #: All that it was made with, besides the reader.
    setting: object

    _MEASURE_TAKES = ("decisions", "ignore")

    def __call__(self, outputs: ArrayLike, targets: ArrayLike) -> float:
        outputs, targets = np.asarray(outputs), np.asarray(targets)
        reader, accumulator = self.reader.for_data(outputs, targets), Accumulator(self)
        for decisions in reader.read_in_blocks(outputs, targets, for_ranking=self.gather):
            accumulator.add(self.measure(decisions, reader.ignore))
        return accumulator.result()

    def statistics(self, outputs: Array, targets: Array) -> PyTree:
        return self.measure(self.reader.read(outputs, targets), self.reader.ignore)


class Counts(NamedTuple):
    """For each class, a number of samples or pixels."""

    hits: np.ndarray
    predicted: np.ndarray
    actual: np.ndarray
    #: Above 0 for the classes that an average takes in.
    scored: np.ndarray

    def of_each_class(self, name: str) -> np.ndarray:
        numerator, denominator = _FRACTIONS[name](self)
        return numerator / np.maximum(denominator, 1)

    def averaged(self, name: str, average: Average) -> float:
        scored = Counts(*(column[self.scored > 0] for column in self))
        if not len(scored.hits):
            return math.nan
        if average == "micro":
            scored = Counts(*(column.sum(keepdims=True) for column in scored))
        weights = scored.actual if average == "weighted" and scored.actual.any() else None
        return float(np.average(scored.of_each_class(name), weights=weights))


_FRACTIONS: dict[str, Callable[[Counts], tuple[np.ndarray, np.ndarray]]] = {
    "precision": lambda n: (n.hits, n.predicted),
    "recall": lambda n: (n.hits, n.actual),
    "f1": lambda n: (2 * n.hits, n.predicted + n.actual),
    "iou": lambda n: (n.hits, n.predicted + n.actual - n.hits),
}


def count(decisions: Decisions, ignore: int | None, *, only_class_1: bool = False) -> Counts:
    """One batch's counts, as integers: float32 would stop counting at 2**24."""
    _, predicted, actual, kept, multilabel = decisions
    classes = np.arange(kept.shape[1])
    if only_class_1 and (multilabel or len(classes) != 2):
        raise ValueError(
            f"average='binary' needs a single logit or two classes, but there are {len(classes)} "
            f"{'labels' if multilabel else 'classes'}. Pass average='macro'."
        )
    tables = predicted & actual, predicted, actual, kept
    hits, predicted, actual, kept = (table.sum(0, dtype=jnp.int32) for table in tables)
    if only_class_1:
        scored = kept * (classes == 1)
    else:
        scored = kept if multilabel else jnp.maximum(predicted, actual) * (classes != ignore)
    return Counts(hits, predicted, actual, scored)  # type: ignore[arg-type]


def _from_counts(name: str, average: Average, reader: Reader) -> Metric:
    require_choice("average", average, ("macro", "weighted", "micro", "binary"))
    measure = functools.partial(count, only_class_1=average == "binary")
    score = functools.partial(Counts.averaged, name=name, average=average)
    return ClassMetric(name, measure, score, reader=reader, setting=average)


def _count_in_top(k: int, decisions: Decisions, ignore: int | None) -> tuple[Array, Array]:
    logits, _, actual, kept, _ = decisions
    label = actual.argmax(1, keepdims=True)
    own = jnp.take_along_axis(logits, label, 1)
    is_later = jnp.arange(logits.shape[1])[None] > label
    ahead = ((logits > own) | ((logits == own) & is_later)).sum(1)
    return ((ahead < k) & ~jnp.isnan(logits).any(1) & kept[:, 0]).sum(), kept[:, 0].sum()


def _ratio(sums: tuple[np.ndarray, np.ndarray]) -> np.ndarray:
    return sums[0] / sums[1]


def _rankings(decisions: Decisions, ignore: int | None) -> dict[str, Array]:
    logits, _, actual, kept, multilabel = decisions
    return {"scores" if multilabel else "logits": logits, "actual": actual, "kept": kept}


def _mean_area(average: str, rows: dict[str, np.ndarray]) -> float:
    scores = rows["scores"] if "scores" in rows else _class_scores(rows["logits"])
    areas, positives = [], []
    for column, actual, kept in zip(scores.T, rows["actual"].T, rows["kept"].T, strict=True):
        if actual.any() and (kept & ~actual).any():
            areas.append(_area(column[actual], column[kept & ~actual]))
            positives.append(actual.sum())
    if not areas:
        return math.nan
    return float(np.average(areas, weights=positives if average == "weighted" else None))


def _class_scores(logits: np.ndarray) -> np.ndarray:
    """Values in the order of each class's probability."""
    logits = logits.astype(np.float64)
    if logits.shape[1] == 2:  # Probabilities that round to 1 would tie.
        return logits - logits[:, ::-1]
    odds = np.exp(logits - logits.max(1, keepdims=True))
    return odds / odds.sum(1, keepdims=True)


def _area(positives: np.ndarray, negatives: np.ndarray) -> float:
    """The share of pairs in which the positive has the higher score."""
    positives, negatives = np.sort(positives), np.sort(negatives)
    if np.isnan(positives[-1]) or np.isnan(negatives[-1]):
        return math.nan
    below = np.searchsorted(negatives, positives, "left").mean()
    not_above = np.searchsorted(negatives, positives, "right").mean()
    return float(below + not_above) / (2 * len(negatives))
