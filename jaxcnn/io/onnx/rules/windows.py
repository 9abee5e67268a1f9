"""Pooling: `lax.reduce_window` with a sum, a mean, a maximum or a minimum."""

import functools
import math
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxcnn.io.onnx.operators import Axes, Expansions, operator, shaped
from jaxcnn.io.onnx.rules.shaping import pad
from jaxcnn.kernels.window import is_fixed

_COMBINE = {"sum": jnp.add, "mean": jnp.add, "max": jnp.maximum, "min": jnp.minimum}


def _reduce_window(
    reduction: str,
    x: Array,
    *,
    window_dimensions: tuple,
    window_strides: tuple,
    padding: tuple,
    base_dilation: tuple,
    window_dilation: tuple,
    result: Any,
    **_: Any,
) -> Array:
    size, stride = tuple(window_dimensions), tuple(window_strides)
    if not is_fixed(size, stride):
        raise NotImplementedError("a window of any size")
    fill = _neutral(reduction, x.dtype)
    x = lax.pad(x, fill, [(0, 0, spread - 1) for spread in base_dilation])
    margins = zip(padding, size, strict=True)
    if not (is_fixed(padding) and all(0 <= n < taps for pair, taps in margins for n in pair)):
        x, padding = pad(x, dict(enumerate(padding)), fill), ((0, 0),) * x.ndim

    still = [size[axis] == stride[axis] == 1 for axis in range(x.ndim)]
    is_pool = 3 <= x.ndim <= 5 and x.dtype == jnp.float32 and set(window_dilation) == {1}
    if not (is_pool and still[0] and (still[-1] or still[1])):
        x = pad(x, dict(enumerate(padding)), fill)
        total = _tap_by_tap(reduction, x, size, stride, window_dilation, result.shape)
        return total / math.prod(size) if reduction == "mean" else total

    spatial = slice(1, -1) if still[-1] else slice(2, None)
    lows, highs = zip(*padding[spatial], strict=True)
    pool = functools.partial(
        operator,
        result=result,
        channels_first=still[-1],
        kernel_shape=size[spatial],
        strides=stride[spatial],
        pads=lows + highs,
    )
    if reduction in ("max", "min"):
        return pool("MaxPool", x) if reduction == "max" else -pool("MaxPool", -x)
    mean = pool("AveragePool", x, count_include_pad=1)
    return mean if reduction == "mean" else mean * math.prod(size)


def _neutral(reduction: str, dtype: np.dtype) -> np.ndarray:
    if reduction in ("sum", "mean"):
        return np.zeros((), dtype)
    if dtype.kind in "iu":
        return np.array(np.iinfo(dtype).min if reduction == "max" else np.iinfo(dtype).max, dtype)
    if dtype.kind == "b":
        return np.array(reduction == "min")
    return np.array(-np.inf if reduction == "max" else np.inf, dtype)


def _tap_by_tap(
    reduction: str, x: Array, size: tuple, stride: tuple, dilation: tuple, shape: tuple
) -> Array:
    """For windows that ONNX's pools do not take. Each axis is reduced in turn."""
    for axis, (taps, step, gap) in enumerate(zip(size, stride, dilation, strict=True)):
        if taps == step == 1:
            continue
        reach, result = (shape[axis] - 1) * step + 1, shaped(x, {axis: shape[axis]})
        views = [
            operator("Slice", x, (start,), (start + reach,), Axes((axis,)), (step,), result=result)
            for start in range(0, taps * gap, gap)
        ]
        x = functools.reduce(_COMBINE[reduction], views)
    return x


EXPANSIONS: Expansions = {
    f"reduce_window_{reduction}": functools.partial(_reduce_window, reduction)
    for reduction in _COMBINE
}
