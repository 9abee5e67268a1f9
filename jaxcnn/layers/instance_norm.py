"""Instance normalisation: a group norm with one channel in each group."""

import math

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jaxcnn.core import ops
from jaxcnn.core.errors import LayerError
from jaxcnn.core.layer import Layer, Params, Sketch, factory
from jaxcnn.core.settings import require_epsilon
from jaxcnn.core.shapes import PyTree
from jaxcnn.layers.base import Shape, Weight, ones, weighted, zeros
from jaxcnn.layers.fusion import fusing, pending


@factory
def instance_norm(epsilon: ArrayLike = 1e-5, *, affine: bool = False) -> Layer:
    """Standardise each channel of each sample over its positions, in both modes.

    As in PyTorch, it has the params `scale` and `bias` only with `affine`.

    Example:
        >>> x = jnp.array([1.0, 5]).reshape(1, 2, 1)
        >>> jc.instance_norm().apply({}, {}, x, jc.eval_mode())[0].ravel().round(3).tolist()
        [-1.0, 1.0]
    """
    require_epsilon(epsilon)

    def weights(shape: Sketch) -> dict[str, Weight]:
        if not affine:
            return {}
        return {"scale": Weight(shape[-1:], ones), "bias": Weight(shape[-1:], zeros)}

    def forward(params: Params, x: Array) -> PyTree:
        scale = params["scale"] if affine else jnp.ones(x.shape[-1])
        shift = params["bias"] if affine else jnp.zeros(x.shape[-1])
        return pending(x).group_norm(1, scale=scale, shift=shift, epsilon=epsilon)

    op = ops.InstanceNorm(epsilon, affine)
    return fusing(weighted(weights, forward, op=op, check=_require_positions))


def _require_positions(shape: Shape) -> None:
    if math.prod(shape[1:-1]) == 1:
        raise LayerError(
            f"needs more than one position in each sample, or every output is the same, but got "
            f"input {shape}. Try jc.layer_norm."
        )
