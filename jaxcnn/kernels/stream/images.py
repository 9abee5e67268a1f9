"""Boxes of pixels in memory. Every rank is seen as (sample, depth, row, column, channel)."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from jaxcnn.kernels.compiler import (
    Index,
    Mask,
    Pointer,
    Size,
    ceil_div,
    grid,
    lanes,
    loop,
    minimum,
    round_up,
    routine,
    scratch,
    vector,
    vectors_in,
)

Ints = tuple[int, ...]
Sizes = tuple[Size, ...]

_LINE = 16
_STRIP = 16


class Image(NamedTuple):
    """Pixels on a grid of four axes. A pixel's channels lie side by side."""

    data: Pointer
    steps: Sizes

    @classmethod
    def dense(cls, data: Pointer, size: Sequence[Size], pitch: Size) -> "Image":
        """Pixels in row-major order, `pitch` values apart."""
        steps = [pitch]
        for length in reversed(size[1:]):
            steps.insert(0, steps[0] * length)
        return cls(data, tuple(steps))

    @classmethod
    def in_scratch(cls, size: Ints, pitch: int, spare_pixels: int = 0) -> "Image":
        return cls.dense(scratch((math.prod(size) + spare_pixels) * pitch), size, pitch)

    def at(self, position: Sequence[Size]) -> Pointer:
        offsets = [place * step for place, step in zip(position, self.steps, strict=True)]
        return self.data + sum(offsets[1:], offsets[0])

    def moved(self, position: Sequence[Size], channel: Size = 0) -> "Image":
        return Image(self.at(position) + channel, self.steps)

    def every(self, strides: Sequence[Size]) -> "Image":
        return Image(self.data, tuple(a * b for a, b in zip(self.steps, strides, strict=True)))


class Box(NamedTuple):
    """Some pixels of an image, and some of their channels."""

    corner: Sizes
    extent: Sizes
    channel: Size
    width: Size
    #: The distance between the box's pixels in the image.
    strides: Sizes = (1, 1, 1, 1)

    def within(self, image: Image) -> Image:
        return image.moved(self.corner, self.channel).every(self.strides)


def four_axes(size: Sequence[int]) -> Ints:
    """`(batch, *spatial)` with unit axes put in after the batch."""
    return (size[0], *(1,) * (4 - len(size)), *size[1:])


def pitch_for(width: int) -> int:
    """Room for `width` values. An odd number of cache lines spreads pixels over a cache's sets."""
    pitch = round_up(width, lanes())
    return pitch + _LINE if pitch >= 4 * _LINE and pitch % (2 * _LINE) == 0 else pitch


def even_part(length: int, most: int, multiple: int = 1) -> int:
    """The size of near-equal parts of `length`, each a `multiple` of about `most` or less."""
    parts = ceil_div(length, max(1, most))
    return min(length, round_up(ceil_div(length, parts), multiple))


def fit_box(size: Ints, most: int) -> Ints:
    """A box of at most `most` pixels that is one unbroken run of them, in row-major order."""
    box: list[int] = []
    for length in reversed(size):
        box.insert(0, even_part(length, most))
        most //= length
    return tuple(box)


def box_counts(size: Ints, box: Ints) -> Ints:
    return tuple(map(ceil_div, size, box))


def sweep(
    images: Sequence[Image | None], extent: Sizes, width: Index, ragged: bool
) -> Iterator[tuple[list, Index, Mask | None]]:
    """A loop over a box, a vector at a time. Gives each image's pointer, the channel and a mask."""
    for position in grid(extent):
        pixels = [image and image.at(position) for image in images]
        for channel, mask in vectors_in(width, ragged):
            yield [None if pixel is None else pixel + channel for pixel in pixels], channel, mask


def strips(
    images: Sequence[Image | None], extent: Sizes, width: Index, ragged: bool
) -> Iterator[tuple[Iterator[list], Index, Mask | None]]:
    """A loop over a box, in strips of one vector of channels and a few pixels.

    Gives a loop over the strip's pointers, the channel and a mask. What the strip's pixels share
    can stay in registers.
    """

    def strip(starts: list[Pointer | None], count: Index) -> Iterator[list]:
        for n in loop(count):
            pairs = zip(starts, images, strict=True)
            yield [
                at + n * image.steps[-1] if at is not None and image else None
                for at, image in pairs
            ]

    for position in grid(extent[:-1]):
        for first in loop(extent[-1], step=_STRIP):
            count = minimum(_STRIP, extent[-1] - first)
            pixels = [image and image.at((*position, first)) for image in images]
            for channel, mask in vectors_in(width, ragged):
                starts = [None if pixel is None else pixel + channel for pixel in pixels]
                yield strip(starts, count), channel, mask


def is_ragged(*widths: int) -> bool:
    """Whether runs of these widths can end in part of a vector."""
    return any(width % lanes() for width in widths)


@routine
def copy(target: Image, source: Image, extent: Sizes, width: Index, *, ragged: bool) -> None:
    for (to, origin), _, mask in sweep((target, source), extent, width, ragged):
        to.store(origin.load(mask), mask)


@routine
def add_to(target: Image, source: Image, extent: Sizes, width: Index) -> None:
    """For images in scratch memory, whose pixels are whole vectors."""
    for (to, origin), _, _ in sweep((target, source), extent, width, ragged=False):
        to.store(to.load() + origin.load())


@routine
def fill(target: Image, extent: Sizes, width: Index, *, ragged: bool, value: float = 0) -> None:
    for (to,), _, mask in sweep((target,), extent, width, ragged):
        to.store(vector(value), mask)
