"""Pixels that have no target, such as those that an augmentation brings in from outside.

They are marked in the targets themselves, with a value that no real target has: the lowest int32
among integers, and minus infinity among floats. Losses and metrics skip them.
"""

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

IGNORED_LABEL = -(2**31)


def mark_ignored(targets: ArrayLike, where: ArrayLike) -> Array:
    """`targets`, marked `where` that is true. Booleans and narrow integers become int32."""
    targets = jnp.asarray(targets)
    if jnp.issubdtype(targets.dtype, jnp.floating):
        return jnp.where(where, -jnp.inf, targets)
    return jnp.where(where, IGNORED_LABEL, targets.astype(jnp.int32))


def is_ignored(targets: Array) -> Array:
    """Where `targets` are marked. A marked label stays so if it is turned into a float."""
    values = targets.astype("float32")
    return (values == IGNORED_LABEL) | (values == -jnp.inf)
