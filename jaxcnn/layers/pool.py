"""Pooling: over windows, to a given size, or over whole feature maps."""

import functools
import math
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxcnn.core import ops
from jaxcnn.core.errors import LayerError
from jaxcnn.core.geometry import (
    Geometry,
    Padding,
    Size,
    as_size,
    require_fit,
    spatial_size,
)
from jaxcnn.core.layer import Layer, factory
from jaxcnn.core.shapes import PyTree
from jaxcnn.kernels.dtypes import widen
from jaxcnn.kernels.pool import Pool
from jaxcnn.kernels.reductions import average_cells, first_max
from jaxcnn.kernels.window import Window, is_fixed
from jaxcnn.layers.base import on_array, require_float, require_rank, widened
from jaxcnn.layers.fusion import fusing, pending


@factory
def max_pool(
    window: Size, *, stride: Size | None = None, padding: Padding = "valid", ceil_mode: bool = False
) -> Layer:
    """Keep each window's maximum. Padding never wins, and the first of a tie gets the gradient.

    `stride` defaults to the window. `ceil_mode` keeps a last, partial window, as PyTorch does.

    Example:
        >>> x = jnp.array([1.0, 2, 3, 4, 5]).reshape(1, 5, 1)
        >>> jc.max_pool((2,), ceil_mode=True).apply({}, {}, x, jc.eval_mode())[0].ravel().tolist()
        [2.0, 4.0, 5.0]
    """
    geometry = _geometry(window, stride, padding)

    def maximum(x: Array) -> PyTree:
        pool = Pool(_place(geometry, x, ceil_mode), "max")
        return pending(x).window(pool) if jnp.issubdtype(x.dtype, jnp.floating) else pool.plain(x)

    return fusing(on_array(maximum, op=ops.MaxPool(geometry, ceil_mode)))


@factory
def avg_pool(
    window: Size,
    *,
    stride: Size | None = None,
    padding: Padding = "valid",
    ceil_mode: bool = False,
    count_padding: bool = False,
) -> Layer:
    """Average each window. With `count_padding`, padding counts as zeros in the average.

    Example:
        >>> x = jnp.array([1.0, 2]).reshape(1, 2, 1)
        >>> pool = jc.avg_pool((2,), stride=1, padding="same")
        >>> pool.apply({}, {}, x, jc.eval_mode())[0].ravel().tolist()
        [1.5, 2.0]
    """
    geometry = _geometry(window, stride, padding)

    def average(x: Array) -> PyTree:
        placed = _place(geometry, require_float(x), ceil_mode)
        means = pending(x).window(Pool(placed, "mean"))
        counted = geometry.on(placed.input_size) if count_padding else _unpadded(placed)
        if counted.padding == placed.padding:
            return means
        corrections = placed.taps / _counts(placed, counted)
        if is_fixed(placed.input_size) and (corrections == 1).all():
            return means
        return widened(lambda y: y * corrections.astype(y.dtype), means.finish())

    return fusing(on_array(average, op=ops.AvgPool(geometry, ceil_mode, count_padding)))


@factory
def adaptive_avg_pool(size: Size) -> Layer:
    """Average down to `size` whatever the input's size, with PyTorch's windows.

    Example:
        >>> x = jnp.array([1.0, 2, 3, 4, 5]).reshape(1, 5, 1)
        >>> jc.adaptive_avg_pool((3,)).apply({}, {}, x, jc.eval_mode())[0].ravel().round(2).tolist()
        [1.5, 3.0, 4.5]
    """
    sizes = as_size("size", size)

    def average(x: Array) -> Array:
        lengths = spatial_size(require_float(x).shape, len(sizes))
        y = widen(x)
        for axis, (length, cells) in enumerate(zip(lengths, sizes, strict=True), start=1):
            y = average_cells(y, axis, cells) if length != cells else y
        return y.astype(x.dtype)

    return on_array(average, op=ops.AdaptiveAvgPool(sizes))


@factory
def global_avg_pool(*, keep_axes: bool = False) -> Layer:
    """Average each channel over all spatial axes; `keep_axes` leaves those with length 1."""

    def average(x: Array) -> Array:
        return require_float(x).mean(_spatial_axes(x), keepdims=keep_axes)

    return on_array(average, op=ops.GlobalPool("mean", keep_axes))


@factory
def global_max_pool(*, keep_axes: bool = False) -> Layer:
    """Keep each channel's maximum over all spatial axes; `keep_axes` leaves those with length 1."""

    def maximum(x: Array) -> Array:
        axes = _spatial_axes(x)
        if not is_fixed(x.shape[1:-1]):  # JAX may not see that their product is positive.
            return x.max(axes, keepdims=keep_axes)
        y = first_max(x.reshape(x.shape[0], math.prod(x.shape[1:-1]), x.shape[-1]))
        return jnp.expand_dims(y, axes) if keep_axes else y

    return on_array(maximum, op=ops.GlobalPool("max", keep_axes))


def _spatial_axes(x: Array) -> tuple[int, ...]:
    require_rank(x.shape, 3, "(batch, *spatial axes, channels)")
    return tuple(range(1, x.ndim - 1))


def _geometry(window: Size, stride: Size | None, padding: Padding) -> Geometry:
    size = as_size("window", window)
    geometry = Geometry.of(size, size if stride is None else stride, 1, padding)
    if geometry.padding and any(max(p) >= n for p, n in zip(geometry.padding, size, strict=True)):
        raise LayerError(f"padding ({padding}) must be less than the window ({window}).")
    return geometry


def _place(geometry: Geometry, x: Array, ceil_mode: bool) -> Window:
    window = geometry.on(spatial_size(x.shape, len(geometry.size)))
    if ceil_mode:
        # Round up, but no window may start beyond the input.
        axes = zip(window.size, window.stride, window.padding, strict=True)
        padding = tuple((low, jax.core.min_dim(high + s - 1, k - 1)) for k, s, (low, high) in axes)
        window = replace(window, padding=padding)
        if is_fixed(window.input_size):
            read = window.covering(window.output_size).padding
            window = replace(window, padding=tuple((low, max(0, high)) for low, high in read))
    return require_fit(window)


def _unpadded(window: Window) -> Window:
    return replace(window, padding=((0, 0),) * window.rank)


def _counts(window: Window, counted: Window) -> np.ndarray:
    """How many of each window's taps fall on `counted`'s input or padding: `(1, *output, 1)`."""
    # At an export's free size, they are counted when the model runs.
    xp: Any = np if is_fixed(window.input_size) else jnp
    per_axis = []
    for axis, (low, high) in enumerate(counted.padding):
        starts = xp.arange(window.output_size[axis]) * window.stride[axis] - window.padding[axis][0]
        ends = xp.minimum(starts + window.size[axis], window.input_size[axis] + high)
        per_axis.append(ends - xp.maximum(starts, -low))
    return functools.reduce(xp.multiply, xp.ix_(*per_axis))[None, ..., None]
