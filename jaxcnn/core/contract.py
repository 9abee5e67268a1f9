"""The checks that hold every layer's functions to the contract."""

import contextlib
import inspect
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxcnn.core.errors import LayerError
from jaxcnn.core.mode import Mode, as_key, train_mode
from jaxcnn.core.shapes import PyTree, abstract, describe

if TYPE_CHECKING:
    from jaxcnn.core.layer import Layer

WRONG_TREE = "Are params and state swapped, or from another model?"


def require_signature(fn: Any, name: str, parameters: str) -> None:
    try:
        inspect.signature(fn).bind(*parameters.split())
    except TypeError:
        got = f"one of {inspect.signature(fn)}" if callable(fn) else f"{fn!r:.60}"
        raise TypeError(
            f"A layer's {name} must be a function of ({parameters}), but got {got}. Pairs of "
            f"another shape, such as stax's, can be wrapped with jc.layer(fn, init)."
        ) from None


def require_only(tree_name: str, tree: Mapping[str, Any], names: Collection[str]) -> None:
    """Refuse entries that nothing would read: they mean that the tree is another model's."""
    extra = [name for name in tree if name not in names]
    if extra:
        raise LayerError(f"got {tree_name} with {extra}, which it has no use for. {WRONG_TREE}")


def checked_init(unchecked: Callable[..., Any], layer: "Layer") -> Callable[..., Any]:
    def init(key: Array, x: PyTree) -> tuple[PyTree, PyTree]:
        with _blaming(layer):
            result = unchecked(as_key(key), abstract(x))
            if not (_is_pair(result) and all(map(_is_plain_tree, result))):
                raise LayerError(
                    f"init must give params and state as dicts of arrays, such as "
                    f"{{'scale': array}}, with no '/' in a name, but gave {describe(result):.200}."
                )
        params, state = result
        if layer.rebuild is None:  # A container's children have settled their own.
            state = _settle_dtypes(layer.apply, params, state, abstract(x))
        return params, state

    return init


def checked_apply(unchecked: Callable[..., Any], layer: "Layer") -> Callable[..., Any]:
    def apply(params: PyTree, state: PyTree, x: PyTree, mode: Mode) -> tuple[PyTree, PyTree]:
        if not isinstance(mode, Mode):
            raise TypeError(
                f"The last argument of apply must be jc.train_mode(key) or jc.eval_mode(), "
                f"but got {type(mode).__name__}."
            )
        with _blaming(layer):
            if not (isinstance(params, Mapping) and isinstance(state, Mapping)):
                got = f"{type(params).__name__} and {type(state).__name__}"
                raise LayerError(f"needs params and state as dicts, but got {got}. {WRONG_TREE}")
            result = unchecked(params, state, x, mode)
            if not (_is_pair(result) and isinstance(result[1], dict)):
                raise LayerError(f"apply must give (y, state), but gave {describe(result):.200}.")
        return result

    return apply


@contextlib.contextmanager
def _blaming(layer: "Layer") -> Iterator[None]:
    try:
        yield
    except LayerError as error:
        if not error.layer:
            error.layer = layer.kind if layer.children or "\n" in repr(layer) else repr(layer)
        raise


def _is_pair(result: Any) -> bool:
    return isinstance(result, tuple) and len(result) == 2


def _is_plain_tree(tree: Any) -> bool:
    """Whether `tree` is nested dicts of arrays, whose leaves paths can name and find again."""
    return isinstance(tree, dict) and all(
        isinstance(name, str)
        and name
        and "/" not in name
        and (hasattr(branch, "dtype") or isinstance(branch, int | float) or _is_plain_tree(branch))
        for name, branch in tree.items()
    )


def _settle_dtypes(apply: Callable[..., Any], params: PyTree, state: PyTree, x: PyTree) -> PyTree:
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
