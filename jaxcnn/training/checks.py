"""Mistakes that would otherwise train, or score, without complaint."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxcnn.core import ops
from jaxcnn.core.layer import Layer
from jaxcnn.core.paths import walk
from jaxcnn.core.shapes import PyTree, abstract
from jaxcnn.training import losses
from jaxcnn.training.batches import Arrays, Batch, Batches
from jaxcnn.training.decisions import Reader
from jaxcnn.training.ignored import is_ignored
from jaxcnn.training.labels import check_binary, check_labels
from jaxcnn.training.metrics import ClassMetric
from jaxcnn.training.objective import (
    SIGMOID_LOSSES,
    SOFTMAX_LOSSES,
    Objective,
    bare,
    ignored_label,
    terms,
)


def check_layout(model: Layer, x: PyTree) -> None:
    """Refuse images that look like `(N, C, H, W)` for a model whose first window is 2-D."""
    shape: tuple[int, ...] = getattr(x, "shape", ())
    if len(shape) != 4 or shape[1] not in (1, 3) or min(shape[2:]) <= 4:
        return
    for _, layer in walk(model):
        op = layer.core.op
        if op is None or isinstance(op, ops.Reshape | ops.Dense):
            return  # It may put the axes right itself.
        if isinstance(op, ops.Windowed | ops.ConvTranspose):
            raise ValueError(
                f"The images {shape} look channels-first, but jaxcnn takes (batch, height, width, "
                f"channels). Transpose them: x.transpose(0, 2, 3, 1). If they really are "
                f"{shape[1]} high, begin the model with jc.reshape({shape[1:]})."
            )


def check_head(model: Layer, objective: Objective) -> None:
    """Refuse a model that ends in probabilities before a loss or a metric that takes logits."""
    match _last_op(model):
        case ops.Softmax(log=False):
            name = "softmax"
        case ops.Activation(name="sigmoid"):
            name = "sigmoid"
        case _:
            return
    if any(bare(term) in SOFTMAX_LOSSES + SIGMOID_LOSSES for term in terms(objective.loss)):
        raise ValueError(
            f"The model ends in {name}, but the loss takes logits and applies that itself. Remove "
            f"the {name}; for probabilities, use jax.nn.{name}(jc.predict(...))."
        )
    for score, fn in objective.scores:
        if _misreads_probabilities(fn, name):
            raise ValueError(
                f"The model ends in {name}, but the metric {score!r} takes logits. Move the "
                f"{name} from the model into your loss."
            )


def _misreads_probabilities(metric: Callable[..., Any], head: str) -> bool:
    """Every sigmoid is above a logit's threshold of 0, and a second softmax reorders samples."""
    if not isinstance(metric, ClassMetric):
        return bare(metric) is losses.binary_accuracy
    if head == "softmax":
        return metric.gather
    return not metric.gather and metric.reader.multilabel is not False


def check_masks_move(model: Layer, targets: PyTree) -> None:
    """Refuse a model that moves its images when the targets are per pixel."""
    if any(len(leaf.shape) >= 3 for leaf in jax.tree.leaves(targets)):
        for path, layer in walk(model):
            if isinstance(layer.core.op, ops.MovesPixels | ops.RandomResizedCrop):
                raise ValueError(
                    f"The {layer.core.kind} at {path!r} would move the images but not their "
                    f"per-pixel targets. Take it out of the model and pass "
                    f"augment=jc.augment.together(layer)."
                )


def check_mixing_ignores(
    objective: Objective, batch: Batch, augment: Callable[[Batch], Batch]
) -> None:
    """Refuse an augmentation that takes the loss's ignored label for a class."""
    ignore, (x, y) = ignored_label(objective.loss), batch
    if ignore is None or not isinstance(y, np.ndarray) or y.dtype.kind not in "iu":
        return
    labels = np.full(y.shape, ignore).astype(y.dtype)
    if (labels == ignore).all() and np.isnan(augment((x, labels))[1]).any():
        raise ValueError(
            f"The loss ignores the label {ignore}, but the augmentation mixes it as if it were a "
            f"class. Give mixup or cutmix ignore={ignore} too."
        )


