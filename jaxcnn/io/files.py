"""Safetensors files with a format version: written atomically, and checked when read."""

import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jax
import numpy as np
import safetensors
import safetensors.numpy

from jaxcnn.core.mode import is_key
from jaxcnn.io.atomic import write_atomically

FORMAT_VERSION = 1
_ENTRY = "jaxcnn"

PathLike = str | os.PathLike[str]


def write(path: PathLike, kind: str, arrays: Mapping[str, Any], **details: Any) -> None:
    """Write `arrays`, with `details` that JSON can hold, as a file of `kind`."""
    header = json.dumps({"version": FORMAT_VERSION, "kind": kind, **details})
    # safetensors copies an array's memory as it lies, whatever its strides.
    host = {name: np.asarray(_raw(array), order="C") for name, array in arrays.items()}
    write_atomically(path, safetensors.numpy.save(host, {_ENTRY: header}))


def read(path: PathLike) -> tuple[dict[str, np.ndarray], dict[str, Any]]:
    """The arrays and the details of a file that `write` made."""
    path = Path(path)
    with path.open("rb") as file:
        start = file.read(9)
    try:
        with safetensors.safe_open(path, "np") as file:
            details = _details(path, file.metadata() or {})
            return {name: file.get_tensor(name) for name in file.keys()}, details  # noqa: SIM118
    except safetensors.SafetensorError as error:
        # The format begins with eight bytes of length and then a JSON object.
        if len(start) < 9 or start.endswith(b"{"):
            raise ValueError(f"{path} is cut off or damaged ({error}).") from error
        raise ValueError(
            f"{path} is not a jaxcnn file: it is not in safetensors format."
        ) from error


def _details(path: Path, metadata: dict[str, str]) -> dict[str, Any]:
    if _ENTRY not in metadata:
        raise ValueError(
            f"{path} is not a jaxcnn file, though it is in safetensors format. For PyTorch "
            f"weights, use jc.models.from_torch."
        )
    try:
        details = json.loads(metadata[_ENTRY])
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
