"""The IDX format, in which MNIST and its relatives are published."""

import gzip
import math
import os
import zlib
from pathlib import Path
from typing import BinaryIO

import numpy as np

from jaxcnn.io.paths import local_path

#: The most bytes of values that one file may hold.
MOST_BYTES = 2**32

_DTYPES = {0x08: "u1", 0x09: "i1", 0x0B: ">i2", 0x0C: ">i4", 0x0D: ">f4", 0x0E: ">f8"}
_GZIP = b"\x1f\x8b"


def read_idx(path: str | os.PathLike[str]) -> np.ndarray:
    """The array in an IDX file, gzipped or not. A header that does not fit it is refused."""
    path = local_path(path)
    with path.open("rb") as file:
        # Browsers unpack downloads and keep the name, so the name does not say.
        zipped = file.read(2) == _GZIP
        file.seek(-4 if zipped and path.stat().st_size >= 4 else 0, os.SEEK_END)
        # A gzip file ends with its unpacked length, modulo 2 ** 32.
        length = int.from_bytes(file.read(4), "little") if zipped else file.tell()
    try:
        with gzip.open(path) if zipped else path.open("rb") as stream:
            return _read(stream, length, path)  # type: ignore[arg-type]
    except (EOFError, gzip.BadGzipFile, zlib.error) as error:
        raise ValueError(f"{path} is cut off or damaged: {error}") from error


def _read(stream: BinaryIO, length: int, path: Path) -> np.ndarray:
    magic = stream.read(4)
    if len(magic) < 4 or magic[:2] != b"\0\0" or magic[2] not in _DTYPES or not 0 < magic[3] <= 8:
        raise ValueError(f"{path} is not an IDX file: it begins with {magic!r}.")
    dtype = np.dtype(_DTYPES[magic[2]])
    shape = [int.from_bytes(stream.read(4), "big") for _ in range(magic[3])]
    size, header = math.prod(shape) * dtype.itemsize, 4 + 4 * len(shape)
    if header + size != length:
        raise ValueError(
            f"{path} is cut off or damaged: its header promises {size:,} bytes of shape "
            f"{tuple(shape)}, which does not match the file's size."
        )
    if math.prod(max(n, 1) for n in shape) * dtype.itemsize >= MOST_BYTES:
        raise ValueError(
            f"{path} has shape {tuple(shape)}, past the limit of {MOST_BYTES:,} bytes."
        )
    # Read in pieces, so that a gzip trailer that lies cannot make us allocate what is not there.
    values = bytearray()
    while len(values) <= size and (piece := stream.read(2**22)):
        values += piece
    if len(values) != size:
        raise ValueError(f"{path} is damaged: its values do not match its header's {tuple(shape)}.")
    return np.frombuffer(values, dtype).reshape(shape).astype(dtype.newbyteorder("="), copy=False)
