"""Winograd's changes of basis.

Along one axis, `m` outputs of an `r`-tap filter take `m + r - 1` multiplications rather than
`m * r`, in a basis of a polynomial's values at that many points: `y = A^T [(G w) * (B^T x)]`.
"""

import functools
import itertools
import math
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from jaxcnn.kernels.compiler import (
    Index,
    Pointer,
    Size,
    Vector,
    grid,
    lanes,
    local,
    loop,
    routine,
)
from jaxcnn.kernels.stream.images import Image, Sizes

Matrix = tuple[tuple[float, ...], ...]

# Besides zero and infinity, the points are these and their negatives. They round least.
_POINTS = {4: (1.0,), 6: (0.625, 1.5), 8: (0.5, 1.0, 2.0)}
# A tile with more values than this is changed by loops, which keeps the code short.
_MOST_UNROLLED = 36


class Tiles(NamedTuple):
    """Tiles on a grid of four axes, each with three axes of its own."""

    image: Image
    steps: Sizes


@functools.cache
def matrices(outputs: int, taps: int) -> tuple[Matrix, Matrix, Matrix]:
    """`B^T`, `G` and `A`. They take inputs, weights and outputs' gradients to the points."""
    count = outputs + taps - 1
    if taps == 1:
        return (((1.0,),),) * 3
    points = [0.0, *(sign * point for point in _POINTS[count] for sign in (1, -1))]

    def powers(degrees: int) -> np.ndarray:
        """Evaluates a polynomial. At infinity, that is its top coefficient."""
        return np.vstack([np.vander(points, degrees, increasing=True), np.eye(degrees)[-1]])

    inputs = np.linalg.inv(powers(count)).T
    inputs[abs(inputs) < 1e-12] = 0
    # A row that ends in 1 takes one multiplication less. The weights take on the factor.
    factors = np.array([[row[row != 0][-1]] for row in inputs])
    found = (inputs / factors).round(12), powers(taps) * factors, powers(outputs)
    first, second, third = (tuple(map(tuple, matrix.tolist())) for matrix in found)
    return first, second, third


def transposed(matrix: Matrix) -> Matrix:
    return tuple(zip(*matrix, strict=True))


@routine
def change_basis(
    target: Tiles, source: Tiles, extent: Sizes, width: Index, *, by: tuple[Matrix, ...]
) -> None:
    """Multiply each tile by one matrix along each of its axes. It works on whole vectors."""
    axes = [axis for axis, matrix in enumerate(by) if len(matrix) > 1]
    shape = [len(matrix[0]) for matrix in by]
    most = [max(len(matrix), len(matrix[0])) for matrix in by]
    steps = [math.prod(most[axis + 1 :]) * lanes() for axis in range(3)]
    between = [local(math.prod(most) * lanes()) for _ in axes[1:]]

    for position in grid(extent):
        first, last = source.image.at(position), target.image.at(position)
        for channel in loop(width, step=lanes()):
            stops = [(first + channel, source.steps), *((stop, steps) for stop in between)]
            stops.append((last + channel, target.steps))
            size = list(shape)
            for axis, (origin, to) in zip(axes, itertools.pairwise(stops), strict=True):
                others = [other for other in axes if other != axis]
                counts = [size[other] for other in others]
                unrolled = math.prod(most) <= _MOST_UNROLLED
                for places in itertools.product(*map(range, counts)) if unrolled else grid(counts):
                    where: list = list(zip(others, places, strict=True))
                    values = [at.load() for at in _line(*origin, where, axis, size[axis])]
                    results = _multiply(by[axis], values)
                    for at, result in zip(
                        _line(*to, where, axis, len(results)), results, strict=True
                    ):
                        at.store(result)
                size[axis] = len(by[axis])


def _line(
    start: Pointer, steps: Iterable[Size], where: list[tuple[int, Size]], axis: int, count: int
) -> list[Pointer]:
    steps = list(steps)
    for other, place in where:
        start += place * steps[other]
    return [start + number * steps[axis] for number in range(count)]


def _multiply(matrix: Matrix, values: list[Vector]) -> list[Vector]:
    """`matrix @ values`. The points `p` and `-p` share the work on their even and odd powers."""
    rows = np.array(matrix)
    if len(rows) < len(values):
        values = list(values)
        for j in range(1, len(values) - 1, 2):
            values[j : j + 2] = values[j] + values[j + 1], values[j] - values[j + 1]
            rows[:, j : j + 2] = rows[:, j : j + 2] @ [[0.5, 0.5], [0.5, -0.5]]
        return [_dot(row, values) for row in rows]

    results = [_dot(rows[0], values)]
    for j in range(1, len(rows) - 1, 2):
        alike, opposite = (_dot((rows[j] + sign * rows[j + 1]) / 2, values) for sign in (1, -1))
        results += [alike + opposite, alike - opposite]
    return [*results, _dot(rows[-1], values)]


def _dot(row: np.ndarray, values: list[Vector]) -> Vector:
    terms = [
        (factor, v) for factor, v in zip(row.tolist(), values, strict=True) if abs(factor) > 1e-9
    ]
    # Starting from a term that needs no product, every other is one multiply-add.
    (factor, value), *others = sorted(terms, key=lambda term: term[0] != 1)
    total = value if factor == 1 else value * factor
    for factor, value in others:
        total += value * factor
    return total
