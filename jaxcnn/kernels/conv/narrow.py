"""Convolution to very few channels, as in a last layer or the gradient of an image.

Vectors of targets would be mostly empty. So vectors run along the sources instead, one target at a
time, and their lanes are summed at the end.
"""

import math

from jaxcnn.kernels.compiler import (
    Index,
    Pointer,
    ceil_div,
    changed,
    lanes,
    loop,
    round_up,
    routine,
    scratch,
    sum_each,
    vector,
    when,
)
from jaxcnn.kernels.conv.direct import Direct
from jaxcnn.kernels.conv.product import MOST_ROWS, Product, Rows
from jaxcnn.kernels.conv.stencil import Blocks, Patch, Stencil
from jaxcnn.kernels.conv.weights import Terms, weights_of
from jaxcnn.kernels.stream.images import Image, copy, fill, is_ragged
from jaxcnn.kernels.stream.source import Source


class Gather(Direct):
    """Computes patches of a stencil's targets."""

    def __init__(self, stencil: Stencil, blocks: Blocks, source: Source, weights: Pointer) -> None:
        super().__init__(stencil, blocks, source)
        self.weights = weights
        self._weights_step = math.prod(blocks.taps) * round_up(blocks.sources, lanes())
        self._lanes_step = (self.most_pixels + MOST_ROWS) * lanes()
        self._packed = scratch(stencil.targets * self._weights_step)
        self._lanes = scratch(stencil.targets * self._lanes_step)
        self.sums = Image.in_scratch(blocks.box, lanes())
        self.product = Product(self.most_pixels, lanes(), True, self.lookahead)
        self.chances = stencil.targets * self.product.steps

    def compute(self, patch: Patch) -> None:
        stencil, staging = self.stencil, self.staging
        pixels = self.pixel_table(patch.box.extent)
        for number in loop(staging.count):
            terms, key = staging.terms(patch, number), patch.key * staging.count + number
            in_vectors = terms._replace(sources=ceil_div(terms.sources, lanes()))
            if is_ragged(stencil.sources):
                # The lanes past the last source are summed too.
                fill(staging.image, staging.size, self.blocks.sources, ragged=False)
            staging.load(patch, terms, patch.box.extent)
            with when(changed(key)):
                self._pack(patch, terms, in_vectors.sources * lanes())
            offsets = self.term_table(in_vectors, key, lanes())
            staging.look_past(self.lookahead, patch, number, self.weights, self.chances)
            for target in loop(stencil.targets):
                sums = Rows(self._lanes + target * self._lanes_step, lanes())
                factors = Rows(self._packed + target * self._weights_step, lanes())
                self.product(sums, staging.image.data, pixels, offsets, factors, number)
        _sum_lanes(
            self.sums.data, self._lanes, self._lanes_step, pixels[1], targets=stencil.targets
        )

    def _pack(self, patch: Patch, terms: Terms, pitch: Index | int) -> None:
        """For each target, a row of whole vectors for each tap. They are few, so one at a time."""
        weights = weights_of(self.weights, self.stencil, patch, terms)
        *tap_steps, row_step = weights.steps
        source_step, target_step = (1, row_step) if self.stencil.swapped else (row_step, 1)
        for target in loop(self.stencil.targets):
            rows = Image.dense(self._packed + target * self._weights_step, terms.taps, pitch)
            fill(rows, terms.taps, pitch, ragged=False)
            origin = Image(weights.data + target * target_step, (*tap_steps, source_step))
            copy(Image(rows.data, (*rows.steps[1:], 1)), origin, terms.extent, 1, ragged=True)


@routine
def _sum_lanes(
    sums: Pointer, partial: Pointer, step: Index, pixels: Index, *, targets: int
) -> None:
    for offset in loop(pixels * lanes(), step=lanes()):
        rows = [(partial + target * step + offset).load() for target in range(targets)]
        (sums + offset).store(sum_each([*rows, *[vector(0)] * (lanes() - targets)]))
