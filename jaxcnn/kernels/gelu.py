"""GELU through `erf`, which XLA computes faster than the `erfc` in `jax.nn.gelu`."""

import math

import jax
import jax.numpy as jnp
from jax import Array, lax


@jax.custom_jvp
def exact_gelu(x: Array) -> Array:
    return x * (0.5 + 0.5 * lax.erf(x * math.sqrt(0.5)))


@exact_gelu.defjvp
def _exact_gelu_jvp(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    (x,), (dx,) = primals, tangents
    # With the sign turned XLA does not see the forward pass's `erf` here, so it does not store it.
    below = 0.5 - 0.5 * lax.erf(x * -math.sqrt(0.5))
    return exact_gelu(x), dx * (below + x * jnp.exp(-0.5 * x * x) / math.sqrt(2 * math.pi))
