"""The three shapes that a built-in layer takes: plain, random, or with weights."""

import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.nn import initializers

from jaxcnn.core.contract import WRONG_TREE, require_only
from jaxcnn.core.deferred import Deferred, like
from jaxcnn.core.errors import LayerError
from jaxcnn.core.layer import Layer, Params, Sketch, State
from jaxcnn.core.mode import Mode, fold
from jaxcnn.core.ops import Op
from jaxcnn.core.shapes import PyTree, describe
from jaxcnn.kernels.dtypes import widen
from jaxcnn.layers.sharding import keep_batch_sharding

Shape = tuple[int, ...]
Initializer = Callable[..., Array]

zeros: Initializer = initializers.zeros
ones: Initializer = initializers.ones

#: Weights are cut from a draw of one of these sizes, so that a few programs serve every layer.
_DRAW_SIZES = 2**13, 2**16, 2**19


def lecun_uniform(key: Array, shape: Shape, dtype: Any, gain: float = 1) -> Array:
    """JAX's initialiser of this name, which compiles anew for every shape, and for seconds."""
    count = math.prod(shape)
    drawn = next((size for size in _DRAW_SIZES if size >= count), count)
    values: Any = jax.random.uniform(key, (drawn,), dtype, -1)
    if not isinstance(values, jax.core.Tracer):
        values = np.asarray(values)  # Cutting it on the device would compile too.
    scale = np.asarray(math.sqrt(3 * gain / math.prod(shape[:-1])), dtype)
    return jax.device_put(values[:count].reshape(shape) * scale)


def he_uniform(key: Array, shape: Shape, dtype: Any) -> Array:
    """Twice the variance of `lecun_uniform`, for a layer that a ReLU follows."""
    return lecun_uniform(key, shape, dtype, gain=2)


class Weight(NamedTuple):
    shape: Sketch
    init: Initializer


#: Gives a layer's weights, or its statistics, by name from the shape of its input.
Weights = Callable[[Sketch], dict[str, Weight]]
#: Refuses the shape of an input that the layer cannot take.
Check = Callable[[Shape], object]


def plain(
    fn: Callable[[PyTree, Mode], PyTree], *, op: Op | None = None, by_sample: bool = False
) -> Layer:
    """A layer with no params and no state. `by_sample` says that it keeps the batch axis."""

    def apply(params: Params, state: State, x: PyTree, mode: Mode) -> tuple[PyTree, State]:
        require_only("params", params, ())
        require_only("state", state, ())
        return like(x, fn(x, mode)), {}

    wrapped = keep_batch_sharding(apply) if by_sample else apply
    return Layer(lambda key, x: ({}, {}), wrapped, op=op, weight_shapes={})


def on_array(fn: Callable[[Array], PyTree], *, op: Op | None = None) -> Layer:
    """A plain layer that maps one array to another, the same in both modes."""
    return plain(lambda x, mode: fn(_as_input(x)), op=op, by_sample=True)


def random(
    fn: Callable[[Array, Array], PyTree], check: Callable[[Array], object], *, op: Op | None = None
) -> Layer:
    """A plain layer that checks `x`, and is `fn(key, x)` in training and else the identity."""

    def maybe(x: PyTree, mode: Mode) -> Array:
        x = _as_input(x)
        check(x)
        return fn(mode.require_key(), x) if mode.training else x

    return plain(maybe, op=op, by_sample=True)


def no_weights(shape: Sketch) -> dict[str, Weight]:
    return {}


def require_features(shape: Shape) -> None:
    require_rank(shape, 1, "(..., features)")


def weighted(
    weights: Weights,
    forward: Callable[[Params, Array], PyTree],
    *,
    op: Op | None = None,
    check: Check = require_features,
) -> Layer:
    """A layer with params and no state, the same in both modes."""
    return stateful(
        weights, no_weights, lambda p, state, x, mode: (forward(p, x), {}), op=op, check=check
    )


