"""Activations."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jaxcnn.core import ops
from jaxcnn.core.layer import Layer, as_layer, factory, is_factory
from jaxcnn.core.printing import format_value
from jaxcnn.core.settings import require_number
from jaxcnn.core.shapes import PyTree
from jaxcnn.layers.base import (
    Weight,
    on_array,
    plain,
    require_float,
    require_rank,
    weighted,
    widened,
)
from jaxcnn.layers.fusion import fusing, pending

#: JAX's functions that are built-in layers too.
_KNOWN_FUNCTIONS: list[tuple[Callable[[Array], Array], ops.Op]] = [
    (jax.nn.relu, ops.Activation("relu")),
    (jax.nn.relu6, ops.Activation("relu6")),
    (jax.nn.leaky_relu, ops.Activation("leaky_relu", 0.01)),
    (jax.nn.elu, ops.Activation("elu", 1.0)),
    (jax.nn.gelu, ops.Activation("gelu_tanh")),
    (jax.nn.silu, ops.Activation("silu")),
    (jax.nn.hard_silu, ops.Activation("hard_silu")),
    (jax.nn.sigmoid, ops.Activation("sigmoid")),
    (jax.lax.logistic, ops.Activation("sigmoid")),
    (jax.nn.hard_sigmoid, ops.Activation("hard_sigmoid")),
    (jnp.tanh, ops.Activation("tanh")),
    (jax.nn.softmax, ops.Softmax()),
    (jax.nn.log_softmax, ops.Softmax(log=True)),
]


@factory
def elementwise(fn: Callable[[Array], Array], *, op: ops.Op | None = None) -> Layer:
    """Apply `fn` to the input. `op`, from `jc.ops`, says what it does, since it may do anything.

    Example:
        >>> jc.elementwise(jnp.abs).apply({}, {}, jnp.array([[-2.0]]), jc.eval_mode())[0].tolist()
        [[2.0]]
    """
    if is_factory(fn):
        as_layer(fn)  # Raises, and says to call it.
    if not callable(fn):
        raise TypeError(f"elementwise needs a function, but got {format_value(fn):.80}.")
    if op is None:
        op = next((known for function, known in _KNOWN_FUNCTIONS if function is fn), None)
    return plain(lambda x, mode: fn(x), op=op)


@factory
def relu() -> Layer:
    """`max(x, 0)`."""

    def rectify(x: Array) -> PyTree:
        is_floats = jnp.issubdtype(x.dtype, jnp.floating)
        return pending(x).activation("relu", None) if is_floats else jax.nn.relu(x)

    return fusing(on_array(rectify, op=ops.Activation("relu")))


@factory
def relu6() -> Layer:
    """`min(max(x, 0), 6)`."""
    return _built_in("relu6")


@factory
def leaky_relu(slope: ArrayLike = 0.01) -> Layer:
    """`x` where it is positive, and else `slope * x`."""
    require_number("slope", slope)
    return _built_in("leaky_relu", slope)


@factory
def prelu(slope: ArrayLike = 0.25) -> Layer:
    """A leaky ReLU that learns each channel's slope, starting from `slope`. Params: `slope`."""
    require_number("slope", slope)

    start = jax.nn.initializers.constant(slope)
    return fusing(
        weighted(
            lambda shape: {"slope": Weight(shape[-1:], start)},
            lambda params, x: pending(x).prelu(params["slope"]),
            op=ops.Activation("prelu"),
        )
    )


@factory
def elu(alpha: ArrayLike = 1.0) -> Layer:
    """`x` where it is positive, and else `alpha * (exp(x) - 1)`."""
    require_number("alpha", alpha)
    return _built_in("elu", alpha)


@factory
def gelu(*, approximate: bool = False) -> Layer:
    """`x` times the normal distribution function of `x`; `approximate` takes the tanh form."""
    if approximate:
        return _built_in("gelu_tanh")
    return _built_in("gelu")


@factory
def silu() -> Layer:
    """`x * sigmoid(x)`, also called swish."""
    return _built_in("silu")


@factory
def hard_silu() -> Layer:
    """`x * hard_sigmoid(x)`, also called hard swish."""
    return _built_in("hard_silu")


@factory
def sigmoid() -> Layer:
    """`1 / (1 + exp(-x))`."""
    return _built_in("sigmoid")


@factory
def hard_sigmoid() -> Layer:
    """`relu6(x + 3) / 6`."""
    return _built_in("hard_sigmoid")


@factory
def tanh() -> Layer:
    """The hyperbolic tangent."""
    return _built_in("tanh")


@factory
def softmax() -> Layer:
    """Probabilities over the last axis. Leave it out of a model that trains on cross-entropy."""
    return _on_floats(ops.Softmax(), jax.nn.softmax)


@factory
def log_softmax() -> Layer:
    """Log-probabilities over the last axis."""
    return _on_floats(ops.Softmax(log=True), jax.nn.log_softmax)


@factory
def threshold_relu(threshold: ArrayLike | None = None) -> Layer:
    """Zero the values below `threshold`, and keep the rest.

    The default is the midpoint of the minimum and maximum of each feature map: each channel of
    each sample, or for input `(batch, features)` each sample.

    Example:
        >>> x = jnp.array([[1.0, 2, 3, 4]])
        >>> jc.threshold_relu().apply({}, {}, x, jc.eval_mode())[0].tolist()
        [[0.0, 0.0, 3.0, 4.0]]
    """
    if threshold is not None:
        require_number("threshold", threshold)
        return _built_in("threshold_relu", threshold)

    def cut(x: Array) -> Array:
        require_rank(x.shape, 2, "(batch, ...)")
        axes = tuple(range(1, x.ndim - 1)) or (1,)
        midpoint = (x.min(axes, keepdims=True) + x.max(axes, keepdims=True)) / 2
        return jnp.where(x < midpoint, 0, x)

    return _on_floats(ops.Global(), cut)


def _built_in(name: str, parameter: ArrayLike | None = None) -> Layer:
    def activate(x: Array) -> PyTree:
        return pending(require_float(x)).activation(name, parameter)

    return fusing(on_array(activate, op=ops.Activation(name, parameter)))


def _on_floats(op: ops.Op, fn: Callable[[Array], Array]) -> Layer:
    """Compute in at least float32, and give the input's dtype whatever the settings' is."""
    return on_array(lambda x: widened(fn, require_float(x)), op=op)
