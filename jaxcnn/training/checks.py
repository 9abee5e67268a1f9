"""Mistakes that would otherwise train, or score, without complaint."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from jaxcnn.core.layer import Layer
from jaxcnn.core.paths import walk
from jaxcnn.core.shapes import PyTree
from jaxcnn.layers.augmentation import MOVERS
from jaxcnn.training import losses
from jaxcnn.training.batches import Arrays, Feed
from jaxcnn.training.objective import SIGMOID_LOSSES, SOFTMAX_LOSSES, Objective, bare
from jaxcnn.training.step import Batch

_ROWS_AT_ONCE = 4096


def check_layout(model: Layer, x: PyTree) -> None:
    """Refuse images that look like `(N, C, H, W)` for a model whose first window is 2-D."""
    shape: tuple[int, ...] = getattr(x, "shape", ())
    if len(shape) != 4 or shape[1] not in (1, 3) or min(shape[2:]) <= 4:
        return
    for _, layer in walk(model):
        settings = layer.core.settings
        if layer.core.kind in ("elementwise", "layer", "reshape", "dense"):
            return  # It may put the axes right itself.
        if "kernel_size" in settings or "window" in settings:
            raise ValueError(
                f"The images {shape} look channels-first, but jaxcnn takes (batch, height, width, "
                f"channels). Transpose them: x.transpose(0, 2, 3, 1). If they really are "
                f"{shape[1]} high, begin the model with jc.reshape({shape[1:]})."
            )


def check_head(model: Layer, objective: Objective) -> None:
    """Refuse a model that ends in probabilities before a loss that takes logits."""
    if bare(objective.loss) not in SOFTMAX_LOSSES + SIGMOID_LOSSES:
        return
    last = model.core
    while last.kind == "serial":
        layers = [c.core for c in last.children.values() if c.kind not in ("cast", "identity")]
        if not layers:
            return
        last = layers[-1]
    final = last.settings.get("activation") or last.settings.get("fn") or last
    name = final.kind if isinstance(final, Layer) else getattr(final, "__name__", "")
    if name in ("softmax", "sigmoid"):
        raise ValueError(
            f"The model ends in {name}, but the loss takes logits and applies that itself. Remove "
            f"the {name}; for probabilities, use jax.nn.{name}(jc.predict(...))."
        )


def check_masks_move(model: Layer, targets: PyTree) -> None:
    """Refuse a model that moves its images when the targets are per pixel."""
    if any(len(leaf.shape) >= 3 for leaf in jax.tree.leaves(targets)):
        for path, layer in walk(model):
            if layer.kind in MOVERS:
                raise ValueError(
                    f"The {layer.kind} at {path!r} would move the images but not their per-pixel "
                    f"targets. Take it out of the model and pass "
                    f"augment=jc.augment.together(jc.{layer.kind}(...))."
                )


def check_values(
    feed: Feed,
    objective: Objective,
    outputs: PyTree,
    augment: Callable[[Batch], Batch] | None = None,
) -> None:
    """Refuse inputs that are not finite, and targets that a known loss cannot take."""
    scores = [bare(fn) for _, fn in objective.scores]

    def check_targets(y: PyTree) -> None:
        if losses.accuracy in scores or losses.cross_entropy in scores:
            losses.check_classes(outputs, y)
        elif losses.binary_accuracy in scores and hasattr(y, "min"):
            if not 0 <= y.min() <= y.max() <= 1:
                raise ValueError(
                    f"Binary targets must be from 0 to 1, but span {y.min()} to {y.max()}."
                )
        elif losses.squared_error in scores or losses.absolute_error in scores:
            _require_finite("targets", y)

    def check(data: Batch) -> None:
        _require_finite("inputs", data[0])
        try:
            check_targets(data[1])
        except ValueError as error:
            if augment is None:
                raise
            # The augmentation may be what makes the targets.
            try:
                for batch, _ in Arrays(data, feed.batch_size).batches():
                    check_targets(jax.device_get(augment(batch)[1]))
            except ValueError:
                raise error from None

    feed.check(check)


def _require_finite(name: str, data: Any) -> None:
    for leaf in jax.tree.leaves(data):
        for start in range(0, len(leaf) if leaf.dtype.kind in "fV" else 0, _ROWS_AT_ONCE):
            finite = np.isfinite(leaf[start : start + _ROWS_AT_ONCE])
            if not finite.all():
                sample = start + np.argwhere(~finite)[0, 0]
                raise ValueError(f"The {name} hold NaN or infinity, first in sample {sample}.")
