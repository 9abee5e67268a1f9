"""Convolution by its definition, as a product with the pixels that each tap reads.

It serves every stride, dilation and group count, near the processor's peak. The source pixels
under a patch are copied to scratch memory with their padding, so the product has no edge cases.
"""

import math

from jaxcnn.kernels.compiler import (
    Index,
    Pointer,
    Size,
    ceil_div,
    changed,
    index,
    lanes,
    loop,
    maximum,
    minimum,
    round_up,
    routine,
    scratch,
    unravel,
    when,
)
from jaxcnn.kernels.conv.product import MOST_ROWS, Product, Rows, list_offsets, new_table, pair_up
from jaxcnn.kernels.conv.stencil import Blocks, Patch, Stencil
from jaxcnn.kernels.conv.weights import Terms, look_at_weights, pack, weights_of
from jaxcnn.kernels.stream.images import (
    Box,
    Image,
    Sizes,
    box_counts,
    fill,
    is_ragged,
    pitch_for,
    sweep,
)
from jaxcnn.kernels.stream.lookahead import Lookahead
from jaxcnn.kernels.stream.source import Source


class Staging:
    """The source pixels under a patch, in scratch memory, a block of terms at a time."""

    def __init__(self, stencil: Stencil, blocks: Blocks, source: Source) -> None:
        self.stencil, self.blocks, self.source = stencil, blocks, source
        self.size = blocks.reach(stencil, blocks.box, blocks.taps)
        self.image = Image.in_scratch(self.size, blocks.source_pitch(stencil), spare_pixels=1)
        self._width = blocks.targets if stencil.channelwise else blocks.sources
        #: The distance in a staged pixel between what one source and the next multiplies.
        self.source_step = round_up(blocks.targets, lanes()) if stencil.channelwise else 1
        self._counts = (
            *box_counts(stencil.most_taps, blocks.taps),
            ceil_div(stencil.sources, blocks.sources),
        )
        #: How many blocks of terms there are.
        self.count = math.prod(self._counts)

    def terms(self, patch: Patch, number: Index) -> Terms:
        """A block of terms. In a phase with few taps, it may be empty."""
        *places, run = unravel(number, self._counts)
        first_tap = tuple(
            place * most for place, most in zip(places, self.blocks.taps, strict=True)
        )
        axes = zip(self.blocks.taps, patch.taps, first_tap, strict=True)
        taps = tuple(maximum(0, minimum(most, count - first)) for most, count, first in axes)
        source = run * self.blocks.sources
        return Terms(
            first_tap, taps, source, minimum(self.blocks.sources, self.stencil.sources - source)
        )

    def load(self, patch: Patch, terms: Terms, extent: tuple) -> None:
        """Copy what `extent` targets read."""
        stencil, blocks = self.stencil, self.blocks
        whole = stencil.targets if stencil.channelwise else stencil.sources
        with when(index(math.prod((*extent, *terms.taps))) > 0):
            box = self._box(patch, terms, blocks.reach(stencil, extent, terms.taps))
            self.source.stage(self.image, box, is_ragged(whole, self._width))
            if stencil.channelwise and stencil.sources > 1:
                _spread_groups(
                    self.image, box.extent, box.width, self.source_step, size=stencil.sources
                )

    def look_ahead(
        self, lookahead: Lookahead, patch: Patch, terms: Terms, boxes_on: Size, chances: int
    ) -> None:
        """Fetch what `terms` will read for this patch or, if `boxes_on` is 1, for the next one."""
        image, strides = self.source.image, [axis.stride for axis in self.stencil.axes]
        start = self._box(patch, terms, self.size).within(image).data
        start += boxes_on * self.blocks.advance(self.stencil, image.every(strides))
        lookahead.aim_at_box(
            image, start, self.size, self.blocks.spacing(self.stencil), self._width, chances
        )

    def look_past(
        self, lookahead: Lookahead, patch: Patch, number: Index, weights: Pointer, chances: int
    ) -> None:
        """Fetch the pixels and the weights that follow block `number` of the patch's terms."""
        following, ends = self.terms(patch, (number + 1) % self.count), (number + 1) // self.count
        if self.blocks.advance(self.stencil, self.source.image):
            self.look_ahead(lookahead, patch, following, ends, chances)
            if self.count == 1:
                return  # The next box has the same weights.
        else:
            patch = patch._replace(target=patch.target + ends * self.blocks.targets)
        look_at_weights(lookahead, weights, self.stencil, self.blocks, patch, following, chances)

    def _box(self, patch: Patch, terms: Terms, reach: tuple) -> Box:
        moves = zip(self.stencil.axes, patch.origin, terms.first_tap, strict=True)
        corner = tuple(origin + tap * axis.gap for axis, origin, tap in moves)
        channels: tuple[Size, Size] = (
            patch.group * self.stencil.sources + terms.source,
            terms.sources,
        )
        if self.stencil.channelwise:
            channels = patch.box.channel, patch.box.width
        return Box(corner, reach, *channels, self.blocks.spacing(self.stencil))


def _pair_halves(image: Image, pixels: Size, width: Size) -> None:
    """Pair the first half of a run of pixels with the second, and an odd one out with zeros."""
    half = ceil_div(pixels, 2)
    fill(image.moved((0, 0, 0, pixels)), (1, 1, 1, 1), width, ragged=False)
    pair_up(image, image, half * image.steps[-1], (1, 1, 1, half), width)


