"""Fetches memory that a task will soon need, a little at a time, while it computes.

Loading a box and storing its results would otherwise wait for memory with the arithmetic idle.
"""

import math
from typing import cast

import jax.numpy as jnp

from jaxcnn.kernels.compiler import Pointer, ceil_div, loop, minimum, round_up, scratch, when
from jaxcnn.kernels.stream.images import Image, Ints

_LINE = 64
_STREAMS = 4
# A stream is sheets of rows of bytes. It has a place in them, and a number of rows to take at once.
_START, _ROWS_LEFT, _SHEETS_LEFT, _AT_ONCE, _LENGTH, _PITCH, _ROWS, _JUMP = _FIELDS = range(8)
# More bytes than this at once would stall the processor.
_MOST_BYTES = 32 * _LINE


class Lookahead:
    """Each call of `aim` in a kernel has a stream to itself."""

    def __init__(self) -> None:
        self.streams = scratch(2 * _STREAMS * len(_FIELDS), "int64")
        self._used = 0
        for stream in range(_STREAMS):
            (self.streams + stream * len(_FIELDS) + _ROWS_LEFT).write(0)

    def aim_at_box(
        self, image: Image, start: Pointer, extent: Ints, strides: Ints, width: int, chances: int
    ) -> None:
        channels, steps = cast(int, image.steps[-1]), cast(Ints, image.every(strides).steps)
        span = 1 + sum((n - 1) * step for n, step in zip(extent, steps, strict=True)) // channels
        # Otherwise most of what lies between the box's ends is another task's.
        if span <= 1.5 * math.prod(extent):
            self.aim(start, (1, span, width), (0, channels), chances)

    def aim(self, start: Pointer, shape: Ints, steps: Ints, chances: int) -> None:
        """Fetch `shape` sheets, rows and values, over so many calls of `fetch_some`."""
        itemsize = jnp.dtype(start.dtype).itemsize
        sheets, rows, length = shape[0], shape[1], shape[2] * itemsize
        sheet_step, pitch = (step * itemsize for step in steps)
        if length == pitch:
            whole = rows * length
            pitch = length = min(round_up(ceil_div(sheets * whole, chances), _LINE), _MOST_BYTES)
            rows = ceil_div(whole, length)
        at_once = ceil_div(rows, max(1, chances // sheets))
        fields = {
            _ROWS_LEFT: rows,
            _SHEETS_LEFT: sheets - 1,
            _AT_ONCE: min(at_once, max(1, _MOST_BYTES // length)),
            _LENGTH: length,
            _PITCH: pitch,
            _ROWS: rows,
            _JUMP: sheet_step - rows * pitch,
        }
        assert self._used < _STREAMS
        stream = self.streams + self._used * len(_FIELDS)
        self._used += 1
        (stream + _START).write_pointer(start)
        for field, value in fields.items():
            (stream + field).write(value)


def fetch_some(streams: Pointer) -> None:
    for offset in loop(_STREAMS * len(_FIELDS), step=len(_FIELDS)):
        fields = [streams + offset + field for field in _FIELDS]
        left = fields[_ROWS_LEFT].read()
        with when(left > 0):
            start, rows = fields[_START].read_pointer(), minimum(left, fields[_AT_ONCE].read())
            pitch, length = fields[_PITCH].read(), fields[_LENGTH].read()
            for row in loop(rows * pitch, step=pitch):
                for line in loop(row + length, start=row, step=_LINE):
                    (start + line).prefetch()
            fields[_START].write_pointer(start + rows * pitch)
            fields[_ROWS_LEFT].write(left - rows)
            with when(left.equals(rows) & (fields[_SHEETS_LEFT].read() > 0)):
                fields[_START].write_pointer(start + rows * pitch + fields[_JUMP].read())
                fields[_ROWS_LEFT].write(fields[_ROWS].read())
                fields[_SHEETS_LEFT].write(fields[_SHEETS_LEFT].read() - 1)
