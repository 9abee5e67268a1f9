"""Class labels in their forms: numbers, columns of numbers, or rows of probabilities."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxcnn.core.settings import require_int
from jaxcnn.core.shapes import describe
from jaxcnn.kernels.dtypes import as_float, widen
from jaxcnn.training.ignored import IGNORED_LABEL, is_ignored

_FOR_REGRESSION = "For regression, pass loss=jc.losses.squared_error."


def as_probabilities(outputs: Any, targets: Array, ignore: int | None = None) -> Array:
    """`targets` as rows of probabilities, for outputs of that shape.

    The row of an ignored label is zero. That of a bad label is NaN under `jit`, and else an error.
    """
    _require_label(ignore)
    are_rows = are_probabilities(outputs, targets)
    if targets.shape[:1] != outputs.shape[:1]:
        raise ValueError(f"Targets of shape {targets.shape} do not fit outputs of {outputs.shape}.")
    if not isinstance(targets, jax.core.Tracer):
        check_labels(outputs, targets, ignore)
    values = jnp.asarray(targets, jnp.float32)
    classes = jax.lax.broadcasted_iota(jnp.float32, outputs.shape, len(outputs.shape) - 1)
    if are_rows:
        return jnp.where(is_ignored(values) | _is_label(classes, ignore), 0, values)
    labels = values.reshape(*outputs.shape[:-1], 1)
    one_hot = labels == classes
    rows = jnp.where(one_hot.any(-1, keepdims=True), one_hot.astype(jnp.float32), jnp.nan)
    return jnp.where(is_ignored(labels) | _is_label(labels, ignore), 0, rows)


def check_labels(
    outputs: Any, targets: Any, ignore: int | None = None, first_sample: int = 0
) -> None:
    """Refuse concrete targets, for any number of samples, that `cross_entropy` cannot take."""
    are_rows = are_probabilities(outputs, targets)
    values, classes = np.asarray(targets), outputs.shape[-1]
    if are_rows:
        sums = values.sum(-1, dtype=np.float64)
        right = ((abs(sums - 1) < 1e-2) & (values >= 0).all(-1)) | is_ignored(values).all(-1)
        needed = "Rows of targets must be probabilities that sum to 1"
        fix = "For independent labels, pass loss=jc.losses.binary_cross_entropy."
    else:
        right = (values >= 0) & (values < classes) & (values == np.round(values))
        if not right.all():
            right |= is_ignored(values) | _is_label(values, ignore)
        needed = f"Labels must be whole numbers from 0 to {classes - 1}, one for each output"
        fix = (
            "Number the classes from 0, and give the last layer one output each. To skip a label, "
            "pass loss=functools.partial(jc.losses.cross_entropy, ignore=label)."
        )
    if not right.all():
        where = np.unravel_index(right.argmin(), right.shape)
        raise ValueError(
            f"{needed}, but sample {first_sample + where[0]} has {values[where]}. {fix} "
            f"{_FOR_REGRESSION}"
        )


def as_pairs(
    outputs: Array, targets: Array, ignore: int | None = None
) -> tuple[Array, Array, Array]:
    """Outputs and targets as floats of one shape, and which of them are not ignored."""
    _require_label(ignore)
    require_arrays(outputs, targets)
    shape = outputs.shape
    if targets.shape not in (shape, (*shape, 1)) and (*targets.shape, 1) != shape:
        raise ValueError(f"Targets of shape {targets.shape} do not fit outputs of {shape}.")
    outputs = widen(as_float(jnp.asarray(outputs)))
    targets = jnp.asarray(targets, outputs.dtype).reshape(shape)
    kept = ~(is_ignored(targets) | _is_label(targets, ignore))
    # A mark that reached a loss would turn the gradient to NaN.
    return outputs, jnp.where(kept, targets, 0), kept


def check_binary(targets: Any, ignore: int | None = None, first_sample: int = 0) -> None:
    """Refuse concrete targets that `binary_cross_entropy` cannot take."""
    for leaf in jax.tree.leaves(targets):
        right = ((leaf >= 0) & (leaf <= 1)) | _is_label(leaf, ignore)
        if not right.all():
            where = np.unravel_index(right.argmin(), leaf.shape)
            raise ValueError(
                f"Binary targets must be from 0 to 1, but sample {first_sample + where[0]} has "
                f"{leaf[where]}. To skip a label, give the loss ignore=label."
            )


def are_probabilities(outputs: Any, targets: Any) -> bool:
    """Whether targets are rows of probabilities rather than class numbers."""
    require_arrays(outputs, targets)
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


def require_arrays(outputs: Any, targets: Any) -> None:
    if targets is None:
        raise ValueError(
            "The data has no targets. Label it, or pass a loss(outputs, targets) that needs none."
        )
    if not (hasattr(outputs, "shape") and hasattr(targets, "shape")):
        raise ValueError(
            f"This loss compares one array with another, but got outputs {describe(outputs)} and "
            f"targets {describe(targets)}. Pass a loss(outputs, targets) of your own."
        )


def _require_label(ignore: int | None) -> None:
    if ignore is not None:
        require_int("ignore", ignore, IGNORED_LABEL)


def _is_label(values: Any, label: int | None) -> Any:
    return False if label is None else values == label
