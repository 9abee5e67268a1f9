"""Convolution as a JAX primitive, so that its algorithm is chosen when a program is lowered.

`<conv(x, w), y>` is linear in each of `x`, `w` and `y`. The primitive computes any one of them
from the other two, so its derivatives of every order are the primitive again. Under `vmap` the
operands gain leading axes of separate problems. Only lowering sees the final shapes and platform.
"""

import functools
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import chex
import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from jaxcnn.kernels.conv import cpu, xla
from jaxcnn.kernels.conv.problem import Convolution, Direction, Solver
from jaxcnn.kernels.window import Window

conv_p = Primitive("jaxcnn_conv")


def conv(x: Array, w: Array, window: Window, groups: int = 1) -> Array:
    """Slide `w (*size, inputs / groups, outputs)` over `x (N, *input_size, inputs)`."""
    return _bind(x, w, Direction.OUTPUT, Convolution(window, x.shape[-1], w.shape[-1], groups))


def conv_transpose(y: Array, w: Array, window: Window, groups: int = 1) -> Array:
    """The adjoint of `conv` in `x`: `(N, *output_size, outputs) -> (N, *input_size, inputs)`."""
    problem = Convolution(window, w.shape[-2] * groups, w.shape[-1], groups)
    return _bind(y, w, Direction.INPUT, problem)


def _bind(a: Array, b: Array, direction: Direction, conv: Convolution) -> Array:
    chex.assert_shape(a, (None, *conv.result_shape(direction.operands[0], 1)[1:]))
    chex.assert_shape(b, conv.kernel_shape)
    # Under `shard_map` both operands must vary over the same devices; the transpose of this cast
    # is what sums a kernel's gradient over them.
    a, b = _vary_like(a, b), _vary_like(b, a)
    precision = jax.config.jax_default_matmul_precision
    return conv_p.bind(a, b, direction=direction, conv=conv, precision=precision)


def _vary_like(array: Array, other: Array) -> Array:
    have, need = (jax.typeof(v).manual_axis_type.varying for v in (array, other))
    return lax.pcast(array, tuple(need - have), to="varying") if need - have else array


@functools.partial(jax.jit, static_argnames=("direction", "conv", "precision"))
def _compiled(a: Array, b: Array, **params: Any) -> Array:
    # Values are concrete under `jax.disable_jit`, and when `jax.debug_nans` seeks a NaN's source.
    if not isinstance(a, jax.core.Tracer):
        return _by_xla(a, b, params["direction"], params["conv"])
    return conv_p.bind(a, b, **params)


conv_p.def_impl(_compiled)


@conv_p.def_abstract_eval
def _result_type(a: Any, b: Any, *, direction: Direction, conv: Convolution, precision: Any) -> Any:
    depth = _depth(a, conv)
    shape = a.shape[:depth] + conv.result_shape(direction, a.shape[depth])
    return a.update(shape=shape, weak_type=False)


def _depth(operand: Any, conv: Convolution) -> int:
    """How many leading axes hold separate problems."""
    return operand.ndim - conv.window.rank - 2


def _transpose(first: bool, cotangent: Array, a: Any, b: Any, **params: Any) -> Array:
    """Put the cotangent in the result's place, and solve for the operand that it replaces."""
    direction = params["direction"]
    values = dict(zip((*direction.operands, direction), (a, b, cotangent), strict=True))
    wanted = direction.operands[0 if first else 1]
    return conv_p.bind(
        *(values[role] for role in wanted.operands), **{**params, "direction": wanted}
    )


def _batch(operands: Any, axes: Any, **params: Any) -> tuple[Array, int]:
    (a, b), (a_axis, b_axis) = operands, axes
    if b_axis is None and params["direction"] is not Direction.KERNEL:
        # One kernel for all: the mapped axis is just more samples.
        depth = _depth(b, params["conv"])
        a = jnp.moveaxis(a, a_axis, depth)
        result = conv_p.bind(lax.collapse(a, depth, depth + 2), b, **params)
        return result.reshape(a.shape[: depth + 2] + result.shape[depth + 1 :]), depth
    size = b.shape[b_axis] if a_axis is None else a.shape[a_axis]
    stacked = (
        batching.bdim_at_front(v, axis, size) for v, axis in zip(operands, axes, strict=True)
    )
    return conv_p.bind(*stacked, **params), 0


def _by_xla(a: Array, b: Array, direction: Direction, conv: Convolution) -> Array:
    if _depth(a, conv):
        return jax.vmap(lambda a, b: _by_xla(a, b, direction, conv))(a, b)
    return xla.ALGORITHMS[direction](a, b, conv)


def _on_cpu(a: Array, b: Array, direction: Direction, conv: Convolution) -> Array:
    # The CPU's loops over samples need to know how many there are.
    known = all(isinstance(n, int) and n > 0 for n in a.shape)
    return (cpu.convolve if known else _by_xla)(a, b, direction, conv)


def _lowering(fn: Solver) -> Callable:
    def lower(
        context: Any, a: Any, b: Any, *, direction: Direction, conv: Convolution, precision: Any
    ) -> Any:
        devices = context.module_context.axis_context
        sharded = isinstance(devices, mlir.ShardingContext) and devices.num_devices > 1
        problem = replace(conv, sharded=sharded)
        with jax.default_matmul_precision(precision):
            return mlir.lower_fun(
                lambda a, b: fn(a, b, direction, problem), multiple_results=False
            )(context, a, b)

    return lower


ad.defbilinear(conv_p, functools.partial(_transpose, True), functools.partial(_transpose, False))
batching.primitive_batchers[conv_p] = _batch
mlir.register_lowering(conv_p, _lowering(_by_xla))
mlir.register_lowering(conv_p, _lowering(_on_cpu), platform="cpu")
