"""Where a kernel's sums go, a box at a time: to its output, or back through its prologue."""

import math
from collections.abc import Callable, Iterator
from typing import NamedTuple, Protocol

from jaxcnn.kernels.compiler import (
    Buffers,
    Index,
    Mask,
    Pointer,
    Vector,
    as_vector,
    index,
    loop,
    routine,
    shared,
    vectors_in,
    when,
)
from jaxcnn.kernels.stream.images import Box, Image, Ints, Sizes, is_ragged, strips
from jaxcnn.kernels.stream.partials import (
    Moments,
    Partials,
    add_up,
    adding_to,
    clear,
    group_mean,
    masked_vectors,
    spread_over_group,
)
from jaxcnn.kernels.stream.prologue import Formula, Prologue, Settings
from jaxcnn.kernels.stream.source import Runs, Source


class Sink(Protocol):
    #: The arrays that `write` reads and writes.
    images: list[Image]

    def begin(self, parts: int, size: Ints) -> None:
        """Expect so many boxes of at most `size`. Those that differ only in channels count once."""

    def write(self, values: Image, box: Box, part: Index, ragged: bool) -> None: ...

    def finish(self) -> None:
        """Do what needs every part. It must be called outside any loop of tasks."""


class Output:
    """Writes `y`, adding `bias` and measuring `y_mean` and `y_var` if there are such buffers."""

    def __init__(self, buffers: Buffers, size: Ints, channels: int) -> None:
        self.buffers, self.size, self.channels = buffers, size, channels
        self.image = Image.dense(buffers["y"], size, channels)
        self.images = [self.image]

    def begin(self, parts: int, size: Ints) -> None:
        self.moments = Moments(parts, self.channels) if "y_mean" in self.buffers else None

    def write(self, values: Image, box: Box, part: Index, ragged: bool) -> None:
        bias = self.buffers["bias"] + box.channel if "bias" in self.buffers else None
        rows = (
            self.moments.begin(part, math.prod(box.extent), box.channel) if self.moments else None
        )
        target = box.within(self.image)
        _store(target, values, bias, rows, box.extent, box.width, ragged=ragged)

    def finish(self) -> None:
        if self.moments:
            self.moments.finish(self.buffers["y_mean"], self.buffers["y_var"], math.prod(self.size))


def measure(buffers: Buffers, pixels: int, channels: int, group_size: int) -> None:
    """Write the moments of `x` as `y_mean` and `y_var`."""
    runs = Runs(pixels, channels)
    moments, x = Moments(runs.count, channels), Image.dense(buffers["x"], (1, 1, 1, 1), channels)
    for run, box in runs.tasks():
        rows = moments.begin(run, box.extent[-1], 0)
        _store(None, box.within(x), None, rows, box.extent, channels, ragged=is_ragged(channels))
    moments.finish(buffers["y_mean"], buffers["y_var"], pixels, group_size)


class InputGradient:
    """Takes the gradient of a prologue's result, and writes `d_x` and those of its other operands.

    A batch norm's gradient depends on sums over all pixels. They are taken on the way, and a second
    pass then finishes `d_x`.
    """

    def __init__(self, buffers: Buffers, source: Source) -> None:
        self.buffers, self.source, self.prologue = buffers, source, source.prologue
        self.d_x = Image(buffers["d_x"], source.image.steps)
        self.d_skip = Image(buffers["d_skip"], source.image.steps) if source.skip else None
        self.images = [self.d_x, source.image] if self.prologue != Prologue() else [self.d_x]

    def begin(self, parts: int, size: Ints = ()) -> None:
        self.sums = Partials(parts, 2, self.source.channels) if self.prologue.norm else None
        learns_slopes = self.prologue.activation == "prelu"
        self.slope_sums = Partials(parts, 1, self.source.channels) if learns_slopes else None

    def write(self, values: Image, box: Box, part: Index, ragged: bool) -> None:
        waits = self.prologue.norm == "batch" and self.d_skip is not None
        results = self._summing(box, part)._replace(
            d_x=None if waits else self.d_x, d_skip=self.d_skip
        )
        self._pass_back(values, box, results, self.prologue, ragged)

    def finish(self) -> None:
        pulls = self._finish_sums()
        if self.prologue.norm == "batch":
            ragged, halfway = is_ragged(self.source.channels), self.d_skip or self.d_x
            for _, box in self.source.runs().tasks():
                results = _Results(self.d_x, pulls=pulls)
                self._pass_back(box.within(halfway), box, results, Prologue("batch"), ragged)

    def drain(self, parts: int, boxes: Callable[[], Iterator[tuple[Image, Box, Index]]]) -> None:
        """Take every box of a gradient that is cheaper to come by twice than to store halfway."""
        self.begin(parts)
        ragged = is_ragged(self.source.channels)
        if self.sums is None or self.prologue.norm != "batch" or self.d_skip:
            for values, box, part in boxes():
                self.write(values, box, part, ragged)
            self.finish()
            return
        for values, box, part in boxes():
            self._pass_back(values, box, self._summing(box, part), self.prologue, ragged)
        pulls = self._finish_sums()
        for values, box, _ in boxes():
            results = _Results(self.d_x, pulls=tuple(pull + box.channel for pull in pulls))
            self._pass_back(values, box, results, self.prologue, ragged)

    def _summing(self, box: Box, part: Index) -> "_Results":
        return _Results(
            sums=self.sums.rows(part, box.channel) if self.sums else None,
            slope_sum=self.slope_sums.rows(part, box.channel)[0] if self.slope_sums else None,
        )

    def _pass_back(
        self, values: Image, box: Box, results: "_Results", prologue: Prologue, ragged: bool
    ) -> None:
        d_x, d_skip = (image and box.within(image) for image in results[:2])
        x, skip, settings = self.source.operands(box)
        if prologue != self.prologue:
            skip, settings = None, Settings(*settings[:3])
        results = results._replace(d_x=d_x, d_skip=d_skip)
        _backward(
            results,
            values,
            x,
            skip,
            settings,
            box.extent,
            box.width,
            prologue=prologue,
            ragged=ragged,
        )

    def _finish_sums(self) -> tuple[Pointer, ...]:
        """Write the weights' gradients, and give what the mean and variance take from `d_x`."""
        if self.slope_sums:
            self.slope_sums.add_up_into(self.buffers["d_slopes"])
        if not self.sums:
            return ()
        source, buffers, sums = self.source, self.buffers, self.sums
        pulls = shared(source.channels), shared(source.channels)
        rows = buffers["d_shift"], buffers["d_scale"], *pulls, source.settings.gain, buffers["var"]
        for channel, width in sums.channel_tasks(self.prologue.group_size):
            own = [row + channel for row in rows if row is not None]
            for total, partial in zip(own, sums.rows(0, channel), strict=False):
                add_up(total, partial, sums.parts, sums.step, width)
            _norm_gradients(own, buffers["epsilon"], math.prod(source.size), width)
            if self.prologue.group_size > 1:
                for pull in own[2:4]:
                    _average_groups(pull, width, self.prologue.group_size)
        return pulls


