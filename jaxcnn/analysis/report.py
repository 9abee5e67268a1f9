"""How well each class is recognised."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
from numpy.typing import ArrayLike

from jaxcnn.core.settings import is_in_order
from jaxcnn.tables import format_table
from jaxcnn.training import metrics
from jaxcnn.training.decisions import Decisions, Reader

_SCORES = ("precision", "recall", "f1", "iou")
_AVERAGES: tuple[metrics.Average, ...] = ("macro", "weighted", "micro")


@dataclass(frozen=True, eq=False, repr=False)
class Report:
    """What `report` gives. Printing it shows a row for each class, and then the averages.

    Attributes:
        classes: The classes' names.
        confusion: `confusion[i, j]` counts the samples or pixels of class `i` that were taken for
            `j`. Independent labels each have such a matrix of no and yes: `(labels, 2, 2)`.
    """

    classes: list[Any]
    confusion: np.ndarray
    _counts: metrics.Counts

    def records(self) -> list[dict[str, Any]]:
        """For each `class`: its `precision`, `recall`, `f1`, `iou` and `support`, for pandas."""
        scores = {name: self._counts.of_each_class(name) for name in _SCORES}
        return [
            {
                "class": label,
                **{name: float(values[index]) for name, values in scores.items()},
                "support": int(self._counts.actual[index]),
            }
            for index, label in enumerate(self.classes)
        ]

    def __repr__(self) -> str:
        rows = [
            [
                str(record["class"]),
                *(f"{record[name]:.4f}" if scored else "-" for name in _SCORES),
                f"{record['support']:,}",
            ]
            for record, scored in zip(self.records(), self._counts.scored, strict=True)
        ]
        rows.append([])
        for average in _AVERAGES:
            scores = [f"{self._counts.averaged(name, average):.4f}" for name in _SCORES]
            rows.append([f"{average} average", *scores, f"{self._counts.actual.sum():,}"])
        return format_table(["class", *_SCORES, "support"], rows)


def report(
    outputs: ArrayLike,
    labels: ArrayLike,
    classes: Iterable[Any] | None = None,
    *,
    ignore: int | None = None,
    multilabel: bool | None = None,
) -> Report:
    """Each class's precision, recall, F1 and IoU, as `jc.metrics` counts them.

    Args:
        outputs: Logits, as `predict` gives them, for each sample or pixel.
        labels: Their targets, in any form that a cross-entropy takes.
        classes: A name for each class. A single logit has two.
        ignore: A label to skip, such as 255 for unlabelled pixels.
        multilabel: Whether each output is a yes or no of its own. By default it is if the labels
            are rows that do not all sum to 1.

    Example:
        >>> found = jc.report(np.eye(2)[[0, 0, 1]], [0, 1, 1], ["cat", "dog"])
        >>> found.confusion.tolist()
        [[1, 0], [1, 1]]
        >>> found.records()[1]["recall"]
        0.5
    """
    outputs, labels = np.asarray(outputs), np.asarray(labels)
    reader = Reader(multilabel, ignore).for_data(outputs, labels)
    confusion: Any = 0
    totals: Any = 0
    for decisions in map(jax.device_get, reader.read_in_blocks(outputs, labels)):
        if np.isnan(decisions.logits).any():
            raise ValueError("The outputs hold NaN, which predicts no class.")
        totals = totals + np.array(metrics.count(decisions, ignore), np.int64)
        confusion = confusion + _confusion(decisions)
    counts = metrics.Counts(*totals)
    if not confusion.any():
        raise ValueError("Every label is ignored, so there is nothing to report.")
    return Report(class_names(classes, len(counts.hits)), confusion, counts)


def class_names(classes: Iterable[Any] | None, count: int) -> list[Any]:
    """The given names, or else the classes' numbers."""
    if not (classes is None or isinstance(classes, str) or is_in_order(classes)):
        raise ValueError(f"classes must list the names in order, but got {classes!r:.80}.")
    names = list(range(count) if classes is None else classes)
    if len(names) != count:
        raise ValueError(f"There are {len(names)} class names for {count} classes.")
    return names


def _confusion(decisions: Decisions) -> np.ndarray:
    _, predicted, actual, kept, multilabel = decisions
    classes = kept.shape[1]
    if multilabel:
        cells: Any = 4 * np.arange(classes) + 2 * actual + predicted
        return np.bincount(cells[kept], minlength=4 * classes).reshape(classes, 2, 2)
    cells = classes * actual.argmax(1) + predicted.argmax(1)
    return np.bincount(cells[kept[:, 0]], minlength=classes**2).reshape(classes, classes)
