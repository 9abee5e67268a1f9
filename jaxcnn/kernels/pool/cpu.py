"""Pooling on a CPU: the tasks of its output and of its gradient."""

import math
import operator
from collections.abc import Iterator

from jaxcnn.kernels.compiler import (
    Buffers,
    Index,
    ceil_div,
    lanes,
    maximum,
    minimum,
    target,
    tasks,
    unravel,
)
from jaxcnn.kernels.pool import sliding, tiled
from jaxcnn.kernels.pool.problem import Pool
from jaxcnn.kernels.stream.images import (
    Box,
    Image,
    Ints,
    box_counts,
    even_part,
    fit_box,
    four_axes,
    is_ragged,
    pitch_for,
)
from jaxcnn.kernels.stream.prologue import Prologue
from jaxcnn.kernels.stream.sinks import InputGradient
from jaxcnn.kernels.stream.source import Source, clear_margins

_VALUES_IN_A_BOX = 8192
_FEWEST_PIXELS, _MOST_CHANNELS = 32, 512


def forward(pool: Pool, source: Source, buffers: Buffers) -> None:
    boxes, ragged = _outputs(pool, source.size, source.channels), is_ragged(source.channels)
    for _, box in boxes.tasks():
        if pool.is_tiled:
            inputs = box._replace(corner=tuple(map(operator.mul, box.corner, pool.size)))
            _pool_tiles(pool, inputs.within(source.image), box, source, buffers, ragged)
        else:
            whole = box._replace(corner=(0,) * 4)
            sliding.pool(
                *boxes.images(buffers, ("y", "winners"), whole),
                *source.operands(whole)[::2],
                box,
                source.size,
                prologue=source.prologue,
                is_maximum=pool.reduction == "max",
                shape=boxes.shape_for(pool),
            )


def pool_box(
    pool: Pool, values: Image, box: Box, source: Source, buffers: Buffers, ragged: bool
) -> None:
    """Pool a box of the source's pixels, given as `values`. It must start where a window does."""
    _pool_tiles(pool, values, _tiles_in(box, pool), source, buffers, ragged)


def backward(pool: Pool, source: Source, sink: InputGradient, buffers: Buffers) -> None:
    gradient = PoolGradient(pool, buffers, source.size, source.channels)
    boxes = _Boxes(source.size, source.channels, pool.size if pool.is_tiled else (1,) * 4)
    ragged = is_ragged(source.channels)
    if source.prologue == Prologue():
        for _, box in boxes.tasks():
            gradient.stage(box.within(sink.d_x), box, ragged)
        return
    values = Image.in_scratch(boxes.box, pitch_for(boxes.width))

    def staged() -> Iterator[tuple[Image, Box, Index]]:
        for part, box in boxes.tasks():
            gradient.stage(values, box, ragged)
            yield values, box, part

    sink.drain(math.prod(boxes.counts), staged)


class PoolGradient:
    """The gradient of a pool's input, of `(*size, channels)`, worked out a box at a time."""

    def __init__(self, pool: Pool, buffers: Buffers, size: Ints, channels: int) -> None:
        self.pool, self.buffers, self.channels = pool, buffers, channels
        self._outputs = _outputs(pool, size, channels)

    def stage(self, image: Image, box: Box, ragged: bool) -> None:
        """For a tiled pool, any box that starts where a window does. For others, one of ours."""
        pool, outputs, names = self.pool, self._outputs, ("d_y", "winners")
        if not pool.is_tiled:
            given = outputs.images(self.buffers, names, box._replace(corner=(0,) * 4))
            origin = image.moved([0 - place for place in box.corner])
            sliding.gradient(origin, *given, box, outputs.size, shape=outputs.shape_for(pool))
            return
        tiles = _tiles_in(box, pool)
        axes = zip(tiles.extent, outputs.size, tiles.corner, strict=True)
        extent = tuple(maximum(0, minimum(count, length - first)) for count, length, first in axes)
        given = outputs.images(self.buffers, names, tiles)
        tiled.gradient(image, *given, extent, box.width, size=pool.size, ragged=ragged)
        covered = tuple(map(operator.mul, extent, pool.size))
        clear_margins(image, (0,) * 4, covered, box.extent, box.width, ragged=ragged)


def _pool_tiles(
    pool: Pool, x: Image, box: Box, source: Source, buffers: Buffers, ragged: bool
) -> None:
    tiled.pool(
        *_outputs(pool, source.size, source.channels).images(buffers, ("y", "winners"), box),
        x,
        source.settings.from_channel(box.channel),
        box.extent,
        box.width,
        prologue=source.prologue,
        is_maximum=pool.reduction == "max",
        size=pool.size,
        ragged=ragged,
    )


def _tiles_in(box: Box, pool: Pool) -> Box:
    corner, extent = (tuple(map(operator.floordiv, sizes, pool.size)) for sizes in box[:2])
    return Box(corner, extent, box.channel, box.width)


def _outputs(pool: Pool, input_size: Ints, channels: int) -> "_Boxes":
    return _Boxes(four_axes((input_size[0], *pool.window.output_size)), channels, (1,) * 4)


class _Boxes:
    """An image cut into boxes that fit in the nearest cache, each of whole `unit`s."""

    def __init__(self, size: Ints, channels: int, unit: Ints) -> None:
        self.size, self.channels = size, channels
        self.width = even_part(channels, _MOST_CHANNELS, 4 * lanes())
        units = max(_FEWEST_PIXELS, _VALUES_IN_A_BOX // self.width) // math.prod(unit)
        self.box = tuple(map(operator.mul, fit_box(box_counts(size, unit), units), unit))
        self.counts = box_counts(size, self.box)

    def images(self, buffers: Buffers, names: tuple[str, ...], box: Box) -> list[Image | None]:
        return [
            box.within(Image.dense(buffers[name], self.size, self.channels))
            if name in buffers
            else None
            for name in names
        ]

    def shape_for(self, pool: Pool) -> sliding.Shape:
        window = pool.window
        low = (0,) * (4 - window.rank) + tuple(low for low, _ in window.padding)
        common = math.gcd(ceil_div(self.width, lanes()), ceil_div(self.channels, lanes()))
        vectors = max(n for n in range(1, target().registers // 8 + 1) if common % n == 0)
        stride = four_axes((1, *window.stride))
        return sliding.Shape(pool.size, stride, low, vectors, is_ragged(self.channels))

    def tasks(self) -> Iterator[tuple[Index, Box]]:
        runs = ceil_div(self.channels, self.width)
        for task in tasks(math.prod(self.counts) * runs):
            *places, run = unravel(task, (*self.counts, runs))
            corner = tuple(place * most for place, most in zip(places, self.box, strict=True))
            axes = zip(self.box, self.size, corner, strict=True)
            extent = tuple(minimum(most, length - first) for most, length, first in axes)
            width = minimum(self.width, self.channels - run * self.width)
            yield task // runs, Box(corner, extent, run * self.width, width)
