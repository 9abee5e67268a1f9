"""Values whose last steps have not been taken yet, so that the next layer can share their pass.

Containers hand these to layers that say they fuse, and arrays to all others. A layer gives one back
only if it was given one, so none ever reaches a user.
"""

from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
from jax import Array

from jaxcnn.core.shapes import PyTree


@dataclass(frozen=True, eq=False)
class Deferred:
    """An array with nothing left to do. `layers/fusion.py` adds the steps."""

    array: Array

    @property
    def shape(self) -> tuple[int, ...]:
        return self.array.shape

    @property
    def dtype(self) -> Any:
        return self.array.dtype

    @property
    def ndim(self) -> int:
        return self.array.ndim

    def finish(self) -> Array:
        return self.array

    def plus(self, other: Array) -> "Deferred":
        return Deferred(self.finish() + other)


def defer(x: PyTree) -> PyTree:
    """`x` as a deferred value, if it is one array of floats."""
    is_floats = isinstance(x, Array) and jnp.issubdtype(x.dtype, jnp.floating)
    return Deferred(x) if is_floats else x


def finish(x: PyTree) -> PyTree:
    return x.finish() if isinstance(x, Deferred) else x


def like(x: PyTree, y: PyTree) -> PyTree:
    """`y`, finished unless `x` was deferred."""
    return y if isinstance(x, Deferred) else finish(y)
