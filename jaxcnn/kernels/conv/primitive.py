"""Convolution as a JAX primitive, so that its algorithm is chosen when a program is lowered.

`<conv(x, w), y>` is linear in each of `x`, `w` and `y`. The primitive computes any one of them
from the other two, so its derivatives of every order are the primitive again. Under `vmap` the
operands gain leading axes of separate problems.
"""

import functools
from collections.abc import Callable
from typing import Any

import chex
import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching

from jaxcnn.kernels import platform
from jaxcnn.kernels.conv import cpu, xla
from jaxcnn.kernels.conv.problem import Convolution, Direction

conv_p = Primitive("jaxcnn_conv")


def convolve(x: Array, w: Array, conv: Convolution) -> Array:
    chex.assert_shape(x, (None, *conv.input_size, conv.inputs))
    chex.assert_shape(w, conv.kernel_shape)
    return conv_p.bind(*platform.vary_together(x, w), direction=Direction.OUTPUT, conv=conv)


@conv_p.def_abstract_eval
def _result_type(a: Any, b: Any, *, direction: Direction, conv: Convolution) -> Any:
    depth = _depth(a, conv)
    shape = a.shape[:depth] + conv.result_shape(direction, a.shape[depth])
    return a.update(shape=shape, weak_type=False)


def _depth(operand: Any, conv: Convolution) -> int:
    """How many leading axes hold separate problems."""
    return operand.ndim - conv.window.rank - 2


def _transpose(
    first: bool, cotangent: Array, a: Any, b: Any, *, direction: Direction, conv: Convolution
) -> Array:
    """Put the cotangent in the result's place, and solve for the operand that it replaces."""
    values = dict(zip((*direction.operands, direction), (a, b, cotangent), strict=True))
    wanted = direction.operands[0 if first else 1]
    return conv_p.bind(*(values[role] for role in wanted.operands), direction=wanted, conv=conv)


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


def _for_each_problem(solve: Callable[..., Array]) -> Callable[..., Array]:
    def stacked(a: Array, b: Array, *, direction: Direction, conv: Convolution) -> Array:
        one = functools.partial(solve, direction=direction, conv=conv)
        for _ in range(_depth(a, conv)):
            one = jax.vmap(one)
        return one(a, b)

    return stacked


ad.defbilinear(conv_p, functools.partial(_transpose, True), functools.partial(_transpose, False))
batching.primitive_batchers[conv_p] = _batch
platform.implement(conv_p, *map(_for_each_problem, (cpu.solve, xla.solve, xla.solve_on_cpu)))