def stateful(
    weights: Weights,
    statistics: Weights,
    forward: Callable[[Params, State, Array, Mode], tuple[PyTree, State]],
    *,
    op: Op | None = None,
    check: Check = require_features,
) -> Layer:
    """A layer whose declared shapes both make its trees and check the ones that it is given.

    A layer with an `op` is also asked for its weights on input `(None,)`, of unknown channels. It
    answers with `None` for each length that depends on them.
    """

    def init(key: Array, x: PyTree) -> tuple[Params, State]:
        check(require_float(x).shape)
        return draw(key, weights, x.shape), draw(key, statistics, x.shape)

    def apply(params: Params, state: State, x: PyTree, mode: Mode) -> tuple[PyTree, State]:
        x = _as_input(require_float(x))
        check(x.shape)
        require_match("params", params, weights, x.shape)
        require_match("state", state, statistics, x.shape)
        y, updated = forward(params, state, x, mode)
        return like(x, y), updated

    shapes = None if op is None else sketches(params=weights, state=statistics)
    return Layer(init, keep_batch_sharding(apply), op=op, weight_shapes=shapes)


def sketches(**trees: Weights) -> dict[str, Sketch]:
    """The shapes of the weights by path, as far as they are known without an input."""
    return {
        f"{tree_name}/{name}": weight.shape
        for tree_name, weights in trees.items()
        for name, weight in weights((None,)).items()
    }


def bias_weight(features: int | None, use_bias: bool, bias_init: Initializer) -> dict[str, Weight]:
    return {"bias": Weight((features,), bias_init)} if use_bias else {}


def add_bias(params: Params, y: Array) -> Array:
    if "bias" not in params:
        return y
    return widened(lambda y: y + per_channel(params["bias"], y).astype(y.dtype), y)


def widened(fn: Callable[[Array], Array], x: Array) -> Array:
    """`fn(x)` in `x`'s dtype, worked out in at least float32 if that is a float.

    The gradient of whatever `fn` broadcasts or repeats is a sum, which in bfloat16 stalls at 256.
    """
    return fn(widen(x)).astype(x.dtype) if jnp.issubdtype(x.dtype, jnp.floating) else fn(x)


def per_channel(values: Array, x: Array) -> Array:
    """A vector over `x`'s last axis, at `x`'s rank."""
    return jnp.reshape(values, (*(1,) * (x.ndim - 1), -1))


def _as_input(x: PyTree) -> Any:
    return x if isinstance(x, Deferred) else jnp.asarray(require_array(x))


def require_array(x: PyTree) -> Any:
    if not (hasattr(x, "shape") and hasattr(x, "dtype")):
        raise LayerError(
            f"needs one array, but got a {type(x).__name__} of {describe(x):.100}. Pick one with "
            f"jc.select, or turn a list of numbers into an array with jnp.asarray."
        )
    return x


def require_float(x: PyTree) -> Any:
    if not jnp.issubdtype(require_array(x).dtype, jnp.floating):
        raise LayerError(
            f"needs floating-point input, but got {x.dtype}. Put jc.rescale(1 / 255) before it."
        )
    if 0 in x.shape[1:]:
        raise LayerError(f"got samples with no values in them: {x.shape}.")
    return x


def require_rank(shape: Shape, least: int, axes: str) -> None:
    if len(shape) < least:
        raise LayerError(f"needs input of shape {axes}, but got {shape}.")


def draw(key: Array, weights: Weights, input_shape: Shape) -> dict[str, Array]:
    drawn = {}
    for name, (shape, init) in weights(input_shape).items():
        try:
            drawn[name] = jnp.asarray(init(fold(key, name), shape, jnp.float32), jnp.float32)
        except (TypeError, ValueError) as error:
            raise LayerError(
                f"could not initialise its {name} ({error}). An initialiser is a function of "
                f"(key, shape, dtype), such as jax.nn.initializers.he_normal()."
            ) from error
        if drawn[name].shape != shape:
            raise LayerError(
                f"needs a {name} of {shape}, but its initialiser gave {drawn[name].shape}."
            )
    return drawn


def require_match(
    tree_name: str, tree: Mapping[str, Any], weights: Weights, input_shape: Shape
) -> None:
    needed = {name: weight.shape for name, weight in weights(input_shape).items()}
    got = jax.tree.map(jnp.shape, dict(tree))
    if got != needed:
        raise LayerError(
            f"needs {tree_name} {needed}, but got {got}. {WRONG_TREE} "
            f"Or were they made for input unlike {input_shape}?"
        )
