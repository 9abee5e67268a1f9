"""Examples of data: trees of shapes and dtypes, with no values."""

import numbers
from typing import Any

import jax
import jax.numpy as jnp

from jaxcnn.core.errors import LayerError

PyTree = Any


def abstract(x: PyTree) -> PyTree:
    """`x` with each array, or tuple of integers, replaced by a `jax.ShapeDtypeStruct`."""
    return jax.tree.map(_abstract_leaf, x, is_leaf=_is_shape)


def describe(x: PyTree) -> str:
    """Shapes for a message: `(8, 10)`, or `{'left': (8, 3), 'right': (8, 3)}`."""
    return str(jax.tree.map(lambda leaf: getattr(leaf, "shape", leaf), x))


def _is_shape(x: Any) -> bool:
    return (
        isinstance(x, tuple)
        and len(x) > 0
        and any(map(_is_length, x))
        and all(n is None or _is_length(n) for n in x)
    )


def _is_length(n: Any) -> bool:
    return isinstance(n, numbers.Integral) or jax.export.is_symbolic_dim(n)


def _abstract_leaf(x: Any) -> jax.ShapeDtypeStruct:
    if _is_shape(x):
        if any(n is None or (isinstance(n, int) and n < 0) for n in x):
            raise LayerError(f"needs a length for each axis of {x}. For the batch, 1 will do.")
        return jax.ShapeDtypeStruct(x, jnp.float32)
    if not hasattr(x, "shape") or not hasattr(x, "dtype"):
        raise LayerError(
            f"needs an example batch, or its shape as a tuple of integers such as (1, 28, 28, 1), "
            f"but found {x!r:.60} in it."
        )
    return jax.ShapeDtypeStruct(x.shape, jax.dtypes.canonicalize_dtype(x.dtype, True))
