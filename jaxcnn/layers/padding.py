"""Padding in the modes that convolutions, `pad` and `random_crop` share."""

import jax.numpy as jnp
from jax import Array

from jaxcnn.kernels.window import Pairs, is_fixed
from jaxcnn.layers.base import widened

PADDING_MODES = {"zeros": "constant", "reflect": "reflect", "replicate": "edge", "circular": "wrap"}


def pad_positions(x: Array, pairs: Pairs, mode: str) -> Array:
    """`x` with a `(low, high)` margin on each spatial axis."""

    def extend(x: Array) -> Array:
        return jnp.pad(x, ((0, 0), *pairs, (0, 0)), PADDING_MODES[mode])

    if mode == "zeros" or is_fixed(x.shape[1:-1]):
        return extend(x) if mode == "zeros" else widened(extend, x)
    for axis, (low, high) in enumerate(pairs, start=1):
        x = jnp.take(x, _sources(x.shape[axis], low, high, mode), axis, mode="clip")
    return x


def _sources(length: int, low: int, high: int, mode: str) -> Array:
    """Where each padded position reads. `jnp.pad` cannot take an export's free sizes."""
    places = jnp.arange(low + length + high) - low
    if mode == "replicate":
        return jnp.clip(places, 0, length - 1)
    if mode == "circular":
        return places % length
    period = jnp.maximum(2 * length - 2, 1)
    return jnp.minimum(places % period, -places % period)
