"""Padding in the modes that convolutions, `pad` and `random_crop` share."""

import jax.numpy as jnp
from jax import Array

from jaxcnn.kernels.window import Pairs
from jaxcnn.layers.base import widened

PADDING_MODES = {"zeros": "constant", "reflect": "reflect", "replicate": "edge", "circular": "wrap"}


def pad_positions(x: Array, pairs: Pairs, mode: str) -> Array:
    """`x` with a `(low, high)` margin on each spatial axis."""

    def extend(x: Array) -> Array:
        return jnp.pad(x, ((0, 0), *pairs, (0, 0)), PADDING_MODES[mode])

    return extend(x) if mode == "zeros" else widened(extend, x)
