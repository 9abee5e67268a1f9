"""A 1×1 convolution of pixels that are in scratch memory, with all its weights there too."""

import math

from jaxcnn.kernels.compiler import Pointer, changed, index, scratch, when
from jaxcnn.kernels.conv.product import MOST_ROWS, Product, Rows, list_offsets, new_table
from jaxcnn.kernels.stream.images import Image, Ints, copy, is_ragged, pitch_for
from jaxcnn.kernels.stream.lookahead import Lookahead


class Pointwise:
    """For boxes of `size` pixels, and a kernel of `(sources, targets)`."""

    def __init__(self, size: Ints, kernel: Pointer, sources: int, targets: int) -> None:
        self.size, self.kernel, self.sources, self.targets = size, kernel, sources, targets
        self._pixels, self._pitch = math.prod(size), pitch_for(targets)
        self._packed = scratch(sources * self._pitch)
        self._rows, self._channels = new_table(self._pixels), new_table(sources)
        self._sums = Image.in_scratch(size, self._pitch, spare_pixels=MOST_ROWS)
        self._product = Product(self._pixels, targets, False, Lookahead())

    def of(self, values: Image) -> Image:
        with when(changed(index(0))):
            rows = (1, 1, 1, self.sources)
            kernel = Image.dense(self.kernel, rows, self.targets)
            packed = Image.dense(self._packed, rows, self._pitch)
            copy(packed, kernel, rows, self.targets, ragged=is_ragged(self.targets))
            list_offsets(self._rows, self.size, values.steps)
            list_offsets(self._channels, rows, (0, 0, 0, 1))
        tables = (self._rows, self._pixels), (self._channels, self.sources)
        sums, factors = Rows(self._sums.data, self._pitch), Rows(self._packed, self._pitch)
        self._product(sums, values.data, *tables, factors, 0)
        return self._sums
