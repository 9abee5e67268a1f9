"""Loops over a few samples at a time, so that an algorithm's temporaries stay in the cache.

Temporaries for a whole batch cost twice: they spill to memory, and the allocator returns them to
the system after each call, so that the next call pays a page fault for every 4 kB.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array, lax

# The most temporary values to have at once: 5 MB of float32.
BUDGET = 5 * 2**18


def chunk_size(batch: int, values_per_sample: int, shared_values: int = 0) -> int:
    """How many samples to take at once. Each pass reads `shared_values`, so it must repay them."""
    most = min(batch, max(1, max(BUDGET, 4 * shared_values) // values_per_sample))
    divisors = [size for size in range(most, most // 2, -1) if batch % size == 0]
    return divisors[0] if divisors else -(-batch // -(-batch // most))


def map_chunks(fn: Callable[..., Array], size: int, *arrays: Array) -> Array:
    """`fn(*arrays)` for an `fn` that treats samples apart. The last chunk may repeat a few."""
    batch = len(arrays[0])
    if size >= batch:
        return fn(*arrays)

    fn = jax.jit(fn)  # Shares one trace between the shape and the loop.
    first, *others = arrays
    shape = (batch, *jax.eval_shape(lambda: fn(*_chunks(arrays, 0, size))).shape[1:])
    # Results can replace the samples that they came from, in memory that is already paid for.
    in_place = shape == first.shape and batch % size == 0

    def fill(index: Array, result: Array) -> Array:
        chunk = fn(*_chunks((result if in_place else first, *others), index, size))
        return lax.dynamic_update_slice_in_dim(result, chunk, index * size, 0)

    # Any filling will do. XLA would allocate zeros when the program starts, and hold them till now.
    start = first if in_place else jnp.broadcast_to(first[(0,) * first.ndim], shape)
    return lax.fori_loop(0, -(-batch // size), fill, start)


def sum_chunks(fn: Callable[[Array, Array], Array], size: int, x: Array, y: Array) -> Array:
    """`fn(x, y)` for an `fn` that sums over samples and is linear in `y`."""
    batch = len(x)
    if size >= batch:
        return fn(x, y)

    def add(index: Array, total: Array) -> Array:
        xs, ys = _chunks((x, y), index, size)
        if batch % size:
            # The last slice is moved back to fit, onto samples that are already counted.
            fresh = jnp.arange(size) >= (index + 1) * size - batch
            ys = jnp.where(jnp.expand_dims(fresh, range(1, y.ndim)), ys, 0)
        return total + fn(xs, ys)

    fn = jax.jit(fn)
    shape = jax.eval_shape(lambda: fn(*_chunks((x, y), 0, size))).shape
    return lax.fori_loop(0, -(-batch // size), add, jnp.zeros_like(x, shape=shape))


def _chunks(arrays: tuple[Array, ...], index: Array | int, size: int) -> list[Array]:
    return [lax.dynamic_slice_in_dim(array, index * size, size) for array in arrays]
