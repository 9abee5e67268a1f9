"""The geometry of a sliding window, shared by convolution and pooling of every rank."""

import math
from dataclasses import dataclass, replace

import jax
import jax.numpy as jnp
from jax import Array, lax

Ints = tuple[int, ...]
Pairs = tuple[tuple[int, int], ...]


def is_fixed(*sizes: object) -> bool:
    """Whether these sizes, or tuples of them, are all integers. An export leaves some free."""
    return not any(map(jax.export.is_symbolic_dim, jax.tree.leaves(sizes)))


@dataclass(frozen=True)
class Window:
    """A window placed on an input. Every field has one entry per spatial axis."""

    input_size: Ints
    size: Ints
    stride: Ints
    dilation: Ints
    padding: Pairs

    @property
    def rank(self) -> int:
        return len(self.size)

    @property
    def taps(self) -> int:
        return math.prod(self.size)

    @property
    def span(self) -> Ints:
        """The extent of the window, counting the gaps that dilation leaves."""
        return tuple((k - 1) * d + 1 for k, d in zip(self.size, self.dilation, strict=True))

    @property
    def padded_size(self) -> Ints:
        return tuple(n + sum(p) for n, p in zip(self.input_size, self.padding, strict=True))

    @property
    def output_size(self) -> Ints:
        axes = zip(self.padded_size, self.span, self.stride, strict=True)
        # In this form, JAX sees that a free size comes out the same through different windows.
        return tuple((n - span + stride) // stride for n, span, stride in axes)

    def covering(self, output_size: Ints) -> "Window":
        """This window with the high padding that gives exactly `output_size`; it may crop."""
        axes = zip(output_size, self.stride, self.span, self.input_size, self.padding, strict=True)
        padding = tuple(
            (low, (out - 1) * stride + span - n - low) for out, stride, span, n, (low, _) in axes
        )
        return replace(self, padding=padding)

    def mirrored(self) -> "Window":
        """The unit-stride window that leads from the output, spread by the stride, to the input."""
        spread = tuple((n - 1) * s + 1 for n, s in zip(self.output_size, self.stride, strict=True))
        low = (span - 1 - low for span, (low, _) in zip(self.span, self.padding, strict=True))
        window = Window(
            spread, self.size, (1,) * self.rank, self.dilation, tuple((n, 0) for n in low)
        )
        return window.covering(self.input_size)

    def pad(self, x: Array, value: float = 0) -> Array:
        """Pad a batch `(N, *input_size, C)` up to the last value that a window reads."""
        padding = ((0, 0), *self.covering(self.output_size).padding, (0, 0))
        return lax.pad(x, jnp.asarray(value, x.dtype), [(*pair, 0) for pair in padding])
