"""Keeps Winograd's method local.

A tile's rounding errors reach all its outputs, in proportion to its largest input. So a patch is
given to the direct method if some output's window is far quieter than the loudest pixel of its
sample, or if a pixel is not finite. An output whose window holds only zeros is set to zero.
"""

import math

from jaxcnn.kernels.compiler import (
    Condition,
    Index,
    Mask,
    Pointer,
    Size,
    Variable,
    Vector,
    grid,
    index,
    lanes,
    local,
    loop,
    minimum,
    round_up,
    routine,
    scratch,
    sum_each,
    vector,
    vectors_in,
    when,
    where,
)
from jaxcnn.kernels.stream.images import Image, Ints, Sizes
from jaxcnn.kernels.stream.partials import masked_vectors

# The most that a pixel's sum of squares may be, as a multiple of a window's.
_MOST_CONTRAST = 2.0**13
# Up to this sum of squares a pixel is of ordinary size, and its errors are as small as those of
# any layer on values near 1. It may then stand out further, as a digit does from its background.
_ORDINARY, _MOST_ORDINARY_CONTRAST = 2.0**13, 2.0**32
# Beside a pixel this loud, a value whose square is too small for float32 is as good as zero.
_AUDIBLE = 1e-18


class Evenness:
    """Gathers the energy of each staged pixel, over blocks of channels."""

    def __init__(self, staged: Image, size: Ints) -> None:
        self._staged, self._size = staged, size
        self._energy = Image.dense(scratch(round_up(math.prod(size), lanes()) + lanes()), size, 1)

    def add(self, samples: Size, width: Size, adds: Size, ragged: bool) -> None:
        pixels = samples * math.prod(self._size[1:])
        pitch = self._staged.steps[-1]
        _add_energy(self._energy.data, self._staged.data, pitch, pixels, width, adds, ragged=ragged)

    def is_spoilt(
        self, sums: Image | None, box: tuple[Sizes, Size], reach: Sizes, taps: Ints
    ) -> Condition:
        """Check the extent and width of `box`, under which lie `reach` pixels, and mend `sums`."""
        verdict = local(1, "int64")
        verdict.write(0)
        _check(verdict, sums, *box, self._energy, reach, taps=taps[1:])
        return verdict.read() > 0


@routine
def _add_energy(
    energy: Pointer,
    x: Pointer,
    pitch: Index,
    pixels: Index,
    width: Index,
    adds: Index,
    *,
    ragged: bool,
) -> None:
    for first in loop(pixels, step=lanes()):
        rows = [x + minimum(first + n, pixels - 1) * pitch for n in range(lanes())]
        totals = [Variable(vector(0)) for _ in rows]
        for channel, mask in vectors_in(width, ragged):
            for row, total in zip(rows, totals, strict=True):
                value = (row + channel).load(mask)
                total.value += value * value
        before = where(adds > 0, (energy + first).load(), 0)
        (energy + first).store(before + sum_each([total.value for total in totals]))


@routine
def _check(
    verdict: Pointer,
    sums: Image | None,
    extent: Sizes,
    width: Index,
    energy: Image,
    reach: Sizes,
    *,
    taps: Ints,
) -> None:
    for sample in loop(extent[0]):
        loudest = _loudest(energy.moved((sample, 0, 0, 0)), reach)
        floor = loudest * where(
            loudest > _ORDINARY, 1 / _MOST_CONTRAST, 1 / _MOST_ORDINARY_CONTRAST
        )
        spoilt: Variable[Mask] = Variable(~(loudest < math.inf))
        for depth, row in grid(extent[1:3]):
            for column, mask in masked_vectors(index(extent[3])):
                position = sample, depth, row, column
                windows = _window_sums(energy.moved(position), taps)
                silent = mask & windows.equals(0) & (loudest > _AUDIBLE)
                spoilt.value |= mask & (windows < floor) & ~silent
                if sums:
                    with when(silent.any()):
                        _silence(sums.moved(position), silent, width)
        with when(spoilt.value.any()):
            verdict.write(1)


def _loudest(energy: Image, reach: Sizes) -> Vector:
    """The largest energy, in every lane. It is NaN if any is."""
    largest, total = Variable(vector(0)), Variable(vector(0))
    for depth, row in grid(reach[1:3]):
        for column, mask in masked_vectors(index(reach[3])):
            values = where(mask, energy.at((0, depth, row, column)).load(), 0)
            largest.value = largest.value.at_least(values)
            total.value += values
    return largest.value.max() + total.value.sum() * 0


def _window_sums(energy: Image, taps: Ints) -> Vector:
    total = Variable(vector(0))
    for depth, row in grid(taps[:2]):
        start = energy.at((0, depth, row, 0))
        values = [(start + column).load() for column in range(taps[2])]
        total.value += sum(values[1:], values[0])
    return total.value


def _silence(sums: Image, silent: Mask, width: Index) -> None:
    flags = local(lanes())
    flags.store(where(silent, 1, 0))
    for column in loop(lanes()):
        with when(((flags + column).broadcast() > 0).any()):
            for channel in loop(width, step=lanes()):
                (sums.at((0, 0, 0, column)) + channel).store(vector(0))
