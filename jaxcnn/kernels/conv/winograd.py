"""Winograd's minimal filtering, for kernels with no stride or dilation.

In the basis of `basis.py`, a tile's convolution is one product for each point, across the channels.
For 3×3 in tiles of 4×4 that is a quarter of the direct work. The changes of basis grow with the
channels and the products with their square, so it wins once there are enough of them.

The blocks decide the order. Where all the changed weights fit in the cache they stay there, and
tiles stream past. In a wide layer a task owns some targets, and changes their weights as it goes.
"""

import math
from dataclasses import replace

from jaxcnn.kernels.compiler import (
    Condition,
    Index,
    Pointer,
    Size,
    Variable,
    ceil_div,
    changed,
    index,
    lanes,
    loop,
    scratch,
    when,
)
from jaxcnn.kernels.conv import direct
from jaxcnn.kernels.conv.basis import Tiles, change_basis, matrices, transposed
from jaxcnn.kernels.conv.evenness import Evenness
from jaxcnn.kernels.conv.product import Product, Rows, list_offsets, new_table
from jaxcnn.kernels.conv.stencil import Blocks, Patch, Stencil
from jaxcnn.kernels.conv.weights import Terms, pack, weights_of
from jaxcnn.kernels.stream.images import Image, Sizes, add_to, box_counts, is_ragged, pitch_for
from jaxcnn.kernels.stream.lookahead import Lookahead
from jaxcnn.kernels.stream.source import Source


class _AtPoints:
    """A matrix for each point, in scratch memory."""

    def __init__(self, points: tuple[int, ...], rows: int, width: int) -> None:
        self.pitch = pitch_for(width)
        self.step = pitch_for(rows * self.pitch)
        self.data = scratch(math.prod(points) * self.step)
        self._steps = Image.dense(self.data, points, self.step).steps

    def at(self, point: Index) -> Rows:
        return Rows(self.data + point * self.step, self.pitch)

    def tiles(self, extent: Sizes) -> Tiles:
        """The rows, one after another, as a grid of tiles."""
        return Tiles(Image.dense(self.data, extent, self.pitch), self._steps)


def _weight_tiles(weights: Image) -> Tiles:
    """A tile of taps for each source channel."""
    return Tiles(Image(weights.data, (0, 0, 0, weights.steps[3])), weights.steps[:3])


class _Winograd:
    def __init__(self, stencil: Stencil, blocks: Blocks, source: Source) -> None:
        assert blocks.tile is not None
        self.stencil, self.blocks, self.tile = stencil, blocks, blocks.tile
        self.staging, self.lookahead = direct.Staging(stencil, blocks, source), Lookahead()
        found = map(matrices, self.tile[1:], blocks.taps[1:])
        self.for_inputs, self.for_weights, self.for_outputs = zip(*found, strict=True)
        self.points = tuple(map(len, self.for_inputs))
        self.most_tiles = math.prod(box_counts(blocks.box, self.tile))
        self.inputs = _AtPoints(self.points, self.most_tiles, blocks.sources)
        self.evenness = Evenness(self.staging.image, self.staging.size)
        self.pitch = pitch_for(blocks.targets)
        self.taps = Image.in_scratch((*blocks.taps[1:], blocks.sources), self.pitch, lanes())
        self._tile_table = new_table(self.most_tiles)
        self._channel_table = new_table(blocks.sources)

    def tiles(self, patch: Patch) -> tuple:
        return tuple(map(ceil_div, patch.box.extent, self.tile))

    def in_whole_tiles(self, patch: Patch) -> tuple:
        return tuple(count * size for count, size in zip(self.tiles(patch), self.tile, strict=True))

    def is_spoilt(self, patch: Patch, sums: Image | None) -> Condition:
        reach = self.blocks.reach(self.stencil, self.in_whole_tiles(patch), self.blocks.taps)
        box = patch.box.extent, patch.box.width
        return self.evenness.is_spoilt(sums, box, reach, self.blocks.taps)

    def tiles_of(self, image: Image) -> Tiles:
        return Tiles(image.every(self.tile), image.steps[1:])

    def load_inputs(self, patch: Patch, terms: Terms, number: Size) -> None:
        """`number` counts the blocks of terms whose evenness is to be judged together."""
        self.staging.load(patch, terms, self.in_whole_tiles(patch))
        ragged = is_ragged(self.stencil.sources, self.blocks.sources)
        self.evenness.add(patch.box.extent[0], terms.sources, number, ragged)
        tiles, staged = self.tiles(patch), self.tiles_of(self.staging.image)
        change_basis(self.inputs.tiles(tiles), staged, tiles, terms.sources, by=self.for_inputs)

    def tables(
        self, patch: Patch, terms: Terms
    ) -> tuple[tuple[Pointer, Size], tuple[Pointer, Size]]:
        """Where the tiles and the channels are in a point's inputs."""
        with when(changed(index(0))):
            list_offsets(self._tile_table, (1, 1, 1, self.most_tiles), (0, 0, 0, self.inputs.pitch))
            list_offsets(self._channel_table, (1, 1, 1, self.blocks.sources), (0, 0, 0, 1))
        by_tile = self._tile_table, math.prod(self.tiles(patch))
        return by_tile, (self._channel_table, terms.sources)


