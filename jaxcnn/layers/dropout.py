"""Dropping values, channels or whole branches at random."""

from collections.abc import Callable

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jaxcnn.core import ops
from jaxcnn.core.deferred import finish
from jaxcnn.core.layer import Layer, factory
from jaxcnn.core.settings import require_number
from jaxcnn.core.shapes import PyTree
from jaxcnn.kernels.dtypes import wide_dtype
from jaxcnn.kernels.gate import gated
from jaxcnn.kernels.masks import keep_mask
from jaxcnn.layers.base import Shape, random, require_float, require_rank
from jaxcnn.layers.fusion import fusing, pending


@factory
def dropout(rate: ArrayLike) -> Layer:
    """Zero each value with probability `rate` in training, and scale up the rest.

    Example:
        >>> mode = jc.train_mode(jax.random.key(0))
        >>> y, _ = jc.dropout(0.5).apply({}, {}, jnp.ones((1, 99)), mode)
        >>> jnp.unique(y).tolist()
        [0.0, 2.0]
    """
    return _masking(ops.Dropout(rate, "value"), lambda shape: shape)


@factory
def channel_dropout(rate: ArrayLike) -> Layer:
    """Zero whole feature maps with probability `rate` in training, and scale up the rest."""

    def per_map(shape: Shape) -> Shape:
        require_rank(shape, 2, "(batch, ..., channels)")
        return (shape[0], *(1,) * (len(shape) - 2), shape[-1])

    return _masking(ops.Dropout(rate, "channel"), per_map)


@factory
def drop_path(rate: ArrayLike) -> Layer:
    """Zero whole samples with probability `rate`. In a residual body, it is stochastic depth."""
    return _masking(
        ops.Dropout(rate, "sample"), lambda shape: (*shape[:1], *(1,) * (len(shape) - 1))
    )


def _masking(op: ops.Dropout, mask_shape: Callable[[Shape], Shape]) -> Layer:
    rate = op.rate
    require_number("rate", rate, 0, 1)

    def drop(key: Array, x: Array) -> PyTree:
        kept = 1 - jnp.asarray(rate, wide_dtype(x.dtype))
        # At rate 1 nothing is kept, but a division by zero would still reach the gradient.
        boost = 1 / jnp.where(kept > 0, kept, 1)
        if op.unit == "value":
            return pending(x).dropout(key, rate, boost)
        factors = jnp.where(keep_mask(key, rate, mask_shape(x.shape)), boost, 0)
        if x.ndim > 1:
            factors = jnp.broadcast_to(factors, (*factors.shape[:-1], x.shape[-1]))
        return gated(finish(x), factors, drops=True)

    return fusing(random(drop, op=op, check=lambda x: mask_shape(require_float(x).shape)))
