"""Losses and metrics: functions of `(outputs, targets)` that give one float32 value per sample.

Each averages over any axes between the batch and the last, so per-pixel targets need nothing more.
None of them broadcasts. Where some targets are ignored or weighted, the values are scaled so that
their mean over the batch is the weighted mean.
"""

import functools
import operator
from collections.abc import Callable, Sequence, Sized
from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jaxcnn.core.printing import format_value
from jaxcnn.core.settings import require_number
from jaxcnn.training import totals
from jaxcnn.training.totals import ClassWeights, Totals

__all__ = [
    "absolute_error",
    "accuracy",
    "binary_accuracy",
    "binary_cross_entropy",
    "binary_dice",
    "binary_focal",
    "combine",
    "cross_entropy",
    "dice",
    "focal",
    "squared_error",
]

Score = Callable[..., Any]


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
        weights: One for each class: a list, or a dict or a pandas series by class number. As in
            PyTorch, the batch's loss is divided by the total weight of its class numbers, or by
            the number of its rows of probabilities.
        ignore: A label that counts for nothing, such as 255 for unlabelled pixels.

    Example:
        >>> round(jc.losses.cross_entropy(jnp.zeros((1, 2)), jnp.array([1])).item(), 3)
        0.693
        >>> losses = jc.losses.cross_entropy(jnp.zeros((2, 2)), jnp.array([1, 255]), ignore=255)
        >>> round(losses.mean().item(), 3)
        0.693
    """
    return totals.cross_entropy(logits, targets, smoothing, weights, ignore).per_sample()


def accuracy(outputs: Array, targets: Array, ignore: int | None = None) -> Array:
    """1 where the largest output is the target's class, and else 0. NaN outputs are wrong."""
    return totals.accuracy(outputs, targets, ignore).per_sample()


def focal(
    logits: Array,
    targets: Array,
    gamma: ArrayLike = 2.0,
    weights: ClassWeights | None = None,
    ignore: int | None = None,
) -> Array:
    """`cross_entropy` with each class's term times `(1 - p) ** gamma`, so easy samples fade."""
    return totals.focal(logits, targets, gamma, weights, ignore).per_sample()


def dice(
    logits: Array,
    targets: Array,
    smooth: ArrayLike = 1.0,
    weights: ClassWeights | None = None,
    ignore: int | None = None,
) -> Array:
    """`optax.losses.dice_loss` on each image's kept pixels, as a weighted mean over classes."""
    return totals.dice(logits, targets, smooth, weights, ignore).per_sample()


def binary_cross_entropy(
    logits: Array,
    targets: Array,
    positive_weight: ClassWeights | None = None,
    ignore: int | None = None,
) -> Array:
    """Sigmoid cross-entropy, for a single yes-or-no output or for several independent labels.

    `positive_weight` is PyTorch's `pos_weight`: a factor for the positive targets' term, or one for
    each label. Targets equal to `ignore` count for nothing.
    """
    return totals.binary_cross_entropy(logits, targets, positive_weight, ignore).per_sample()


def binary_accuracy(logits: Array, targets: Array, ignore: int | None = None) -> Array:
    """The share of logits whose sign agrees with the target."""
    return totals.binary_accuracy(logits, targets, ignore).per_sample()


def binary_focal(
    logits: Array,
    targets: Array,
    gamma: ArrayLike = 2.0,
    alpha: ArrayLike | None = None,
    ignore: int | None = None,
) -> Array:
    """`optax.sigmoid_focal_loss`. Positives are weighted by `alpha`, negatives by `1 - alpha`."""
    return totals.binary_focal(logits, targets, gamma, alpha, ignore).per_sample()


def binary_dice(
    logits: Array,
    targets: Array,
    smooth: ArrayLike = 1.0,
    weights: ClassWeights | None = None,
    ignore: int | None = None,
) -> Array:
    """`dice` with a sigmoid on each channel: for one mask, or for several that may overlap."""
    return totals.binary_dice(logits, targets, smooth, weights, ignore).per_sample()


