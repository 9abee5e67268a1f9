"""Convolutions and matrix products."""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxcnn.core.geometry import Geometry
from jaxcnn.io.onnx.operators import Expansions, operator, shaped
from jaxcnn.io.onnx.rules.shaping import pad
from jaxcnn.io.onnx.translator import Rule, Translator
from jaxcnn.io.onnx.values import Step
from jaxcnn.kernels.conv import xla
from jaxcnn.kernels.conv.problem import Convolution, Direction
from jaxcnn.kernels.window import Window, is_fixed


def _our_convolution(translator: Translator, step: Step) -> None:
    x, conv, direction = step.inputs[0], step.params["conv"], step.params["direction"]
    problems = x.ndim - conv.window.rank - 2
    if problems or direction is not Direction.OUTPUT:
        solve = functools.partial(xla.solve, direction=direction, conv=conv)
        for _ in range(problems):
            solve = jax.vmap(solve)
        translator.expand(step, lambda a, b, **_: solve(a, b))
    elif conv.is_dense and (x.ndim == 2 or translator.tensors.order([x], x.ndim)[-1] == x.ndim - 1):
        translator.expand(step, _dense)
    else:
        translator.expand(step, _transposed if conv.transposed else _forward)


def _dense(x: Array, kernel: Array, *bias: Array, result: Any, **_: Any) -> Array:
    matrix = kernel.reshape(kernel.shape[-2:])
    if x.ndim == 2:
        return operator("Gemm", x, matrix, *bias, result=result)
    y = operator("MatMul", x, matrix, result=result)
    return y + bias[0] if bias else y


def _forward(
    x: Array, kernel: Array, *bias: Array, conv: Convolution, result: Any, **_: Any
) -> Array:
    return _convolve(x, kernel, bias, conv.window, conv.groups, result)


def _convolve(
    x: Array, kernel: Array, bias: tuple[Array, ...], window: Window, groups: int, result: Any
) -> Array:
    """The channels are last, and the kernel is `(*size, inputs, outputs)`."""
    padding: dict[str, Any] = {}
    lows, highs = zip(*window.padding, strict=True)
    if is_fixed(lows, highs) and min(lows + highs) >= 0:
        padding["pads"] = lows + highs
    elif _is_same_upper(window):
        padding["auto_pad"] = "SAME_UPPER"
    else:
        x = pad(x, dict(enumerate(window.padding, start=1)), 0)
    return operator(
        "Conv",
        x,
        jnp.moveaxis(kernel, (-1, -2), (0, 1)),
        *bias,
        result=result,
        channels_first=True,
        **_geometry(window, groups),
        **padding,
    )


def _is_same_upper(window: Window) -> bool:
    """Runtimes differ on `auto_pad` with dilation, and with strides that skip pixels."""
    same = Geometry(window.size, window.stride, window.dilation, None).on(window.input_size)
    covers = all(size >= stride for size, stride in zip(window.size, window.stride, strict=True))
    return window.padding == same.padding and covers and set(window.dilation) == {1}


def _geometry(window: Window, groups: int) -> dict[str, Any]:
    sizes = {"kernel_shape": window.size, "strides": window.stride, "dilations": window.dilation}
    return {**sizes, "group": groups}


def _transposed(
    x: Array, kernel: Array, *bias: Array, conv: Convolution, result: Any, **_: Any
) -> Array:
    window = conv.window
    by_group = kernel.reshape(*kernel.shape[:-1], conv.groups, -1)
    weights = lax.collapse(jnp.moveaxis(by_group, (-2, -3, -1), (0, 1, 2)), 0, 2)
    # A negative margin adds pixels that no input reaches. `output_padding` adds less than a stride.
    lows, highs = zip(*window.padding, strict=True)
    added = tuple(max(0, -high) for high in highs)
    if any(more >= stride for more, stride in zip(added, window.stride, strict=True)):
        y = xla.solve(x, kernel, Direction.OUTPUT, conv)
        return y + bias[0] if bias else y
    return operator(
        "ConvTranspose",
        x,
        weights,
        *bias,
        result=result,
        channels_first=True,
        pads=(*lows, *(max(0, high) for high in highs)),
        output_padding=added,
        **_geometry(window, conv.groups),
    )


def _general_convolution(
    x: Array,
    kernel: Array,
    *,
    dimension_numbers: lax.ConvDimensionNumbers,
    window_strides: tuple,
    padding: tuple,
    lhs_dilation: tuple,
    rhs_dilation: tuple,
    feature_group_count: int,
    batch_group_count: int,
    result: Any,
    **_: Any,
) -> Array:
    if batch_group_count != 1 or not is_fixed(kernel.shape, feature_group_count):
        raise NotImplementedError("a kernel for each sample")
    if result.dtype.kind != "f":
        raise NotImplementedError("integers")

    def channels_last(spec: tuple[int, ...]) -> tuple[int, ...]:
        return (spec[0], *spec[2:], spec[1])

    x_spec, kernel_spec, y_spec = map(tuple, dimension_numbers)
    x = x.astype(result.dtype).transpose(channels_last(x_spec))
    kernel = kernel.astype(result.dtype).transpose(*kernel_spec[2:], kernel_spec[1], kernel_spec[0])
    gaps = [(0, 0, spread - 1) for spread in (1, *lhs_dilation, 1)]
    x = lax.pad(x, jnp.zeros((), x.dtype), gaps)
    window = Window(x.shape[1:-1], kernel.shape[:-2], window_strides, rhs_dilation, tuple(padding))
    y_axes = channels_last(y_spec)
    last = shaped(result, {place: result.shape[axis] for place, axis in enumerate(y_axes)})
    y = _convolve(x, kernel, (), window, feature_group_count, last)
    return jnp.moveaxis(y, range(y.ndim), y_axes)


def _dot(a: Array, b: Array, *, dimension_numbers: tuple, result: Any, **_: Any) -> Array:
    (a_summed, b_summed), (a_batch, b_batch) = dimension_numbers
    a_free = [axis for axis in range(a.ndim) if axis not in (*a_summed, *a_batch)]
    b_free = [axis for axis in range(b.ndim) if axis not in (*b_summed, *b_batch)]
    batch = [a.shape[axis] for axis in a_batch]
    rows = [a.shape[axis] for axis in a_free]
    depth = math.prod(a.shape[axis] for axis in a_summed)
    columns = math.prod(b.shape[axis] for axis in b_free)
    if batch or not rows:  # Otherwise `MatMul` broadcasts the matrix over the leading axes.
        rows = [math.prod(rows)]
    a = a.astype(result.dtype).transpose((*a_batch, *a_free, *a_summed))
    b = b.astype(result.dtype).transpose((*b_batch, *b_summed, *b_free))
    product = operator(
        "MatMul",
        a.reshape(*batch, *rows, depth),
        b.reshape(*batch, depth, columns),
        result=jax.ShapeDtypeStruct((*batch, *rows, columns), result.dtype),
    )
    return product.reshape(result.shape)


RULES: dict[str, Rule] = {"jaxcnn_conv": _our_convolution}

EXPANSIONS: Expansions = {"conv_general_dilated": _general_convolution, "dot_general": _dot}
