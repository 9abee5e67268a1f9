"""Operations along whole axes: reductions, running totals, softmax and sorting."""

import functools
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from jaxcnn.io.onnx.operators import Axes, Expansions, operator, operators, shaped
from jaxcnn.kernels.window import is_fixed

_REDUCTIONS = {
    "sum": "ReduceSum",
    "prod": "ReduceProd",
    "max": "ReduceMax",
    "min": "ReduceMin",
}
_RUNNING = {
    "prod": jnp.multiply,
    "max": jnp.maximum,
    "min": jnp.minimum,
    "logsumexp": jnp.logaddexp,
}


def _reduce(kind: str, x: Array, *, axes: tuple[int, ...], **_: Any) -> Array:
    if not axes:
        return x
    kept = shaped(x, dict.fromkeys(axes, 1))
    return operator(kind, x, Axes(tuple(axes)), result=kept).squeeze(axes)


def _mean(x: Array, *, axes: tuple[int, ...], **_: Any) -> Array:
    if x.ndim < 4 or tuple(axes) != tuple(range(1, x.ndim - 1)):
        return _reduce("ReduceMean", x, axes=axes)
    kept = shaped(x, dict.fromkeys(axes, 1))
    return operator("GlobalAveragePool", x, result=kept, channels_first=True).squeeze(axes)


def _logical(kind: str, x: Array, **params: Any) -> Array:
    if x.dtype != bool:
        raise NotImplementedError("integers")
    return _reduce(kind, x, **params)


def _position(kind: str, x: Array, *, axes: tuple[int], result: Any, **_: Any) -> Array:
    kept = shaped(x, {axes[0]: 1}, result.dtype)
    return operator(kind, x, result=kept, axis=Axes(axes[0])).squeeze(axes)


def _softmax(kind: str, x: Array, *, axis: int, **_: Any) -> Array:
    return operator(kind, x, result=x, axis=Axes(axis))


def _cumsum(x: Array, *, axis: int, reverse: bool, **_: Any) -> Array:
    return operator("CumSum", x, Axes(axis), result=x, reverse=int(reverse))


def _running(combine: Callable, x: Array, *, axis: int, reverse: bool, **_: Any) -> Array:
    if not is_fixed(x.shape[axis]):
        raise NotImplementedError("an axis of any size")
    return lax.associative_scan(combine, x, reverse, axis)


def _top_k(x: Array, *, k: Any, axis: int, largest: bool = True, **_: Any) -> list[Array]:
    results = [shaped(x, {axis: k}), shaped(x, {axis: k}, jnp.int32)]
    return operators("TopK", x, (k,), results=results, axis=Axes(axis), largest=int(largest))


def _sort(*arrays: Array, dimension: int, num_keys: int, **_: Any) -> list[Array]:
    # `TopK` is stable, so sorting by the last key first leaves the first key in charge.
    for key in reversed(range(num_keys)):
        x = arrays[key]
        order = _top_k(x, k=x.shape[dimension], axis=dimension, largest=False)[1]
        arrays = tuple(
            operator("GatherElements", array, order, result=array, axis=Axes(dimension))
            for array in arrays
        )
    return list(arrays)


EXPANSIONS: Expansions = {
    **{f"reduce_{name}": functools.partial(_reduce, kind) for name, kind in _REDUCTIONS.items()},
    **{f"cum{name}": functools.partial(_running, combine) for name, combine in _RUNNING.items()},
    "reduce_mean": _mean,
    "reduce_and": functools.partial(_logical, "ReduceMin"),
    "reduce_or": functools.partial(_logical, "ReduceMax"),
    "argmax": functools.partial(_position, "ArgMax"),
    "argmin": functools.partial(_position, "ArgMin"),
    "softmax": functools.partial(_softmax, "Softmax"),
    "log_softmax": functools.partial(_softmax, "LogSoftmax"),
    "cumsum": _cumsum,
    "top_k": _top_k,
    "sort": _sort,
}
