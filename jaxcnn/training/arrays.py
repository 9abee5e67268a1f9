"""Users' data as NumPy arrays, in dtypes that do not depend on how it was stored."""

import math
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxcnn.core.shapes import PyTree, describe

#: Whole arrays are read in chunks of about this size, since they may not fit in memory.
CHUNK_BYTES = 2**20
_ALIGNMENT = 64


def as_arrays(data: PyTree) -> PyTree:
    """`data` as a tree of arrays with one row per sample. Arrays are not copied."""
    arrays = jax.tree.map(_as_array, data, is_leaf=is_list_of_numbers)
    counts = {len(leaf) for leaf in jax.tree.leaves(arrays)}
    if len(counts) > 1:
        raise ValueError(
            f"Inputs and targets differ in their number of samples: {describe(arrays):.300}."
        )
    if counts <= {0}:
        raise ValueError(f"The data is empty: {describe(arrays)}.")
    return arrays


def is_list_of_numbers(node: Any) -> bool:
    """Whether `node` is an array written as lists, as opposed to a list of arrays or batches."""
    if not isinstance(node, list):
        return False
    while isinstance(node, list) and node:
        node = node[0]
    if isinstance(node, tuple) and node:
        node = node[0]
    is_empty = isinstance(node, list) and not node
    return is_empty or np.isscalar(node) or getattr(node, "ndim", None) == 0


def working_dtype(array: np.ndarray) -> np.dtype:
    """The dtype in which the model gets `array`.

    Floats become float32, since layers compute in their input's dtype. 64-bit integers become
    int32 if they all fit, and else float32. With `jax_enable_x64`, 64-bit values stay as they are.
    """
    stored = array.dtype if array.dtype.isnative else array.dtype.newbyteorder()
    if jnp.issubdtype(stored, jnp.floating):
        return jax.dtypes.canonicalize_dtype(np.float64 if stored.itemsize > 4 else np.float32)
    if jax.dtypes.canonicalize_dtype(stored) == stored:
        return stored
    limits = np.iinfo(np.int32)
    fits = all(
        limits.min <= chunk.min(initial=0) and chunk.max(initial=0) <= limits.max
        for chunk in chunks(array)
    )
    return np.dtype(np.int32 if fits else np.float32)


def is_on_disk(array: Any) -> bool:
    """Whether `array` reads only the rows that it is asked for, as `np.memmap` and HDF5 do."""
    if isinstance(array, np.ndarray | np.generic | jax.Array):
        return isinstance(array, np.memmap)
    is_array = isinstance(getattr(array, "dtype", None), np.dtype) and hasattr(array, "shape")
    # A pandas column is indexed by its labels.
    return is_array and hasattr(array, "__getitem__") and not hasattr(array, "iloc")


def take_rows(array: Any, rows: slice | np.ndarray) -> np.ndarray:
    if isinstance(rows, slice) or isinstance(array, np.ndarray):
        return np.asarray(array[rows])
    ascending, positions = np.unique(rows, return_inverse=True)  # HDF5 reads in no other order.
    return np.asarray(array[ascending])[positions]


def chunks(array: Any) -> Iterator[np.ndarray]:
    """All of `array`, some rows at a time."""
    size = how_many_fit(array.dtype.itemsize * math.prod(array.shape[1:]), CHUNK_BYTES)
    return (take_rows(array, slice(start, start + size)) for start in range(0, len(array), size))


def how_many_fit(item_bytes: int, total_bytes: int) -> int:
    return max(1, total_bytes // max(1, item_bytes))


def convert(array: np.ndarray, dtype: np.dtype, *, copy: bool = False) -> np.ndarray:
    """`array` in `dtype`. A value that would become infinite is an error."""
    try:
        with np.errstate(over="raise"):
            return array.astype(dtype, copy=copy)
    except FloatingPointError:
        raise ValueError(f"The data holds values too large for {dtype}. Rescale it.") from None


def aligned_empty(shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    """An array that a CPU device takes without a copy, so what is never written costs nothing."""
    size = math.prod(shape) * dtype.itemsize
    memory = np.empty(size + _ALIGNMENT, np.uint8)
    start = -memory.ctypes.data % _ALIGNMENT
    return memory[start : start + size].view(dtype).reshape(shape)


def count_samples(data: PyTree) -> int:
    return len(jax.tree.leaves(data)[0])


def count_bytes(data: PyTree) -> int:
    return sum(leaf.nbytes for leaf in jax.tree.leaves(data))


def _as_array(leaf: Any) -> np.ndarray:
    if any(isinstance(a, np.ma.MaskedArray) and np.ma.is_masked(a) for a in jax.tree.leaves(leaf)):
        raise ValueError(
            "The data is a masked array, whose masked entries have no value. Give them one with "
            ".filled(value); for labels, one that jc.losses.cross_entropy is told to ignore."
        )
    if str(getattr(leaf, "dtype", "")) == "torch.bfloat16":
        leaf = leaf.float()  # PyTorch cannot hand that dtype to NumPy.
    array = leaf if is_on_disk(leaf) else np.asarray(leaf)
    if array.dtype == object:
        array = np.array(np.asarray(array).tolist())  # A data frame whose columns differ in dtype.
    holds_numbers = array.dtype.kind in "biu" or jnp.issubdtype(array.dtype, jnp.floating)
    if not array.shape and array.dtype == object:
        raise ValueError(
            f"The data must be arrays of numbers with one row per sample, but holds an object of "
            f"type {type(leaf).__name__}. Of a split or a fold, pass one part as the data and the "
            f"other as validation."
        )
    if not array.shape or not holds_numbers:
        raise ValueError(
            f"The data must be arrays of numbers with one row per sample, but holds "
            f"{array.dtype} of shape {array.shape}. Turn class names into numbers from 0, and "
            f"fill in missing values."
        )
    return array
