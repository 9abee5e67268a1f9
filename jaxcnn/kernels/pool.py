"""Max and average pooling, and their gradients.

On a CPU, a task keeps a box of results in scratch memory and goes over it once for each tap, so no
window is too large. A max pool saves each winner's tap, mostly in a byte, for its gradient.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxcnn.kernels.compiler import (
    Buffers,
    Index,
    Size,
    as_vector,
    ceil_div,
    index,
    lanes,
    loop,
    maximum,
    minimum,
    routine,
    tasks,
    unravel,
    when,
    where,
)
from jaxcnn.kernels.dtypes import widen
from jaxcnn.kernels.stream.images import (
    Box,
    Image,
    Ints,
    Sizes,
    box_counts,
    copy,
    even_part,
    fill,
    fit_box,
    four_axes,
    is_ragged,
    pitch_for,
    sweep,
)
from jaxcnn.kernels.stream.prologue import Formula, Prologue, Settings
from jaxcnn.kernels.stream.sinks import Sink, accumulate
from jaxcnn.kernels.stream.source import Source, clip
from jaxcnn.kernels.window import Window

_VALUES_IN_A_BOX = 4096
_FEWEST_PIXELS, _MOST_CHANNELS = 32, 256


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

    def _reduce(self, x: Array, start: float, combine: Any) -> Array:
        window = self.window
        geometry = (1, *window.size, 1), (1, *window.stride, 1), ((0, 0), *window.padding, (0, 0))
        return lax.reduce_window(x, np.array(start, x.dtype), combine, *geometry)

    def saved(self, y: jax.ShapeDtypeStruct) -> dict[str, jax.ShapeDtypeStruct]:
        dtype = np.uint8 if self.window.taps <= 256 else np.float32
        return {"winners": jax.ShapeDtypeStruct(y.shape, dtype)} if self.reduction == "max" else {}

    def forward(self, source: Source, sink: Sink, buffers: Buffers) -> None:
        size = four_axes((source.size[0], *self.window.output_size))
        boxes = _Boxes(size, source.channels, sink)
        results, taps = boxes.new_image(), boxes.new_image() if "winners" in buffers else None
        for part, box in boxes.tasks():
            width, start = box.width, -math.inf if self.reduction == "max" else 0
            fill(results, box.extent, width, ragged=False, value=start)
            if taps:
                fill(taps, box.extent, width, ragged=False)
            for tap, outputs, inputs in self._links(box, size, source.size, outputs_in_box=True):
                _take(
                    results.moved(outputs.corner),
                    taps and taps.moved(outputs.corner),
                    *source.operands(inputs)[::2],
                    inputs.extent,
                    width,
                    tap if self.reduction == "max" else self.window.taps,
                    prologue=source.prologue,
                    reduction=self.reduction,
                    ragged=boxes.ragged,
                )
            sink.write(results, box, part, boxes.ragged)
            if taps:
                winners = box.within(Image.dense(buffers["winners"], size, source.channels))
                copy(winners, taps, box.extent, width, ragged=boxes.ragged)
        sink.finish()

    def backward(self, source: Source, sink: Sink, buffers: Buffers) -> None:
        size, channels = four_axes((source.size[0], *self.window.output_size)), source.channels
        gradient = Image.dense(buffers["d_y"], size, channels)
        winners = Image.dense(buffers["winners"], size, channels) if "winners" in buffers else None
        boxes = _Boxes(source.size, channels, sink)
        sums = boxes.new_image()
        for part, box in boxes.tasks():
            fill(sums, box.extent, box.width, ragged=False)
            for tap, outputs, inputs in self._links(box, size, source.size, outputs_in_box=False):
                _give(
                    sums.moved(inputs.corner).every(inputs.strides),
                    outputs.within(gradient),
                    winners and outputs.within(winners),
                    outputs.extent,
                    box.width,
                    tap if winners else self.window.taps,
                    ragged=boxes.ragged,
                )
            sink.write(sums, box, part, boxes.ragged)
        sink.finish()

    def _links(
        self, box: Box, output_size: Ints, input_size: Ints, *, outputs_in_box: bool
    ) -> Iterator[tuple[Index, Box, Box]]:
        """A loop over the taps, with the outputs and the inputs that each joins.

        One side is held to `box`, and its corner is counted from there.
        """
        window = self.window
        sizes, strides = four_axes((1, *window.size)), four_axes((1, *window.stride))
        lows = (0,) * (4 - window.rank) + tuple(low for low, _ in window.padding)

        def along(axis: int) -> Iterator[tuple[Index, list[tuple[Size, Size, Size]]]]:
            corner, extent, stride = box.corner[axis], box.extent[axis], strides[axis]
            if outputs_in_box:
                offset, count, length = corner * stride - lows[axis], extent, input_size[axis]
            else:
                offset, count, length = 0 - corner - lows[axis], output_size[axis], extent  # type: ignore[assignment]
            first_tap = maximum(0, 0 - offset - (count - 1) * stride)
            for tap in loop(minimum(sizes[axis], length - offset), start=first_tap):
                start, stop = clip(offset + tap, count, stride, length)
                with when(start < stop):
                    link = start, offset + tap + start * stride, stop - start
                    for inner_tap, links in along(axis + 1) if axis < 3 else [(index(0), [])]:
                        yield tap * math.prod(sizes[axis + 1 :]) + inner_tap, [link, *links]

        for tap, links in along(0):
            outputs, inputs, extent = zip(*links, strict=True)
            yield (
                tap,
                box._replace(corner=outputs, extent=extent),
                Box(inputs, extent, *box[2:4], strides),
            )


class _Boxes:
    """An image cut into boxes that fit in the nearest cache, on their way to a sink."""

    def __init__(self, size: Ints, channels: int, sink: Sink) -> None:
        self.size, self.channels = size, channels
        self.width = even_part(channels, _MOST_CHANNELS, lanes())
        self.box = fit_box(size, max(_FEWEST_PIXELS, _VALUES_IN_A_BOX // self.width))
        self.counts, self.ragged = box_counts(size, self.box), is_ragged(channels)
        sink.begin(math.prod(self.counts))

    def new_image(self) -> Image:
        return Image.in_scratch(self.box, pitch_for(self.width))

    def tasks(self) -> Iterator[tuple[Index, Box]]:
        runs = ceil_div(self.channels, self.width)
        for task in tasks(math.prod(self.counts) * runs):
            *places, run = unravel(task, (*self.counts, runs))
            corner = tuple(place * most for place, most in zip(places, self.box, strict=True))
            axes = zip(self.box, self.size, corner, strict=True)
            extent = tuple(minimum(most, length - first) for most, length, first in axes)
            channel = run * self.width
            yield (
                task // runs,
                Box(corner, extent, channel, minimum(self.width, self.channels - channel)),
            )


@routine
def _take(
    results: Image,
    taps: Image | None,
    x: Image,
    settings: Settings,
    extent: Sizes,
    width: Index,
    number: Index,
    *,
    prologue: Prologue,
    reduction: str,
    ragged: bool,
) -> None:
    """Take in one tap. `number` is the tap's for a maximum, and how many there are for a mean."""
    formula, label = Formula(prologue, settings), as_vector(number)
    share = 1 / label
    for (result, tap, at), channel, mask in sweep((results, taps, x), extent, width, ragged):
        value, so_far = formula.forward(at, None, channel, mask), result.load()
        if reduction == "mean":
            result.store(so_far + value * share)
        else:
            wins = (value > so_far) | value.is_nan()
            result.store(where(wins, value, so_far))
            if tap is not None:
                tap.store(where(wins, label, tap.load()))


@routine
def _give(
    sums: Image,
    gradient: Image,
    winners: Image | None,
    extent: Sizes,
    width: Index,
    number: Index,
    *,
    ragged: bool,
) -> None:
    label = as_vector(number)
    share = 1 / label
    for (total, given, winner), _, mask in sweep((sums, gradient, winners), extent, width, ragged):
        g = given.load(mask)
        accumulate(
            total,
            g * share if winner is None else where(winner.load(mask).equals(label), g, 0),
            None,
        )
