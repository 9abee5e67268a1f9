"""A convolution's kernel in memory. It is flipped and transposed as it is copied."""

import math
from typing import NamedTuple

from jax import Array

from jaxcnn.kernels.compiler import (
    Index,
    Pointer,
    Size,
    first_lanes,
    grid,
    lanes,
    loop,
    minimum,
    routine,
    transpose,
)
from jaxcnn.kernels.conv.stencil import Blocks, Patch, Stencil
from jaxcnn.kernels.stream.images import Image, Sizes, copy, is_ragged
from jaxcnn.kernels.stream.lookahead import Lookahead


class Terms(NamedTuple):
    """Some of the terms in a patch's sums: a box of its taps, and a run of source channels."""

    first_tap: Sizes
    taps: Sizes
    source: Size
    sources: Size

    @property
    def extent(self) -> Sizes:
        """The weights as an image, whose pixels have one value for each target channel."""
        return (*self.taps[1:], self.sources)


def for_input_gradient(kernel: Array, stencil: Stencil) -> Array:
    """The kernel as a backward stencil reads it. Only tiny groups are transposed beforehand."""
    if not stencil.channelwise or stencil.sources == 1:
        return kernel
    return (
        kernel.reshape(*kernel.shape[:-1], -1, stencil.sources)
        .swapaxes(-1, -3)
        .reshape(kernel.shape)
    )


def weights_of(data: Pointer, stencil: Stencil, patch: Patch, terms: Terms) -> Image:
    """The kernel's entries for `terms`. If it is swapped, the last step is that of the targets."""
    rows, columns = stencil.sources, stencil.targets
    row, column = terms.source, patch.target
    if stencil.swapped:
        rows, columns, row, column = columns, rows, column, row
    spatial = stencil.axes[1:]
    whole = Image.dense(data, (*(axis.size for axis in spatial), rows), stencil.groups * columns)
    taps = zip(spatial, patch.first_tap[1:], terms.first_tap[1:], strict=True)
    corner = (*(first + tap * axis.tap_step for axis, first, tap in taps), row)
    strides = (*(axis.tap_step for axis in spatial), 1)
    return whole.moved(corner, patch.group * columns + column).every(strides)


def pack(
    target: Image, data: Pointer, stencil: Stencil, blocks: Blocks, patch: Patch, terms: Terms
) -> None:
    """Copy weights to scratch memory, which needs a vector's worth of pixels to spare."""
    weights, width = weights_of(data, stencil, patch, terms), patch.box.width
    if stencil.swapped:
        _transpose(
            target, weights, terms.extent, width, ragged=is_ragged(stencil.sources, blocks.sources)
        )
    else:
        copy(
            target, weights, terms.extent, width, ragged=is_ragged(stencil.targets, blocks.targets)
        )


def look_at_weights(
    lookahead: Lookahead,
    data: Pointer,
    stencil: Stencil,
    blocks: Blocks,
    patch: Patch,
    terms: Terms,
    chances: int,
) -> None:
    """Fetch what `pack` will read, if that is a sheet of weights from every tap."""
    size = tuple(axis.size for axis in stencil.axes)
    if blocks.taps != size:
        return
    start = weights_of(data, stencil, patch._replace(first_tap=(0,) * 4), terms).data
    sheet, (rows, columns) = (blocks.sources, blocks.targets), (stencil.sources, stencil.targets)
    if stencil.swapped:
        sheet, rows, columns = sheet[::-1], columns, rows
    pitch = stencil.groups * columns
    lookahead.aim(start, (math.prod(size), *sheet), (rows * pitch, pitch), chances)


@routine
def _transpose(target: Image, source: Image, extent: Sizes, width: Index, *, ragged: bool) -> None:
    for tap in grid(extent[:3]):
        to, origin = target.at((*tap, 0)), source.at((*tap, 0))
        for column in loop(width, step=lanes()):
            # Past the last row, it is read again.
            rows = [
                origin + minimum(column + n, width - 1) * source.steps[3] for n in range(lanes())
            ]
            for row in loop(extent[3], step=lanes()):
                mask = first_lanes(extent[3] - row) if ragged else None
                for n, values in enumerate(transpose([(at + row).load(mask) for at in rows])):
                    (to + ((row + n) * target.steps[3] + column)).store(values)
