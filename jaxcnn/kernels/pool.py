"""Max and sum pooling.

XLA's CPU gradient of a max pool is a serial select-and-scatter. The CPU path here takes the
maximum of one shifted view per tap, remembers the first winner in a byte, and routes derivatives
by comparing with that byte: elementwise work that XLA fuses and vectorises. Windows that overlap
are pooled one axis at a time, which needs the sum of the sides in taps rather than their product.
"""

import functools
from collections.abc import Callable, Iterator

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxcnn.kernels.dtypes import widen
from jaxcnn.kernels.window import Window

Pool = Callable[[Array, Window], Array]

# Each tap is an operation to compile, and the winner must fit in int8.
_MOST_TAPS = 64


def max_pool(x: Array, window: Window) -> Array:
    """The maximum of each window of `(N, *input_size, C)`. The first of a tie gets the gradient."""
    if not jnp.issubdtype(x.dtype, jnp.floating):
        return xla_max_pool(x, window)
    return _by_platform(_max_of_views, xla_max_pool, x, window)


def sum_pool(x: Array, window: Window) -> Array:
    """The sum of each window of `(N, *input_size, C)`, in at least float32."""
    return _by_platform(_sum_windows, xla_sum_pool, widen(x), window)


def xla_max_pool(x: Array, window: Window) -> Array:
    lowest = -np.inf if jnp.issubdtype(x.dtype, jnp.floating) else jnp.iinfo(x.dtype).min
    return _reduce_window(x, lowest, lax.max, window)


def xla_sum_pool(x: Array, window: Window) -> Array:
    return _reduce_window(x, 0, lax.add, window)


def _reduce_window(x: Array, identity: float, combine: Callable, window: Window) -> Array:
    size, stride, padding = (1, *window.size, 1), (1, *window.stride, 1), window.padding
    start = np.array(identity, x.dtype)
    return lax.reduce_window(x, start, combine, size, stride, ((0, 0), *padding, (0, 0)))


def _by_platform(fast: Pool, plain: Pool, x: Array, window: Window) -> Array:
    passes = [window] if _tiles(window) and window.taps <= _MOST_TAPS else list(_per_axis(window))
    if any(one.taps > _MOST_TAPS for one in passes):
        return plain(x, window)
    return lax.platform_dependent(
        x, cpu=lambda x: functools.reduce(fast, passes, x), default=lambda x: plain(x, window)
    )


def _tiles(window: Window) -> bool:
    return window.size == window.stride


def _per_axis(window: Window) -> Iterator[Window]:
    """One-axis windows that add up to `window`; last axis first, so ties fall in row order."""
    input_size = window.input_size
    for axis in reversed(range(window.rank)):
        size, stride, padding = [1] * window.rank, [1] * window.rank, [(0, 0)] * window.rank
        size[axis], stride[axis] = window.size[axis], window.stride[axis]
        padding[axis] = window.padding[axis]
        one = Window(input_size, tuple(size), tuple(stride), window.dilation, tuple(padding))
        input_size = one.output_size
        yield one


@functools.partial(jax.custom_jvp, nondiff_argnums=(1,))
def _max_of_views(x: Array, window: Window) -> Array:
    return functools.reduce(jnp.maximum, window.views(window.pad(x, -np.inf)))


@_max_of_views.defjvp
def _max_of_views_jvp(
    window: Window, primals: tuple[Array], tangents: tuple[Array]
) -> tuple[Array, Array]:
    (x,), (dx,) = primals, tangents
    y = _max_of_views(x, window)
    # Not `view == y`: XLA may compute `x` anew for each, and round it differently.
    best, *others = window.views(window.pad(x, -np.inf))
    winner = jnp.zeros_like(y, jnp.int8)
    for tap, view in enumerate(others, start=1):
        winner, best = jnp.where(view > best, np.int8(tap), winner), jnp.maximum(view, best)
    # Without the barrier XLA would keep `x` alive, to find the winners again in the backward pass.
    y, winner = lax.optimization_barrier((y, winner))
    return y, _sum_windows(dx, window, winner)


def _sum_windows(x: Array, window: Window, only_tap: Array | None = None) -> Array:
    """Sum each window, or pick the one tap that `only_tap` names for it. Linear in `x`."""
    padded = window.pad(x)
    if not _tiles(window):
        views = window.views(padded)
        if only_tap is not None:
            views = [jnp.where(only_tap == tap, view, 0) for tap, view in enumerate(views)]
        return functools.reduce(jnp.add, views)

    # A reshape and a sum transpose to one broadcast, where views would give a pad for each tap.
    split = [n for pair in zip(window.output_size, window.size, strict=True) for n in pair]
    tiles = padded.reshape(x.shape[0], *split, x.shape[-1])
    inner = tuple(range(2, 2 * window.rank + 1, 2))
    if only_tap is not None:
        taps = np.arange(window.taps, dtype=np.int8).reshape(window.size)
        outer = tuple(axis for axis in range(tiles.ndim) if axis not in inner)
        tiles = jnp.where(jnp.expand_dims(only_tap, inner) == np.expand_dims(taps, outer), tiles, 0)
    return tiles.sum(inner)


@jax.custom_jvp
def first_max(x: Array) -> Array:
    """The maximum of `(N, positions, C)` over positions. The first of a tie gets the gradient."""
    return x.max(1)


@first_max.defjvp
def _first_max_jvp(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    (x,), (dx,) = primals, tangents
    x = lax.optimization_barrier(x)  # Computed twice, it might not equal its own maximum.
    y = first_max(x)
    position = jnp.arange(x.shape[1], dtype=jnp.float32)[None, :, None]
    winner = jnp.where(x == y[:, None], position, np.inf).min(1, keepdims=True)
    return y, jnp.where(position == winner, dx, 0).sum(1)


def average_cells(x: Array, axis: int, cells: int) -> Array:
    """Average `axis` into `cells` ranges of near-equal length, which overlap if they must."""
    length = x.shape[axis]
    if length % cells == 0:
        split = (*x.shape[:axis], cells, length // cells, *x.shape[axis + 1 :])
        return x.reshape(split).mean(axis + 1)
    ranges = [(i * length // cells, -(-(i + 1) * length // cells)) for i in range(cells)]
    return jnp.stack([lax.slice_in_dim(x, *ends, axis=axis).mean(axis) for ends in ranges], axis)
