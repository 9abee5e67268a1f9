"""Whether a model is training, and the key that its random layers draw from."""

import zlib
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jaxcnn.core.errors import LayerError


class MissingKeyError(LayerError):
    """A random layer was given a mode with no key."""


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Mode:
    """The last argument of every `apply`. It is a pytree, so `jit` needs no static argument."""

    training: bool = field(metadata={"static": True})
    key: Array | None = None

    def fold(self, name: str | ArrayLike) -> "Mode":
        """This mode with a key of its own, for the child or the repeated call that `name` names."""
        return self if self.key is None else Mode(self.training, fold(self.key, name))

    def require_key(self) -> Array:
        """The key, for a layer that cannot do without one."""
        if self.key is None:
            maker = "train_mode" if self.training else "eval_mode"
            raise MissingKeyError(f"is random, but the mode has no key. Pass jc.{maker}(key).")
        return self.key


def train_mode(key: Array | None = None) -> Mode:
    """Use batch statistics and draw masks. Random layers need a fresh `key` each step."""
    return Mode(True, None if key is None else as_key(key))


def eval_mode(key: Array | None = None) -> Mode:
    """Use running statistics and drop nothing. `key` is for own layers that still sample."""
    return Mode(False, None if key is None else as_key(key))


def fold(key: Array, name: str | ArrayLike) -> Array:
    """A key derived from `name`, the same in every process."""
    return jax.random.fold_in(key, zlib.crc32(name.encode()) if isinstance(name, str) else name)


def is_key(array: Any) -> bool:
    return hasattr(array, "dtype") and jax.dtypes.issubdtype(array.dtype, jax.dtypes.prng_key)


def as_key(key: Any) -> Array:
    """`key` as a typed key, whether from `jax.random.key` or `jax.random.PRNGKey`."""
    if is_key(key):
        return key
    dtype = getattr(key, "dtype", None)
    if dtype == jnp.uint32 and key.ndim:
        return jax.random.wrap_key_data(key)
    got = repr(key) if dtype is None else f"an array of {dtype} with shape {key.shape}"
    raise TypeError(f"Expected a random key, such as jax.random.key(0), but got {got[:60]}.")
