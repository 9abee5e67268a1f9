"""The dtypes that arithmetic is done in."""

import jax.numpy as jnp
from jax import Array


def widen(x: Array) -> Array:
    """`x` in at least float32, which sums and statistics need."""
    return x.astype(jnp.float32) if x.dtype.itemsize < 4 else x


def as_float(x: Array) -> Array:
    """`x` if it holds floats, and else as float32."""
    return x if jnp.issubdtype(x.dtype, jnp.floating) else x.astype(jnp.float32)
