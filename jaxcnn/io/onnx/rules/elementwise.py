"""Operations on each number alone. They run in whatever layout their operands have."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxcnn.io.onnx.operators import Expansions, operator
from jaxcnn.io.onnx.rules.nodes import arithmetic_dtype
from jaxcnn.io.onnx.tensors import Order
from jaxcnn.io.onnx.translator import Rule, Translator
from jaxcnn.io.onnx.values import Step, Value

_SAME_NAME = (
    *("abs", "add", "sub", "mul", "div", "neg", "sign", "max", "min", "pow", "sqrt", "exp", "log"),
    *("floor", "ceil", "erf", "sin", "cos", "tan", "sinh", "cosh", "tanh"),
    *("asin", "acos", "atan", "asinh", "acosh", "atanh"),
)
_ARITHMETIC = {name: name.title() for name in _SAME_NAME} | {
    "add_any": "Add",
    "logistic": "Sigmoid",
}
_COMPARISONS = {
    "eq": "Equal",
    "lt": "Less",
    "le": "LessOrEqual",
    "gt": "Greater",
    "ge": "GreaterOrEqual",
}


def _operands(translator: Translator, values: Sequence[Value], order: Order) -> list[str]:
    """The values as tensors that broadcast together. Constants lose their leading 1s."""
    graph, names = translator.graph, []
    sets_rank = any(value.constant is None for value in values)
    for value in values:
        if value.constant is None or not sets_rank:
            names.append(translator.tensors.broadcastable(value, order))
            continue
        array = value.constant.transpose(order) if value.ndim else value.constant
        while array.shape[:1] == (1,):
            array = array[0]
        names.append(graph.constant(array, value.label))
    return names


def _apply(
    translator: Translator,
    step: Step,
    kind: str,
    *,
    inputs: Sequence[Value] | None = None,
    widens: bool = True,
    **attributes: Any,
) -> None:
    graph, tensors, (output,) = translator.graph, translator.tensors, step.outputs
    inputs = inputs or step.inputs
    order = tensors.order(inputs, output.ndim)
    names = _operands(translator, inputs, order)
    dtype = output.dtype
    if widens:
        is_comparison = kind in _COMPARISONS.values()
        wide = arithmetic_dtype(inputs[0].dtype if is_comparison else output.dtype)
        dtype = dtype if is_comparison else wide
        for place in range(kind == "Where", len(inputs)):
            names[place] = graph.cast(names[place], inputs[place].dtype, wide)
    name = graph.cast(graph.add(kind, *names, **attributes), dtype, output.dtype)
    varying = {axis for value in inputs for axis in tensors.layout(value)}
    tensors.put(output, name, [axis if axis in varying else None for axis in order])


def _activation(translator: Translator, step: Step) -> None:
    tensors, x = translator.tensors, step.inputs[0]
    order = tensors.order([x], x.ndim)
    # `PRelu` does not broadcast `x` to its slopes.
    whole = Value.like(x)
    tensors.put(whole, tensors.whole(x, order), order)
    inputs = [whole, *step.inputs[1:]]
    _apply(translator, step, step.params["kind"], inputs=inputs, **step.params["attributes"])


def _logical(translator: Translator, step: Step) -> None:
    prefix = "" if step.outputs[0].dtype == bool else "Bitwise"
    _apply(translator, step, prefix + step.name.title(), widens=bool(prefix))


def _select(translator: Translator, step: Step) -> None:
    which, *cases = step.inputs
    if which.dtype == bool and len(cases) == 2:
        return _apply(translator, step, "Where", inputs=[which, *reversed(cases)])

    def one_by_one(which: Array, first: Array, *others: Array, **_: Any) -> Array:
        for number, case in enumerate(others, start=1):
            first = jnp.where(which == number, case, first)
        return first

    translator.expand(step, one_by_one)


def _convert(translator: Translator, step: Step) -> None:
    graph, (x,), (output,) = translator.graph, step.inputs, step.outputs
    name, layout = translator.tensors[x]
    if x.dtype.kind == "f" and output.dtype.kind in "iu":
        # JAX saturates, where ONNX leaves the result open.
        limits = np.iinfo(output.dtype)
        low, high = np.array([limits.min, limits.max], x.dtype)
        high = high if int(high) == limits.max else np.nextafter(high, low)
        name = graph.add("Clip", name, graph.constant(low), graph.constant(high))
    translator.tensors.put(output, graph.cast(name, x.dtype, output.dtype), layout)


def _round(translator: Translator, step: Step) -> None:
    if step.params["rounding_method"] == lax.RoundingMethod.TO_NEAREST_EVEN:
        return _apply(translator, step, "Round")

    def away_from_zero(x: Array, **_: Any) -> Array:
        whole = jnp.floor(abs(x))
        return jnp.sign(x) * jnp.where(abs(x) - whole >= 0.5, whole + 1, whole)

    translator.expand(step, away_from_zero)


def _integer_pow(x: Array, *, y: int, **_: Any) -> Array:
    if y < 0:
        return 1 / _integer_pow(x, y=-y)
    if y < 2:
        return x if y else jnp.ones_like(x)
    root = _integer_pow(x, y=y // 2)
    return root * root * x if y % 2 else root * root


def _log1p(x: Array, **_: Any) -> Array:
    # The ratio undoes the rounding of `1 + x`.
    near = 1 + x
    return jnp.where((near == 1) | (x == jnp.inf), x, jnp.log(near) * (x / (near - 1)))


def _polynomial(x: Array, *coefficients: Array, result: Any, **_: Any) -> Array:
    total = functools.reduce(lambda total, lower: total * x + lower, reversed(coefficients))
    return jnp.broadcast_to(total, result.shape)


def _atan2(y: Array, x: Array, **_: Any) -> Array:
    angle = jnp.where(x == 0, jnp.sign(y) * (math.pi / 2), jnp.arctan(y / x))
    return angle + jnp.where(x < 0, jnp.where(y < 0, -math.pi, math.pi), 0)


def _shift(direction: str, x: Array, places: Array, **_: Any) -> Array:
    # Runtimes shift only wide, unsigned integers.
    unsigned, wide = (f"uint{8 * size}" for size in (x.itemsize, max(4, x.itemsize)))
    bits, places = (a.astype(unsigned).astype(wide) for a in jnp.broadcast_arrays(x, places))
    shifted = operator("BitShift", bits, places, result=bits, direction=direction)
    return jnp.where(places < 8 * x.itemsize, shifted.astype(x.dtype), 0)


def _shift_keeping_sign(x: Array, places: Array, **_: Any) -> Array:
    return jnp.where(x < 0, ~_shift("RIGHT", ~x, places), _shift("RIGHT", x, places))


RULES: dict[str, Rule] = {
    **{
        name: functools.partial(_apply, kind=kind)
        for name, kind in (_ARITHMETIC | _COMPARISONS).items()
    },
    **dict.fromkeys(("and", "or", "xor", "not"), _logical),
    "rem": functools.partial(_apply, kind="Mod", fmod=1),
    "activation": _activation,
    "select_n": _select,
    "convert_element_type": _convert,
    "round": _round,
}

EXPANSIONS: Expansions = {
    "ne": lambda a, b, **_: ~(a == b),
    "eq_to": lambda a, b, **_: (a == b) | ((a != a) & (b != b)),
    "lt_to": lambda a, b, **_: (a < b) | ((a == a) & (b != b)),
    "le_to": lambda a, b, **_: (a <= b) | (b != b),
    "is_finite": lambda x, **_: abs(x) < jnp.inf,
    "clamp": lambda low, x, high, **_: jnp.minimum(jnp.maximum(x, low), high),
    "square": lambda x, **_: x * x,
    "one_minus_square": lambda x, **_: (1 - x) * (1 + x),
    "integer_pow": _integer_pow,
    "rsqrt": lambda x, **_: 1 / jnp.sqrt(x),
    "cbrt": lambda x, **_: jnp.sign(x) * abs(x) ** (1 / 3),
    "exp2": lambda x, **_: 2.0**x,
    "expm1": lambda x, **_: jnp.tanh(x / 2) * (jnp.exp(x) + 1),
    "log2": lambda x, **_: jnp.log(x) / math.log(2),
    "log1p": _log1p,
    "erfc": lambda x, **_: 1 - lax.erf(x),
    "atan2": _atan2,
    "sinpi": lambda x, **_: jnp.sin(math.pi * (x - 2 * jnp.round(x / 2))),
    "cospi": lambda x, **_: jnp.cos(math.pi * (x - 2 * jnp.round(x / 2))),
    "polynomial": _polynomial,
    "shift_left": functools.partial(_shift, "LEFT"),
    "shift_right_logical": functools.partial(_shift, "RIGHT"),
    "shift_right_arithmetic": _shift_keeping_sign,
}
