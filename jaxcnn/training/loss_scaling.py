"""Dynamic loss scaling, without which small gradients vanish in float16."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array, lax

from jaxcnn.core import ops
from jaxcnn.core.layer import Layer, Params
from jaxcnn.core.paths import walk
from jaxcnn.training.carry import all_finite

_LEAST_SCALE, _GREATEST_SCALE = 2.0**-16, 2.0**32
_STEPS_BEFORE_DOUBLING = 200


class LossScale(NamedTuple):
    scale: Array
    #: The steps since the scale last changed.
    steps: Array


def cast_dtypes(model: Layer) -> set[Any]:
    """The dtypes that `model` casts its activations to."""
    found = (layer.core.op for _, layer in walk(model))
    return {jnp.dtype(op.dtype) for op in found if isinstance(op, ops.Cast)}


def first_loss_scale(model: Layer) -> LossScale | None:
    if jnp.dtype("float16") not in cast_dtypes(model):
        return None
    # The first step then comes down to the largest scale that does not overflow.
    return LossScale(jnp.float32(_GREATEST_SCALE), jnp.int32(0))


def backward(
    pullback: Callable[[Array], tuple[Params]], loss: Array, params: Params, start: LossScale | None
) -> tuple[Params, LossScale | None]:
    """The gradients, and the scale for the next step.

    Where they overflow, the backward pass is repeated at half the scale, so no batch is skipped.
    """
    if start is None:
        return pullback(jnp.ones_like(loss))[0], None

    def at_half(attempt: tuple[Params, Array, Array]) -> tuple[Params, Array, Array]:
        scale = attempt[1] / 2
        (scaled,) = pullback(scale.astype(loss.dtype))
        grads = jax.tree.map(lambda grad: (grad / scale).astype(grad.dtype), scaled)
        # No scale mends a loss that is not finite.
        may_mend = jnp.isfinite(loss) & (scale > _LEAST_SCALE)
        return grads, scale, may_mend & ~all_finite(grads)

    untried = optax.tree.zeros_like(params), 2 * start.scale, jnp.array(True)
    grads, scale, _ = lax.while_loop(lambda attempt: attempt[2], at_half, untried)
    scale = jnp.where(all_finite(grads), scale, start.scale)
    steps = jnp.where(scale == start.scale, start.steps + 1, 0)
    doubles = (steps >= _STEPS_BEFORE_DOUBLING) & (scale < _GREATEST_SCALE)
    return grads, LossScale(jnp.where(doubles, 2 * scale, scale), jnp.where(doubles, 0, steps))
