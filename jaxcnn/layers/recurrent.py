"""Recurrent layers over `(batch, time, features)`, with PyTorch's equations and gate order."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array

from jaxcnn.core import ops
from jaxcnn.core.contract import require_only
from jaxcnn.core.errors import LayerError
from jaxcnn.core.layer import Layer, Params, State, factory
from jaxcnn.core.mode import Mode
from jaxcnn.core.settings import require_int
from jaxcnn.core.shapes import PyTree, describe
from jaxcnn.kernels import cells, paired
from jaxcnn.kernels.dtypes import widen
from jaxcnn.kernels.recurrence import Recurrence
from jaxcnn.layers.base import (
    Initializer,
    Weight,
    Weights,
    bias_weight,
    draw,
    lecun_uniform,
    require_float,
    require_match,
    sketches,
    zeros,
)
from jaxcnn.layers.sharding import keep_batch_sharding

#: The activations of an `rnn` that the kernels have.
_KNOWN_ACTIVATIONS = (jnp.tanh, "tanh"), (jax.nn.relu, "relu")


@factory
def rnn(
    features: int,
    *,
    activation: Callable[[Array], Array] = jnp.tanh,
    last: bool = False,
    reverse: bool = False,
    carry: bool = False,
    use_bias: bool = True,
    kernel_init: Initializer = lecun_uniform,
    bias_init: Initializer = zeros,
) -> Layer:
    """`h = activation(x @ kernel + h @ recurrent_kernel + bias)` at each step.

    It gives every step's `h`, or with `last` the final one. With `reverse` it reads from the end.
    With `carry` it maps `(x, h)` to `(y, h)`, so a sequence can be run in pieces; `None` for `h`
    means zeros.

    Example:
        >>> init, apply = jc.rnn(4, carry=True)
        >>> x = jnp.ones((2, 5, 3))
        >>> (y, h), _ = apply(*init(jax.random.key(0), (x, None)), (x, None), jc.eval_mode())
        >>> y.shape, h.shape
        ((2, 5, 4), (2, 4))
    """
    known = (name for function, name in _KNOWN_ACTIVATIONS if function is activation)
    cell = cells.Simple(next(known, activation))
    weights = _weights(features, 1, use_bias, kernel_init, bias_init)
    return _recurrent(ops.Recurrent("rnn", reverse), cell, weights, last, carry)


@factory
def lstm(
    features: int,
    *,
    last: bool = False,
    reverse: bool = False,
    carry: bool = False,
    use_bias: bool = True,
    kernel_init: Initializer = lecun_uniform,
    bias_init: Initializer = zeros,
) -> Layer:
    """Long short-term memory. The settings are `rnn`'s, and the carry is `(h, c)`.

    Params: `kernel`, `recurrent_kernel` and `bias`, for the input, forget, cell and output gates.
    """
    weights = _weights(features, 4, use_bias, kernel_init, bias_init)
    return _recurrent(ops.Recurrent("lstm", reverse), cells.LongShortTerm(), weights, last, carry)


@factory
def gru(
    features: int,
    *,
    last: bool = False,
    reverse: bool = False,
    carry: bool = False,
    use_bias: bool = True,
    kernel_init: Initializer = lecun_uniform,
    bias_init: Initializer = zeros,
) -> Layer:
    """A gated recurrent unit. The settings are `rnn`'s.

    Params: `kernel`, `recurrent_kernel`, `bias` and `recurrent_bias`, for the reset, update and
    candidate gates.
    """
    common = _weights(features, 3, use_bias, kernel_init, bias_init)
    second = {"recurrent_bias": Weight((3 * features,), bias_init)} if use_bias else {}
    op = ops.Recurrent("gru", reverse)
    return _recurrent(op, cells.Gated(), lambda shape: common(shape) | second, last, carry)


def _weights(
    features: int, gates: int, use_bias: bool, kernel_init: Initializer, bias_init: Initializer
) -> Weights:
    width = gates * require_int("features", features)
    return lambda shape: {
        "kernel": Weight((shape[-1], width), kernel_init),
        "recurrent_kernel": Weight((features, width), kernel_init),
        **bias_weight(width, use_bias, bias_init),
    }


def _recurrent(
    op: ops.Recurrent, cell: cells.Cell, weights: Weights, last: bool, carries: bool
) -> Layer:
    """A layer that scans `cell`."""
    parts = len(cell.carried)

    def unpack(inputs: PyTree) -> tuple[Array, PyTree]:
        if carries and not (isinstance(inputs, tuple | list) and len(inputs) == 2):
            raise LayerError(
                f"needs (x, carry), where carry may be None, but got {describe(inputs)}."
            )
        x, carry = inputs if carries else (inputs, None)
        if len(require_float(x).shape) != 3:
            raise LayerError(f"needs input (batch, time, features), but got {x.shape}.")
        return x, carry

    def apply(params: Params, state: State, inputs: PyTree, mode: Mode) -> tuple[PyTree, State]:
        x, given = unpack(inputs)
        require_match("params", params, weights, x.shape)
        require_only("state", state, ())
        x = jnp.asarray(x)
        features = len(params["recurrent_kernel"])
        blank = jnp.zeros_like(widen(x), shape=(x.shape[0], features))
        start = _start(given, parts, blank)
        operands = {"x": x, **{name: jnp.asarray(w, blank.dtype) for name, w in params.items()}}
        operands |= zip(cell.carried, start, strict=True)
        recurrence = Recurrence(cell, features, op.reverse)
        if isinstance(cell, cells.Simple) and callable(cell.activation):
            found = recurrence.plain(operands)
        else:
            found = paired.call(recurrence, operands)
        hidden = found["y"][:, 0 if op.reverse else -1]
        end = (hidden, found["y_memory"]) if parts > 1 else hidden
        y = (hidden if last else found["y"]).astype(x.dtype)
        return ((y, end) if carries else y), {}

    def init(key: Array, inputs: PyTree) -> tuple[Params, State]:
        return draw(key, weights, unpack(inputs)[0].shape), {}

    return Layer(init, keep_batch_sharding(apply), op=op, weight_shapes=sketches(params=weights))


def _start(given: PyTree, parts: int, blank: Array) -> tuple[Array, ...]:
    """The first carry. It stays in float32, so that a long sequence does not gather rounding."""
    if given is None:
        return (blank,) * parts
    arrays = jax.tree.leaves(given)
    if [array.shape for array in arrays] != [blank.shape] * parts:
        needed = (blank.shape,) * parts if parts > 1 else blank.shape
        raise LayerError(f"needs a carry of {needed}, or None, but got {describe(given)}.")
    return tuple(jnp.asarray(array, blank.dtype) for array in arrays)
