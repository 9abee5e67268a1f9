"""Spectral normalisation, which keeps a layer's gain near 1."""

import math

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxcnn.core import ops
from jaxcnn.core.contract import WRONG_TREE
from jaxcnn.core.errors import LayerError
from jaxcnn.core.fingerprint import fingerprint
from jaxcnn.core.layer import Layer, Params, State, as_layer
from jaxcnn.core.made_by import MadeBy
from jaxcnn.core.mode import Mode, fold
from jaxcnn.core.paths import rewrite_leaves
from jaxcnn.core.shapes import PyTree, describe
from jaxcnn.kernels.dtypes import widen

#: Power iterations in `init`, so that the first step already has a good estimate.
_WARM_UP = 15
_TINY = 1e-12


def spectral_norm(layer: Layer) -> Layer:
    """Divide the kernel of a convolution or a dense layer by its largest singular value.

    Given a model, it does so for each such layer in it. Each training step improves the estimate
    by one power iteration. Params: the layer's own. State: the singular vectors `u` and `v`.

    Example:
        >>> init, apply = jc.spectral_norm(jc.dense(1))
        >>> y, _ = apply(*init(jax.random.key(0), (1, 4)), jnp.eye(4), jc.eval_mode())
        >>> round(jnp.linalg.norm(y).item(), 3)
        1.0
    """
    layer = as_layer(layer)
    normalized = rewrite_leaves(layer, lambda path, leaf: _normalized(leaf))
    if normalized is layer:
        raise LayerError(
            f"needs a convolution or a dense layer, or a model with one, but got {layer.kind}.",
            "spectral_norm",
        )
    return normalized


def _normalized(layer: Layer) -> Layer:
    if not isinstance(layer.op, ops.Conv | ops.ConvTranspose | ops.Dense):
        return layer

    def init(key: Array, x: PyTree) -> tuple[Params, State]:
        params, _ = layer.init(key, x)
        return params, _singular_vectors(fold(key, "v"), _as_matrix(params["kernel"]))

    def apply(params: Params, state: State, x: PyTree, mode: Mode) -> tuple[PyTree, State]:
        _require_vectors(params, state)
        matrix, vectors = _as_matrix(params["kernel"]), lax.stop_gradient(dict(state))
        if mode.training:
            state = vectors = _power_iteration(lax.stop_gradient(matrix), vectors)
        gain = jnp.dot(vectors["v"], _times(matrix, vectors["u"]), precision="highest")
        kernel = params["kernel"] / jnp.where(gain == 0, 1, gain)
        return layer.apply({**params, "kernel": kernel}, {}, x, mode)[0], dict(state)

    shapes = layer.weight_shapes
    return Layer(
        init,
        apply,
        "spectral_norm",
        {"layer": layer},
        op=ops.SpectralNorm(layer.op),
        weight_shapes=shapes and {**shapes, "state/u": (None,), "state/v": (None,)},
        without_weights=layer.without_weights and _normalized(layer.without_weights),
        fuses=layer.fuses,
        fingerprint=fingerprint(spectral_norm, inner={"layer": layer.fingerprint}),
        arguments=lambda: [repr(layer)],
        made_by=MadeBy(spectral_norm, {"layer": layer}),
    )


def _as_matrix(kernel: Array) -> Array:
    return widen(jnp.asarray(kernel)).reshape(-1, kernel.shape[-1])


@jax.jit
def _singular_vectors(key: Array, matrix: Array) -> State:
    start = {
        name: _unit(jax.random.normal(fold(key, name), (length,), matrix.dtype))
        for name, length in zip("vu", matrix.shape, strict=True)
    }
    return lax.fori_loop(0, _WARM_UP, lambda _, old: _power_iteration(matrix, old), start)


def _power_iteration(matrix: Array, old: State) -> State:
    u = _unit(_times(matrix.T, old["v"]))
    v = _unit(_times(matrix, u))
    # A kernel that starts at zero must not wipe the vectors out, or they would stay zero for good.
    return {
        name: jnp.where(v.any(), new, old[name]).astype(old[name].dtype)
        for name, new in (("u", u), ("v", v))
    }


def _times(matrix: Array, vector: Array) -> Array:
    return jnp.dot(matrix, vector, precision="highest")


def _unit(vector: Array) -> Array:
    return vector / jnp.maximum(jnp.linalg.norm(vector), _TINY)


def _require_vectors(params: Params, state: State) -> None:
    if "kernel" not in params:
        raise LayerError(f"needs a kernel in params, but got {describe(params)}. {WRONG_TREE}")
    *inputs, features = params["kernel"].shape
    needed = {"u": (features,), "v": (math.prod(inputs),)}
    if jax.tree.map(jnp.shape, dict(state)) != needed:
        raise LayerError(f"needs state {needed}, but got {describe(state)}. {WRONG_TREE}")
