"""Layers around one layer, which keep its names, paths and keys; and surgery on models."""

from collections.abc import Callable

import jax
from jax import Array, lax

from jaxcnn.core import ops
from jaxcnn.core.errors import LayerError
from jaxcnn.core.fingerprint import fingerprint
from jaxcnn.core.layer import Apply, Init, Layer, Params, State, afresh, as_layer, init_shapes
from jaxcnn.core.made_by import MadeBy
from jaxcnn.core.matching import one_tree
from jaxcnn.core.mode import Mode
from jaxcnn.core.paths import flatten_paths, layer_at, rewrite, unflatten_paths
from jaxcnn.core.shapes import PyTree, describe


def frozen(layer: Layer) -> Layer:
    """`layer` with its weights in `state`, out of the optimizer's reach, and always in eval mode.

    Gradients still reach its input. Where nothing before it trains, it costs no backward pass.

    Example:
        >>> params, state = jc.frozen(jc.dense(2)).init(jax.random.key(0), (1, 3))
        >>> params, sorted(state)
        ({}, ['bias', 'kernel'])
    """
    inner = as_layer(layer)

    def init(key: Array, x: PyTree) -> tuple[Params, State]:
        return {}, unflatten_paths(one_tree(*inner.init(key, x)))

    def apply(params: Params, state: State, x: PyTree, mode: Mode) -> tuple[PyTree, State]:
        if params:
            raise LayerError(
                f"keeps its weights in state, but got params {list(params)}. After freezing a "
                f"layer, move them with jc.transfer."
            )
        leaves = flatten_paths(lax.stop_gradient(state))
        param_paths = flatten_paths(init_shapes(inner, x)[0])
        weights = unflatten_paths({p: leaf for p, leaf in leaves.items() if p in param_paths})
        rest = unflatten_paths({p: leaf for p, leaf in leaves.items() if p not in param_paths})
        return inner.apply(weights, rest, x, Mode(False, mode.key))[0], dict(state)

    return wrapper(frozen, ops.Frozen(), inner, init, apply)


def remat(layer: Layer) -> Layer:
    """`layer`, recomputed in the backward pass so that its inner activations are not stored."""
    inner = as_layer(layer)

    def apply(params: Params, state: State, x: PyTree, mode: Mode) -> tuple[PyTree, State]:
        return jax.checkpoint(afresh(inner.apply))(params, state, x, mode)

    return wrapper(remat, ops.Remat(), inner, inner.init, apply)


def shared(layer: Layer) -> Layer:
    """One set of weights on each input of a tuple, as in a Siamese network.

    Its trees are `layer`'s own, so they also serve `layer` alone. Each input gets its own masks,
    and updates the state in turn.

    Example:
        >>> jc.summary(jc.shared(jc.dense(2)), ((1, 3), (1, 3))).total_params
        8
    """
    inner = as_layer(layer)

    def inputs(x: PyTree) -> tuple[PyTree, ...]:
        if not isinstance(x, tuple | list) or not x:
            raise LayerError(f"needs a tuple of inputs, but got {describe(x)}.")
        return tuple(x)

    def apply(params: Params, state: State, x: PyTree, mode: Mode) -> tuple[PyTree, State]:
        outputs = []
        for index, one in enumerate(inputs(x)):
            y, state = inner.apply(params, state, one, mode.fold(index))
            outputs.append(y)
        return tuple(outputs), state

    return wrapper(shared, ops.Shared(), inner, lambda key, x: inner.init(key, inputs(x)[0]), apply)


def replace(model: Layer, path: str, fn: Callable[[Layer], Layer]) -> Layer:
    """A new model with `fn(layer)` for the layer at `path`. Every name stays as it was.

    Example:
        >>> jc.replace(jc.serial(jc.dense(8), head=jc.dense(10)), "head", lambda _: jc.dense(2))
        serial(dense(8), head=dense(2))
    """
    model = as_layer(model)
    layer_at(model, path)
    if not callable(fn):
        raise TypeError(
            "replace takes a function of the old layer, as in lambda old: jc.dense(10)."
        )
    return rewrite(model, lambda at, layer: as_layer(fn(layer)) if at == path else layer)


def wrapper(
    wrap: Callable[[Layer], Layer], op: ops.Op | None, inner: Layer, init: Init, apply: Apply
) -> Layer:
    """A layer that stands in `inner`'s place; `wrap` is the function that makes it."""
    rebuild = inner.rebuild
    return Layer(
        init,
        apply,
        wrap.__name__,
        children=inner.children,
        rebuild=rebuild and (lambda children: wrap(rebuild(children))),
        wrapped=inner,
        rewrap=wrap,
        op=op,
        fingerprint=fingerprint(wrap, inner={"wrapped": inner.fingerprint}),
        arguments=lambda: [repr(inner)],
        made_by=MadeBy(wrap, {"layer": inner}),
    )
