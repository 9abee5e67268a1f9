"""The one product under every convolution: `sums[m, :] += a[rows[m] + offsets[i]] * b[i, :]`.

A block of sums stays in registers while `i` runs. The two tables of offsets give it any rank,
stride and dilation, and swapping them turns a convolution into its kernel's gradient.
"""

import functools
import math
from typing import NamedTuple

from jaxcnn.kernels.compiler import (
    Index,
    Pointer,
    Size,
    Variable,
    ceil_div,
    grid,
    index,
    lanes,
    loop,
    maximum,
    minimum,
    round_up,
    routine,
    scratch,
    target,
    vector,
    when,
)
from jaxcnn.kernels.compiler.processor import Processor
from jaxcnn.kernels.stream.images import Image, Sizes, sweep
from jaxcnn.kernels.stream.lookahead import Lookahead, fetch_some

#: Each row of a block needs a general register. Sums and tables need this many rows to spare.
MOST_ROWS = 10
_MOST_VECTORS = 5
# It takes this many independent sums to hide how long one multiply-add takes.
_FEWEST_SUMS = 9
# So many rows of a panel of `b` stay in the nearest cache, while the rows of `a` pass by.
_MOST_DEPTH = 144


class Rows(NamedTuple):
    """A matrix whose rows are `pitch` values apart."""

    data: Pointer
    pitch: Size


class Panels(NamedTuple):
    """A `number` of panels side by side, each `vectors` wide and worked `rows` at a time."""

    number: int
    vectors: int
    rows: int


def new_table(count: int) -> Pointer:
    return scratch(count + MOST_ROWS, "int32")


@routine
def list_offsets(table: Pointer, extent: Sizes, steps: Sizes) -> None:
    """Fill a table with the offsets of a grid's points, and then with some that do no harm."""
    entry = Variable(index(0))
    for position in grid(extent):
        offsets = [place * step for place, step in zip(position, steps, strict=True)]
        (table + entry.value).write(sum(offsets[1:], offsets[0]))
        entry.value += 1
    for spare in range(MOST_ROWS):
        (table + entry.value + spare).write(0)


@routine
def pair_up(pairs: Image, first: Image, gap: Index, extent: Sizes, width: Index) -> None:
    """Pair each value with the one `gap` further on, in scratch memory. It can work in place."""
    for (to, origin), _, _ in sweep((pairs, first), extent, width, ragged=False):
        to.store(origin.load().paired_with((origin + gap).load()))


@functools.lru_cache(maxsize=4096)
def plan_panels(processor: Processor, rows: int, width: int) -> tuple[float, tuple[Panels, ...]]:
    """The cost for each `i`, in multiply-adds, of the best panels for `rows` by `width` sums."""

    def best_rows(count: int, vectors: int) -> tuple[float, Panels]:
        most = min(MOST_ROWS, (processor.registers - 1 - vectors) // vectors)
        costs = {
            # The loads and the loop's own instructions are mostly, but not wholly, hidden.
            block: ceil_div(rows, block)
            * (max(_FEWEST_SUMS, block * vectors, block + vectors) + (block + 2 * vectors + 4) / 8)
            for block in range(min(2, most), most + 1)
        }
        block = min(costs, key=costs.__getitem__)
        return count * costs[block], Panels(count, vectors, block)

    total, options = ceil_div(width, processor.lanes), []
    for widest in range(1, min(_MOST_VECTORS, processor.registers // 4, total) + 1):
        count = ceil_div(total, widest)
        narrow, wider = divmod(total, count)
        kinds = [(wider, narrow + 1), (count - wider, narrow)]
        costs, panels = zip(*(best_rows(*kind) for kind in kinds if kind[0]), strict=True)
        options.append((math.fsum(costs), panels))
    return min(options)


class Product(NamedTuple):
    """A product of at most `rows` by `width` sums. It may write whole blocks of registers."""

    rows: int
    width: int
    #: Whether `a` gives a vector of its own to each vector of sums, and not one value to all.
    channelwise: bool
    lookahead: Lookahead
    #: Whether each value of `a` and `b` is a pair of bfloat16s, made by `pair_up`.
    in_pairs: bool = False

    def __call__(
        self,
        sums: Rows,
        a: Pointer,
        rows: tuple[Pointer, Size],
        offsets: tuple[Pointer, Size],
        b: Rows,
        adds: Size,
    ) -> None:
        """Each table comes with its length. Unless `adds` is above zero, the sums start afresh."""
        column = 0
        for panels in plan_panels(target(), self.rows, self.width)[1]:
            _multiply(
                Rows(sums.data + column, sums.pitch),
                a + column if self.channelwise else a,
                rows,
                offsets,
                Rows(b.data + column, b.pitch),
                panels.number,
                adds,
                self.lookahead.streams,
                height=panels.rows,
                vectors=panels.vectors,
                channelwise=self.channelwise,
                in_pairs=self.in_pairs,
            )
            column += panels.number * panels.vectors * lanes()

    @property
    def steps(self) -> int:
        """How many blocks of registers it works through. Each fetches some memory ahead."""
        blocks = plan_panels(target(), self.rows, self.width)[1]
        return sum(panels.number * ceil_div(self.rows, panels.rows) for panels in blocks)

    @property
    def padded_rows(self) -> int:
        """How many rows of sums it may touch."""
        blocks = plan_panels(target(), self.rows, self.width)[1]
        return max(round_up(self.rows, panels.rows) for panels in blocks)


@routine
def _multiply(
    sums: Rows,
    a: Pointer,
    rows: tuple[Pointer, Size],
    offsets: tuple[Pointer, Size],
    b: Rows,
    panels: Index,
    adds: Index,
    streams: Pointer,
    *,
    height: int,
    vectors: int,
    channelwise: bool,
    in_pairs: bool,
) -> None:
    columns = range(0, vectors * lanes(), lanes())

    def block(panel: Index, first: Index, start: Index, stop: Index) -> None:
        origin = a + panel if channelwise else a
        starts = [origin + (rows[0] + first + m).read() for m in range(height)]
        totals = [[Variable(vector(0)) for _ in columns] for _ in starts]
        for i in loop(stop, start=start):
            offset, b_row = (offsets[0] + i).read(), b.data + panel + i * b.pitch
            factors = [(b_row + column).load() for column in columns]
            for row_start, row in zip(starts, totals, strict=True):
                at = row_start + offset
                values = (
                    [(at + c).load() for c in columns]
                    if channelwise
                    else [at.broadcast()] * vectors
                )
                for total, value, factor in zip(row, values, factors, strict=True):
                    if in_pairs:
                        total.value = total.value.plus_pair_products(value, factor)
                    else:
                        total.value += value * factor

        lines = [sums.data + panel + (first + m) * sums.pitch for m in range(height)]
        cells = [
            (line + column, total)
            for line, row in zip(lines, totals, strict=True)
            for column, total in zip(columns, row, strict=True)
        ]
        with when(adds + start > 0):
            for cell, total in cells:
                total.value += cell.load()
        for cell, total in cells:
            cell.store(total.value)

    # With no terms at all, the sums must still be cleared.
    terms = maximum(1, offsets[1])
    depth = ceil_div(terms, ceil_div(terms, _MOST_DEPTH))
    for start in loop(terms, step=depth):
        for panel in loop(panels * (vectors * lanes()), step=vectors * lanes()):
            for first in loop(rows[1], step=height):
                with when(start.equals(0)):
                    fetch_some(streams)
                block(panel, first, start, minimum(offsets[1], start + depth))
