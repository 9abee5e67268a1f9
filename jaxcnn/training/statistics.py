"""Running statistics for weights that were not trained with, such as an average."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxcnn.core.layer import Layer, Params, State
from jaxcnn.core.mode import Mode
from jaxcnn.core.shapes import PyTree

#: As many batches as batch norm, by default, keeps in mind.
BATCHES = 20

# Rounding must not carry a variance past its target, which may be zero.
_MARGIN = 1e-6


def start_refit(state: State) -> State:
    """The share of each value of `state` that is still left over from other weights."""
    return jax.tree.map(lambda leaf: np.ones(leaf.shape, np.float32), state)


def refit(
    model: Layer, params: Params, state: State, stale: State, x: PyTree, mode: Mode
) -> tuple[State, State]:
    """Move `state` on by one batch under `params`; give it, and its new `stale` share.

    A running mean keeps `decay` of its old value, so it would take hundreds of batches to forget
    it. The derivative of new state by old shows that decay, for any layer, and dividing by the
    share of fresh batches leaves the old value out at once. What never decays, such as a counter or
    a frozen weight, stays as it is.
    """
    leaves, structure = jax.tree.flatten(state)
    floats = [i for i, leaf in enumerate(leaves) if jnp.issubdtype(leaf.dtype, jnp.floating)]

    def advance(values: list[Array]) -> list[Array]:
        replaced = dict(zip(floats, values, strict=True))
        whole = jax.tree.unflatten(structure, [replaced.get(i, a) for i, a in enumerate(leaves)])
        advanced = jax.tree.leaves(model.apply(params, whole, x, mode)[1])
        return [jnp.asarray(advanced[i], leaves[i].dtype) for i in floats]

    advanced, pullback = jax.vjp(advance, [leaves[i] for i in floats])
    (decays,) = pullback([jnp.ones_like(leaf) for leaf in advanced])
    shares = jax.tree.leaves(stale)
    for i, new, decay in zip(floats, advanced, decays, strict=True):
        old = leaves[i]
        shares[i] = shares[i] * jnp.clip(decay, 0, 1).astype(jnp.float32)
        moved = old + (new - old) / jnp.minimum(1, 1 - shares[i] + _MARGIN)
        fresh = jnp.where(shares[i] == 0, new, moved)
        leaves[i] = jnp.where(shares[i] < 1, fresh, old).astype(old.dtype)
    return jax.tree.unflatten(structure, leaves), jax.tree.unflatten(structure, shares)