class _Results(NamedTuple):
    """What one pass back through a prologue gives."""

    d_x: Image | None = None
    d_skip: Image | None = None
    #: Rows for the sums of the gradient, and of its products with the centred input.
    sums: tuple[Pointer, ...] | None = None
    #: With these, from those sums, a batch norm's `d_x` is final.
    pulls: tuple[Pointer, ...] | None = None
    slope_sum: Pointer | None = None


def add_bias(values: Image, bias: Pointer, box: Box, ragged: bool) -> None:
    _store(values, values, bias, None, box.extent, box.width, ragged=ragged)


@routine
def _store(
    target: Image | None,
    values: Image,
    bias: Pointer | None,
    moments: tuple[Pointer, ...] | None,
    extent: Sizes,
    width: Index,
    *,
    ragged: bool,
) -> None:
    def biased(value: Pointer, offset: Vector | None, mask: Mask | None) -> Vector:
        y = value.load(mask) if offset is None else value.load(mask) + offset
        # A norm will see the value as it is stored.
        return target.data.rounded(y) if target and moments else y

    def bias_at(channel: Index, mask: Mask | None) -> Vector | None:
        return None if bias is None else (bias + channel).load(mask)

    pivots, *sums = moments or (None,)
    if pivots is not None:
        with when(index(math.prod(extent)) > 0):
            for channel, mask in vectors_in(width, ragged):
                first = biased(values.data + channel, bias_at(channel, mask), mask)
                (pivots + channel).store(first, mask)
            clear(sums, width, ragged)
    for strip, channel, mask in strips((target, values), extent, width, ragged):
        offset = bias_at(channel, mask)
        pivot = None if pivots is None else (pivots + channel).load(mask)
        with adding_to(sums, channel, mask) as totals:
            for to, value in strip:
                y = biased(value, offset, mask)
                if to is not None:
                    to.store(y, mask)
                if pivot is not None:
                    totals[0].value += y - pivot
                    totals[1].value += (y - pivot) * (y - pivot)


@routine
def _backward(
    results: _Results,
    gradient: Image,
    x: Image,
    skip: Image | None,
    settings: Settings,
    extent: Sizes,
    width: Index,
    *,
    prologue: Prologue,
    ragged: bool,
) -> None:
    d_x, d_skip, sums, pulls, slope_sum = results
    rows = [*(sums or ()), *([] if slope_sum is None else [slope_sum])]
    clear(rows, width, ragged)
    for strip, channel, mask in strips((d_x, d_skip, gradient, x, skip), extent, width, ragged):
        formula = Formula(prologue, settings, channel, mask)
        if pulls:
            mean_pull, var_pull = ((pull + channel).load(mask) for pull in pulls)
        with adding_to(rows, channel, mask) as totals:
            for to_x, to_skip, given, value, added in strip:
                g = formula.backward(given.load(mask), value, added)
                if slope_sum is not None:
                    totals[-1].value += formula.slope_gradient(given.load(mask), value, added)
                if sums:
                    totals[0].value += g
                    totals[1].value += g * formula.centred(value)
                if to_skip is not None:
                    to_skip.store(g, mask)
                if pulls or prologue.norm == "given":
                    g *= formula.gain
                if pulls:
                    g -= mean_pull + formula.centred(value) * var_pull
                if to_x is not None:
                    to_x.store(g, mask)


@routine
def _norm_gradients(rows: list[Pointer], epsilon: Pointer, pixels: Index, width: Index) -> None:
    """Scale `d_scale`, and find what the gradients of the mean and variance take from `d_x`."""
    for channel, mask in masked_vectors(width):
        d_shift, d_scale, mean_pull, var_pull, gain, var = (row + channel for row in rows)
        inverse = 1 / (var.load(mask) + epsilon.broadcast()).sqrt()
        scaled, share = d_scale.load(mask) * inverse, gain.load(mask) / as_vector(pixels)
        d_scale.store(scaled, mask)
        mean_pull.store(d_shift.load(mask) * share, mask)
        var_pull.store(scaled * inverse * share, mask)


@routine
def _average_groups(row: Pointer, width: Index, size: Index) -> None:
    def average(group: Pointer) -> None:
        mean = group_mean(size, lambda channel, mask: (group + channel).load(mask))
        spread_over_group(group, size, mean)

    for first in loop(width, step=size):
        average(row + first)
