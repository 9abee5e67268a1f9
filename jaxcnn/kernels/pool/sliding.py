"""Pooling over any windows.

Each pixel's result stays in registers while loops visit what its windows cover, so there is no
padding to copy and no window is too large. Images are indexed from their own origins.
"""

import functools
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from jaxcnn.kernels.compiler import (
    Condition,
    Index,
    Mask,
    Size,
    Variable,
    Vector,
    as_vector,
    ceil_div,
    first_lanes,
    grid,
    index,
    lanes,
    loop,
    maximum,
    minimum,
    routine,
    vector,
    where,
)
from jaxcnn.kernels.stream.images import (
    Box,
    Image,
    Ints,
    Sizes,
)
from jaxcnn.kernels.stream.partials import SHORT_SUM, Total
from jaxcnn.kernels.stream.prologue import Formula, Prologue, Settings

_MOST_UNROLLED = 9


class Shape(NamedTuple):
    """What a routine is compiled for, on four axes."""

    size: Ints
    stride: Ints
    low: Ints
    #: How many vectors of channels it takes at once, and whether the last may be partial.
    vectors: int
    ragged: bool


Range = tuple[Index, Index]


def _pixels(
    box: Box, reach: Callable[[int, Index], Range], axis: int = 0
) -> Iterator[tuple[tuple, tuple]]:
    """A loop over a box's pixels, each with the ranges that `reach` gives on its axes."""
    if axis == len(box.corner):
        yield (), ()
        return
    for place in loop(box.corner[axis] + box.extent[axis], start=box.corner[axis]):
        found = reach(axis, place)
        for places, ranges in _pixels(box, reach, axis + 1):
            yield (place, *places), (found, *ranges)


def _places(ranges: tuple[Range, ...], most: list[int]) -> Iterator[tuple[tuple, Condition]]:
    """A loop over ranges of at `most` so many places, and whether each place is inside them.

    A short loop is written out. It then visits the last place of a shorter range again.
    """
    if math.prod(most) > _MOST_UNROLLED:
        for offsets in grid([stop - start for start, stop in ranges]):
            yield (
                tuple(start + n for (start, _), n in zip(ranges, offsets, strict=True)),
                index(0) < 1,
            )
        return
    axes = [
        [(maximum(0, minimum(start + n, stop - 1)), start + n < stop) for n in range(count)]
        for (start, stop), count in zip(ranges, most, strict=True)
    ]
    for picks in itertools.product(*axes):
        places, insides = zip(*picks, strict=True)
        yield places, functools.reduce(Condition.__and__, insides)


def _channels(width: Size, shape: Shape) -> Iterator[list[tuple[Index, Mask | None]]]:
    for first in loop(width, step=shape.vectors * lanes()):
        *whole, last = (first + number * lanes() for number in range(shape.vectors))
        mask = first_lanes(width - last) if shape.ragged else None
        yield [*((channel, None) for channel in whole), (last, mask)]


def _label(position: Sequence, size: Ints) -> Vector:
    steps = [math.prod(size[axis + 1 :]) for axis in range(len(size))]
    return as_vector(
        sum(p % n * step for p, n, step in zip(position, size, steps, strict=True) if n > 1)
    )


class _Largest:
    def __init__(self, first_label: Vector) -> None:
        self._best, self.label = Variable(vector(-math.inf)), Variable(first_label)

    @property
    def value(self) -> Vector:
        return self._best.value

    def offer(self, value: Vector, label: Vector) -> None:
        wins = (value > self._best.value) | value.is_nan()
        self._best.value = where(wins, value, self._best.value)
        self.label.value = where(wins, label, self.label.value)


@routine
def pool(
    y: Image,
    winners: Image | None,
    x: Image,
    settings: Settings,
    box: Box,
    input_size: Sizes,
    *,
    prologue: Prologue,
    is_maximum: bool,
    shape: Shape,
) -> None:
    def covered(axis: int, place: Index) -> Range:
        if shape.size[axis] == shape.stride[axis] == 1:
            return place, place + 1
        first = place * shape.stride[axis] - shape.low[axis]
        return maximum(0, first), minimum(input_size[axis], first + shape.size[axis])

    taps = math.prod(shape.size)
    for position, ranges in _pixels(box, covered):
        for channels in _channels(box.width, shape):
            first = _label([start for start, _ in ranges], shape.size)
            results = [_Largest(first) if is_maximum else Total(taps > SHORT_SUM) for _ in channels]
            formulas = [Formula(prologue, settings, *one) for one in channels]
            for place, inside in _places(ranges, list(shape.size)):
                pixel, label = x.at(place), _label(place, shape.size)
                for (channel, _), formula, result in zip(channels, formulas, results, strict=True):
                    value = formula.forward(pixel + channel)
                    if isinstance(result, _Largest):
                        result.offer(value, label)
                    else:
                        result.add(where(inside, value, 0) * (1 / taps))
            for (channel, mask), result in zip(channels, results, strict=True):
                (y.at(position) + channel).store(result.value, mask)
                if winners and isinstance(result, _Largest):
                    (winners.at(position) + channel).store(result.label.value, mask)


@routine
def gradient(
    d_x: Image, d_y: Image, winners: Image | None, box: Box, output_size: Sizes, *, shape: Shape
) -> None:
    def covering(axis: int, place: Index) -> Range:
        size, stride, padded = shape.size[axis], shape.stride[axis], place + shape.low[axis]
        first = maximum(0, padded - size + stride) // stride
        return first, minimum(output_size[axis], padded // stride + 1)

    most = list(map(ceil_div, shape.size, shape.stride))
    for position, ranges in _pixels(box, covering):
        label = _label(position, shape.size)
        for channels in _channels(box.width, shape):
            totals = [Total(math.prod(most) > SHORT_SUM) for _ in channels]
            for place, inside in _places(ranges, most):
                wanted = where(inside, label, -1)
                for (channel, mask), total in zip(channels, totals, strict=True):
                    g = (d_y.at(place) + channel).load(mask)
                    if winners:
                        won = (winners.at(place) + channel).load(mask).equals(wanted)
                        total.add(where(won, g, 0))
                    else:
                        total.add(where(inside, g, 0) * (1 / math.prod(shape.size)))
            for (channel, mask), total in zip(channels, totals, strict=True):
                (d_x.at(position) + channel).store(total.value, mask)
