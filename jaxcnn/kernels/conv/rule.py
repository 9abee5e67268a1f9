"""Which method and which blocks a convolution gets: the cheapest that fits in the cache.

Costs are estimates from static shapes and the processor's description, in vector multiply-adds.
Nothing is timed, so a program always rounds the same way.
"""

import functools
import itertools
import math
from collections.abc import Callable, Iterator
from dataclasses import replace

from jaxcnn.kernels.compiler import ceil_div, lanes, round_up, target
from jaxcnn.kernels.compiler.processor import Processor
from jaxcnn.kernels.conv.product import plan_panels
from jaxcnn.kernels.conv.stencil import Blocks, Stencil
from jaxcnn.kernels.stream.images import Ints, box_counts, even_part, fit_box, pitch_for

# Where each value is used only a few times, a task keeps to what any core's own cache holds.
_CHANNELWISE_CACHE = 120_000
# The most scratch memory for one method, with the gaps between rows.
_MOST_SCRATCH = 750_000
# Tasks are sized for this many threads, whatever the machine has.
_THREADS = 4
_ENOUGH_TASKS = 32

# For one vector:
_TO_LOAD = 20  # from an array
_TO_PACK = 16  # of weights
_TO_CHANGE = 9  # of a tile's points
_TO_KEEP = 4  # of sums, out of registers
# For one row of pixels, and for one box of them.
_PER_ROW, _PER_BOX = 40, 1500

Estimate = Callable[[Stencil, Blocks], tuple[float, Blocks]]


def for_gather(stencil: Stencil) -> Blocks:
    # Narrow stencils have their own direct method.
    return _cheapest(
        target(), replace(stencil, exact=stencil.exact or stencil.is_narrow), _gather_cost
    )


def for_correlate(stencil: Stencil) -> Blocks:
    return _cheapest(target(), stencil, _correlate_cost)


def tiles_for(stencil: Stencil) -> list[Ints]:
    """The tiles that Winograd's method could use, with float32's relative error under 2e-5."""
    taps = stencil.most_taps
    strided = any(max(axis.stride, axis.gap, axis.phases) > 1 for axis in stencil.axes)
    if stencil.exact or stencil.channelwise or strided or max(taps) == 1:
        return []
    filtered = [count for count in taps if count > 1]
    most = 8 if len(filtered) == 1 or (len(filtered) == 2 and min(filtered) > 3) else 6
    return [
        tuple(points + 1 - count if count > 1 else 1 for count in taps)
        for points in range(4, most + 1, 2)
        if points > max(taps)
    ]


@functools.lru_cache(maxsize=1024)
def _cheapest(processor: Processor, stencil: Stencil, estimate: Estimate) -> Blocks:
    found = (estimate(stencil, blocks) for blocks in candidates(stencil))
    return min(found, key=lambda pair: pair[0])[1]


