"""Random masks from a keyed hash of each value's position.

`jax.random.bernoulli` runs twenty rounds of Threefry for every value. Here the key is mixed into
two words for the whole mask, and four multiplications per value do the rest. That is cheap enough
to work out wherever the mask is needed, so it is never stored. Every platform draws the same.
"""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

# A rate is compared at float32's precision, so traced and concrete rates agree exactly.
_BITS = 24


def keep_mask(key: Array, rate: ArrayLike, shape: tuple[int, ...]) -> Array:
    """Booleans of `shape`, each false with probability `rate`."""
    return mask_from_seed(mask_seed(key, rate), shape)


def mask_seed(key: Array, rate: ArrayLike) -> Array:
    """The three words that decide a mask."""
    first, second = jnp.uint32(0x9E3779B9), jnp.uint32(0x7F4A7C15)
    for word in jnp.unstack(jax.random.key_data(key)):
        first = _avalanche(first ^ word) + second
        second = _avalanche(second + word) ^ first
    threshold = jnp.asarray(rate, jnp.float32) * 2**_BITS
    return jnp.stack([first, second, threshold.astype(jnp.uint32)])


def mask_from_seed(seed: Array, shape: tuple[int, ...]) -> Array:
    return is_kept(lax.iota(jnp.uint32, math.prod(shape)).reshape(shape), *jnp.unstack(seed))


def is_kept(position: Any, first: Any, second: Any, threshold: Any) -> Any:
    """The mask at `position`, from its seed's words. They are arrays, or a kernel's vectors."""
    noise = _avalanche(_avalanche(position + first) ^ second)
    return noise >> (32 - _BITS) >= threshold


def _avalanche(word: Any) -> Any:
    """A bijection in which each input bit flips half the output bits; MurmurHash3's constants."""
    word = (word ^ (word >> 16)) * np.uint32(0x85EBCA6B)
    word = (word ^ (word >> 13)) * np.uint32(0xC2B2AE35)
    return word ^ (word >> 16)
