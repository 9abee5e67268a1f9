"""Layers that prepare a model's input."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike, DTypeLike

from jaxcnn.core import ops
from jaxcnn.core.errors import LayerError
from jaxcnn.core.layer import Layer, factory
from jaxcnn.core.mode import Mode
from jaxcnn.core.settings import require_number
from jaxcnn.core.shapes import PyTree
from jaxcnn.kernels.dtypes import as_float, widen
from jaxcnn.layers.base import on_array, per_channel, plain


@factory
def rescale(factor: ArrayLike, offset: ArrayLike = 0.0) -> Layer:
    """`x * factor + offset`. Integer input, such as uint8 images, becomes float32.

    Example:
        >>> x = jnp.array([[0, 255]], jnp.uint8)
        >>> jc.rescale(1 / 255).apply({}, {}, x, jc.eval_mode())[0].tolist()
        [[0.0, 1.0]]
    """
    require_number("factor", factor)
    require_number("offset", offset)

    def scale(x: Array) -> Array:
        x = as_float(x)
        return (widen(x) * factor + offset).astype(x.dtype)

    return on_array(scale, op=ops.Rescale(factor, offset))


@factory
def normalize(mean: ArrayLike | Sequence[float], std: ArrayLike | Sequence[float]) -> Layer:
    """`(x - mean) / std`, each one number or one per channel. Integer input becomes float32."""
    for number in _numbers(mean):
        require_number("mean", number)
    for number in _numbers(std):
        require_number("std", number, 0, above=True)

    def shift(x: Array) -> Array:
        x = as_float(x)
        centre, deviation = (per_channel(jnp.asarray(v, widen(x).dtype), x) for v in (mean, std))
        if not {centre.size, deviation.size} <= {1, x.shape[-1]}:
            raise LayerError(f"needs one mean and std per channel, but got input {x.shape}.")
        return ((widen(x) - centre) / deviation).astype(x.dtype)

    return on_array(shift, op=ops.Normalize(mean, std))


@factory
def cast(dtype: DTypeLike) -> Layer:
    """Convert the input. Later layers follow, so `cast(jnp.bfloat16)` is mixed precision."""
    target = jnp.dtype(dtype)

    def convert(x: PyTree, mode: Mode) -> PyTree:
        return jax.tree.map(lambda leaf: jnp.asarray(leaf).astype(target), x)

    return plain(convert, op=ops.Cast(target))


def _numbers(values: ArrayLike | Sequence[float]) -> list:
    if isinstance(values, tuple | list):
        return list(values)
    return list(values.ravel()) if hasattr(values, "ravel") else [values]
