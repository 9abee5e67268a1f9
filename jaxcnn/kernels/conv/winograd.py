"""Winograd's minimal filtering, for unit-stride kernels of any size and rank.

Along one axis, `m` outputs of an `r`-tap filter take `m + r - 1` multiplications rather than
`m * r`, in a basis of polynomial values: `y = A^T [(G w) * (B^T x)]`. Across channels those
multiplications become one batched matmul, `(points, tiles, inputs) @ (points, inputs, outputs)`.
For 3×3 in tiles of 4×4 that is a quarter of the direct work. The changes of basis are elementwise
passes, so the method wins once there are enough channels to repay them.

Tiles never span samples, but rounding does cross a tile, so this is no way to a causal result.
"""

import functools
import math
from dataclasses import replace

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxcnn.kernels.conv.chunks import chunk_size, map_chunks, sum_chunks
from jaxcnn.kernels.conv.problem import Convolution
from jaxcnn.kernels.window import Window

# With infinity, these are where the polynomials are evaluated. Reciprocal pairs round least.
_POINTS = (0.0, 1.0, -1.0, 2.0, -0.5, -2.0, 0.5)


def most_points(size: int, rank: int) -> int:
    """The longest tile that keeps float32's relative error under 2e-5."""
    return 6 if rank > 2 else 7 if size <= 3 else 8


def tiling(window: Window) -> Window:
    """The tiles as a window: its size is the points of a tile, and its stride a tile's outputs."""

    def best(size: int, length: int) -> int:
        choices = range(1, most_points(size, window.rank) - size + 2)
        return min(choices, key=lambda m: -(-length // m) * (m + size - 1))

    outputs = tuple(map(best, window.size, window.output_size))
    points = tuple(m + r - 1 for m, r in zip(outputs, window.size, strict=True))
    counts = tuple(-(-n // m) for n, m in zip(window.output_size, outputs, strict=True))
    return replace(window, size=points, stride=outputs).covering(counts)


def output(x: Array, w: Array, conv: Convolution) -> Array:
    tiles = tiling(conv.window)
    basis = _kernel_basis(conv.window, tiles).astype(w.dtype)
    kernel = (basis @ w.reshape(conv.window.taps, -1)).reshape(-1, conv.inputs, conv.outputs)

    def multiply(x: Array) -> Array:
        y = _outputs_from_points(_points_of_input(x, tiles) @ kernel, tiles)
        return y[(slice(None), *map(slice, conv.window.output_size))]

    return map_chunks(multiply, _chunk_size(x, conv, tiles), x)


def kernel_grad(x: Array, y: Array, conv: Convolution) -> Array:
    tiles = tiling(conv.window)

    def correlate(x: Array, y: Array) -> Array:
        return jnp.einsum("pti,pto->pio", _points_of_input(x, tiles), _points_of_output(y, tiles))

    points = sum_chunks(correlate, _chunk_size(x, conv, tiles), x, y)
    basis = _kernel_basis(conv.window, tiles).astype(x.dtype)
    return (basis.T @ points.reshape(tiles.taps, -1)).reshape(conv.kernel_shape)


def _points_of_input(x: Array, tiles: Window) -> Array:
    """`B^T x` for each tile: `(N, *input_size, C) -> (points, tiles, C)`."""
    return _to_points(x, tiles, [np.linalg.inv(_powers(n, n)).T for n in tiles.size])


def _points_of_output(y: Array, tiles: Window) -> Array:
    """`A y` for each tile: `(N, *output_size, C) -> (points, tiles, C)`."""
    unpadded = ((0, 0),) * tiles.rank
    blocks = Window(y.shape[1:-1], tiles.stride, tiles.stride, tiles.dilation, unpadded)
    matrices = list(map(_powers, tiles.size, tiles.stride))
    return _to_points(y, blocks.covering(tiles.output_size), matrices)


def _to_points(x: Array, tiles: Window, matrices: list[np.ndarray]) -> Array:
    x = tiles.pad(x)
    for axis, matrix in enumerate(matrices):
        position = 1 + 2 * axis
        # Points are stored beside their tile, where a pass rereads what is still in the nearest
        # cache. Only the last pass must store them outermost, for the matmul.
        stored = axis if axis == tiles.rank - 1 else position + 1
        x = lax.optimization_barrier(_combine(matrix, tiles.along(x, axis, position), stored))
        x = jnp.moveaxis(x, stored, axis)
    return x.reshape(math.prod(x.shape[: tiles.rank]), -1, x.shape[-1])


def _outputs_from_points(y: Array, tiles: Window) -> Array:
    """`A^T y` for each tile: `(points, tiles, C) -> (N, *whole tiles, C)`."""
    y = y.reshape(*tiles.size, -1, *tiles.output_size, y.shape[-1])
    for axis, (points, outputs) in enumerate(zip(tiles.size, tiles.stride, strict=True)):
        parts = jnp.unstack(lax.optimization_barrier(y))
        y = _combine(_powers(points, outputs).T, parts, tiles.rank + 1 + axis)
    size = (n * m for n, m in zip(tiles.output_size, tiles.stride, strict=True))
    return y.reshape(-1, *size, y.shape[-1])


def _combine(matrix: np.ndarray, parts: list[Array] | tuple[Array, ...], axis: int) -> Array:
    """`matrix @ parts`, with the rows on a new `axis`. As products it is one fused loop."""
    shape = [-1 if i == axis else 1 for i in range(parts[0].ndim + 1)]
    terms = [
        jnp.expand_dims(part, axis) * column.reshape(shape).astype(part.dtype)
        for part, column in zip(parts, matrix.T, strict=True)
    ]
    return functools.reduce(jnp.add, terms)


def _powers(points: int, coefficients: int) -> np.ndarray:
    """The matrix that evaluates a polynomial at the points; at infinity, its top coefficient."""
    finite = np.vander(_POINTS[: points - 1], coefficients, increasing=True)
    return np.vstack([finite, np.eye(coefficients)[-1]])


def _kernel_basis(window: Window, tiles: Window) -> np.ndarray:
    """`G` for all axes at once: `(points, taps)`."""
    return functools.reduce(np.kron, map(_powers, tiles.size, window.size))


def _chunk_size(x: Array, conv: Convolution, tiles: Window) -> int:
    if conv.sharded:
        return len(x)
    values = tiles.taps * math.prod(tiles.output_size) * (conv.inputs + conv.outputs)
    return chunk_size(x.shape[0], values, tiles.taps * conv.inputs * conv.outputs)
