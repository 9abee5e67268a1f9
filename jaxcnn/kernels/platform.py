"""Which programs get the CPU's kernels."""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.extend.core import Primitive
from jax.interpreters import mlir

from jaxcnn.kernels.compiler import host

_DTYPES = jnp.float32, jnp.bfloat16, jnp.float16


def may_use_kernels(x: Any) -> bool:
    """Whether a program that is being traced for `x` could end up with kernels."""
    return jax.default_backend() == "cpu" and _kernels_take(x)


def implement(
    primitive: Primitive, fast: Callable, plain: Callable, plain_on_cpu: Callable | None = None
) -> None:
    """Give a primitive its forms, each a function of its operands and parameters."""

    def lower(fn: Callable) -> Callable:
        return mlir.lower_fun(fn, multiple_results=primitive.multiple_results)

    def lower_for_cpu(context: Any, *values: Any, **params: Any) -> Any:
        types = [*context.avals_in[:1], *context.avals_out]
        suits = _kernels_take(types[0]) and all(map(_has_values, (*context.avals_in, *types)))
        chosen = fast if suits and _runs_here(context.module_context) else plain_on_cpu or plain
        return lower(chosen)(context, *values, **params)

    @functools.partial(jax.jit, static_argnums=0)
    def compiled(params: tuple, *operands: Array) -> Any:
        # Values are concrete under `jax.disable_jit`, and when `jax.debug_nans` seeks a NaN.
        is_traced = isinstance(operands[0], jax.core.Tracer)
        return (primitive.bind if is_traced else plain)(*operands, **dict(params))

    primitive.def_impl(lambda *operands, **params: compiled(tuple(params.items()), *operands))
    mlir.register_lowering(primitive, lower(plain))
    mlir.register_lowering(primitive, lower_for_cpu, platform="cpu")


def vary_together(*arrays: Array) -> list[Array]:
    """Under `shard_map`, make all vary over the same devices. Gradients are summed over those."""
    axes = [jax.typeof(array).manual_axis_type.varying for array in arrays]
    every = frozenset().union(*axes)
    return [
        lax.pcast(array, tuple(every - own), to="varying") if every - own else array
        for array, own in zip(arrays, axes, strict=True)
    ]


def _kernels_take(x: Any) -> bool:
    return x.dtype in _DTYPES and _has_values(x) and host() is not None


def _has_values(x: Any) -> bool:
    return all(isinstance(length, int) and length > 0 for length in x.shape)


def _runs_here(module: Any) -> bool:
    """A kernel exists only in this process, and XLA cannot divide one among devices."""
    if module.lowering_parameters.for_export:
        return False
    devices = module.axis_context
    if isinstance(devices, mlir.ShardingContext):
        return devices.num_devices == 1
    automatic = [
        size for axis, size in devices.mesh.shape.items() if axis not in devices.manual_axes
    ]
    return math.prod(automatic) == 1
