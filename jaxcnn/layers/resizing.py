"""Layers that give feature maps another size."""

import math
import operator

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxcnn.core import ops
from jaxcnn.core.errors import LayerError
from jaxcnn.core.geometry import Size, as_size, spatial_size
from jaxcnn.core.layer import Layer, factory
from jaxcnn.core.settings import require_choice
from jaxcnn.kernels import paired
from jaxcnn.kernels.upsample import Upsample
from jaxcnn.kernels.window import is_fixed
from jaxcnn.layers.base import on_array, require_float, widened


@factory
def resize(size: Size, method: str = "linear", *, antialias: bool = False) -> Layer:
    """Resample to `size` whatever the input's size, as PyTorch's `interpolate` does.

    `method` is `"linear"` or `"nearest-exact"`, which align pixel centres, or `"nearest"`, which
    aligns their first corners. With `antialias`, linear shrinking averages all the pixels covered.

    Example:
        >>> x = jnp.array([0.0, 6]).reshape(1, 2, 1)
        >>> jc.resize((3,)).apply({}, {}, x, jc.eval_mode())[0].ravel().tolist()
        [0.0, 3.0, 6.0]
    """
    sizes = as_size("size", size)
    require_choice("method", method, ("linear", "nearest", "nearest-exact"))
    if antialias and method != "linear":
        raise LayerError(f"antialias needs the method 'linear', but got {method!r}.")
    op = ops.Resize(sizes, method, antialias)
    return on_array(lambda x: resized(x, sizes, method, antialias=antialias), op=op)


@factory
def pixel_shuffle(factor: Size) -> Layer:
    """Enlarge each spatial axis by `factor`, with pixels taken from channels in PyTorch's order.

    Example:
        >>> jc.summary(jc.pixel_shuffle(2), (1, 8, 8, 12)).output.shape
        (1, 16, 16, 3)
    """
    factors = as_size("factor", factor)
    rank, block = len(factors), math.prod(factors)

    def shuffle(x: Array) -> Array:
        lengths = spatial_size(x.shape, rank)
        if x.shape[-1] % block:
            raise LayerError(f"needs a multiple of {block} channels, but got input {x.shape}.")
        channels = x.shape[-1] // block
        blocks = x.reshape(*x.shape[:-1], channels, *factors)
        # Each axis of the block goes just after the spatial axis that it enlarges.
        blocks = jnp.moveaxis(blocks, range(-rank, 0), range(2, 2 * rank + 1, 2))
        return blocks.reshape(x.shape[0], *map(operator.mul, lengths, factors), channels)

    return on_array(shuffle, op=ops.PixelShuffle(factors))


def resized(
    x: Array, size: tuple[int, ...], method: str = "linear", *, antialias: bool = False
) -> Array:
    """The arithmetic of `resize`, for a size that is known only in a forward function."""
    lengths = spatial_size(x.shape, len(size))
    if method == "linear":
        require_float(x)
    if lengths == size:
        return x
    if all(new % old == 0 for new, old in zip(size, lengths, strict=True)):
        factors = tuple(new // old for new, old in zip(size, lengths, strict=True))
        return paired.call(Upsample(factors, method == "linear"), {"x": x})["y"]
    if method == "linear":
        shape = (x.shape[0], *size, x.shape[-1])
        return widened(lambda x: jax.image.resize(x, shape, "linear", antialias), x)
    return widened(lambda x: _nearest(x, size, centred=method == "nearest-exact"), x)


def _nearest(x: Array, size: tuple[int, ...], *, centred: bool) -> Array:
    for axis, length in enumerate(size, start=1):
        half_pixels = 2 * (np if is_fixed(length) else jnp).arange(length) + centred
        x = jnp.take(x, half_pixels * x.shape[axis] // (2 * length), axis, mode="clip")
    return x
