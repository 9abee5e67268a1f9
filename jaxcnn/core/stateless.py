"""The short `init`/`apply` pair that other JAX libraries expect."""

from collections.abc import Callable
from typing import NamedTuple

import jax
from jax import Array

from jaxcnn.core.errors import LayerError
from jaxcnn.core.layer import Layer, Params, afresh, as_layer
from jaxcnn.core.mode import Mode, eval_mode, train_mode
from jaxcnn.core.paths import flatten_paths
from jaxcnn.core.shapes import PyTree


class Stateless(NamedTuple):
    init: Callable[[Array, PyTree], Params]
    apply: Callable[..., PyTree]


def stateless(model: Layer) -> Stateless:
    """`params = init(key, x)` and `y = apply(params, x, mode=None)`, for a model with no state.

    A model with random layers must be given a mode.

    Example:
        >>> init, apply = jc.stateless(jc.dense(2))
        >>> apply(init(jax.random.key(0), (1, 3)), jnp.ones((5, 3))).shape
        (5, 2)
    """
    model = as_layer(model)

    def init(key: Array, x: PyTree) -> Params:
        params, state = model.init(key, x)
        if state:
            raise LayerError(
                f"cannot hold the model's state, such as {next(iter(flatten_paths(state)))!r}. "
                f"Use the model's own init and apply.",
                "stateless",
            )
        return params

    def apply(params: Params, x: PyTree, mode: Mode | None = None) -> PyTree:
        if mode is None:
            # Only a random layer would tell the modes apart, and it fails here for want of a key.
            jax.eval_shape(afresh(model.apply), params, {}, x, train_mode())
        return model.apply(params, {}, x, eval_mode() if mode is None else mode)[0]

    return Stateless(init, apply)
