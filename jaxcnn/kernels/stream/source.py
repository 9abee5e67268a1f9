"""A kernel's input, as its prologue leaves it."""

import math
from collections.abc import Iterator

from jaxcnn.kernels.compiler import (
    Buffers,
    Index,
    Pointer,
    Size,
    ceil_div,
    index,
    maximum,
    minimum,
    routine,
    shared,
    tasks,
    when,
)
from jaxcnn.kernels.stream.images import Box, Image, Ints, Sizes, even_part, fill, is_ragged, strips
from jaxcnn.kernels.stream.partials import masked_vectors
from jaxcnn.kernels.stream.prologue import Formula, Prologue, Settings

_VALUES_IN_A_RUN = 2**14
# A run's pixels are summed one after another, so a long one would gather rounding.
_FEWEST_PIXELS, _MOST_PIXELS = 32, 256


class Runs:
    """An array cut into runs of whole pixels, for work that needs no neighbours."""

    def __init__(self, pixels: int, channels: int) -> None:
        self.pixels, self.channels = pixels, channels
        most = min(_MOST_PIXELS, max(_FEWEST_PIXELS, _VALUES_IN_A_RUN // channels))
        self.length = even_part(pixels, most)
        self.count = ceil_div(pixels, self.length)

    def tasks(self) -> Iterator[tuple[Index, Box]]:
        for run in tasks(self.count):
            first = run * self.length
            length = minimum(self.length, self.pixels - first)
            yield run, Box((0, 0, 0, first), (1, 1, 1, length), 0, self.channels)


class Source:
    """The buffer `name`, of `(*size, channels)`. A norm's moments must be known by now."""

    def __init__(
        self,
        buffers: Buffers,
        name: str,
        size: Ints,
        channels: int,
        prologue: Prologue | None = None,
    ) -> None:
        self.size, self.channels, self.prologue = size, channels, prologue or Prologue()
        self.image = Image.dense(buffers[name], size, channels)
        self.skip = Image.dense(buffers["skip"], size, channels) if self.prologue.skip else None
        self.settings = _prepare(self.prologue, buffers, channels)

    def runs(self) -> Runs:
        return Runs(math.prod(self.size), self.channels)

    def operands(self, box: Box) -> tuple[Image, Image | None, Settings]:
        """What a routine needs to apply the prologue to `box`."""
        skip = self.skip and box.within(self.skip)
        return box.within(self.image), skip, self.settings.from_channel(box.channel)

    def load(self, target: Image, box: Box, ragged: bool, instead: Image | None = None) -> None:
        """Copy a box that lies inside the image, or whose values are given `instead`."""
        x, *others = self.operands(box)
        _load(
            target,
            instead or x,
            *others,
            box.extent,
            box.width,
            prologue=self.prologue,
            ragged=ragged,
        )

    def stage(self, target: Image, box: Box, ragged: bool) -> None:
        """Copy a box to scratch memory, with zeros for what lies outside the image."""
        bounds = list(map(clip, box.corner, box.extent, box.strides, self.size))
        low = tuple(start for start, _ in bounds)
        extent = tuple(stop - start for start, stop in bounds)
        moves = zip(box.corner, low, box.strides, strict=True)
        corner = tuple(place + start * stride for place, start, stride in moves)
        inside = box._replace(corner=corner, extent=extent)

        # With few channels, a row of pixels is best copied as one long pixel.
        in_rows = target.steps[-1] == self.channels and box.strides[-1] == 1
        in_rows = in_rows and is_ragged(self.channels) and not self.prologue.is_per_channel
        if in_rows:
            inside = inside._replace(extent=(*extent[:-1], 1), width=extent[-1] * self.channels)
        self.load(target.moved(low), inside, ragged)
        clear_margins(target, low, extent, box.extent, box.width, ragged=ragged)


def clip(first: Size, count: Size, stride: Size, length: Size) -> tuple[Index, Index]:
    """The range of the `count` places `first + i * stride` that lie in `range(length)`."""
    start = minimum(count, ceil_div(maximum(0, 0 - first), stride))
    return start, maximum(start, minimum(count, ceil_div(maximum(0, length - first), stride)))


def _prepare(prologue: Prologue, buffers: Buffers, channels: int) -> Settings:
    settings = Settings(parameter=buffers.get("parameter") if prologue.activation else None)
    if prologue.activation == "prelu":
        settings = Settings(slopes=buffers["slopes"])
    if prologue.dropout:
        settings = settings._replace(
            seed=buffers["seed"], boost=buffers["boost"], start=buffers["x"]
        )
    if prologue.norm:
        gain = shared(channels)
        for _ in tasks(1):
            _gain(gain, buffers["scale"], buffers["var"], buffers["epsilon"], channels)
        settings = settings._replace(mean=buffers["mean"], gain=gain, shift=buffers["shift"])
    return settings


@routine
def _gain(gain: Pointer, scale: Pointer, var: Pointer, epsilon: Pointer, width: Index) -> None:
    for channel, mask in masked_vectors(width):
        deviation = ((var + channel).load(mask) + epsilon.broadcast()).sqrt()
        (gain + channel).store((scale + channel).load(mask) / deviation, mask)


@routine
def _load(
    target: Image,
    x: Image,
    skip: Image | None,
    settings: Settings,
    extent: Sizes,
    width: Index,
    *,
    prologue: Prologue,
    ragged: bool,
) -> None:
    for strip, channel, mask in strips((target, x, skip), extent, width, ragged):
        formula = Formula(prologue, settings, channel, mask)
        for to, value, added in strip:
            to.store(formula.forward(value, added), mask)


@routine
def clear_margins(
    target: Image, low: Sizes, inner: Sizes, outer: Sizes, width: Index, *, ragged: bool
) -> None:
    for axis in range(1, 4):
        high = index(low[axis] + inner[axis])
        for start, length in ((0, index(low[axis])), (high, outer[axis] - high)):
            with when(length > 0):
                corner = (*low[:axis], start, *(0,) * (3 - axis))
                extent = (*inner[:axis], length, *outer[axis + 1 :])
                fill(target.moved(corner), extent, width, ragged=ragged)