def squared_error(outputs: Array, targets: Array) -> Array:
    """The mean squared difference."""
    return totals.squared_error(outputs, targets).per_sample()


def absolute_error(outputs: Array, targets: Array) -> Array:
    """The mean absolute difference."""
    return totals.absolute_error(outputs, targets).per_sample()


def combine(*terms: Callable[..., Array], factors: Sequence[ArrayLike] | None = None) -> "Sum":
    """The sum of several losses, each times its factor, and each normalised as it is alone.

    A label that one of them ignores is ignored by all, and by the metrics.

    Example:
        >>> both = jc.losses.combine(jc.losses.squared_error, jc.losses.absolute_error)
        >>> both(jnp.zeros(1), jnp.full(1, 3.0)).tolist()
        [12.0]
    """
    factors = [1.0] * len(terms) if factors is None else factors
    has_factors = isinstance(factors, Sized) and len(factors) == len(terms)
    if not (terms and all(map(callable, terms)) and has_factors):
        raise TypeError(
            f"combine takes losses, and a factor for each, but got {format_value(terms):.80} and "
            f"the factors {format_value(factors):.80}."
        )
    for factor in factors:
        require_number("Each factor", factor)
    ignore = ignored_label(Sum(terms, tuple(factors)))
    return Sum(tuple(ignoring(term, ignore) for term in terms), tuple(factors))


@dataclass(frozen=True, eq=False)
class Sum:
    """What `combine` gives."""

    terms: tuple[Callable[..., Array], ...]
    factors: tuple[Any, ...]

    def __call__(self, outputs: Array, targets: Array) -> Array:
        values = [totals.sample_mean(term(outputs, targets)) for term in self.terms]
        return sum(map(operator.mul, self.factors, values), jnp.zeros_like(values[0]))


#: Each loss and metric, with the function of the same arguments that gives its `Totals`.
TOTALS: dict[Callable[..., Array], Callable[..., Totals]] = {
    cross_entropy: totals.cross_entropy,
    accuracy: totals.accuracy,
    focal: totals.focal,
    dice: totals.dice,
    binary_cross_entropy: totals.binary_cross_entropy,
    binary_accuracy: totals.binary_accuracy,
    binary_focal: totals.binary_focal,
    binary_dice: totals.binary_dice,
    squared_error: totals.squared_error,
    absolute_error: totals.absolute_error,
}
#: Those whose targets are one class of several, and those whose are a yes or no for each output.
OF_CLASSES = (cross_entropy, focal, dice, accuracy)
OF_LABELS = (binary_cross_entropy, binary_focal, binary_dice, binary_accuracy)


def bare(fn: Score) -> Score:
    """`fn` without the settings that `functools.partial` gave it. A sum goes by its first term."""
    fn = terms(fn)[0]
    return fn.func if isinstance(fn, functools.partial) else fn


def ignored_label(fn: Score) -> int | None:
    """The label that one of our losses or metrics was told to skip."""
    labels = (settings(term).get("ignore") for term in terms(fn) if is_built_in(term))
    return next((label for label in labels if label is not None), None)


def terms(fn: Score) -> list[Score]:
    """The functions that `fn` is a sum of, or else itself."""
    return [part for term in fn.terms for part in terms(term)] if isinstance(fn, Sum) else [fn]


def settings(fn: Score) -> dict[str, Any]:
    return fn.keywords if isinstance(fn, functools.partial) else {}


def is_built_in(fn: Score) -> bool:
    is_ours = any(bare(fn) is ours for ours in TOTALS)
    return is_ours and not isinstance(fn, Sum) and not getattr(fn, "args", ())


def ignoring(fn: Score, ignore: int | None) -> Score:
    """`fn`, told to skip that label if it is one of ours that has not been told otherwise."""
    takes_labels = is_built_in(fn) and bare(fn) in OF_CLASSES + OF_LABELS
    if takes_labels and ignore is not None and "ignore" not in settings(fn):
        return functools.partial(fn, ignore=ignore)
    return fn