def candidates(stencil: Stencil) -> Iterator[Blocks]:
    widths = {even_part(stencil.targets, most, lanes()) for most in (16, 32, 64, 128, 256, 512)}
    if stencil.then_targets:
        widths = {stencil.targets}
    for tile in (None, *tiles_for(stencil)):
        unit = tuple(map(math.lcm, tile or stencil.unit, stencil.unit))
        in_a_unit = math.prod(unit) // math.prod(tile or (1,))
        counts = (1, 8, 16, 24, 32, 48, 64, 128) if tile else (1, 32, 64, 128, 256, 512, 1024)
        boxes = {
            fit_box(box_counts(stencil.phase_size, unit), count // in_a_unit) for count in counts
        }
        for box, targets in itertools.product(sorted(boxes), sorted(widths)):
            pixels = tuple(count * size for count, size in zip(box, unit, strict=True))
            blocks = Blocks(pixels, stencil.most_taps, stencil.sources, targets, tile)
            if fitted := _fit(stencil, blocks):
                yield fitted


def _fit(stencil: Stencil, blocks: Blocks) -> Blocks | None:
    """Take fewer terms at once until the blocks fit in the cache."""
    cache = min(target().cache, _CHANNELWISE_CACHE) if stencil.channelwise else target().cache
    while (
        _values(stencil, blocks, int) > cache or _values(stencil, blocks, pitch_for) > _MOST_SCRATCH
    ):
        if blocks.sources > lanes():
            sources = even_part(stencil.sources, round_up(blocks.sources // 2, lanes()), lanes())
            blocks = replace(blocks, sources=sources)
        elif max(blocks.taps) > 1 and not blocks.tile:
            axis = next(axis for axis, count in enumerate(blocks.taps) if count > 1)
            taps = (*blocks.taps[:axis], ceil_div(blocks.taps[axis], 2), *blocks.taps[axis + 1 :])
            blocks = replace(blocks, taps=taps)
        else:
            return None
    return blocks


def _values(stencil: Stencil, blocks: Blocks, pitch: Callable[[int], int]) -> int:
    """How many values a task works on, if a row of `n` channels takes `pitch(n)` of them."""
    sources, targets = pitch(blocks.sources), pitch(blocks.targets)
    staged = math.prod(blocks.reach(stencil, blocks.box, blocks.taps))
    values = (
        staged * (targets * blocks.sources if stencil.channelwise else sources)
        + math.prod(blocks.box) * targets
    )
    if stencil.then_targets:
        values += (math.prod(blocks.box) + blocks.targets) * pitch(stencil.then_targets)
    if not blocks.tile:
        return values + math.prod(blocks.taps) * blocks.sources * (targets + 1)
    points, tiles = _tiling(blocks)
    return values + points * (tiles * (sources + targets) + blocks.sources * targets)


def _tiling(blocks: Blocks) -> tuple[int, int]:
    """The points in a tile, and the tiles in a box."""
    assert blocks.tile is not None
    points = math.prod(size + taps - 1 for size, taps in zip(blocks.tile, blocks.taps, strict=True))
    return points, math.prod(blocks.box) // math.prod(blocks.tile)


def _vectors(width: int) -> int:
    return ceil_div(width, lanes())


def _load_cost(extent: Ints, width: int) -> float:
    # The channels of a row's pixels are one stream only if there are few of them.
    vectors = _vectors(width) if width >= lanes() else width / lanes()
    return math.prod(extent[:-1]) * (_PER_ROW + extent[-1] * vectors * _TO_LOAD)


def _source_cost(stencil: Stencil, blocks: Blocks) -> float:
    """To stage one block of terms for one box."""
    width = blocks.targets if stencil.channelwise else blocks.sources
    cost = _PER_BOX + _load_cost(blocks.reach(stencil, blocks.box, blocks.taps), width)
    return cost + (math.prod(_tiling(blocks)) * _vectors(width) * _TO_CHANGE if blocks.tile else 0)


def _target_cost(blocks: Blocks) -> float:
    changes = math.prod(_tiling(blocks)) * _vectors(blocks.targets) if blocks.tile else 0
    return _PER_BOX + _load_cost(blocks.box, blocks.targets) + changes * _TO_CHANGE


def _weight_cost(blocks: Blocks) -> float:
    changes = _tiling(blocks)[0] * _TO_CHANGE if blocks.tile else 0
    return blocks.sources * _vectors(blocks.targets) * (math.prod(blocks.taps) * _TO_PACK + changes)


def _product_cost(rows: int, width: int, depth: float) -> float:
    return plan_panels(target(), rows, width)[0] * (depth + _TO_KEEP) + _PER_ROW


def _counts(stencil: Stencil, blocks: Blocks) -> tuple[int, int, int]:
    """The boxes, the columns of patches that use the same weights, and their blocks of terms."""
    boxes = math.prod(box_counts(stencil.phase_size, blocks.box))
    columns = stencil.groups * ceil_div(stencil.targets, blocks.targets) * math.prod(stencil.phases)
    runs = ceil_div(stencil.sources, blocks.sources)
    return boxes, columns, runs * math.prod(box_counts(stencil.most_taps, blocks.taps))


def _shared_out(work: float, tasks: int) -> float:
    """Threads wait while the last task ends."""
    return work / _THREADS + work / tasks / 4


def _gather_cost(stencil: Stencil, blocks: Blocks) -> tuple[float, Blocks]:
    boxes, columns, steps = _counts(stencil, blocks)
    points, rows = _tiling(blocks) if blocks.tile else (1, math.prod(blocks.box))
    depth = blocks.sources * (1 if blocks.tile else math.prod(blocks.taps) / (1 + stencil.in_pairs))
    step = _source_cost(stencil, blocks) + points * _product_cost(rows, blocks.targets, depth)
    # With one block of terms, a thread keeps its weights from box to box.
    packs = boxes * steps if steps > 1 else min(boxes, _THREADS // 2)
    if blocks.reads_weights_in_place(stencil):
        packs = 0
    column = boxes * (steps * step + _target_cost(blocks)) + packs * _weight_cost(blocks)
    if stencil.then_targets:
        column += boxes * _product_cost(math.prod(blocks.box), stencil.then_targets, blocks.targets)
    return _shared_out(columns * column, columns * boxes), blocks


def _correlate_cost(stencil: Stencil, blocks: Blocks) -> tuple[float, Blocks]:
    boxes, columns, steps = _counts(stencil, blocks)
    points, depth = _tiling(blocks) if blocks.tile else (1, math.prod(blocks.box))
    terms = math.prod(blocks.taps) * blocks.sources
    rows = blocks.sources if blocks.tile else terms
    box = _source_cost(stencil, blocks) + _target_cost(blocks)
    box += points * _product_cost(rows, blocks.targets, depth / (1 + stencil.in_pairs))

    def cost(splits: int) -> float:
        reading_back = terms * _vectors(blocks.targets) * _TO_PACK if splits > 1 else 0
        task = ceil_div(boxes, splits) * box + _weight_cost(blocks) + reading_back
        return _shared_out(splits * columns * steps * task, splits * columns * steps)

    # Each split has its own copy of the gradient, so there are only enough to share the work.
    most = min(boxes, ceil_div(_ENOUGH_TASKS, columns * steps))
    splits = min((2**n for n in range(most.bit_length())), key=cost)
    return cost(splits), replace(blocks, splits=splits)
