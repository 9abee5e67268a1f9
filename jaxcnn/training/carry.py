"""Trees of arrays that a loop carries from step to step: their types, and their soundness."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxcnn.core.mode import is_key
from jaxcnn.core.shapes import PyTree, abstract, describe

_MOST_TO_COPY = 2**16


def typed_like(before: PyTree, after: PyTree) -> PyTree:
    """`after` in the dtypes of `before`. None is weak, which would make a step trace twice."""
    return jax.tree.map(lambda old, new: jnp.asarray(new, jnp.asarray(old).dtype), before, after)


def widened(advance: Callable[..., PyTree], state: PyTree, *args: PyTree) -> PyTree:
    """`state` with room for what `advance` makes of it: a sum of floats may start as plain 0."""

    def widen(old: Array, new: jax.ShapeDtypeStruct) -> Array:
        if is_key(old):
            return old
        if not is_float(old):
            least = jnp.float32 if is_float(new) else old.dtype
            old = old.astype(jnp.promote_types(new.dtype, least))
        return jnp.broadcast_to(old, new.shape) if old.ndim == 0 else old

    while True:
        advanced = jax.eval_shape(advance, state, *args)
        require_same_tree(state, advanced)
        wider = jax.tree.map(widen, state, advanced)
        if jax.tree.leaves(abstract(wider)) == jax.tree.leaves(abstract(state)):
            return state
        state = wider


def require_same_tree(before: PyTree, after: PyTree) -> None:
    if len({jax.tree.structure(before), jax.tree.structure(after)}) > 1:
        raise ValueError(
            f"A layer or an optimizer must return state like the state it got, but "
            f"{describe(before)} became {describe(after)}."
        )


def float_vectors(tree: PyTree) -> list[Array]:
    """The floats of `tree` in few arrays, since XLA takes long to compile a test of each leaf."""
    large: list[Array] = []
    small: dict[Any, list[Array]] = {}
    for leaf in filter(is_float, jax.tree.leaves(tree)):
        group = large if leaf.size > _MOST_TO_COPY else small.setdefault(leaf.dtype, [])
        group.append(leaf.ravel())
    return [*large, *map(jnp.concatenate, small.values())]


def all_finite(tree: PyTree) -> Array:
    return jnp.array([jnp.isfinite(leaf).all() for leaf in jax.tree.leaves(tree)], bool).all()


def stayed_finite(before: PyTree, after: PyTree) -> Array:
    """Whether no finite value became infinite or NaN. A running minimum may start as infinity."""
    pairs = zip(jax.tree.leaves(before), jax.tree.leaves(after), strict=True)
    kept = [(jnp.isfinite(new) | ~jnp.isfinite(old)).all() for old, new in pairs if is_float(old)]
    return jnp.array(kept, bool).all()


def is_float(array: Any) -> bool:
    return jnp.issubdtype(array.dtype, jnp.inexact)
