"""XLA's own convolution: the plain form, for accelerators and exported programs."""

from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxcnn.kernels.conv.problem import Convolution, Direction
from jaxcnn.kernels.dtypes import wide_dtype, widen


def solve(a: Array, b: Array, direction: Direction, conv: Convolution) -> Array:
    """Compute `direction` from its operands."""
    if direction is Direction.OUTPUT:
        return _output(a, b, conv)
    like = jnp.zeros_like(a, shape=conv.result_shape(direction, a.shape[0]))
    if direction is Direction.INPUT:
        return jax.linear_transpose(lambda x: _output(x, b, conv), like)(a)[0]
    return jax.linear_transpose(lambda w: _output(a, w, conv), like)(b)[0]


def solve_on_cpu(a: Array, b: Array, direction: Direction, conv: Convolution) -> Array:
    """For what the kernels do not take. In a loop, XLA's own gradients run up to 80× slower."""
    if direction is Direction.KERNEL:
        return _kernel_gradient_by_taps(widen(a), widen(b), conv).astype(a.dtype)
    if direction is Direction.INPUT:
        return _input_gradient_as_output(a, b, conv)
    return _output(a, b, conv)


def _output(x: Array, w: Array, conv: Convolution) -> Array:
    if conv.is_dense:
        matrix, sums = w.reshape(w.shape[-2:]), wide_dtype(x.dtype)
        product = jnp.dot(x, matrix, precision=conv.precision, preferred_element_type=sums)
        return product.astype(x.dtype)
    window = conv.window
    stride, gaps, padding = window.stride, None, window.padding
    if conv.transposed:
        stride, gaps, padding = (1,) * window.rank, window.stride, window.mirrored().padding
        w = jnp.flip(w, range(window.rank))
    channels_last = (0, window.rank + 1, *range(1, window.rank + 1))
    kernel = (window.rank + 1, window.rank, *range(window.rank))
    with jax.default_matmul_precision(conv.precision):
        return lax.conv_general_dilated(
            x,
            w,
            stride,
            padding,
            lhs_dilation=gaps,
            rhs_dilation=window.dilation,
            dimension_numbers=lax.ConvDimensionNumbers(channels_last, kernel, channels_last),
            feature_group_count=conv.groups,
        )


def _input_gradient_as_output(y: Array, w: Array, conv: Convolution) -> Array:
    """The adjoint convolution, with its kernel already in the layout that XLA's fast code takes."""
    adjoint = replace(
        conv, inputs=conv.outputs, outputs=conv.inputs, transposed=not conv.transposed
    )
    swapped = w.reshape(*w.shape[:-1], conv.groups, -1).swapaxes(-1, -3)
    return _output(y, swapped.reshape(adjoint.kernel_shape), adjoint)


def _kernel_gradient_by_taps(x: Array, y: Array, conv: Convolution) -> Array:
    """One matmul for each tap."""
    window = conv.window
    under, over = (y, x) if conv.transposed else (x, y)
    padded = window.pad(under)
    reach = (under.shape[0], *window.mirrored().input_size, under.shape[-1])

    def in_groups(pixels: Array) -> Array:
        return pixels.reshape(*pixels.shape[:-1], conv.groups, pixels.shape[-1] // conv.groups)

    def one_tap(start: Array) -> Array:
        view = lax.dynamic_slice(padded, (np.int32(0), *jnp.unstack(start), np.int32(0)), reach)
        view = view[(slice(None), *(slice(None, None, stride) for stride in window.stride))]
        inputs, outputs = (over, view) if conv.transposed else (view, over)
        axes = tuple(range(x.ndim - 1))
        numbers = (axes, axes), ((x.ndim - 1,), (x.ndim - 1,))
        return lax.dot_general(in_groups(inputs), in_groups(outputs), numbers).swapaxes(0, 1)

    starts = np.array(list(np.ndindex(*window.size)), np.int32) * np.int32([window.dilation])
    return lax.map(one_tap, starts).reshape(conv.kernel_shape)
