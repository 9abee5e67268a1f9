"""Normalisation layers."""

import math

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jaxcnn.core import ops
from jaxcnn.core.errors import LayerError
from jaxcnn.core.layer import Layer, Params, Sketch, State, factory
from jaxcnn.core.mode import Mode
from jaxcnn.core.settings import require_epsilon, require_int, require_number
from jaxcnn.core.shapes import PyTree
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
from jaxcnn.layers.fusion import fusing, pending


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

    def forward(params: Params, state: State, x: Array, mode: Mode) -> tuple[PyTree, State]:
        settings = _settings(params, epsilon)
        if not mode.training:
            return pending(x).batch_norm(own_moments=False, **state, **settings), dict(state)

        count = math.prod(x.shape[:-1])
        if count in (0, 1):
            raise LayerError(
                f"needs more than one value per channel to train, but got input {x.shape}. "
                f"Use a larger batch, or jc.group_norm."
            )
        measured, mean, var = pending(x).measured()
        y = measured.batch_norm(own_moments=True, mean=mean, var=var, **settings)
        batch = {"mean": mean, "var": var + var / (jnp.asarray(count, var.dtype) - 1)}
        return y, {
            name: (decay * old + (1 - decay) * batch[name]).astype(old.dtype)
            for name, old in state.items()
        }

    op = ops.BatchNorm(epsilon, decay, use_bias)
    weights = _affine(op, scale_init, bias_init)
    return fusing(stateful(weights, statistics, forward, op=op, check=_require_channels))


@factory
def layer_norm(
    epsilon: ArrayLike = 1e-5,
    *,
    use_bias: bool = True,
    scale_init: Initializer = ones,
    bias_init: Initializer = zeros,
) -> Layer:
    """Standardise over the last axis, at each position. Params: `scale` and `bias`."""

    def forward(params: Params, x: Array) -> PyTree:
        return pending(x).layer_norm(**_settings(params, epsilon))

    op = ops.LayerNorm(epsilon, use_bias)
    weights = _affine(op, scale_init, bias_init)
    return fusing(weighted(weights, forward, op=op, check=_require_channels))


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

    def forward(params: Params, x: Array) -> PyTree:
        if x.shape[-1] % groups:
            raise LayerError(f"cannot split {x.shape[-1]} channels into {groups} groups.")
        return pending(x).group_norm(x.shape[-1] // groups, **_settings(params, epsilon))

    op = ops.GroupNorm(epsilon, groups, use_bias)
    weights = _affine(op, scale_init, bias_init)
    return fusing(weighted(weights, forward, op=op, check=_require_channels))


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
    require_epsilon(op.epsilon)

    def weights(shape: Sketch) -> dict[str, Weight]:
        scale = Weight(shape[-1:], scale_init)
        return {"scale": scale, **bias_weight(shape[-1], op.use_bias, bias_init)}

    return weights


def _require_channels(shape: Shape) -> None:
    require_rank(shape, 2, "(batch, ..., channels)")


def _settings(params: Params, epsilon: ArrayLike) -> dict[str, ArrayLike]:
    shift = params["bias"] if "bias" in params else jnp.zeros_like(params["scale"])
    return {"scale": params["scale"], "shift": shift, "epsilon": epsilon}
