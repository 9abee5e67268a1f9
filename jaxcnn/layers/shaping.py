"""Layers that move values without changing them."""

import math
from collections.abc import Sequence

from jax import Array

from jaxcnn.core import ops
from jaxcnn.core.errors import LayerError
from jaxcnn.core.geometry import Size, as_pairs, as_size, spatial_size
from jaxcnn.core.layer import Layer, factory
from jaxcnn.core.mode import Mode
from jaxcnn.core.settings import require_choice, require_int
from jaxcnn.core.shapes import PyTree, describe
from jaxcnn.kernels import paired
from jaxcnn.kernels.upsample import Upsample
from jaxcnn.layers.base import on_array, plain, require_float, require_rank
from jaxcnn.layers.padding import PADDING_MODES, pad_positions


@factory
def identity() -> Layer:
    """Return the input."""
    return plain(lambda x, mode: x, op=ops.Identity())


@factory
def flatten() -> Layer:
    """Lay each sample out in one row, in height, width, channel order."""

    def lay_out(x: Array) -> Array:
        require_rank(x.shape, 1, "(batch, ...)")
        return x.reshape(x.shape[0], math.prod(x.shape[1:]))

    return on_array(lay_out, op=ops.Flatten())


@factory
def reshape(shape: Sequence[int]) -> Layer:
    """Give each sample `shape`, which leaves out the batch axis. One entry may be -1.

    Example:
        >>> jc.summary(jc.reshape((7, 7, -1)), (2, 392)).output.shape
        (2, 7, 7, 8)
    """
    entries = shape if isinstance(shape, tuple | list) else (shape,)
    sizes = [require_int("shape", n, least=-1) for n in entries]
    if sizes.count(-1) > 1 or 0 in sizes:
        raise LayerError(f"shape takes positive integers and at most one -1, but got {shape}.")

    def rearrange(x: Array) -> Array:
        values = math.prod(x.shape[1:])
        given = math.prod(n for n in sizes if n != -1)
        solved = [values // given if n == -1 else n for n in sizes]
        if math.prod(solved) != values:
            raise LayerError(f"cannot give that shape to samples of {x.shape[1:]}.")
        return x.reshape(x.shape[0], *solved)

    return on_array(rearrange, op=ops.Reshape(tuple(sizes)))


@factory
def select(index: int | str) -> Layer:
    """Pick `x[index]` from a tuple or dict of inputs."""

    def pick(x: PyTree, mode: Mode) -> PyTree:
        if isinstance(x, dict) and index in x:
            return x[index]
        if isinstance(x, tuple | list) and isinstance(index, int) and -len(x) <= index < len(x):
            return x[index]
        raise LayerError(f"needs a tuple or dict with that entry, but got {describe(x)}.")

    return plain(pick, op=ops.Select(index))


@factory
def pad(padding: int | Sequence[int | tuple[int, int]], mode: str = "zeros") -> Layer:
    """Pad by an integer (2-D) or a `(low, high)` pair per axis, in one of `conv`'s modes."""
    pairs = as_pairs(padding, len(padding) if isinstance(padding, tuple | list) else 2)
    require_choice("the number of padded axes", len(pairs), (1, 2, 3))
    require_choice("mode", mode, PADDING_MODES)

    def extend(x: Array) -> Array:
        spatial_size(x.shape, len(pairs))
        return pad_positions(x, pairs, mode)

    return on_array(extend, op=ops.Pad(pairs, mode))


@factory
def upsample(factor: Size, method: str = "nearest") -> Layer:
    """Enlarge each spatial axis by `factor`, by `"nearest"` or `"linear"` interpolation.

    Linear interpolation aligns pixel centres, as PyTorch's does with `align_corners=False`.

    Example:
        >>> x = jnp.array([1.0, 3]).reshape(1, 2, 1)
        >>> jc.upsample((2,), "linear").apply({}, {}, x, jc.eval_mode())[0].ravel().tolist()
        [1.0, 1.5, 2.5, 3.0]
    """
    factors = as_size("factor", factor)
    require_choice("method", method, ("nearest", "linear"))

    def enlarge(x: Array) -> Array:
        spatial_size(x.shape, len(factors))
        linear = method == "linear"
        return paired.call(Upsample(factors, linear), {"x": require_float(x) if linear else x})["y"]

    return on_array(enlarge, op=ops.Upsample(factors, method))