@routine
def _spread_groups(image: Image, extent: Sizes, width: Index, step: Index, *, size: int) -> None:
    """Give each pixel `size` copies. In copy `n`, each lane has the `n`th source of its group."""
    for (pixel,), _, _ in sweep((image,), extent, width, ragged=False):
        values = pixel.load()
        for n in range(size):
            (pixel + n * step).store(
                values.shuffle(lane // size * size + n for lane in range(lanes()))
            )


class Direct:
    """What the methods share that read staged pixels through two tables."""

    def __init__(self, stencil: Stencil, blocks: Blocks, source: Source) -> None:
        self.stencil, self.blocks = stencil, blocks
        self.staging, self.lookahead = Staging(stencil, blocks, source), Lookahead()
        self.pitch = pitch_for(blocks.targets)
        self.most_pixels = math.prod(blocks.box)
        self.most_terms = math.prod(blocks.taps) * blocks.sources
        self._pixels, self._terms = new_table(self.most_pixels), new_table(self.most_terms)
        #: In the staged image, the steps between what targets read, and between taps.
        self.pixel_steps = self._steps([axis.stride for axis in stencil.axes])
        self.tap_steps = self._steps([axis.gap for axis in stencil.axes])

    def _steps(self, distances: list[int]) -> tuple:
        spacings = self.blocks.spacing(self.stencil)
        return self.staging.image.every(
            [d // s for d, s in zip(distances, spacings, strict=True)]
        ).steps

    def pixel_table(self, extent: tuple) -> tuple[Pointer, Size]:
        """Where each target's first tap reads, up to the last target in `extent`."""
        with when(changed(index(0))):
            list_offsets(self._pixels, self.blocks.box, self.pixel_steps)
        last = index(0)
        for length, most in zip(extent, self.blocks.box, strict=True):
            last = last * most + (length - 1)
        return self._pixels, (index(math.prod(extent)) > 0).choose(last + 1, 0)

    def term_table(self, terms: Terms, key: Index, step: int) -> tuple[Pointer, Size]:
        """How far from there each term reads, if its sources are `step` apart."""
        with when(changed(key)):
            list_offsets(self._terms, terms.extent, (*self.tap_steps[1:], step))
        return self._terms, math.prod(terms.extent)


class Gather(Direct):
    """Computes patches of a stencil's targets."""

    def __init__(self, stencil: Stencil, blocks: Blocks, source: Source, weights: Pointer) -> None:
        super().__init__(stencil, blocks, source)
        self.weights, self.packed = weights, scratch((self.most_terms + lanes()) * self.pitch)
        self.in_place = blocks.reads_weights_in_place(stencil)
        self.sums = Image.in_scratch(blocks.box, self.pitch, spare_pixels=MOST_ROWS)
        self.product = Product(
            self.most_pixels, blocks.targets, stencil.channelwise, self.lookahead, stencil.in_pairs
        )
        self.chances = self.product.steps

    def compute(self, patch: Patch) -> None:
        for number in loop(self.staging.count):
            terms, key = self.staging.terms(patch, number), patch.key * self.staging.count + number
            self.staging.load(patch, terms, patch.box.extent)
            paired = terms._replace(sources=terms.sources // 2) if self.stencil.in_pairs else terms
            if self.stencil.in_pairs:
                staged = self.staging.image
                pair_up(staged, staged, paired.sources, self.staging.size, paired.sources)
            if not self.in_place:
                with when(changed(key)):
                    self._pack(patch, terms, paired)
            self.staging.look_past(self.lookahead, patch, number, self.weights, self.chances)
            self.multiply(patch, paired, key, number)

    def multiply(self, patch: Patch, terms: Terms, key: Index, adds: Index) -> None:
        sums, factors = Rows(self.sums.data, self.pitch), Rows(self.packed, self.pitch)
        if self.in_place:
            weights = weights_of(self.weights, self.stencil, patch, terms)
            factors = Rows(weights.data, weights.steps[-1])
        pixels = self.pixel_table(patch.box.extent)
        offsets = self.term_table(terms, key, self.staging.source_step)
        self.product(sums, self.staging.image.data, pixels, offsets, factors, adds)

    def _pack(self, patch: Patch, terms: Terms, paired: Terms) -> None:
        weights, pairs = (Image.dense(self.packed, t.extent, self.pitch) for t in (terms, paired))
        pack(weights, self.weights, self.stencil, self.blocks, patch, terms)
        if self.stencil.in_pairs:
            pair_up(pairs, weights, paired.sources * self.pitch, paired.extent, patch.box.width)


class Correlate(Direct):
    """Sums a block of a kernel's gradient over patches."""

    def __init__(self, stencil: Stencil, blocks: Blocks, source: Source) -> None:
        super().__init__(stencil, blocks, source)
        self.sums = scratch((self.most_terms + MOST_ROWS) * self.pitch)
        self.product = Product(
            self.most_terms, blocks.targets, stencil.channelwise, self.lookahead, stencil.in_pairs
        )
        self.chances = self.product.steps

    def extent(self, patch: Patch) -> tuple:
        """How many pixels of the target's gradient `add` reads. Past the image, they are zeros."""
        return self.blocks.unbroken(patch.box.extent)

    def add(self, patch: Patch, terms: Terms, gradient: Image, key: Index, adds: Index) -> None:
        extent = self.extent(patch)
        self.staging.load(patch, terms, extent)
        table, pixels = self.pixel_table(extent)
        if self.stencil.in_pairs:
            # With one tap, both images are plain runs of pixels.
            _pair_halves(self.staging.image, pixels, terms.sources)
            _pair_halves(gradient, pixels, patch.box.width)
            pixels = ceil_div(pixels, 2)
        rows = self.term_table(terms, key, self.staging.source_step)
        sums, factors = Rows(self.sums, self.pitch), Rows(gradient.data, self.pitch)
        self.product(sums, self.staging.image.data, rows, (table, pixels), factors, adds)

    def result(self, patch: Patch, terms: Terms) -> Image:
        return Image.dense(self.sums, terms.extent, self.pitch)
