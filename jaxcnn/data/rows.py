"""Some rows of a memory-mapped array, left on the disk until they are indexed."""

import math
from typing import Any

import numpy as np
from numpy.typing import DTypeLike


class Rows(np.lib.mixins.NDArrayOperatorsMixin):
    """Stands for `source[indices]`. Indexing reads the rows asked for; `np.asarray` reads all."""

    def __init__(self, source: "np.ndarray | Rows", indices: np.ndarray) -> None:
        self.source, self.indices = source, indices
        self.shape: tuple[int, ...] = (len(indices), *source.shape[1:])
        self.dtype: np.dtype = source.dtype
        self.ndim, self.size = len(self.shape), math.prod(self.shape)
        self.nbytes = self.size * self.dtype.itemsize

    def __len__(self) -> int:
        return len(self.indices)

    def __getitem__(self, index: Any) -> np.ndarray:
        rows, *rest = index if isinstance(index, tuple) else (index,)
        if rows is None or rows is Ellipsis:
            return np.asarray(self)[index]
        if isinstance(rows, slice):
            return np.asarray(self.source[self.indices[rows]])[:, *rest]
        return np.asarray(self.source[self.indices[rows], *rest])

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> np.ndarray:
        return np.asarray(self[:], dtype)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Any:
        if any(isinstance(out, Rows) for out in options.get("out", ())):
            raise TypeError("These rows are read-only. Load a copy with np.asarray.")
        loaded = [np.asarray(value) if isinstance(value, Rows) else value for value in inputs]
        return getattr(ufunc, method)(*loaded, **options)

    def __repr__(self) -> str:
        return f"Rows({self.dtype} {self.shape}, on disk)"
