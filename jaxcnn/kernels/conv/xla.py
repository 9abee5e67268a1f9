"""XLA's own convolution: the path for GPUs and TPUs, and the reference for all the others.

On a CPU its forward pass runs near the matmul rate, and so stays the choice where Winograd's does
not pay. Its gradients are several times slower, and inside a loop slower again.
"""

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxcnn.kernels.conv.problem import Algorithm, Convolution, Direction


def output(x: Array, w: Array, conv: Convolution) -> Array:
    window = conv.window
    channels_last = (0, window.rank + 1, *range(1, window.rank + 1))
    kernel = (window.rank + 1, window.rank, *range(window.rank))
    return lax.conv_general_dilated(
        x,
        w,
        window.stride,
        window.padding,
        rhs_dilation=window.dilation,
        dimension_numbers=lax.ConvDimensionNumbers(channels_last, kernel, channels_last),
        feature_group_count=conv.groups,
    )


def input_grad(y: Array, w: Array, conv: Convolution) -> Array:
    x = jnp.zeros_like(y, shape=conv.result_shape(Direction.INPUT, y.shape[0]))
    return jax.linear_transpose(lambda x: output(x, w, conv), x)(y)[0]


def kernel_grad(x: Array, y: Array, conv: Convolution) -> Array:
    w = jnp.zeros_like(y, shape=conv.kernel_shape)
    return jax.linear_transpose(lambda w: output(x, w, conv), w)(y)[0]


ALGORITHMS: dict[Direction, Algorithm] = {
    Direction.OUTPUT: output,
    Direction.INPUT: input_grad,
    Direction.KERNEL: kernel_grad,
}
