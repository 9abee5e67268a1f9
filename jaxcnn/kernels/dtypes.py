"""The dtypes that arithmetic is done in."""

import jax.numpy as jnp
import numpy as np
from jax import Array


def wide_dtype(dtype: np.dtype) -> np.dtype:
    """`dtype` or, if that is narrower, float32, which sums and statistics need."""
    return np.dtype(np.float32) if dtype.itemsize < 4 else dtype


def widen(x: Array) -> Array:
    return x.astype(wide_dtype(x.dtype)) if x.dtype.itemsize < 4 else x


def as_float(x: Array) -> Array:
    """`x` if it holds floats, and else as float32."""
    return x if jnp.issubdtype(x.dtype, jnp.floating) else x.astype(jnp.float32)
