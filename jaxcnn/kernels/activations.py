"""Each activation in two forms: for arrays, and as formulas for a kernel's vectors."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxcnn.kernels.compiler import Vector, vector, where


class Activation(NamedTuple):
    """Every function also takes the activation's parameter, which most of them do not have."""

    plain: Callable[[Array, Any], Array]
    forward: Callable[[Vector, Any], Vector]
    #: `backward(gradient, x, parameter)` is the gradient of `x`.
    backward: Callable[[Vector, Vector, Any], Vector]


_LOG_2 = math.log(2)
# Its few bits make the product with an exponent exact.
_LOG_2_HEAD = 355 / 512
# Adding this leaves a float's whole part, plus float32's exponent bias, in its lowest bits.
_TO_EXPONENT = 1.5 * 2**23 + 127
# For erfc to within 1.5e-7: Abramowitz and Stegun, formula 7.1.26.
_ERFC_SCALE = 0.3275911
_ERFC_TERMS = (0.254829592, -0.284496736, 1.421413741, -1.453152027, 1.061405429)
_GELU_LINEAR = 2 * math.sqrt(2 / math.pi)
_GELU_CUBIC = 0.044715 * _GELU_LINEAR


def _polynomial(x: Vector, coefficients: tuple[float, ...]) -> Vector:
    result = vector(coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        result = result * x + coefficient
    return result


def _exp_parts(x: Vector) -> tuple[Vector, Vector]:
    """`power` and `rest` with `exp(x) = power * (1 + rest)`, for `x` up to 88."""
    x = x.at_least(-127 * _LOG_2)  # There the power is zero.
    shifted = x * (1 / _LOG_2) + _TO_EXPONENT
    exponent = shifted - _TO_EXPONENT
    small = x - exponent * _LOG_2_HEAD - exponent * (_LOG_2 - _LOG_2_HEAD)
    series = tuple(1 / math.factorial(n) for n in range(1, 7))
    return (shifted.bits() << 23).as_floats(), small * _polynomial(small, series)


def _exp(x: Vector) -> Vector:
    power, rest = _exp_parts(x)
    return power * rest + power


def _expm1(x: Vector) -> Vector:
    power, rest = _exp_parts(x)
    return power * rest + (power - 1)


def _sigmoid(x: Vector) -> Vector:
    return 1 / (1 + _exp((-x).at_most(88)))


def _tanh(x: Vector) -> Vector:
    grown = _expm1((2 * x).at_most(40))
    return grown / (grown + 2)


def _normal(x: Vector) -> tuple[Vector, Vector]:
    """The normal distribution function, and its density."""
    bell = _exp(x * x * -0.5)
    t = 1 / (1 + abs(x) * (_ERFC_SCALE / math.sqrt(2)))
    tail = _polynomial(t, tuple(term / 2 for term in _ERFC_TERMS)) * t * bell
    return where(x < 0, tail, 1 - tail), bell * (1 / math.sqrt(2 * math.pi))


def _hard_sigmoid(x: Vector) -> Vector:
    return (x + 3).at_least(0).at_most(6) * (1 / 6)


def _hard_sigmoid_backward(g: Vector, x: Vector, _: None) -> Vector:
    return where(abs(x) < 3, g * (1 / 6), 0)


def _gated_backward(g: Vector, x: Vector, gate: Vector, inner_slope: Vector | float) -> Vector:
    """For `x * gate`, where the gate is a sigmoid of something with `inner_slope`."""
    return g * (gate + gate * (1 - gate) * x * inner_slope)


def _tanh_gate(x: Vector) -> Vector:
    return _sigmoid(x * (x * x * _GELU_CUBIC + _GELU_LINEAR))


def _gelu_backward(g: Vector, x: Vector, _: None) -> Vector:
    below, density = _normal(x)
    return g * (below + x * density)


def _sigmoid_backward(g: Vector, x: Vector, _: None) -> Vector:
    y = _sigmoid(x)
    return g * y * (1 - y)


def _tanh_backward(g: Vector, x: Vector, _: None) -> Vector:
    y = _tanh(x)
    return g * (1 - y * y)


_LEAKY = Activation(
    jax.nn.leaky_relu,
    lambda x, slope: where(x < 0, x * slope, x),
    lambda g, x, slope: where(x < 0, g * slope, g),
)

ACTIVATIONS = {
    "relu": Activation(
        lambda x, _: jax.nn.relu(x),
        lambda x, _: x.at_least(0),
        lambda g, x, _: where(x > 0, g, 0),
    ),
    "relu6": Activation(
        lambda x, _: jax.nn.relu6(x),
        lambda x, _: x.at_least(0).at_most(6),
        lambda g, x, _: where((x > 0) & (x < 6), g, 0),
    ),
    "leaky_relu": _LEAKY,
    "prelu": _LEAKY,
    "threshold_relu": Activation(
        lambda x, threshold: jnp.where(x < threshold, 0, x),
        lambda x, threshold: where(x < threshold, 0, x),
        lambda g, x, threshold: where(x < threshold, 0, g),
    ),
    "elu": Activation(
        jax.nn.elu,
        lambda x, alpha: where(x > 0, x, alpha * _expm1(x)),
        lambda g, x, alpha: where(x > 0, g, g * alpha * _exp(x)),
    ),
    "gelu": Activation(
        lambda x, _: jax.nn.gelu(x, approximate=False),
        lambda x, _: x * _normal(x)[0],
        _gelu_backward,
    ),
    "gelu_tanh": Activation(
        lambda x, _: jax.nn.gelu(x),
        lambda x, _: x * _tanh_gate(x),
        lambda g, x, _: _gated_backward(
            g, x, _tanh_gate(x), x * x * (3 * _GELU_CUBIC) + _GELU_LINEAR
        ),
    ),
    "silu": Activation(
        lambda x, _: jax.nn.silu(x),
        lambda x, _: x * _sigmoid(x),
        lambda g, x, _: _gated_backward(g, x, _sigmoid(x), 1),
    ),
    "hard_silu": Activation(
        lambda x, _: jax.nn.hard_silu(x),
        lambda x, _: x * _hard_sigmoid(x),
        lambda g, x, _: g * _hard_sigmoid(x) + _hard_sigmoid_backward(g * x, x, None),
    ),
    "sigmoid": Activation(
        lambda x, _: jax.nn.sigmoid(x), lambda x, _: _sigmoid(x), _sigmoid_backward
    ),
    "hard_sigmoid": Activation(
        lambda x, _: jax.nn.hard_sigmoid(x), lambda x, _: _hard_sigmoid(x), _hard_sigmoid_backward
    ),
    "tanh": Activation(lambda x, _: jnp.tanh(x), lambda x, _: _tanh(x), _tanh_backward),
}
