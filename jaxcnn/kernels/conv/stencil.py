"""A convolution and its input gradient in one form: each target pixel gathers from source pixels.

Going back through a stride `s`, only every `s`th tap meets a given pixel. So the targets fall into
`s` phases on each axis, and each phase is a unit-stride convolution with some of the taps.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

from jaxcnn.kernels.compiler import (
    Index,
    ceil_div,
    lanes,
    maximum,
    minimum,
    round_up,
    table,
    unravel,
)
from jaxcnn.kernels.conv.problem import Convolution
from jaxcnn.kernels.stream.images import Box, Image, Ints, Sizes, box_counts, pitch_for

#: With no more pixels than this, a convolution's time goes to reading its weights.
FEW_PIXELS = 4


@dataclass(frozen=True)
class Axis:
    """Target `p + i * phases` sums, for `j < taps[p]`, the products of two things.

    They are the source at `origins[p] + i * stride + j * gap`, and the kernel's entry
    `first_taps[p] + j * tap_step`.
    """

    source: int = 1
    target: int = 1
    size: int = 1
    stride: int = 1
    gap: int = 1
    tap_step: int = 1
    origins: Ints = (0,)
    first_taps: Ints = (0,)
    taps: Ints = (1,)

    @classmethod
    def along(cls, source: int, target: int, size: int, stride: int, gap: int, low: int) -> "Axis":
        return cls(source, target, size, stride, gap, 1, (-low,), (0,), (size,))

    @classmethod
    def against(
        cls, target: int, source: int, size: int, stride: int, gap: int, low: int
    ) -> "Axis":
        """The adjoint of `along` with the same arguments."""
        meeting: list[list[int]] = [[] for _ in range(min(stride, target))]
        for tap in range(size):
            if (phase := (tap * gap - low) % stride) < target:
                meeting[phase].append(tap)
        first_taps = tuple(max(taps, default=0) for taps in meeting)
        origins = tuple((p + low - tap * gap) // stride for p, tap in enumerate(first_taps))
        common, counts = math.gcd(stride, gap), tuple(map(len, meeting))
        return cls(
            source, target, size, 1, gap // common, -stride // common, origins, first_taps, counts
        )

    @property
    def phases(self) -> int:
        return len(self.taps)


@dataclass(frozen=True)
class Stencil:
    #: The first axis is the batch, and three spatial ones follow.
    axes: tuple[Axis, ...]
    groups: int
    #: The channels in one group.
    sources: int
    targets: int
    #: Whether a vector holds several groups, each with as many sources as targets.
    #: They then count as one group, in which `sources` is still the number that a target reads.
    channelwise: bool
    #: Whether the kernel's last axis is the sources'.
    swapped: bool
    #: Whether no target may be touched, even by rounding, by a source outside its window.
    exact: bool
    #: Boxes of targets are made of whole ones of this size.
    unit: Ints = (1, 1, 1, 1)
    #: If a 1×1 convolution follows in the same task, its targets. A patch then has every channel.
    then_targets: int = 0
    #: Whether the direct method takes its terms two at a time, in bfloat16.
    in_pairs: bool = False

    @classmethod
    def of(
        cls, conv: Convolution, batch: int, *, backward: bool = False, unit: Ints = (1, 1, 1, 1)
    ) -> "Stencil":
        window = conv.window
        lows = (low for low, _ in window.padding)
        settings = (
            window.input_size,
            window.output_size,
            window.size,
            window.stride,
            window.dilation,
        )
        make = Axis.against if backward != conv.transposed else Axis.along
        axes = (Axis(batch, batch), *[Axis()] * (3 - window.rank), *map(make, *settings, lows))
        if all(
            a.source == a.target and (a.size, a.stride, a.origins) == (1, 1, (0,)) for a in axes
        ):
            pixels = math.prod(axis.source for axis in axes)
            axes = (Axis(), Axis(), Axis(), Axis(pixels, pixels))

        sides = zip(window.span, window.padding, strict=True)
        causal = any(span > 1 and sorted(pair) == [0, span - 1] for span, pair in sides)
        # A sequence may also be made causal by padding that the convolution does not see.
        if window.rank == 1:
            causal |= not 0 < min(window.padding[0]) <= max(window.padding[0]) < window.span[0] - 1
        exact = causal or conv.precision in ("highest", "float32")
        group_size = conv.inputs // conv.groups
        shares_a_vector = lanes() % (2 * group_size) == 0
        if conv.groups > 1 and conv.inputs == conv.outputs and shares_a_vector:
            return cls(axes, 1, group_size, conv.outputs, True, False, exact, unit)
        sources, targets = (conv.outputs, conv.inputs) if backward else (conv.inputs, conv.outputs)
        groups = conv.groups
        return cls(axes, groups, sources // groups, targets // groups, False, backward, exact, unit)

    @property
    def is_narrow(self) -> bool:
        """Whether the targets would leave most of a vector empty, and the sources would not."""
        return not self.channelwise and 4 * self.targets <= lanes() <= self.sources

    @property
    def source_size(self) -> Ints:
        return tuple(axis.source for axis in self.axes)

    @property
    def target_size(self) -> Ints:
        return tuple(axis.target for axis in self.axes)

    @property
    def phase_size(self) -> Ints:
        """The most targets that a phase has."""
        return tuple(ceil_div(axis.target, axis.phases) for axis in self.axes)

    @property
    def phases(self) -> Ints:
        return tuple(axis.phases for axis in self.axes)

    @property
    def multiplications(self) -> int:
        per_pair = (ceil_div(axis.target * axis.size, axis.phases) for axis in self.axes)
        per_channel = math.prod(per_pair) * self.sources
        per_channel += math.prod(self.target_size) * self.then_targets
        return per_channel * self.groups * self.targets

    @property
    def most_taps(self) -> Ints:
        return tuple(max(1, *axis.taps) for axis in self.axes)


@dataclass(frozen=True)
class Blocks:
    """How much of a stencil is worked on at once, so that it stays in the cache."""

    #: Target pixels of one phase.
    box: Ints
    taps: Ints
    sources: int
    targets: int
    #: For Winograd's method, the target pixels of a tile.
    tile: Ints | None = None
    #: For a kernel's gradient, how many tasks share the sum over the boxes.
    splits: int = 1

    def spacing(self, stencil: Stencil) -> Ints:
        """The distance between the source pixels that a box has a use for."""
        return tuple(
            math.gcd(axis.stride * (pixels > 1), axis.gap * (taps > 1)) or 1
            for axis, pixels, taps in zip(stencil.axes, self.box, self.taps, strict=True)
        )

    def reach(self, stencil: Stencil, extent: Sizes, taps: Sizes) -> tuple:
        """How many such pixels there are under `extent` targets and `taps`."""
        axes = zip(stencil.axes, extent, taps, self.spacing(stencil), strict=True)
        return tuple(
            ((pixels - 1) * axis.stride + (count - 1) * axis.gap) // spacing + 1
            for axis, pixels, count, spacing in axes
        )

    def advance(self, stencil: Stencil, image: Image) -> int:
        """About how far it is from a box to the next, in an image with a pixel for each target."""
        axes = zip(self.box, stencil.phase_size, image.steps, strict=True)
        return min((most * step for most, whole, step in axes if most < whole), default=0)  # type: ignore[return-value]

    def unbroken(self, extent: Sizes) -> tuple:
        """A short box's extent, filled out to one unbroken run of a whole box's pixels."""
        outermost = next((axis for axis, most in enumerate(self.box) if most > 1), 3)
        return (*extent[: outermost + 1], *self.box[outermost + 1 :])

    def reads_weights_in_place(self, stencil: Stencil) -> bool:
        """Whether they are used too few times to repay a copy, and are already a plain matrix."""
        taps, sizes = self.taps, tuple(axis.size for axis in stencil.axes)
        rows_are_even = taps == sizes and (self.sources == stencil.sources or max(taps) == 1)
        rows_are_whole = stencil.targets % self.targets == 0 and self.targets % lanes() == 0
        is_forward = not stencil.swapped and all(axis.tap_step == 1 for axis in stencil.axes)
        is_plain = not (self.tile or stencil.channelwise or stencil.in_pairs)
        is_brief = math.prod(stencil.target_size) <= FEW_PIXELS
        return is_brief and is_plain and is_forward and rows_are_even and rows_are_whole

    def source_pitch(self, stencil: Stencil) -> int:
        if stencil.channelwise:
            return pitch_for(self.sources * round_up(self.targets, lanes()))
        return self.sources if self.sources < lanes() and not self.tile else pitch_for(self.sources)


class Patch(NamedTuple):
    """The targets that are being worked on."""

    box: Box
    #: On each axis, where their first tap reads, which entry of the kernel it is, and their taps.
    origin: Sizes
    first_tap: Sizes
    taps: Sizes
    group: Index
    #: The first target channel, counted within the group.
    target: Index
    #: The same for all patches that use the same weights.
    key: Index


class Patches:
    """Numbers a stencil's patches. Those in one column use the same weights."""

    def __init__(self, stencil: Stencil, blocks: Blocks) -> None:
        self.stencil, self.blocks = stencil, blocks
        self._boxes = box_counts(stencil.phase_size, blocks.box)
        self._columns = stencil.groups, ceil_div(stencil.targets, blocks.targets), *stencil.phases
        self.boxes, self.columns = math.prod(self._boxes), math.prod(self._columns)
        self.phases = math.prod(stencil.phases)

    def in_order(self, task: Index) -> tuple[Index, Index]:
        """A task's column and box. Neighbours share weights or, if those are few, their box."""
        together = self.phases if self.stencil.channelwise else 1
        run, number, phase = unravel(task, (self.columns // together, self.boxes, together))
        return run * together + phase, number

    def locate(self, column: Index, number: Index) -> Patch:
        stencil, blocks = self.stencil, self.blocks
        group, block, *phases = unravel(column, self._columns)
        fields = []
        places = unravel(number, self._boxes)
        for axis, phase, place, most in zip(stencil.axes, phases, places, blocks.box, strict=True):
            first = place * most
            corner = phase + first * axis.phases
            extent = minimum(most, ceil_div(maximum(0, axis.target - corner), axis.phases))
            origin, first_tap, taps = (
                (table(row) + phase).read() for row in (axis.origins, axis.first_taps, axis.taps)
            )
            fields.append((corner, extent, origin + first * axis.stride, first_tap, taps))
        corners, extents, *reads = zip(*fields, strict=True)
        target = block * blocks.targets
        width = minimum(blocks.targets, stencil.targets - target)
        box = Box(corners, extents, group * stencil.targets + target, width, stencil.phases)
        return Patch(box, *reads, group, target, column)  # type: ignore[call-arg,arg-type]
