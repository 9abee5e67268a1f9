"""The fully connected layer."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array

from jaxcnn.core import ops
from jaxcnn.core.deferred import finish
from jaxcnn.core.errors import LayerError
from jaxcnn.core.layer import (
    Layer,
    Params,
    Sketch,
    State,
    as_layer,
    factory,
    init_shapes,
    is_factory,
)
from jaxcnn.core.mode import Mode
from jaxcnn.core.settings import require_int
from jaxcnn.core.shapes import PyTree
from jaxcnn.kernels.conv import Convolution
from jaxcnn.kernels.dtypes import wide_dtype
from jaxcnn.layers.activations import elementwise
from jaxcnn.layers.base import (
    Initializer,
    Shape,
    Weight,
    add_bias,
    bias_weight,
    lecun_uniform,
    no_weights,
    require_features,
    stateful,
    zeros,
)
from jaxcnn.layers.fusion import fusing, pending
from jaxcnn.layers.shaping import identity


@factory
def dense(
    features: int,
    activation: Callable[[Array], Array] | Layer | None = None,
    *,
    use_bias: bool = True,
    kernel_init: Initializer = lecun_uniform,
    bias_init: Initializer = zeros,
) -> Layer:
    """`activation(x @ kernel + bias)` on the last axis; `activation` is a function or a layer.

    Params: `kernel (in, features)` and `bias`.

    Example:
        >>> jc.summary(jc.dense(10, jax.nn.relu), (1, 64)).total_params
        650
    """
    require_int("features", features)
    after = _as_activation(activation)

    def weights(shape: Sketch) -> dict[str, Weight]:
        kernel = Weight((shape[-1], features), kernel_init)
        return {"kernel": kernel, **bias_weight(features, use_bias, bias_init)}

    def check(shape: Shape) -> None:
        require_features(shape)
        if after.weight_shapes != {} and any(init_shapes(after, (*shape[:-1], features))):
            raise LayerError("takes no activation with weights. Put it next in a jc.serial.")

    def forward(params: Params, state: State, x: Array, mode: Mode) -> tuple[PyTree, State]:
        y = _affine(params, x)
        if activation is None:
            return y, {}
        return after.apply({}, {}, y if after.fuses else finish(y), mode)

    op = ops.Dense(after.op, use_bias)
    return fusing(stateful(weights, no_weights, forward, op=op, check=check))


def _affine(params: Params, x: Array) -> PyTree:
    kernel = params["kernel"]
    if not 2 <= x.ndim <= 5:
        return add_bias(params, matmul(finish(x), kernel))
    conv = Convolution.dense(x.shape, kernel.shape[-1], jax.config.jax_default_matmul_precision)
    return pending(x).window(conv, **{**params, "kernel": jnp.reshape(kernel, conv.kernel_shape)})


def matmul(x: Array, kernel: Array) -> Array:
    """`x @ kernel` in `x`'s dtype, with sums in at least float32."""
    return contract("...i,io->...o", x, kernel)


def contract(subscripts: str, x: Array, kernel: Array) -> Array:
    """`einsum` in `x`'s dtype, with sums in at least float32."""
    wide = wide_dtype(x.dtype)
    product = jnp.einsum(subscripts, x, jnp.asarray(kernel, x.dtype), preferred_element_type=wide)
    return product.astype(x.dtype)


def _as_activation(activation: Callable[[Array], Array] | Layer | None) -> Layer:
    if activation is None:
        return identity()
    if isinstance(activation, str):
        raise LayerError(f"takes a function such as jax.nn.relu, not the name {activation!r}.")
    if callable(activation) and not is_factory(activation):
        return elementwise(activation)
    return as_layer(activation)
