"""The three shapes that a built-in layer takes: plain, random, or with weights."""

import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.nn import initializers

from jaxcnn.core.errors import LayerError
from jaxcnn.core.layer import WRONG_TREE, Layer, Params, State, require_only
from jaxcnn.core.mode import Mode, fold
from jaxcnn.core.shapes import PyTree, describe
from jaxcnn.layers.sharding import keep_batch_sharding

Shape = tuple[int, ...]
Initializer = Callable[..., Array]

zeros: Initializer = initializers.zeros
ones: Initializer = initializers.ones


def lecun_uniform(key: Array, shape: Shape, dtype: Any, gain: float = 1) -> Array:
    """JAX's initialiser of this name, drawn flat: with four axes it takes seconds to compile."""
    values = jax.random.uniform(key, (math.prod(shape),), dtype, -1).reshape(shape)
    return values * math.sqrt(3 * gain / math.prod(shape[:-1]))


def he_uniform(key: Array, shape: Shape, dtype: Any) -> Array:
    """Twice the variance of `lecun_uniform`, for a layer that a ReLU follows."""
    return lecun_uniform(key, shape, dtype, gain=2)


class Weight(NamedTuple):
    shape: Shape
    init: Initializer


#: Gives a layer's weights, or its statistics, by name from the shape of its input.
Weights = Callable[[Shape], dict[str, Weight]]


def plain(fn: Callable[[PyTree, Mode], PyTree], *, by_sample: bool = False) -> Layer:
    """A layer with no params and no state. `by_sample` says that it keeps the batch axis."""

    def apply(params: Params, state: State, x: PyTree, mode: Mode) -> tuple[PyTree, State]:
        require_only("params", params, ())
        require_only("state", state, ())
        return fn(x, mode), {}

    return Layer(
        lambda key, x: ({}, {}), keep_batch_sharding(apply) if by_sample else apply, probes=()
    )


def on_array(fn: Callable[[Array], Array]) -> Layer:
    """A plain layer that maps one array to another, the same in both modes."""
    return plain(lambda x, mode: fn(jnp.asarray(require_array(x))), by_sample=True)


def random(fn: Callable[[Array, Array], Array], check: Callable[[Array], object]) -> Layer:
    """A plain layer that checks `x`, and is `fn(key, x)` in training and else the identity."""

    def maybe(x: PyTree, mode: Mode) -> Array:
        x = jnp.asarray(require_array(x))
        check(x)
        return fn(mode.require_key(), x) if mode.training else x

    return plain(maybe, by_sample=True)


def weighted(
    weights: Weights, forward: Callable[[Params, Array], PyTree], least: Shape = (1, 1)
) -> Layer:
    """A layer with params and no state, the same in both modes."""
    return stateful(weights, lambda shape: {}, lambda p, state, x, mode: (forward(p, x), {}), least)


def stateful(
    weights: Weights,
    statistics: Weights,
    forward: Callable[[Params, State, Array, Mode], tuple[PyTree, State]],
    least: Shape = (1, 1),
) -> Layer:
    """A layer whose declared shapes both make its trees and check the ones that it is given.

    `least` is the smallest input for which it has weights.
    """

    def init(key: Array, x: PyTree) -> tuple[Params, State]:
        shape = require_float(x).shape
        return draw(key, weights(shape)), draw(key, statistics(shape))

    def apply(params: Params, state: State, x: PyTree, mode: Mode) -> tuple[PyTree, State]:
        x = jnp.asarray(require_float(x))
        require_match("params", params, weights(x.shape), x.shape)
        require_match("state", state, statistics(x.shape), x.shape)
        return forward(params, state, x, mode)

    return Layer(init, keep_batch_sharding(apply), probes=probes(least))


def probes(least: Shape) -> tuple[Shape, Shape]:
    return least, (*least[:-1], least[-1] * 2**16)


def bias_weight(features: int, use_bias: bool, bias_init: Initializer) -> dict[str, Weight]:
    return {"bias": Weight((features,), bias_init)} if use_bias else {}


def add_bias(params: Params, y: Array) -> Array:
    return y + per_channel(params["bias"], y).astype(y.dtype) if "bias" in params else y


def per_channel(values: Array, x: Array) -> Array:
    """A vector over `x`'s last axis, at `x`'s rank."""
    return jnp.reshape(values, (*(1,) * (x.ndim - 1), -1))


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


def draw(key: Array, weights: dict[str, Weight]) -> dict[str, Array]:
    drawn = {}
    for name, (shape, init) in weights.items():
        try:
            drawn[name] = jnp.asarray(init(fold(key, name), shape, jnp.float32), jnp.float32)
        except (TypeError, ValueError) as error:
            raise LayerError(
                f"could not initialise its {name} ({error}). An initialiser is a function of "
                f"(key, shape, dtype), such as jax.nn.initializers.he_normal()."
            ) from error
    require_match("initial values", drawn, weights, None)
    return drawn


def require_match(
    tree_name: str, tree: Mapping[str, Any], weights: dict[str, Weight], input_shape: Shape | None
) -> None:
    needed = {name: weight.shape for name, weight in weights.items()}
    got = jax.tree.map(jnp.shape, dict(tree))
    if got != needed:
        problem = f"needs {tree_name} {needed}, but got {got}."
        if input_shape is not None:
            problem += f" {WRONG_TREE} Or were they made for input unlike {input_shape}?"
        raise LayerError(problem)