def check_values(
    batches: Batches,
    objective: Objective,
    outputs: PyTree,
    augment: Callable[[Batch], Batch] | None = None,
) -> None:
    """Refuse inputs that are not finite, and targets that a known loss cannot take."""
    scores = [(bare(fn), ignored_label(fn)) for _, score in objective.scores for fn in terms(score)]
    known = [(fn, ignore) for fn, ignore in scores if any(fn is ours for ours in losses.TOTALS)]
    readers = {fn.reader for _, fn in objective.scores if isinstance(fn, ClassMetric)}
    size, augments = batches.batch_size, augment is not None
    batches.check(_ValueCheck(known, readers, abstract(outputs), size, augments, augment))
    if isinstance(batches, Arrays) and not augments:
        _require_a_target(batches, ignored_label(objective.loss))


def _require_a_target(batches: Arrays, ignore: int | None) -> None:
    """With none, training would end in a loss of zero."""
    targets = batches.example[1]
    if ignore is None or not isinstance(targets, np.ndarray) or targets.dtype.kind not in "iu":
        return
    # Rows of a one-hot target differ, so they never all equal the label.
    if all((y[:real] == ignore).all() for (_, y), real in batches.batches()):
        raise ValueError(f"Every target is the ignored label {ignore}: there is nothing to score.")


@dataclass
class _ValueCheck:
    """Equal for the trials of a sweep that need the same check, which a stream then runs once."""

    #: Our losses and metrics, each with the label that it ignores.
    scores: list[tuple[Callable[..., Any], int | None]]
    readers: set[Reader]
    outputs: PyTree
    batch_size: int
    augments: bool
    augment: Any = field(compare=False)

    def __call__(self, data: Batch, first_sample: int) -> None:
        _require_finite("inputs", data[0], first_sample)
        try:
            self._check_targets(data[1], first_sample)
        except ValueError:
            # The augmentation may be what makes the targets.
            if not (self.augments and self._passes_once_augmented(data)):
                raise

    def _passes_once_augmented(self, data: Batch) -> bool:
        try:
            for batch, _ in Arrays(data, self.batch_size).batches():
                self._check_targets(jax.device_get(self.augment(batch)[1]), 0, given=batch[1])
        except ValueError:
            return False
        return True

    def _check_targets(self, targets: PyTree, first_sample: int, given: PyTree = None) -> None:
        functions = {fn for fn, _ in self.scores}
        for ignore in {ignore for fn, ignore in self.scores if fn in losses.OF_CLASSES}:
            check_labels(self.outputs, targets, ignore, first_sample)
        for reader in self.readers:
            reader.check(self.outputs, targets, first_sample)
        if given is not None and not any(is_ignored(y).any() for y in jax.tree.leaves(given)):
            # These marks are the augmentation's, and not infinities in the data.
            targets = jax.tree.map(lambda y: np.where(is_ignored(y), 0, y), targets)
        if functions & {losses.squared_error, losses.absolute_error}:
            _require_finite("targets", targets, first_sample)
        for ignore in {ignore for fn, ignore in self.scores if fn in losses.OF_LABELS}:
            check_binary(targets, ignore, first_sample)


def _last_op(layer: Layer) -> ops.Op | None:
    """The last thing that `layer` does to its values in eval mode."""
    op = layer.core.op
    if isinstance(op, ops.Dense):
        return op if isinstance(op.activation, ops.Identity) else op.activation
    if not isinstance(op, ops.Serial):
        return op
    for child in reversed(list(layer.core.children.values())):
        last = _last_op(child)
        keeps_values = ops.Identity | ops.Cast | ops.Dropout | ops.Flatten | ops.Reshape
        if not isinstance(last, keeps_values):
            return last
    return ops.Identity()


def _require_finite(name: str, data: PyTree, first_sample: int) -> None:
    for leaf in jax.tree.leaves(data):
        if jnp.issubdtype(leaf.dtype, jnp.floating) and not np.isfinite(leaf).all():
            sample = first_sample + np.unravel_index(np.isfinite(leaf).argmin(), leaf.shape)[0]
            raise ValueError(f"The {name} hold NaN or infinity, first in sample {sample}.")
