"""Depthwise convolution, a run of pixels along a row at a time.

In the general product every multiplication here would load a vector of its own. Neighbours in a
row read mostly the same pixels, so this loads each once for all the taps that meet it.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

from jaxcnn.kernels.compiler import (
    Index,
    Pointer,
    Variable,
    Vector,
    grid,
    lanes,
    loop,
    routine,
    vector,
    when,
)
from jaxcnn.kernels.conv import direct
from jaxcnn.kernels.conv.stencil import Blocks, Patch, Stencil
from jaxcnn.kernels.conv.weights import Terms
from jaxcnn.kernels.stream.images import Image, Sizes, fill
from jaxcnn.kernels.stream.lookahead import fetch_some
from jaxcnn.kernels.stream.source import Source

# A run's sums and a row's taps must fit in 15 registers.
_RUN_LENGTHS, _MOST_TAPS = range(4, 9), 7


class Run(NamedTuple):
    """What a routine is compiled for, along the last axis."""

    length: int
    taps: int
    stride: int


def run_for(stencil: Stencil, blocks: Blocks) -> Run | None:
    """The longest run that divides a box's rows, if this method can take the stencil."""
    axis = stencil.axes[-1]
    is_depthwise = stencil.channelwise and stencil.sources == 1
    is_simple = (
        axis.phases == axis.gap == 1 and axis.stride <= 2 and blocks.taps == stencil.most_taps
    )
    lengths = [length for length in _RUN_LENGTHS if blocks.box[-1] % length == 0]
    if not (is_depthwise and is_simple and lengths and 1 < axis.size <= _MOST_TAPS):
        return None
    return Run(max(lengths), axis.size, axis.stride)


class Gather(direct.Gather):
    def __init__(self, stencil: Stencil, blocks: Blocks, source: Source, weights: Pointer) -> None:
        super().__init__(stencil, blocks, source, weights)
        self.run = run_for(stencil, blocks)
        assert self.run is not None
        self.chances = math.prod(blocks.box) // self.run.length

    def multiply(self, patch: Patch, terms: Terms, key: Index, adds: Index) -> None:
        weights = Image.dense(self.packed, terms.taps, self.pitch)
        windows = _Windows(self.staging.image.data, self.pixel_steps, self.tap_steps, terms.taps)
        box = patch.box.extent, patch.box.width
        _slide(self.sums, windows, weights, *box, self.lookahead.streams, run=self.run)


class Correlate(direct.Correlate):
    def __init__(self, stencil: Stencil, blocks: Blocks, source: Source) -> None:
        super().__init__(stencil, blocks, source)
        self.run = run_for(stencil, blocks)
        assert self.run is not None
        self.chances = math.prod(blocks.box) // self.run.length

    def extent(self, patch: Patch) -> tuple:
        return (*patch.box.extent[:-1], self.blocks.box[-1])

    def add(self, patch: Patch, terms: Terms, gradient: Image, key: Index, adds: Index) -> None:
        extent, width = self.extent(patch), patch.box.width
        self.staging.load(patch, terms, extent)
        sums = Image.dense(self.sums, terms.taps, self.pitch)
        with when(adds.equals(0)):
            fill(sums, terms.taps, width, ragged=False)
        windows = _Windows(self.staging.image.data, self.pixel_steps, self.tap_steps, terms.taps)
        _sum_taps(sums, windows, gradient, extent, width, self.lookahead.streams, run=self.run)


class _Windows(NamedTuple):
    """The staged pixels, with the steps between targets and between taps."""

    data: Pointer
    pixel_steps: Sizes
    tap_steps: Sizes
    taps: Sizes

    def rows(self, position: tuple, channel: Index) -> Iterator[tuple[tuple, Pointer]]:
        """A loop over a target's rows of taps. Gives each one's first tap, and what that reads."""
        start = Image(self.data + channel, self.pixel_steps).at(position)
        for depth, row in grid(self.taps[1:3]):
            yield (0, depth, row, 0), start + (depth * self.tap_steps[1] + row * self.tap_steps[2])

    def meetings(self, start: Pointer, run: Run) -> Iterator[tuple[Vector, int, int]]:
        """Each pixel under a run, with every target and tap that read it."""
        pixels = _along(start, self.tap_steps[-1], (run.length - 1) * run.stride + run.taps)
        for place, pixel in enumerate(pixels):
            value = pixel.load()
            for target in range(run.length):
                if 0 <= (tap := place - target * run.stride) < run.taps:
                    yield value, target, tap


def _along(start: Pointer, step: Index | int, count: int) -> Iterator[Pointer]:
    for _ in range(count):
        yield start
        start += step


def _runs(extent: Sizes, width: Index, streams: Pointer, run: Run) -> Iterator[tuple[tuple, Index]]:
    for row in grid(extent[:-1]):
        for column in loop(extent[-1], step=run.length):
            fetch_some(streams)
            for channel in loop(width, step=lanes()):
                yield (*row, column), channel


@routine
def _slide(
    sums: Image,
    windows: _Windows,
    weights: Image,
    extent: Sizes,
    width: Index,
    streams: Pointer,
    *,
    run: Run,
) -> None:
    for position, channel in _runs(extent, width, streams, run):
        totals = [Variable(vector(0)) for _ in range(run.length)]
        for first_tap, start in windows.rows(position, channel):
            taps = _along(weights.at(first_tap) + channel, weights.steps[-1], run.taps)
            factors = [at.load() for at in taps]
            for value, target, tap in windows.meetings(start, run):
                totals[target].value += value * factors[tap]
        results = _along(sums.at(position) + channel, sums.steps[-1], run.length)
        for at, total in zip(results, totals, strict=True):
            at.store(total.value)


@routine
def _sum_taps(
    sums: Image,
    windows: _Windows,
    gradient: Image,
    extent: Sizes,
    width: Index,
    streams: Pointer,
    *,
    run: Run,
) -> None:
    for position, channel in _runs(extent, width, streams, run):
        given = _along(gradient.at(position) + channel, gradient.steps[-1], run.length)
        factors = [at.load() for at in given]
        for first_tap, start in windows.rows(position, channel):
            totals = [vector(0)] * run.taps
            for value, target, tap in windows.meetings(start, run):
                totals[tap] += value * factors[target]
            results = _along(sums.at(first_tap) + channel, sums.steps[-1], run.taps)
            for at, total in zip(results, totals, strict=True):
                at.store(at.load() + total)
