"""Losses and metrics: functions of `(outputs, targets)` that give one float32 value per sample.

Each averages over any axes between the batch and the last, so per-pixel targets need nothing more.
None of them broadcasts.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array
from jax.typing import ArrayLike

from jaxcnn.core.settings import require_number
from jaxcnn.core.shapes import describe
from jaxcnn.kernels.dtypes import as_float, widen

_FOR_REGRESSION = "For regression, pass loss=jc.losses.squared_error."


def cross_entropy(logits: Array, targets: Array, smoothing: ArrayLike = 0.0) -> Array:
    """Softmax cross-entropy against class numbers, or against rows of probabilities.

    `smoothing` moves that share of each target's weight to the uniform distribution. Under `jit` a
    class number out of range gives NaN; elsewhere it is an error.

    Example:
        >>> round(jc.losses.cross_entropy(jnp.zeros((1, 2)), jnp.array([1])).item(), 3)
        0.693
    """
    require_number("smoothing", smoothing, 0, 1)
    weights = class_weights(logits, targets)
    weights = weights + smoothing * (1 / logits.shape[-1] - weights)
    surprise = -jax.nn.log_softmax(widen(logits))
    # A class that is masked with -inf, and has no weight, must not turn the sum to NaN.
    return sample_mean((weights * jnp.where(weights == 0, 0, surprise)).sum(-1))


def accuracy(outputs: Array, targets: Array) -> Array:
    """1 where the largest output is the target's class, and else 0. NaN outputs are wrong."""
    hit = outputs.argmax(-1) == class_weights(outputs, targets).argmax(-1)
    return sample_mean(hit & ~jnp.isnan(outputs).any(-1))


def binary_cross_entropy(logits: Array, targets: Array) -> Array:
    """Sigmoid cross-entropy, for a single yes-or-no output or for several independent labels."""
    return sample_mean(optax.sigmoid_binary_cross_entropy(*_aligned(logits, targets)))


def binary_accuracy(logits: Array, targets: Array) -> Array:
    """The share of logits whose sign agrees with the target."""
    logits, targets = _aligned(logits, targets)
    return sample_mean(jnp.where(targets > 0.5, logits > 0, logits <= 0))


def squared_error(outputs: Array, targets: Array) -> Array:
    """The mean squared difference."""
    return sample_mean(jnp.square(jnp.subtract(*_aligned(outputs, targets))))


def absolute_error(outputs: Array, targets: Array) -> Array:
    """The mean absolute difference."""
    return sample_mean(jnp.abs(jnp.subtract(*_aligned(outputs, targets))))


def sample_mean(values: Array) -> Array:
    """The mean over all axes but the first, in at least float32."""
    return widen(as_float(values)).mean(range(1, values.ndim))


def check_classes(outputs: Any, targets: Any) -> None:
    """Refuse concrete targets, for any number of samples, that `cross_entropy` cannot take."""
    are_rows = _are_rows(outputs, targets)
    values, classes = np.asarray(targets), outputs.shape[-1]
    if are_rows:
        sums = values.sum(-1, dtype=np.float64)
        wrong = ~((abs(sums - 1) < 1e-2) & (values >= 0).all(-1))
        needed = "Rows of targets must be probabilities that sum to 1"
        fix = f"For independent labels, pass loss=jc.losses.binary_cross_entropy. {_FOR_REGRESSION}"
    else:
        wrong = ~((values >= 0) & (values < classes) & (values == np.round(values)))
        needed = f"Labels must be whole numbers from 0 to {classes - 1}, one for each output"
        fix = (
            f"Number the classes from 0, and give the last layer one output each. {_FOR_REGRESSION}"
        )
    if wrong.any():
        where = np.unravel_index(wrong.argmax(), wrong.shape)
        raise ValueError(f"{needed}, but sample {where[0]} has {values[where]}. {fix}")


def class_weights(outputs: Any, targets: Array) -> Array:
    """`targets` as rows of probabilities for outputs of that shape. A bad label's row is NaN."""
    if not isinstance(targets, jax.core.Tracer):
        check_classes(outputs, targets)
    if _are_rows(outputs, targets):
        return jnp.asarray(targets, jnp.float32)
    labels = jnp.asarray(targets, jnp.float32).reshape(targets.shape[0], *outputs.shape[1:-1], 1)
    hot = labels == jax.lax.broadcasted_iota(jnp.float32, outputs.shape, len(outputs.shape) - 1)
    return jnp.where(hot.any(-1, keepdims=True), hot.astype(jnp.float32), jnp.nan)


def _are_rows(outputs: Any, targets: Any) -> bool:
    """Whether targets are rows of probabilities rather than class numbers."""
    _require_arrays(outputs, targets)
    if len(outputs.shape) < 2 or outputs.shape[-1] < 2:
        raise ValueError(
            f"Classification needs one output per class, but the outputs are {outputs.shape}. "
            f"For a single yes-or-no output, pass loss=jc.losses.binary_cross_entropy. "
            f"{_FOR_REGRESSION}"
        )
    between = outputs.shape[1:-1]
    if targets.shape[1:] not in (between, (*between, 1), outputs.shape[1:]):
        raise ValueError(
            f"Targets of shape {targets.shape} do not fit outputs of {outputs.shape}. To give "
            f"one prediction per image, put jc.flatten() or jc.global_avg_pool() before the head."
        )
    return targets.shape[1:] == outputs.shape[1:]


def _aligned(outputs: Array, targets: Array) -> tuple[Array, Array]:
    _require_arrays(outputs, targets)
    if targets.shape != outputs.shape and not differ_by_last_axis(outputs.shape, targets.shape):
        raise ValueError(f"Targets of shape {targets.shape} do not fit outputs of {outputs.shape}.")
    outputs = widen(jnp.asarray(outputs))
    return outputs, jnp.asarray(targets, outputs.dtype).reshape(outputs.shape)


def differ_by_last_axis(first: tuple[int, ...], second: tuple[int, ...]) -> bool:
    """Whether the shapes are like `(N,)` and `(N, 1)`, which would broadcast to `(N, N)`."""
    return first == (*second, 1) or second == (*first, 1)


def _require_arrays(outputs: Any, targets: Any) -> None:
    if not (hasattr(outputs, "shape") and hasattr(targets, "shape")):
        raise ValueError(
            f"This loss compares one array with another, but got outputs {describe(outputs)} and "
            f"targets {describe(targets)}. Pass a loss(outputs, targets) of your own."
        )
