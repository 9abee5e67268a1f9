"""Sums over a whole batch, taken in parts.

Each task sums its own part, and the parts are then added in a fixed order. So the result does not
depend on how many threads there are, or on which took what.
"""

import contextlib
import math
from collections.abc import Callable, Iterator, Sequence

from jaxcnn.kernels.compiler import (
    Index,
    Mask,
    Pointer,
    Size,
    Variable,
    Vector,
    as_vector,
    ceil_div,
    first_lanes,
    lanes,
    loop,
    minimum,
    round_up,
    routine,
    shared,
    tasks,
    vector,
    vectors_in,
    when,
    where,
)

#: A plain sum of up to this many terms rounds little enough.
SHORT_SUM = 128
_VALUES_IN_A_TASK = 4096


class Partials:
    """For each part, some rows of one value per channel."""

    def __init__(self, parts: int, rows: int, channels: int) -> None:
        self.parts, self.channels = parts, channels
        self.pitch = round_up(channels, lanes())
        self.step = rows * self.pitch
        self._rows, self._start = rows, shared(parts * self.step)

    def rows(self, part: Size, channel: Size) -> tuple[Pointer, ...]:
        first = self._start + (part * self.step + channel)
        return tuple(first + row * self.pitch for row in range(self._rows))

    def add_up_into(self, *totals: Pointer) -> None:
        """Share out the work of summing each row over the parts."""
        for channel, width in self.channel_tasks():
            for total, row in zip(totals, self.rows(0, channel), strict=True):
                add_up(total + channel, row, self.parts, self.step, width)

    def channel_tasks(self, group_size: int = 1) -> Iterator[tuple[Index, Index]]:
        """A shared loop over runs of whole groups of channels: the first of each, and how many."""
        most = round_up(ceil_div(_VALUES_IN_A_TASK, self.parts), 4 * lanes())
        most = round_up(most, group_size)
        for task in tasks(ceil_div(self.channels, most)):
            yield task * most, minimum(most, self.channels - task * most)


class Moments:
    """Each channel's mean and variance. A part sums around its first pixel, for precision."""

    def __init__(self, parts: int, channels: int) -> None:
        self.partials = Partials(parts, 3, channels)
        self._counts = shared(parts).viewed_as("int32")

    def begin(self, part: Index, pixels: Size, channel: Size) -> tuple[Pointer, ...]:
        """A part's rows: its pivot, and the sums of the offsets from it and of their squares."""
        (self._counts + part).write(pixels)
        return self.partials.rows(part, channel)

    def finish(self, mean: Pointer, var: Pointer, pixels: int, group_size: int = 1) -> None:
        partials = self.partials
        for channel, width in partials.channel_tasks(group_size):
            rows, results = partials.rows(0, channel), (mean + channel, var + channel)
            _merge(*results, rows, self._counts, partials.parts, partials.step, pixels, width)
            if group_size > 1:
                _merge_groups(*results, width, group_size)


def masked_vectors(width: Index) -> Iterator[tuple[Index, Mask]]:
    """A loop over a short row. Masking every vector halves the code."""
    for start in loop(width, step=lanes()):
        yield start, first_lanes(width - start)


def accumulate(total: Pointer, term: Vector, mask: Mask | None) -> None:
    total.store(total.load(mask) + term, mask)


def clear(rows: Sequence[Pointer], width: Index, ragged: bool) -> None:
    for row in rows:
        for channel, mask in vectors_in(width, ragged):
            (row + channel).store(vector(0), mask)


@contextlib.contextmanager
def adding_to(
    rows: Sequence[Pointer], channel: Index, mask: Mask | None
) -> Iterator[list[Variable[Vector]]]:
    """Sums in registers, which are added to their rows at the end."""
    totals = [Variable(vector(0)) for _ in rows]
    yield totals
    for row, total in zip(rows, totals, strict=True):
        accumulate(row + channel, total.value, mask)


class Total:
    """A running sum. A `long` one is Kahan's: it carries what rounding drops to the next term."""

    def __init__(self, long: bool = True) -> None:
        self._sum, self._excess = Variable(vector(0)), Variable(vector(0)) if long else None

    @property
    def value(self) -> Vector:
        return self._sum.value

    def add(self, term: Vector) -> None:
        before = self._sum.value
        if self._excess is None:
            self._sum.value = before + term
            return
        term -= self._excess.value
        self._sum.value = before + term
        excess = self._sum.value - before - term
        self._excess.value = where(abs(excess) < math.inf, excess, 0)


def sum_of(count: Index, term: Callable[[Index], Vector]) -> Vector:
    total = Total()
    for first in loop(count, step=SHORT_SUM):
        run = Total(long=False)
        for number in loop(minimum(count, first + SHORT_SUM), start=first):
            run.add(term(number))
        total.add(run.value)
    return total.value


def group_mean(size: Index, term: Callable[[Index, Mask], Vector]) -> Vector:
    """The mean of a group's terms, in every lane. A term must be zero outside its mask."""
    total = Total()
    for channel, mask in masked_vectors(size):
        total.add(term(channel, mask))
    return total.value.sum() / as_vector(size)


def spread_over_group(row: Pointer, size: Index, value: Vector) -> None:
    for channel, mask in masked_vectors(size):
        (row + channel).store(value, mask)


@routine
def add_up(total: Pointer, row: Pointer, parts: Index, step: Index, width: Index) -> None:
    def total_of(column: Pointer, mask: Mask | None) -> Vector:
        return sum_of(parts, lambda part: (column + part * step).load(mask))

    for channel, mask in vectors_in(width, ragged=True):
        (total + channel).store(total_of(row + channel, mask), mask)


@routine
def _merge(
    mean: Pointer,
    var: Pointer,
    rows: tuple[Pointer, ...],
    counts: Pointer,
    parts: Index,
    step: Index,
    pixels: Index,
    width: Index,
) -> None:
    def around(centre: Vector, channel: Index, mask: Mask, squared: bool) -> Vector:
        """The mean offset of all pixels from `centre`, or the mean of its square."""

        def term(part: Index) -> Vector:
            count, found = (counts + part).read(), Variable(vector(0))
            with when(count > 0):
                pivot, offsets, squares = (
                    (row + (part * step + channel)).load(mask) for row in rows
                )
                gap = pivot - centre
                moved = offsets + as_vector(count) * gap
                found.value = squares + gap * (offsets + moved) if squared else moved
            return found.value

        return sum_of(parts, term) / as_vector(pixels)

    for channel, mask in masked_vectors(width):
        guess = (rows[0] + channel).load(mask)
        centre = guess + around(guess, channel, mask, squared=False)
        (mean + channel).store(centre, mask)
        (var + channel).store(around(centre, channel, mask, squared=True).at_least(0), mask)


@routine
def _merge_groups(means: Pointer, variances: Pointer, width: Index, size: Index) -> None:
    def merge(mean: Pointer, var: Pointer) -> None:
        centre = group_mean(size, lambda channel, mask: (mean + channel).load(mask))

        def scatter(channel: Index, mask: Mask) -> Vector:
            gap = (mean + channel).load(mask) - centre
            return where(mask, (var + channel).load(mask) + gap * gap, 0)

        spread_over_group(var, size, group_mean(size, scatter))
        spread_over_group(mean, size, centre)

    for first in loop(width, step=size):
        merge(means + first, variances + first)
