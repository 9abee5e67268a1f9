"""Safetensors files with a format version: written atomically, and checked when read."""

import hashlib
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jax
import numpy as np
import safetensors
import safetensors.numpy

from jaxcnn.core.mode import is_key
from jaxcnn.io.atomic import write_atomically
from jaxcnn.io.paths import PathLike, local_path

#: Version 1 has no checksum.
FORMAT_VERSION = 2
_DETAILS, _CHECKSUM = "jaxcnn", "jaxcnn.sha256"


def write(path: PathLike, kind: str, arrays: Mapping[str, Any], **details: Any) -> None:
    """Write `arrays`, with `details` that JSON can hold, as a file of `kind`."""
    text = json.dumps({"version": FORMAT_VERSION, "kind": kind, **details})
    # safetensors copies an array's memory as it lies, whatever its strides.
    host = {name: _little_endian(np.asarray(_raw(a), order="C")) for name, a in arrays.items()}
    metadata = {_DETAILS: text, _CHECKSUM: _checksum(text, host)}
    write_atomically(path, safetensors.numpy.save(host, metadata))


def read(path: PathLike) -> tuple[dict[str, np.ndarray], dict[str, Any]]:
    """The arrays and the details of a file that `write` made, in this version or an older one."""
    path = local_path(path)
    with path.open("rb") as file:
        start = file.read(9)
    try:
        with safetensors.safe_open(path, "np") as file:
            metadata = file.metadata() or {}
            details = _details(path, metadata)
            arrays = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
    except safetensors.SafetensorError as error:
        # The format begins with eight bytes of length and then a JSON object.
        if len(start) < 9 or start.endswith(b"{"):
            raise ValueError(f"{path} is cut off or damaged ({error}).") from error
        raise ValueError(
            f"{path} is not a jaxcnn file: it is not in safetensors format."
        ) from error
    predates_checksums = details["version"] == 1 and _CHECKSUM not in metadata
    if not predates_checksums and metadata.get(_CHECKSUM) != _checksum(metadata[_DETAILS], arrays):
        raise ValueError(f"{path} is damaged: its contents do not match its checksum.")
    return arrays, details


def _checksum(details: str, arrays: Mapping[str, np.ndarray]) -> str:
    """SHA-256 of the details, and of each array's name, dtype, shape and bytes."""
    digest = hashlib.sha256(details.encode())
    for name, array in sorted(arrays.items()):
        digest.update(json.dumps([name, array.dtype.name, array.shape]).encode())
        digest.update(array.reshape(-1).view(np.uint8).data)
    return digest.hexdigest()


def _details(path: Path, metadata: dict[str, str]) -> dict[str, Any]:
    if _DETAILS not in metadata:
        raise ValueError(
            f"{path} is not a jaxcnn file, though it is in safetensors format. For PyTorch "
            f"weights, use jc.models.from_torch."
        )
    try:
        details = json.loads(metadata[_DETAILS])
        newer = details["version"] > FORMAT_VERSION
    except (ValueError, KeyError, TypeError, RecursionError) as error:
        raise ValueError(f"{path} is damaged: its description cannot be read.") from error
    if newer:
        raise ValueError(
            f"{path} has the newer format version {details['version']}, but this jaxcnn reads "
            f"up to version {FORMAT_VERSION}. Upgrade jaxcnn."
        )
    return details


def _raw(array: Any) -> Any:
    return jax.random.key_data(array) if is_key(array) else array


def _little_endian(array: np.ndarray) -> np.ndarray:
    return array.astype(array.dtype.newbyteorder("<")) if array.dtype.byteorder == ">" else array
