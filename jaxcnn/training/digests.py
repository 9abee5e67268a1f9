"""Values and data as text that is the same in every process and every release."""

import dataclasses
import hashlib
import re
from collections.abc import Iterator, Mapping, Sized
from typing import Any, cast

import jax
import numpy as np

from jaxcnn.core.layer import Layer
from jaxcnn.core.mode import is_key
from jaxcnn.core.printing import format_value
from jaxcnn.training.arrays import count_bytes, how_many_fit
from jaxcnn.training.batches import Arrays, Batches, Stream, open_batches
from jaxcnn.training.loaders import at_epoch, epoch_setters

_LARGEST_ARRAY_AS_TEXT = 4096
_SAMPLES_OF_A_DATA_SET = 32
_BYTES_OF_A_STREAM, _BATCHES_OF_A_STREAM = 2**26, 256


def stable_text(value: Any) -> str:
    """A setting as text, with no address in it. Functions of one name look alike."""
    if isinstance(value, np.ndarray | jax.Array) and not is_key(value):
        is_small = value.size <= _LARGEST_ARRAY_AS_TEXT
        return stable_text(value.tolist()) if is_small else digest_arrays(value)
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(stable_text, value))}]"
    if isinstance(value, set | frozenset):
        return f"{{{', '.join(sorted(map(stable_text, value)))}}}"
    if isinstance(value, Mapping):
        entries = (f"{stable_text(key)}: {stable_text(entry)}" for key, entry in value.items())
        return f"{{{', '.join(sorted(entries))}}}"
    if dataclasses.is_dataclass(value) and not isinstance(value, type | Layer):
        fields = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
        return type(value).__name__ + stable_text(fields)
    return without_addresses(format_value(value))


def without_addresses(text: str) -> str:
    return re.sub(r" at 0x[0-9a-fA-F]+", "", text)


def digest_text(text: str) -> str:
    return hashlib.sha256(text.encode(errors="backslashreplace")).hexdigest()[:16]


def digest_arrays(tree: Any) -> str:
    """A digest of the numbers in `tree`."""
    digest = hashlib.sha256()
    for leaf in jax.tree.leaves(tree):
        array = _as_numpy(leaf)
        if array.dtype != object:
            digest.update(f"{array.dtype.name} {array.shape}".encode() + array.tobytes())
    return digest.hexdigest()[:16]


def _as_numpy(leaf: Any) -> np.ndarray:
    if isinstance(leaf, jax.Array):
        return np.asarray(jax.random.key_data(leaf) if is_key(leaf) else leaf)
    if isinstance(leaf, np.ndarray | np.generic):
        return np.asarray(leaf)
    # NumPy cannot read every PyTorch tensor, such as one in bfloat16.
    return np.asarray(leaf.tolist() if hasattr(leaf, "tolist") else leaf)


def digest_data(batches: Batches) -> str | None:
    """A digest of all the data, unless it is a stream that would have to be loaded for that."""
    if isinstance(batches, Arrays):
        return batches.digest()[:16]
    if isinstance(batches.source, list):
        return digest_text("".join(digest_arrays(batch) for batch, _ in batches.batches()))
    return None


def sample_stream(stream: Stream, *, again: bool = False) -> dict[str, str]:
    """Digests of some of `stream`. Some differ each time, if it draws at random unseeded.

    With `again` it is read anew, where that is possible.
    """
    source = stream.source
    if isinstance(source, Iterator):  # Reading ahead could change what it gives.
        return {"first batch": digest_arrays(stream.example)}
    if again or epoch_setters(source):
        stream = cast(Stream, open_batches(at_epoch(source, 0), stream.batch_size))
    digests = {"first batch": digest_arrays(stream.example)}
    if hasattr(source, "describe_files"):
        digests["list of files"] = digest_text(source.describe_files())
    if hasattr(source, "dataset") and hasattr(source, "sampler"):
        return digests | _sample_pytorch_loader(source)
    return digests | {"set of samples": _digest_first_samples(stream)}


def _digest_first_samples(stream: Stream) -> str:
    """It ignores their order, so it knows a small stream that shuffles unseeded."""
    count = min(_BATCHES_OF_A_STREAM, how_many_fit(count_bytes(stream.example), _BYTES_OF_A_STREAM))
    samples = [
        hashlib.sha256(b"".join(field.tobytes() for field in sample)).hexdigest()
        for batch in stream.peek(count)
        for sample in zip(*jax.tree.leaves(batch), strict=True)
    ]
    return digest_text("".join(sorted(samples)))


def _sample_pytorch_loader(loader: Any) -> dict[str, str]:
    """It shuffles unseeded, so it is known by what it draws from."""
    digests: dict[str, str] = {}
    samples = loader.dataset
    if hasattr(samples, "__len__") and isinstance(loader.sampler, Sized):
        rows = np.linspace(0, len(samples) - 1, _SAMPLES_OF_A_DATA_SET).astype(int).tolist()
        fields = zip(*(jax.tree.leaves(samples[row]) for row in rows), strict=False)
        digests |= {f"field {i}": digest_arrays(field) for i, field in enumerate(fields)}
    for name, part in (("choice of samples", loader.sampler), ("subset", samples)):
        indices: Any = getattr(part, "indices", None)
        if isinstance(indices, Sized):
            digests[name] = digest_arrays(np.sort(_as_numpy(indices)))
    return digests