class Gather(_Winograd):
    """Computes patches of a stencil's targets."""

    def __init__(self, stencil: Stencil, blocks: Blocks, source: Source, weights: Pointer) -> None:
        super().__init__(stencil, blocks, source)
        self.weights = weights
        self.product = Product(self.most_tiles, blocks.targets, False, self.lookahead)
        self.chances = math.prod(self.points) * self.product.steps
        self.filters = _AtPoints(self.points, blocks.sources, blocks.targets)
        self.outputs = _AtPoints(self.points, self.product.padded_rows, blocks.targets)
        self.fallback = direct.Gather(stencil, replace(blocks, tile=None), source, weights)
        self.sums = self.fallback.sums

    def compute(self, patch: Patch) -> None:
        width = patch.box.width
        for number in loop(self.staging.count):
            terms = self.staging.terms(patch, number)
            self.load_inputs(patch, terms, number)
            with when(changed(patch.key * self.staging.count + number)):
                channels, weights = (1, 1, 1, terms.sources), self._weights(patch, terms)
                filters = self.filters.tiles(channels)
                change_basis(filters, _weight_tiles(weights), channels, width, by=self.for_weights)
            tables = self.tables(patch, terms)
            self.staging.look_past(self.lookahead, patch, number, self.weights, self.chances)
            for point in loop(math.prod(self.points)):
                inputs = self.inputs.at(point).data
                self.product(
                    self.outputs.at(point), inputs, *tables, self.filters.at(point), number
                )

        tiles, back = self.tiles(patch), tuple(map(transposed, self.for_outputs))
        change_basis(self.tiles_of(self.sums), self.outputs.tiles(tiles), tiles, width, by=back)
        with when(self.is_spoilt(patch, self.sums)):
            self.fallback.compute(patch)

    def _weights(self, patch: Patch, terms: Terms) -> Image:
        """The weights in whole vectors of targets. They are copied only if they are not so yet."""
        if not (self.stencil.swapped or is_ragged(self.stencil.targets)):
            return weights_of(self.weights, self.stencil, patch, terms)
        pack(self.taps, self.weights, self.stencil, self.blocks, patch, terms)
        return self.taps


class Correlate(_Winograd):
    """Sums a block of a kernel's gradient over patches, and changes its basis once at the end."""

    def __init__(self, stencil: Stencil, blocks: Blocks, source: Source) -> None:
        super().__init__(stencil, blocks, source)
        self.product = Product(blocks.sources, blocks.targets, False, self.lookahead)
        self.chances = math.prod(self.points) * self.product.steps
        self.gradients = _AtPoints(self.points, self.most_tiles, blocks.targets)
        self.sums = _AtPoints(self.points, self.product.padded_rows, blocks.targets)
        self.fallback = direct.Correlate(stencil, replace(blocks, tile=None), source)
        #: How many of this task's patches the direct method has taken.
        self.spoilt = Variable(index(0))

    def extent(self, patch: Patch) -> tuple:
        return self.blocks.unbroken(self.in_whole_tiles(patch))

    def add(self, patch: Patch, terms: Terms, gradient: Image, key: Index, adds: Index) -> None:
        tiles, width = self.tiles(patch), patch.box.width
        change_basis(
            self.gradients.tiles(tiles), self.tiles_of(gradient), tiles, width, by=self.for_outputs
        )
        self.load_inputs(patch, terms, 0)
        (tile_table, count), by_channel = self.tables(patch, terms)
        is_spoilt = self.is_spoilt(patch, None)
        by_tile = tile_table, is_spoilt.choose(0, count)
        for point in loop(math.prod(self.points)):
            inputs, gradients = self.inputs.at(point).data, self.gradients.at(point)
            self.product(self.sums.at(point), inputs, by_channel, by_tile, gradients, adds)
        self.spoilt.value = (adds > 0).choose(self.spoilt.value, 0)
        with when(is_spoilt):
            self.fallback.add(patch, terms, gradient, key, self.spoilt.value)
            self.spoilt.value += 1

    def result(self, patch: Patch, terms: Terms) -> Image:
        channels, back = (1, 1, 1, terms.sources), tuple(map(transposed, self.for_weights))
        width = patch.box.width
        change_basis(_weight_tiles(self.taps), self.sums.tiles(channels), channels, width, by=back)
        with when(self.spoilt.value > 0):
            add_to(self.taps, self.fallback.result(patch, terms), terms.extent, width)
        return self.taps
