"""Windows laid out as features, so that a dense layer slides over a map as a convolution does."""

import itertools
from dataclasses import dataclass

import jax.numpy as jnp
from jax import Array

from jaxcnn.core import ops
from jaxcnn.core.geometry import require_fit, spatial_size
from jaxcnn.core.layer import Layer, factory
from jaxcnn.layers.base import on_array, widened


@dataclass(frozen=True)
class Patches(ops.Windowed):
    """Each window's values in one row, in the order of `Flatten`."""


@factory
def patches(size: int) -> Layer:
    """Give each position the flattened `size`×`size` window that starts there."""
    window = ops.window(size, padding="valid")

    def gather(x: Array) -> Array:
        height, width = require_fit(window.on(spatial_size(x.shape, 2))).output_size
        taps = itertools.product(range(size), repeat=2)
        return jnp.concatenate([x[:, i : i + height, j : j + width] for i, j in taps], -1)

    return on_array(lambda x: widened(gather, x), op=Patches(window))
