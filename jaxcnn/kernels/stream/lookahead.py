"""Fetches memory that a task will soon need, a little at a time, while it computes.

Loading a box and storing its results would otherwise wait for memory with the arithmetic units idle.
"""

import math

import jax.numpy as jnp

from jaxcnn.kernels.compiler import Pointer, ceil_div, loop, minimum, round_up, scratch, when
from jaxcnn.kernels.stream.images import Image, Ints

_LINE = 64
_STREAMS = 3
# A stream is rows of bytes: where the next starts, how many are left, and how many to take at once.
_START, _LEFT, _AT_ONCE, _PITCH, _LENGTH = _FIELDS = range(5)
# More lines than this at once would stall the processor.
_MOST_LINES = 32


class Lookahead:
    def __init__(self) -> None:
        self.streams = scratch(2 * _STREAMS * len(_FIELDS), "int64")
        self._used = 0
        for stream in range(_STREAMS):
            (self.streams + stream * len(_FIELDS) + _LEFT).write(0)

    def aim(
        self, image: Image, start: Pointer, extent: Ints, strides: Ints, width: int, chances: int
    ) -> None:
        """Fetch a box of `image` from `start`, over so many calls of `fetch_some`."""
        channels, itemsize = image.steps[-1], jnp.dtype(start.dtype).itemsize
        assert isinstance(channels, int) and self._used < _STREAMS
        steps = image.every(strides).steps
        span = 1 + sum((n - 1) * step for n, step in zip(extent, steps, strict=True)) // channels
        if span > 1.5 * math.prod(extent):
            return  # Most of what lies between its ends is another task's.
        rows, pitch, length = span, channels * itemsize, width * itemsize
        if width == channels:
            pitch = length = min(
                round_up(ceil_div(rows * pitch, chances), _LINE), _MOST_LINES * _LINE
            )
            rows = ceil_div(span * channels * itemsize, pitch)
        at_once = min(ceil_div(rows, chances), max(1, _MOST_LINES * _LINE // length))
        stream = self.streams + self._used * len(_FIELDS)
        self._used += 1
        stream.write_pointer(start)
        for field, value in (
            (_LEFT, rows),
            (_AT_ONCE, at_once),
            (_PITCH, pitch),
            (_LENGTH, length),
        ):
            (stream + field).write(value)


def fetch_some(streams: Pointer) -> None:
    for offset in loop(_STREAMS * len(_FIELDS), step=len(_FIELDS)):
        stream = streams + offset
        left = (stream + _LEFT).read()
        with when(left > 0):
            start, rows = stream.read_pointer(), minimum(left, (stream + _AT_ONCE).read())
            pitch, length = (stream + _PITCH).read(), (stream + _LENGTH).read()
            for row in loop(rows * pitch, step=pitch):
                for line in loop(row + length, start=row, step=_LINE):
                    (start + line).prefetch()
            stream.write_pointer(start + rows * pitch)
            (stream + _LEFT).write(left - rows)
