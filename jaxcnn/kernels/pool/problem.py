"""What a pool is asked to do, and its plain form.

For its gradient, a max pool saves each winner's label: its position, modulo the window's size.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxcnn.kernels.dtypes import widen
from jaxcnn.kernels.stream.images import Ints, four_axes
from jaxcnn.kernels.window import Window


@dataclass(frozen=True)
class Pool:
    """Padding never wins a maximum, and the first of a tie does. In a mean it counts as zeros."""

    window: Window
    reduction: Literal["max", "mean"]

    @property
    def is_tiled(self) -> bool:
        """Whether the windows are small, and lie side by side within the input."""
        window = self.window
        is_padded = any(map(any, window.padding))
        return window.size == window.stride and window.taps <= 16 and not is_padded

    @property
    def size(self) -> Ints:
        return four_axes((1, *self.window.size))

    @property
    def label_dtype(self) -> type:
        return np.uint8 if self.window.taps <= 256 else np.float32

    def plain(self, x: Array) -> Array:
        if self.reduction == "mean":
            return self._reduce(widen(x), 0, lax.add) / self.window.taps
        lowest = -np.inf if jnp.issubdtype(x.dtype, jnp.floating) else jnp.iinfo(x.dtype).min
        return self._reduce(x, lowest, lax.max)

    def plain_winners(self, x: Array) -> Array:
        # A maximum's derivative picks the winner's tangent, which here is its label.
        _, winners = jax.jvp(self.plain, (widen(x),), (self._labels(widen(x)),))
        return winners.astype(self.label_dtype)

    def at_winners(self, x: Array, winners: Array) -> Array:
        """A tiled maximum whose winners are known, which is linear in `x`."""
        x, window = widen(x), self.window
        for axis, size in enumerate(window.size, start=1):
            winners = jnp.repeat(winners, size, axis)
        x = lax.slice(x, (0,) * x.ndim, winners.shape)
        return self._reduce(jnp.where(self._labels(x) == winners.astype(x.dtype), x, 0), 0, lax.add)

    def _labels(self, x: Array) -> Array:
        labels = jnp.zeros_like(x)
        for axis, size in enumerate(self.window.size, start=1):
            labels = labels * size + lax.broadcasted_iota(x.dtype, x.shape, axis) % size
        return labels

    def _reduce(self, x: Array, start: float, combine: Callable) -> Array:
        window = self.window
        geometry = (1, *window.size, 1), (1, *window.stride, 1), ((0, 0), *window.padding, (0, 0))
        return lax.reduce_window(x, np.array(start, x.dtype), combine, *geometry)
