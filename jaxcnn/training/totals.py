"""The arithmetic of `losses`, in a form that adds up over batches."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array
from jax.typing import ArrayLike

from jaxcnn.core.settings import require_number
from jaxcnn.kernels.dtypes import as_float, widen
from jaxcnn.training.labels import are_probabilities, as_pairs, as_probabilities, check_binary

ClassWeights = ArrayLike | Sequence[ArrayLike] | Mapping[int, ArrayLike]

_LEAST_DOUBT = 1e-12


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


def cross_entropy(
    logits: Array,
    targets: Array,
    smoothing: ArrayLike = 0.0,
    weights: ClassWeights | None = None,
    ignore: int | None = None,
    gamma: ArrayLike | None = None,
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
    if gamma is not None:
        # Below a gamma of 1, the slope at a probability of exactly 1 would be infinite.
        shares = shares * jnp.maximum(-jnp.expm1(-surprise), _LEAST_DOUBT) ** gamma
    # A class that is masked with -inf, and has no share, must not turn the sum to NaN.
    values = (shares * jnp.where(shares == 0, 0, surprise)).sum(-1)
    return Totals(sample_mean(values), sample_mean(counts))


def accuracy(outputs: Array, targets: Array, ignore: int | None = None) -> Totals:
    rows, kept = _kept_rows(outputs, targets, ignore)
    is_nan = jnp.isnan(outputs) | jnp.isnan(rows)
    return Totals.of((outputs.argmax(-1) == rows.argmax(-1)) & ~is_nan.any(-1), kept)


def focal(
    logits: Array,
    targets: Array,
    gamma: ArrayLike = 2.0,
    weights: ClassWeights | None = None,
    ignore: int | None = None,
) -> Totals:
    require_number("gamma", gamma, 0)
    return cross_entropy(logits, targets, 0.0, weights, ignore, gamma)


def dice(
    logits: Array,
    targets: Array,
    smooth: ArrayLike = 1.0,
    weights: ClassWeights | None = None,
    ignore: int | None = None,
) -> Totals:
    rows, kept = _kept_rows(logits, targets, ignore)
    # optax takes no mask, so an ignored pixel gives all its probability to one more class.
    real = jnp.where(kept[..., None], widen(as_float(logits)), -jnp.inf)
    padded = jnp.concatenate([real, jnp.where(kept, -jnp.inf, 0)[..., None]], -1)
    rows = jnp.concatenate([rows, ~kept[..., None]], -1, dtype=rows.dtype)
    of_class = _dice_of_classes(padded, rows, logits.shape, smooth)[:, :-1]
    is_scored = np.arange(logits.shape[-1]) != ignore
    return _mean_of_classes(of_class, kept[..., None] & is_scored[(None,) * kept.ndim], weights)


def binary_dice(
    logits: Array,
    targets: Array,
    smooth: ArrayLike = 1.0,
    weights: ClassWeights | None = None,
    ignore: int | None = None,
) -> Totals:
    logits, targets, kept = _binary_pairs(logits, targets, ignore)
    # optax applies a sigmoid where the last axis has one value.
    masked = jnp.where(kept, logits, -jnp.inf)[..., None]
    of_class = _dice_of_classes(masked, targets[..., None], logits.shape, smooth)[..., 0]
    return _mean_of_classes(of_class, kept, weights)


def _dice_of_classes(
    logits: Array, targets: Array, shape: tuple[int, ...], smooth: ArrayLike
) -> Array:
    require_number("smooth", smooth, 0, above=True)
    if len(shape) < 3:
        raise ValueError(f"A Dice loss needs outputs for each pixel, but they are {shape}.")
    pixels: Any = tuple(range(1, len(shape) - 1))
    return optax.losses.dice_loss(logits, targets, smooth=smooth, reduction="none", axis=pixels)


def _mean_of_classes(values: Array, kept: Array, weights: ClassWeights | None) -> Totals:
    """Of `(N, classes)`, leaving out those of which no pixel is `kept`."""
    shares = kept.any(range(1, kept.ndim - 1)).astype(values.dtype)
    if weights is not None:
        shares = shares * _checked_weights(weights, values.shape[-1])[None]
    return Totals(sample_mean(values * shares), sample_mean(shares))


def binary_cross_entropy(
    logits: Array,
    targets: Array,
    positive_weight: ClassWeights | None = None,
    ignore: int | None = None,
) -> Totals:
    logits, targets, kept = _binary_pairs(logits, targets, ignore)
    values = optax.sigmoid_binary_cross_entropy(logits, targets)
    if positive_weight is not None:
        factors: Any = positive_weight
        if isinstance(factors, Sequence | Mapping) or np.ndim(factors):
            labels = logits.shape[-1] if logits.ndim > 1 else 1
            factors = _checked_weights(factors, labels, of_columns=True)
        else:
            require_number("positive_weight", factors, 0)
        extra = jnp.broadcast_to(factors, logits.shape) - 1
        values = values - extra * targets * jax.nn.log_sigmoid(logits)
    return Totals.of(values, kept)


def binary_accuracy(logits: Array, targets: Array, ignore: int | None = None) -> Totals:
    logits, targets, kept = as_pairs(logits, targets, ignore)
    return Totals.of(jnp.where(targets > 0.5, logits > 0, logits <= 0), kept)


def binary_focal(
    logits: Array,
    targets: Array,
    gamma: Any = 2.0,
    alpha: Any = None,
    ignore: int | None = None,
) -> Totals:
    require_number("gamma", gamma, 0)
    if alpha is not None:
        require_number("alpha", alpha, 0, 1)
    logits, targets, kept = _binary_pairs(logits, targets, ignore)
    return Totals.of(optax.sigmoid_focal_loss(logits, targets, alpha=alpha, gamma=gamma), kept)


def squared_error(outputs: Array, targets: Array) -> Totals:
    outputs, targets, kept = as_pairs(outputs, targets)
    return Totals.of(jnp.square(outputs - targets), kept)


def absolute_error(outputs: Array, targets: Array) -> Totals:
    outputs, targets, kept = as_pairs(outputs, targets)
    return Totals.of(jnp.abs(outputs - targets), kept)


def _binary_pairs(logits: Array, targets: Array, ignore: int | None) -> tuple[Array, Array, Array]:
    """`as_pairs`, with targets that are checked where they are concrete."""
    logits, targets, kept = as_pairs(logits, targets, ignore)
    if not isinstance(targets, jax.core.Tracer):
        check_binary(targets)
    return logits, targets, kept


def _kept_rows(outputs: Array, targets: Array, ignore: int | None) -> tuple[Array, Array]:
    """Rows of probabilities, and which of them are not ignored."""
    rows = as_probabilities(outputs, targets, ignore)
    return rows, (rows != 0).any(-1)


def _checked_weights(weights: Any, classes: int, of_columns: bool = False) -> Array:
    if isinstance(weights, str):
        raise ValueError(f"weights needs one number for each class, but got {weights!r}.")
    if hasattr(weights, "keys"):
        weights = _in_class_order(weights, classes, of_columns)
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


def _in_class_order(weights: Any, classes: int, of_columns: bool) -> list[Any]:
    """The values of a dict or a pandas series, whose `value_counts` puts common classes first."""
    by_key = dict(weights.items())
    if by_key.keys() == set(range(classes)):
        return [by_key[number] for number in range(classes)]
    if not isinstance(weights, Mapping):
        # A statistic of a frame's columns is in the order of the labels, sorted or not.
        follows_columns = of_columns and weights.name not in ("count", "proportion")
        if follows_columns or weights.index.is_monotonic_increasing:
            return list(weights)
    raise ValueError(
        f"weights has the keys {list(by_key)!r:.80}, which are not the class numbers 0 to "
        f"{classes - 1}. List the weights in the classes' order: "
        f"[weights[name] for name in classes]."
    )


def sample_mean(values: Array, keep_axes: int = 1) -> Array:
    """The mean over all axes but the first, in at least float32."""
    return widen(as_float(values)).mean(range(keep_axes, values.ndim))
