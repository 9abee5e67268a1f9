"""Max and average pooling, and their gradients.

On a CPU each pixel's result stays in registers while loops visit what its windows cover, so there
is no padding to copy and no window is too large. For its gradient, a max pool saves each winner's
label: its position, modulo the window's size. That mostly fits in a byte.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxcnn.kernels.compiler import (
    Buffers,
    Index,
    Mask,
    Size,
    Variable,
    Vector,
    as_vector,
    ceil_div,
    first_lanes,
    lanes,
    loop,
    maximum,
    minimum,
    routine,
    target,
    tasks,
    unravel,
    vector,
    where,
)
from jaxcnn.kernels.dtypes import widen
from jaxcnn.kernels.stream.images import (
    Box,
    Image,
    Ints,
    Sizes,
    box_counts,
    even_part,
    fit_box,
    four_axes,
    is_ragged,
    pitch_for,
)
from jaxcnn.kernels.stream.prologue import Formula, Prologue, Settings
from jaxcnn.kernels.stream.sinks import InputGradient
from jaxcnn.kernels.stream.source import Source
from jaxcnn.kernels.window import Window

_VALUES_IN_A_BOX = 8192
_FEWEST_PIXELS, _MOST_CHANNELS = 32, 512


class _Shape(NamedTuple):
    """What a routine is compiled for, on four axes."""

    size: Ints
    stride: Ints
    low: Ints
    #: How many vectors of channels it takes at once, and whether the last may be partial.
    vectors: int
    ragged: bool


@dataclass(frozen=True)
class Pool:
    """Padding never wins a maximum, and the first of a tie does. In a mean it counts as zeros."""

    window: Window
    reduction: Literal["max", "mean"]

    def plain(self, x: Array) -> Array:
        if self.reduction == "mean":
            return self._reduce(widen(x), 0, lax.add) / self.window.taps
        lowest = -np.inf if jnp.issubdtype(x.dtype, jnp.floating) else jnp.iinfo(x.dtype).min
        return self._reduce(x, lowest, lax.max)

    def plain_winners(self, x: Array) -> Array:
        labels = jnp.zeros_like(x)
        for axis, size in enumerate(self.window.size, start=1):
            labels = labels * size + lax.broadcasted_iota(x.dtype, x.shape, axis) % size
        return jax.jvp(self.plain, (x,), (labels,))[1].astype(self.label_dtype)

    @property
    def label_dtype(self) -> type:
        return np.uint8 if self.window.taps <= 256 else np.float32

    def forward(self, source: Source, buffers: Buffers) -> None:
        boxes = _Boxes(self._output_size(source), source.channels)
        y, winners = (boxes.image_of(buffers, name) for name in ("y", "winners"))
        for _, box in boxes.tasks():
            _pool(
                *(
                    image and image.moved((0,) * 4, box.channel)
                    for image in (y, winners, source.image)
                ),
                source.settings.from_channel(box.channel),
                box,
                source.size,
                prologue=source.prologue,
                is_maximum=self.reduction == "max",
                shape=self._shape(boxes),
            )

    def backward(self, source: Source, sink: InputGradient, buffers: Buffers) -> None:
        outputs = _Boxes(self._output_size(source), source.channels)
        given = [outputs.image_of(buffers, name) for name in ("d_y", "winners")]
        boxes, has_prologue = _Boxes(source.size, source.channels), source.prologue != Prologue()
        sums = Image.in_scratch(boxes.box, pitch_for(boxes.width))
        sink.begin(math.prod(boxes.counts))
        for part, box in boxes.tasks():
            into = sums if has_prologue else box.within(sink.d_x)
            _pool_gradient(
                into.moved([0 - place for place in box.corner]),
                *(image and image.moved((0,) * 4, box.channel) for image in given),
                box,
                outputs.size,
                shape=self._shape(boxes),
            )
            if has_prologue:
                sink.write(sums, box, part, is_ragged(source.channels))
        sink.finish()

    def _reduce(self, x: Array, start: float, combine: Any) -> Array:
        window = self.window
        geometry = (1, *window.size, 1), (1, *window.stride, 1), ((0, 0), *window.padding, (0, 0))
        return lax.reduce_window(x, np.array(start, x.dtype), combine, *geometry)

    def _output_size(self, source: Source) -> Ints:
        return four_axes((source.size[0], *self.window.output_size))

    def _shape(self, boxes: "_Boxes") -> _Shape:
        window = self.window
        size, stride = four_axes((1, *window.size)), four_axes((1, *window.stride))
        low = (0,) * (4 - window.rank) + tuple(low for low, _ in window.padding)
        counts = ceil_div(boxes.width, lanes()), ceil_div(boxes.channels, lanes())
        most = target().registers // 8
        vectors = max(n for n in range(1, most + 1) if math.gcd(*counts) % n == 0)
        return _Shape(size, stride, low, vectors, is_ragged(boxes.channels))


class _Boxes:
    """An image cut into boxes that fit in the nearest cache."""

    def __init__(self, size: Ints, channels: int) -> None:
        self.size, self.channels = size, channels
        self.width = even_part(channels, _MOST_CHANNELS, 4 * lanes())
        self.box = fit_box(size, max(_FEWEST_PIXELS, _VALUES_IN_A_BOX // self.width))
        self.counts = box_counts(size, self.box)

    def image_of(self, buffers: Buffers, name: str) -> Image | None:
        return Image.dense(buffers[name], self.size, self.channels) if name in buffers else None

    def tasks(self) -> Iterator[tuple[Index, Box]]:
        runs = ceil_div(self.channels, self.width)
        for task in tasks(math.prod(self.counts) * runs):
            *places, run = unravel(task, (*self.counts, runs))
            corner = tuple(place * most for place, most in zip(places, self.box, strict=True))
            axes = zip(self.box, self.size, corner, strict=True)
            extent = tuple(minimum(most, length - first) for most, length, first in axes)
            width = minimum(self.width, self.channels - run * self.width)
            yield task // runs, Box(corner, extent, run * self.width, width)


Range = tuple[Size, Size]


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


def _places(ranges: tuple[Range, ...], single: list[bool]) -> Iterator[tuple]:
    """A loop over ranges. One that is known to have a `single` place needs none."""
    if not ranges:
        yield ()
        return
    start, stop = ranges[0]
    for place in [start] if single[0] else loop(stop, start=start):
        for places in _places(ranges[1:], single[1:]):
            yield (place, *places)


def _channels(width: Size, shape: _Shape) -> Iterator[list[tuple[Index, Mask | None]]]:
    for first in loop(width, step=shape.vectors * lanes()):
        *whole, last = (first + number * lanes() for number in range(shape.vectors))
        mask = first_lanes(width - last) if shape.ragged else None
        yield [*((channel, None) for channel in whole), (last, mask)]


def _label(position: Sequence, size: Ints) -> Vector:
    steps = [math.prod(size[axis + 1 :]) for axis in range(len(size))]
    return as_vector(
        sum(p % n * step for p, n, step in zip(position, size, steps, strict=True) if n > 1)
    )


@routine
def _pool(
    y: Image,
    winners: Image | None,
    x: Image,
    settings: Settings,
    box: Box,
    input_size: Sizes,
    *,
    prologue: Prologue,
    is_maximum: bool,
    shape: _Shape,
) -> None:
    def covered(axis: int, place: Index) -> Range:
        first = place * shape.stride[axis] - shape.low[axis]
        return maximum(0, first), minimum(input_size[axis], first + shape.size[axis])

    formula = Formula(prologue, settings)
    for position, ranges in _pixels(box, covered):
        for channels in _channels(box.width, shape):
            results = [Variable(vector(-math.inf if is_maximum else 0)) for _ in channels]
            labels = [
                Variable(_label([start for start, _ in ranges], shape.size)) for _ in channels
            ]
            for place in _places(ranges, [size == 1 for size in shape.size]):
                pixel, label = x.at(place), _label(place, shape.size)
                for (channel, mask), result, winner in zip(channels, results, labels, strict=True):
                    value = formula.forward(pixel + channel, None, channel, mask)
                    if is_maximum:
                        wins = (value > result.value) | value.is_nan()
                        result.value = where(wins, value, result.value)
                        winner.value = where(wins, label, winner.value)
                    else:
                        result.value += value * (1 / math.prod(shape.size))
            for (channel, mask), result, winner in zip(channels, results, labels, strict=True):
                (y.at(position) + channel).store(result.value, mask)
                if winners:
                    (winners.at(position) + channel).store(winner.value, mask)


@routine
def _pool_gradient(
    d_x: Image, d_y: Image, winners: Image | None, box: Box, output_size: Sizes, *, shape: _Shape
) -> None:
    def covering(axis: int, place: Index) -> Range:
        size, stride, padded = shape.size[axis], shape.stride[axis], place + shape.low[axis]
        return maximum(0, padded - size + stride) // stride, minimum(
            output_size[axis], padded // stride + 1
        )

    single = [size == stride == 1 for size, stride in zip(shape.size, shape.stride, strict=True)]
    for position, ranges in _pixels(box, covering):
        label = _label(position, shape.size)
        for channels in _channels(box.width, shape):
            totals = [Variable(vector(0)) for _ in channels]
            for place in _places(ranges, single):
                for (channel, mask), total in zip(channels, totals, strict=True):
                    g = (d_y.at(place) + channel).load(mask)
                    if winners:
                        total.value += where(
                            (winners.at(place) + channel).load(mask).equals(label), g, 0
                        )
                    else:
                        total.value += g * (1 / math.prod(shape.size))
            for (channel, mask), total in zip(channels, totals, strict=True):
                (d_x.at(position) + channel).store(total.value, mask)
