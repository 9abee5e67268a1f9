"""Structured alternatives to `dense`, after Qiu et al., "Compute Better Spent" (arXiv 2406.06248).

Each is two batches of small matrices, and never builds the full one. A factor's fan-in and fan-out
are those of its small matrices. It starts at σ = √min(fan_in, fan_out) / fan_in, and
`scale_by_structure` gives it its own learning rate.
"""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax import Array

from jaxcnn.core import ops
from jaxcnn.core.errors import LayerError
from jaxcnn.core.geometry import ceil_div
from jaxcnn.core.layer import Layer, Params, Sketch, factory
from jaxcnn.core.settings import require_int
from jaxcnn.layers.base import (
    Initializer,
    Shape,
    Weight,
    add_bias,
    bias_weight,
    weighted,
    zeros,
)
from jaxcnn.layers.dense import contract

# For each factor's name: the axes that make its fan-in, and those that make its fan-out. A first
# factor's other axes, with its fan-in, make up the layer's input.
_FANS = {
    "low_rank_in": ((0,), (1,)),
    "low_rank_out": ((0,), (1,)),
    "monarch_in": ((1,), (2,)),
    "monarch_out": ((1,), (2,)),
    "btt_in": ((1,), (2, 3)),
    "btt_out": ((1, 2), (3,)),
}


@factory
def low_rank_dense(
    features: int,
    rank: int,
    *,
    use_bias: bool = True,
    kernel_init: Initializer | None = None,
    bias_init: Initializer = zeros,
) -> Layer:
    """A dense layer of at most `rank`.

    Params: `low_rank_in (in, rank)`, `low_rank_out (rank, features)` and `bias`.
    """
    require_int("rank", rank)

    def multiply(x: Array, first: Array, second: Array) -> Array:
        return contract("nr,ro->no", contract("ni,ir->nr", x, first), second)

    def shapes(inputs: int | None) -> tuple[Sketch, Sketch]:
        return (inputs, rank), (rank, features)

    return _structured("low_rank", shapes, multiply, features, use_bias, kernel_init, bias_init)


@factory
def monarch_dense(
    features: int,
    blocks: int,
    *,
    use_bias: bool = True,
    kernel_init: Initializer | None = None,
    bias_init: Initializer = zeros,
) -> Layer:
    """Two block-diagonal matrices, with the first's outputs dealt round the second's blocks.

    Both widths must be multiples of `blocks`. With `m = min(in, features)`, every output depends on
    every input once `m >= blocks ** 2`.

    Params: `monarch_in (blocks, in / blocks, m / blocks)`,
    `monarch_out (blocks, m / blocks, features / blocks)` and `bias`.
    """
    require_int("blocks", blocks)

    def per_block(name: str, width: int) -> int:
        if width % blocks:
            raise LayerError(
                f"needs {name} that is a multiple of blocks ({blocks}), but got {width}. "
                f"A width of {ceil_div(width, blocks) * blocks} works."
            )
        return width // blocks

    outputs = per_block("a width", require_int("features", features))

    def shapes(width: int | None) -> tuple[Sketch, Sketch]:
        inputs = None if width is None else per_block("an input width", width)
        middle = None if inputs is None else min(inputs, outputs)
        return (blocks, inputs, middle), (blocks, middle, outputs)

    def multiply(x: Array, first: Array, second: Array) -> Array:
        count, (_, inputs, middle) = x.shape[0], first.shape
        mixed = contract("nbi,bim->nbm", x.reshape(count, blocks, inputs), first)
        return contract("nmb,bmo->nbo", mixed.reshape(count, middle, blocks), second)

    return _structured("monarch", shapes, multiply, features, use_bias, kernel_init, bias_init)


@factory
def btt_dense(
    features: int,
    rank: int = 1,
    *,
    use_bias: bool = True,
    kernel_init: Initializer | None = None,
    bias_init: Initializer = zeros,
) -> Layer:
    """A block tensor-train.

    `z[j,a,s] = Σ_i x[j,i] W1[j,i,a,s]`, and then `y[a,b] = Σ_js z[j,a,s] W2[a,j,s,b]`.

    Each width is split into its two most equal factors, and `s` runs to `rank`. Any width works,
    but a prime one saves no weights.

    Params: `btt_in` (`W1`), `btt_out` (`W2`) and `bias`.

    Example:
        >>> jc.summary(jc.btt_dense(1024, use_bias=False), (1, 1024)).total_params
        65536
    """
    require_int("rank", rank)

    def shapes(inputs: int | None) -> tuple[Sketch, Sketch]:
        j, i = (None, None) if inputs is None else _two_factors(inputs)
        a, b = _two_factors(features)
        return (j, i, a, rank), (a, j, rank, b)

    def multiply(x: Array, first: Array, second: Array) -> Array:
        mixed = contract("nji,jias->njas", x.reshape(x.shape[0], *first.shape[:2]), first)
        return contract("njas,ajsb->nab", mixed, second)

    return _structured("btt", shapes, multiply, features, use_bias, kernel_init, bias_init)


def scale_by_structure() -> optax.GradientTransformation:
    """Multiply each structured factor's update by `d_in / (2 * fan_in)`; leave the others.

    It belongs after Adam: `optax.chain(optax.adam(rate), jc.scale_by_structure())`.
    """

    def scaled(tree: Any) -> Any:
        return jax.tree.map(one_layer, tree, is_leaf=lambda node: isinstance(node, dict))

    def one_layer(tree: Any) -> Any:
        if not isinstance(tree, dict):
            return tree
        result = {name: scaled(branch) for name, branch in tree.items()}
        for name in tree.keys() & _FANS.keys():
            first = name.removesuffix("_out").removesuffix("_in") + "_in"
            if hasattr(tree[name], "shape"):
                width = math.prod(tree[first].shape[: _FANS[first][0][-1] + 1])
                result[name] = tree[name] * (width / (2 * _fans(name, tree[name].shape)[0]))
        return result

    return optax.stateless(lambda updates, params: scaled(updates))


def _structured(
    family: str,
    shapes: Callable[[int | None], tuple[Sketch, Sketch]],
    multiply: Callable[[Array, Array, Array], Array],
    features: int,
    use_bias: bool,
    kernel_init: Initializer | None,
    bias_init: Initializer,
) -> Layer:
    require_int("features", features)
    names = f"{family}_in", f"{family}_out"

    def weights(shape: Sketch) -> dict[str, Weight]:
        factors = {
            name: Weight(factor, kernel_init or _by_fans(name))
            for name, factor in zip(names, shapes(shape[-1]), strict=True)
        }
        return factors | bias_weight(features, use_bias, bias_init)

    def forward(params: Params, x: Array) -> Array:
        rows = jnp.reshape(x, (math.prod(x.shape[:-1]), x.shape[-1]))
        y = multiply(rows, *(params[name] for name in names))
        return add_bias(params, y.reshape(*x.shape[:-1], features))

    return weighted(weights, forward, op=ops.Pointwise())


def _fans(name: str, shape: Shape) -> tuple[int, int]:
    fan_in, fan_out = (math.prod(shape[axis] for axis in axes) for axes in _FANS[name])
    return fan_in, fan_out


def _by_fans(name: str) -> Initializer:
    def init(key: Array, shape: Shape, dtype: Any) -> Array:
        fan_in, fan_out = _fans(name, shape)
        return jax.random.normal(key, shape, dtype) * (math.sqrt(min(fan_in, fan_out)) / fan_in)

    return init


def _two_factors(width: int) -> tuple[int, int]:
    small = next(n for n in range(math.isqrt(width), 0, -1) if width % n == 0)
    return small, width // small
