"""Losses and metrics: functions of `(outputs, targets)` that give one float32 value per sample.

Each averages over any axes between the batch and the last, so per-pixel targets need nothing more.
None of them broadcasts. Where some targets are ignored or weighted, the values are scaled so that
their mean over the batch is the weighted mean.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array
from jax.typing import ArrayLike

from jaxcnn.core.settings import require_int, require_number
from jaxcnn.kernels.dtypes import as_float, widen
from jaxcnn.training.ignored import IGNORED_LABEL, is_ignored
from jaxcnn.training.labels import are_probabilities, as_probabilities, require_arrays

ClassWeights = ArrayLike | Sequence[ArrayLike]


def cross_entropy(
    logits: Array,
    targets: Array,
    smoothing: ArrayLike = 0.0,
    weights: ClassWeights | None = None,
    ignore: int | None = None,
) -> Array:
    """Softmax cross-entropy against class numbers, or against rows of probabilities.

    Under `jit` a class number out of range gives NaN; elsewhere it is an error.

    Args:
        logits: One value per class, along the last axis.
        targets: Class numbers or rows of probabilities, for each sample or for each pixel.
        smoothing: Moves that share of each target's weight to the uniform distribution.
        weights: One for each class. As in PyTorch, the batch's loss is divided by the total weight
            of its class numbers, or by the number of its rows of probabilities.
        ignore: A label that counts for nothing, such as 255 for unlabelled pixels.

    Example:
        >>> round(jc.losses.cross_entropy(jnp.zeros((1, 2)), jnp.array([1])).item(), 3)
        0.693
        >>> losses = jc.losses.cross_entropy(jnp.zeros((2, 2)), jnp.array([1, 255]), ignore=255)
        >>> round(losses.mean().item(), 3)
        0.693
    """
    return _cross_entropy(logits, targets, smoothing, weights, ignore).per_sample()


def accuracy(outputs: Array, targets: Array, ignore: int | None = None) -> Array:
    """1 where the largest output is the target's class, and else 0. NaN outputs are wrong."""
    return _accuracy(outputs, targets, ignore).per_sample()


def binary_cross_entropy(logits: Array, targets: Array) -> Array:
    """Sigmoid cross-entropy, for a single yes-or-no output or for several independent labels."""
    return _binary_cross_entropy(logits, targets).per_sample()


def binary_accuracy(logits: Array, targets: Array) -> Array:
    """The share of logits whose sign agrees with the target."""
    return _binary_accuracy(logits, targets).per_sample()


def squared_error(outputs: Array, targets: Array) -> Array:
    """The mean squared difference."""
    return _squared_error(outputs, targets).per_sample()


def absolute_error(outputs: Array, targets: Array) -> Array:
    """The mean absolute difference."""
    return _absolute_error(outputs, targets).per_sample()


class Totals(NamedTuple):
    """A score for each sample. Over any set of samples, it is `sum(value) / sum(weight)`."""

    value: Array
    weight: Array

    @classmethod
    def of(cls, values: Array, kept: Array) -> "Totals":
        """The totals of `values` where `kept`, which has the shape of their first axes."""
        values = sample_mean(values, keep_axes=kept.ndim)
        return cls(sample_mean(jnp.where(kept, values, 0)), sample_mean(kept))

    def per_sample(self) -> Array:
        """Values whose mean is the batch's score, or 0 if nothing in the batch counts."""
        # The mean of equal weights may be rounded, and a perfect accuracy must be exactly 1.
        are_equal = (self.weight == self.weight[:1]).all()
        divisor = jnp.where(are_equal, self.weight, self.weight.mean())
        return self.value / jnp.where(divisor == 0, 1, divisor)


def _cross_entropy(
    logits: Array,
    targets: Array,
    smoothing: ArrayLike = 0.0,
    weights: ClassWeights | None = None,
    ignore: int | None = None,
) -> Totals:
    require_number("smoothing", smoothing, 0, 1)
    rows, kept = _kept_rows(logits, targets, ignore)
    shares = jnp.where(kept[..., None], rows + smoothing * (1 / logits.shape[-1] - rows), 0)
    counts = kept
    if weights is not None:
        of_class = jnp.broadcast_to(_checked_weights(weights, logits.shape[-1]), rows.shape)
        shares = shares * of_class
        if not are_probabilities(logits, targets):
            counts = (rows * of_class).sum(-1)
    surprise = -jax.nn.log_softmax(widen(logits))
    # A class that is masked with -inf, and has no share, must not turn the sum to NaN.
    values = (shares * jnp.where(shares == 0, 0, surprise)).sum(-1)
    return Totals(sample_mean(values), sample_mean(counts))


def _accuracy(outputs: Array, targets: Array, ignore: int | None = None) -> Totals:
    rows, kept = _kept_rows(outputs, targets, ignore)
    is_nan = jnp.isnan(outputs) | jnp.isnan(rows)
    return Totals.of((outputs.argmax(-1) == rows.argmax(-1)) & ~is_nan.any(-1), kept)


def _elementwise(compare: Callable[[Array, Array], Array]) -> Callable[[Array, Array], Totals]:
    def totals(outputs: Array, targets: Array) -> Totals:
        require_arrays(outputs, targets)
        shape = outputs.shape
        if targets.shape not in (shape, (*shape, 1)) and (*targets.shape, 1) != shape:
            raise ValueError(f"Targets of shape {targets.shape} do not fit outputs of {shape}.")
        outputs = widen(as_float(jnp.asarray(outputs)))
        targets = jnp.asarray(targets, outputs.dtype).reshape(shape)
        kept = ~is_ignored(targets)
        # A mark that reached `compare` would turn the gradient to NaN.
        return Totals.of(compare(outputs, jnp.where(kept, targets, 0)), kept)

    return totals


_binary_cross_entropy = _elementwise(optax.sigmoid_binary_cross_entropy)
_binary_accuracy = _elementwise(lambda y, target: jnp.where(target > 0.5, y > 0, y <= 0))
_squared_error = _elementwise(lambda y, target: jnp.square(y - target))
_absolute_error = _elementwise(lambda y, target: jnp.abs(y - target))

#: Each loss and metric, with the function of the same arguments that gives its `Totals`.
TOTALS: dict[Callable[..., Array], Callable[..., Totals]] = {
    cross_entropy: _cross_entropy,
    accuracy: _accuracy,
    binary_cross_entropy: _binary_cross_entropy,
    binary_accuracy: _binary_accuracy,
    squared_error: _squared_error,
    absolute_error: _absolute_error,
}


def _kept_rows(outputs: Array, targets: Array, ignore: int | None) -> tuple[Array, Array]:
    """Rows of probabilities, and which of them are not ignored."""
    if ignore is not None:
        require_int("ignore", ignore, IGNORED_LABEL)
    rows = as_probabilities(outputs, targets, ignore)
    return rows, (rows != 0).any(-1)


def _checked_weights(weights: ClassWeights, classes: int) -> Array:
    traced = any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(weights))
    array: Any = jnp.asarray(weights, "float32") if traced else np.asarray(weights, "float32")
    if array.shape != (classes,):
        raise ValueError(
            f"weights needs one number for each of the {classes} classes, but has shape "
            f"{array.shape}."
        )
    if not traced and not (np.isfinite(array).all() and array.min() >= 0 and array.max() > 0):
        raise ValueError(f"weights must be finite, not negative and not all 0, but are {array}.")
    return jnp.asarray(array)


def sample_mean(values: Array, keep_axes: int = 1) -> Array:
    """The mean over all axes but the first, in at least float32."""
    return widen(as_float(values)).mean(range(keep_axes, values.ndim))
