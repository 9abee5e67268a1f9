"""Operations that move numbers to places that are known when the model is traced."""

import functools
import itertools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxcnn.io.onnx.operators import Axes, Expansions, operator, shaped
from jaxcnn.io.onnx.translator import Rule, Translator
from jaxcnn.io.onnx.values import Step
from jaxcnn.kernels.window import is_fixed

_BEFORE_THE_START = np.iinfo(np.int64).min


def _transpose(translator: Translator, step: Step) -> None:
    axes = {old: new for new, old in enumerate(step.params["permutation"])}
    translator.tensors.relabel(step.outputs[0], step.inputs[0], axes)


def _broadcast(translator: Translator, step: Step) -> None:
    axes = dict(enumerate(step.params["broadcast_dimensions"]))
    translator.tensors.relabel(step.outputs[0], step.inputs[0], axes)


def _reshape(translator: Translator, step: Step) -> None:
    graph, tensors, (x,), (y,) = translator.graph, translator.tensors, step.inputs, step.outputs
    if step.name == "reshape" and step.params["dimensions"] is not None:
        order = step.params["dimensions"]
        return translator.expand(step, lambda x, **_: x.transpose(order).reshape(y.shape))
    groups = _groups(x.shape, y.shape)
    if all(len(old) == len(new) == 1 for old, new in groups):
        return tensors.relabel(y, x, {old: new for (old,), (new,) in groups})

    # The layout can stay if the axes of each group lie together in it.
    order = tensors.order([x], x.ndim)
    held = [axis for axis in order if x.shape[axis] != 1]
    placed = sorted(groups, key=lambda group: held.index(group[0][0]))
    layout = [axis for _, new in placed for axis in new]
    if held == sorted(held) or held != [axis for old, _ in placed for axis in old]:
        order, layout = tuple(range(x.ndim)), list(range(y.ndim))
    sizes = [y.shape[axis] for axis in layout]
    if sum(not is_fixed(size) for size in sizes) == 1 and 0 not in sizes:
        sizes = [size if is_fixed(size) else -1 for size in sizes]
    attributes: dict[str, Any] = {} if -1 in sizes else {"allowzero": 1}
    name = graph.add("Reshape", tensors.whole(x, order), graph.sizes(sizes), **attributes)
    tensors.put(y, name, layout)


def _groups(old: tuple, new: tuple) -> list[tuple[list[int], list[int]]]:
    """Runs of old and of new axes that hold the same numbers, less the axes of length 1."""
    before, after = ([axis for axis, n in enumerate(shape) if n != 1] for shape in (old, new))
    cuts = [
        (i, j)
        for i, j in itertools.product(range(1, len(before)), range(1, len(after)))
        if math.prod(old[: before[i]]) == math.prod(new[: after[j]]) and 0 not in old
    ]
    bounds = itertools.pairwise([(0, 0), *cuts, (len(before), len(after))])
    return [(before[i:k], after[j:m]) for (i, j), (k, m) in bounds if before]


def _slice(
    x: Array, *, start_indices: tuple, limit_indices: tuple, strides: Any, result: Any, **_: Any
) -> Array:
    axes = tuple(axis for axis in range(x.ndim) if result.shape[axis] != x.shape[axis])
    starts, stops, steps = (
        tuple(values[axis] for axis in axes)
        for values in (start_indices, limit_indices, strides or (1,) * x.ndim)
    )
    return operator("Slice", x, starts, stops, Axes(axes), steps, result=result) if axes else x


def _reverse(x: Array, *, dimensions: tuple[int, ...], **_: Any) -> Array:
    if not dimensions:
        return x
    back, stops = (-1,) * len(dimensions), (_BEFORE_THE_START,) * len(dimensions)
    return operator("Slice", x, back, stops, Axes(tuple(dimensions)), back, result=x)


def _split(x: Array, *, sizes: tuple, axis: int, **_: Any) -> list[Array]:
    bounds = itertools.pairwise([0, *itertools.accumulate(sizes)])
    return [lax.slice_in_dim(x, start, stop, axis=axis) for start, stop in bounds]


def _unstack(x: Array, *, axis: int, **_: Any) -> list[Array]:
    return [lax.index_in_dim(x, index, axis, keepdims=False) for index in range(x.shape[axis])]


def _stack(*arrays: Array, axis: int, **_: Any) -> Array:
    return jnp.concatenate([jnp.expand_dims(array, axis) for array in arrays], axis)


def _concatenate(*arrays: Array, dimension: int, result: Any, **_: Any) -> Array:
    parts = [array for array in arrays if array.shape[dimension] != 0]
    if len(parts) == 1:
        return parts[0]
    return operator("Concat", *parts, result=result, axis=Axes(dimension))


def _tile(x: Array, *, reps: tuple, result: Any, **_: Any) -> Array:
    pairs = [length for pair in zip(reps, x.shape, strict=True) for length in pair]
    return lax.broadcast_in_dim(x, pairs, range(1, 2 * x.ndim, 2)).reshape(result.shape)


def _pad(x: Array, value: Array, *, padding_config: tuple, result: Any, **_: Any) -> Array:
    margins = {}
    for axis, (low, high, gap) in enumerate(padding_config):
        if gap:
            # Each number gets a gap after it, and the last gap is cut off with the margin.
            rows = jnp.expand_dims(x, axis + 1)
            rows = pad(rows, {axis + 1: (0, gap)}, value)
            x = lax.collapse(rows, axis, axis + 2)
        margins[axis] = low, high - gap
    return pad(x, margins, value)


def pad(x: Array, margins: dict[int, tuple[Any, Any]], value: Any) -> Array:
    """`x` with a `(low, high)` margin on some axes. A negative one crops."""
    margins = {axis: pair for axis, pair in margins.items() if tuple(pair) != (0, 0)}
    if not margins:
        return x
    if x.itemsize == 2:  # Runtimes pad no 16-bit integers.
        return pad(x.astype(jnp.int32), margins, value).astype(x.dtype)
    lows, highs = zip(*margins.values(), strict=True)
    result = shaped(x, {axis: x.shape[axis] + sum(pair) for axis, pair in margins.items()})
    fill = jnp.asarray(value, x.dtype)
    return operator("Pad", x, (*lows, *highs), fill, Axes(tuple(margins)), result=result)


def _iota(*, dimension: int, result: Any, **_: Any) -> Array:
    length = result.shape[dimension]
    counted: Any
    if is_fixed(length):
        counted = np.arange(length)
    else:
        bounds = map(functools.partial(jnp.asarray, dtype=jnp.int32), (0, length, 1))
        counted = operator("Range", *bounds, result=jax.ShapeDtypeStruct((length,), jnp.int32))
    return lax.broadcast_in_dim(counted.astype(result.dtype), result.shape, (dimension,))


RULES: dict[str, Rule] = {
    "transpose": _transpose,
    "broadcast_in_dim": _broadcast,
    "reshape": _reshape,
    "squeeze": _reshape,
}

EXPANSIONS: Expansions = {
    "slice": _slice,
    "rev": _reverse,
    "split": _split,
    "unstack": _unstack,
    "stack": _stack,
    "concatenate": _concatenate,
    "tile": _tile,
    "pad": _pad,
    "iota": _iota,
    "empty": lambda *, result, **_: jnp.zeros(result.shape, result.dtype),
}
