"""Standardisation over any axes: the one moment computation behind every norm."""

import math

from jax import Array, lax
from jax.typing import ArrayLike

from jaxcnn.kernels.dtypes import widen
from jaxcnn.kernels.sums import spread, total


def standardize(
    x: Array,
    scale: Array,
    bias: Array,
    axes: tuple[int, ...],
    epsilon: ArrayLike,
    groups: int | None = None,
) -> tuple[Array, Array, Array]:
    """Return `(x - mean) / sqrt(var + epsilon) * scale + bias`, `mean` and `var` over `axes`.

    `scale` and `bias` have `x`'s rank, and so do the moments. The variance is taken around the
    mean, so a large mean costs no precision. With `groups`, channels share moments in groups.
    """

    def average(values: Array) -> Array:
        means = total(values, axes) / math.prod(x.shape[axis] for axis in axes)
        if groups is None:
            return means
        # Channels are pooled last, so that the large reduction runs along whole vectors of them.
        size = x.shape[-1] // groups
        return means.reshape(*means.shape[:-1], groups, size).mean(-1).repeat(size, -1)

    wide = widen(x)
    mean = average(wide)
    # Centring on a constant keeps the mean's derivative on small arrays: `drift` is zero and
    # carries it. The backward pass then reduces the batch twice rather than three times.
    centre = lax.stop_gradient(mean)
    drift = mean - centre
    centred = wide - centre
    var = average(centred * centred) - drift * drift
    inverse = lax.rsqrt(var + epsilon)
    if x.ndim - 1 in axes:
        # The moments vary where the weights do not, so their product would be as large as `x`.
        unit = centred * spread(inverse, x.shape) - spread(drift * inverse, x.shape)
        y = unit * spread(scale, x.shape) + spread(bias, x.shape)
    else:
        gain = scale * inverse
        y = centred * spread(gain, x.shape) + spread(bias - drift * gain, x.shape)
    return y.astype(x.dtype), mean, var
