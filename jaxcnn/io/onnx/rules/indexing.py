"""Reading and writing at computed places. Places outside the array are treated as JAX does."""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxcnn.io.onnx.operators import Axes, Expansions, operator, shaped

_SCATTERS = {"": "none", "-add": "add", "-mul": "mul", "-max": "max", "-min": "min"}


def take(x: Array, indices: Array, axis: int) -> Array:
    """`jnp.take`, for `indices` that are all inside `x`."""
    shape = (*x.shape[:axis], *indices.shape, *x.shape[axis + 1 :])
    result = jax.ShapeDtypeStruct(shape, x.dtype)
    return operator(
        "Gather", x, indices, result=result, axis=Axes(axis) if indices.ndim == 1 else axis
    )


def _held_inside(start: Array, length: Any, size: Any) -> Array:
    return jnp.clip(start.astype(jnp.int32), 0, jnp.asarray(length - size, jnp.int32))


def _dynamic_slice(x: Array, *starts: Array, slice_sizes: tuple, **_: Any) -> Array:
    for axis, (start, size) in enumerate(zip(starts, slice_sizes, strict=True)):
        if size != x.shape[axis]:
            first = _held_inside(start, x.shape[axis], size)[None]
            stop = first + jnp.asarray(size, jnp.int32)
            x = operator("Slice", x, first, stop, Axes((axis,)), result=shaped(x, {axis: size}))
    return x


def _dynamic_update_slice(x: Array, update: Array, *starts: Array, **_: Any) -> Array:
    inside = jnp.asarray(True)
    for axis, (start, size) in enumerate(zip(starts, update.shape, strict=True)):
        if size != x.shape[axis]:
            offsets = lax.iota(jnp.int32, x.shape[axis]) - _held_inside(start, x.shape[axis], size)
            held = _held_inside(offsets, size, 1)
            update = take(update, held, axis)
            inside &= lax.broadcast_in_dim(held == offsets, x.shape, (axis,))
    return jnp.where(inside, update, x)


def _gather(
    x: Array,
    indices: Array,
    *,
    dimension_numbers: lax.GatherDimensionNumbers,
    slice_sizes: tuple,
    mode: lax.GatherScatterMode,
    fill_value: Any,
    **_: Any,
) -> Array:
    numbers, batch_shape = dimension_numbers, indices.shape[:-1]
    given = {
        axis: lax.index_in_dim(indices, place, -1, keepdims=False).astype(jnp.int32)
        for place, axis in enumerate(numbers.start_index_map)
    }
    starts = {axis: _held_inside(i, x.shape[axis], slice_sizes[axis]) for axis, i in given.items()}
    pairs = zip(numbers.operand_batching_dims, numbers.start_indices_batching_dims, strict=True)
    starts |= {axis: lax.broadcasted_iota(jnp.int32, batch_shape, other) for axis, other in pairs}

    if batch_shape:
        slices = _slices_at(x, starts, slice_sizes, batch_shape)
    else:
        corner = [starts.get(axis, jnp.int32(0)) for axis in range(x.ndim)]
        slices = _dynamic_slice(x, *corner, slice_sizes=slice_sizes)
    dropped = (*numbers.collapsed_slice_dims, *numbers.operand_batching_dims)
    y = slices.squeeze([len(batch_shape) + axis for axis in dropped])
    y = jnp.moveaxis(y, range(len(batch_shape), y.ndim), numbers.offset_dims)
    if mode != lax.GatherScatterMode.FILL_OR_DROP or not given:
        return y
    inside = functools.reduce(jnp.logical_and, (starts[axis] == i for axis, i in given.items()))
    batch_axes = [axis for axis in range(y.ndim) if axis not in numbers.offset_dims]
    inside = lax.broadcast_in_dim(inside, y.shape, batch_axes)
    return jnp.where(inside, y, jnp.asarray(fill_value, y.dtype))


def _slices_at(x: Array, starts: dict[int, Array], sizes: tuple, batch_shape: tuple) -> Array:
    """A slice of `sizes` for each start, as `(*batch_shape, *sizes)`."""
    depth = len(batch_shape)
    cut = [axis for axis in range(x.ndim) if axis in starts or sizes[axis] != x.shape[axis]]
    if len(cut) == 1 and cut[0] in starts and sizes[cut[0]] == 1:
        (axis,) = cut
        rows = jnp.moveaxis(take(x, starts[axis], axis), range(axis, axis + depth), range(depth))
        return jnp.expand_dims(rows, depth + axis)

    # With the axes that are cut joined into one, each row has a single number.
    shape = (*batch_shape, *(sizes[axis] for axis in cut))
    places = jnp.zeros(shape, jnp.int32)
    for position, axis in enumerate(cut, start=depth):
        start = starts.get(axis, jnp.zeros(batch_shape, jnp.int32))
        places = places * jnp.asarray(x.shape[axis], jnp.int32)
        places += lax.broadcast_in_dim(start, shape, range(depth))
        places += lax.broadcasted_iota(jnp.int32, shape, position)
    front = jnp.moveaxis(x, cut, range(len(cut)))
    rows = front.reshape(math.prod(front.shape[: len(cut)]), *front.shape[len(cut) :])
    found = take(rows, places, 0)
    return jnp.moveaxis(found, range(depth, len(shape)), [depth + axis for axis in cut])


def _scatter(
    reduction: str,
    x: Array,
    indices: Array,
    updates: Array,
    *,
    dimension_numbers: lax.ScatterDimensionNumbers,
    mode: lax.GatherScatterMode,
    update_jaxpr: Any = None,
    **_: Any,
) -> Array:
    if reduction == "none" and update_jaxpr is not None and update_jaxpr.eqns:
        raise NotImplementedError("a function to apply")
    numbers: Any = dimension_numbers
    single = (*numbers.inserted_window_dims, *numbers.operand_batching_dims)
    windows = [updates.shape[axis] for axis in numbers.update_window_dims]
    # Gathering the places' own numbers says where each update goes. One outside goes to a spare.
    places = _gather(
        lax.iota(jnp.int32, x.size).reshape(x.shape),
        indices,
        dimension_numbers=lax.GatherDimensionNumbers(
            numbers.update_window_dims,
            numbers.inserted_window_dims,
            numbers.scatter_dims_to_operand_dims,
            numbers.operand_batching_dims,
            numbers.scatter_indices_batching_dims,
        ),
        slice_sizes=tuple(1 if axis in single else windows.pop(0) for axis in range(x.ndim)),
        mode=mode if mode == lax.GatherScatterMode.CLIP else lax.GatherScatterMode.FILL_OR_DROP,
        fill_value=-1,
    )
    flat = jnp.concatenate([x.ravel(), jnp.zeros(1, x.dtype)])
    flat = operator(
        "ScatterElements", flat, places.ravel(), updates.ravel(), result=flat, reduction=reduction
    )
    return lax.slice(flat, (0,), (x.size,)).reshape(x.shape)


EXPANSIONS: Expansions = {
    "dynamic_slice": _dynamic_slice,
    "dynamic_update_slice": _dynamic_update_slice,
    "gather": _gather,
    **{f"scatter{name}": functools.partial(_scatter, how) for name, how in _SCATTERS.items()},
    "scatter-sub": lambda x, at, updates, **params: _scatter("add", x, at, -updates, **params),
}
