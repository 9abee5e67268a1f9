"""Normalisation layers."""

import math

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from jaxcnn.core import ops
from jaxcnn.core.errors import LayerError
from jaxcnn.core.layer import Layer, Params, Sketch, State, factory
from jaxcnn.core.mode import Mode
from jaxcnn.core.settings import require_int, require_number
from jaxcnn.kernels.dtypes import widen
from jaxcnn.kernels.norm import standardize
from jaxcnn.layers.base import (
    Initializer,
    Shape,
    Weight,
    Weights,
    bias_weight,
    ones,
    per_channel,
    require_rank,
    stateful,
    weighted,
    widened,
    zeros,
)


@factory
def batch_norm(
    decay: ArrayLike = 0.9,
    epsilon: ArrayLike = 1e-5,
    *,
    use_bias: bool = True,
    scale_init: Initializer = ones,
    bias_init: Initializer = zeros,
) -> Layer:
    """Standardise each channel: by the batch in training, and else by running statistics.

    Each training step keeps `decay` of the statistics. The running variance is unbiased.

    Params: `scale` and `bias`. State: `mean` and `var`.

    Example:
        >>> init, apply = jc.batch_norm()
        >>> x = jnp.array([[1.0], [3.0]])
        >>> y, state = apply(*init(jax.random.key(0), x), x, jc.train_mode())
        >>> round(state["mean"].item(), 3), round(state["var"].item(), 3)
        (0.2, 1.1)
    """
    require_number("decay", decay, 0, 1)

    def statistics(shape: Sketch) -> dict[str, Weight]:
        return {"mean": Weight(shape[-1:], zeros), "var": Weight(shape[-1:], ones)}

    def forward(params: Params, state: State, x: Array, mode: Mode) -> tuple[Array, State]:
        scale, bias = _scale_and_bias(params, x)
        if not mode.training:
            gain = scale * lax.rsqrt(per_channel(state["var"], x) + epsilon)
            y = (widen(x) - per_channel(state["mean"], x)) * gain + bias
            return y.astype(x.dtype), dict(state)

        count = math.prod(x.shape[:-1])
        if count in (0, 1):
            raise LayerError(
                f"needs more than one value per channel to train, but got input {x.shape}. "
                f"Use a larger batch, or jc.group_norm."
            )
        y, mean, var = standardize(x, scale, bias, tuple(range(x.ndim - 1)), epsilon)
        batch = {"mean": mean, "var": var + var / (jnp.asarray(count, var.dtype) - 1)}
        return y, {
            name: (decay * old + (1 - decay) * batch[name].ravel()).astype(old.dtype)
            for name, old in state.items()
        }

    op = ops.BatchNorm(epsilon, decay, use_bias)
    return stateful(
        _affine(op, scale_init, bias_init), statistics, forward, op=op, check=_require_channels
    )


@factory
def layer_norm(
    epsilon: ArrayLike = 1e-5,
    *,
    use_bias: bool = True,
    scale_init: Initializer = ones,
    bias_init: Initializer = zeros,
) -> Layer:
    """Standardise over the last axis, at each position. Params: `scale` and `bias`."""

    def forward(params: Params, x: Array) -> Array:
        return standardize(x, *_scale_and_bias(params, x), (x.ndim - 1,), epsilon)[0]

    op = ops.LayerNorm(epsilon, use_bias)
    return weighted(_affine(op, scale_init, bias_init), forward, op=op, check=_require_channels)


@factory
def group_norm(
    groups: int,
    epsilon: ArrayLike = 1e-5,
    *,
    use_bias: bool = True,
    scale_init: Initializer = ones,
    bias_init: Initializer = zeros,
) -> Layer:
    """Standardise each sample over its positions and each group of channels.

    With as many groups as channels it is instance norm. Params: `scale` and `bias`.
    """
    require_int("groups", groups)

    def forward(params: Params, x: Array) -> Array:
        if x.shape[-1] % groups:
            raise LayerError(f"cannot split {x.shape[-1]} channels into {groups} groups.")
        spatial = tuple(range(1, x.ndim - 1))
        return standardize(x, *_scale_and_bias(params, x), spatial, epsilon, groups)[0]

    op = ops.GroupNorm(epsilon, groups, use_bias)
    return weighted(_affine(op, scale_init, bias_init), forward, op=op, check=_require_channels)


@factory
def layer_scale(start: ArrayLike = 1.0) -> Layer:
    """Multiply each channel by a learned factor that begins at `start`. Params: `scale`."""
    require_number("start", start)

    def forward(params: Params, x: Array) -> Array:
        return widened(lambda x: x * per_channel(params["scale"], x).astype(x.dtype), x)

    init = jax.nn.initializers.constant(start)
    return weighted(lambda shape: {"scale": Weight(shape[-1:], init)}, forward, op=ops.LayerScale())


def _affine(
    op: ops.BatchNorm | ops.LayerNorm | ops.GroupNorm,
    scale_init: Initializer,
    bias_init: Initializer,
) -> Weights:
    require_number("epsilon", op.epsilon, 0, above=True)

    def weights(shape: Sketch) -> dict[str, Weight]:
        scale = Weight(shape[-1:], scale_init)
        return {"scale": scale, **bias_weight(shape[-1], op.use_bias, bias_init)}

    return weights


def _require_channels(shape: Shape) -> None:
    require_rank(shape, 2, "(batch, ..., channels)")


def _scale_and_bias(params: Params, x: Array) -> tuple[Array, Array]:
    bias = params.get("bias", jnp.zeros_like(params["scale"]))
    return per_channel(params["scale"], x), per_channel(bias, x)
