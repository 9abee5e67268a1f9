"""Giving a layer's first state the dtypes that it will have once it has trained."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from jaxcnn.core.mode import train_mode
from jaxcnn.core.shapes import PyTree


def settle_dtypes(apply: Callable[..., Any], params: PyTree, state: PyTree, x: PyTree) -> PyTree:
    """`state`, with floats in place of the integers that `apply` turns into floats.

    An average that starts at `0` would otherwise be cut back to an integer at every step.
    """
    if not any(map(_is_integer, jax.tree.leaves(state))):
        return state

    def train(params: PyTree, state: PyTree, x: PyTree) -> PyTree:
        return apply(params, state, x, train_mode(jax.random.key(0)))[1]

    def settle(first: Any, later: Any) -> Any:
        if _is_integer(first) and jnp.issubdtype(later.dtype, jnp.floating):
            return jnp.asarray(first, jnp.promote_types(later.dtype, jnp.float32))
        return first

    try:
        return jax.tree.map(settle, state, jax.eval_shape(train, params, state, x))
    except Exception:
        # It may not be meant to train on this input. If it is, `apply` will say what is wrong.
        return state


def _is_integer(leaf: Any) -> bool:
    return jnp.issubdtype(getattr(leaf, "dtype", type(leaf)), jnp.integer)
