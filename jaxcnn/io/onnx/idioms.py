"""Runs of steps that ONNX has one operator for, such as `Gelu`, `Softmax` and the means.

Each pattern is traced from JAX's own function, so it follows that function from one version of JAX
to the next. A run that matches none is still translated, step by step.
"""

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxcnn.io.onnx.program import inline, trace
from jaxcnn.io.onnx.values import Step, Value, steps_for


class Activation(NamedTuple):
    """`function` takes `x`, and then a constant for each of `settings`."""

    kind: str
    function: Callable[..., Any]
    #: The name of the attribute that each constant is, or `None` if it is an input.
    settings: tuple[str | None, ...] = ()
    attributes: tuple[tuple[str, Any], ...] = ()


_ACTIVATIONS = (
    Activation("Gelu", functools.partial(jax.nn.gelu, approximate=False)),
    Activation("Gelu", jax.nn.gelu, attributes=(("approximate", "tanh"),)),
    Activation("HardSwish", jax.nn.hard_silu),
    Activation("HardSigmoid", jax.nn.hard_sigmoid, attributes=(("alpha", 1 / 6), ("beta", 0.5))),
    Activation("Softplus", jax.nn.softplus),
    Activation("Elu", jax.nn.elu, ("alpha",)),
    Activation("Elu", jax.nn.elu),
    Activation("LeakyRelu", jax.nn.leaky_relu, ("alpha",)),
    Activation("PRelu", jax.nn.leaky_relu, (None,)),
    Activation("Clip", jnp.clip, (None, None)),
    Activation("Relu", jax.nn.relu),
)
_SOFTMAXES = {"softmax": jax.nn.softmax, "log_softmax": jax.nn.log_softmax}
_COMMUTATIVE = "add", "mul", "max", "min"

#: The program's value for each of a pattern's.
Match = dict[Value, Value]


def join_idioms(outputs: Sequence[Value]) -> None:
    """Give one step to each value that ends an idiom. The last go first, as idioms nest."""
    needed = set(outputs)
    for step in reversed(steps_for(outputs)):
        if needed.isdisjoint(step.outputs):
            continue
        y = step.outputs[0]
        if y.dtype == jnp.float32:
            step = _activation(y, step) or _softmax(y, step) or _mean(y, step) or step
        needed.update(step.inputs)


def _activation(y: Value, last: Step) -> Step | None:
    for kind, function, settings, fixed in _ACTIVATIONS:
        end, arguments = _pattern(function, len(settings))
        for match in _matches(end, y, {}):
            x, *constants = (match[argument] for argument in arguments)
            known = [value.constant if kind == "PRelu" else value.number for value in constants]
            if x.shape != y.shape or any(value is None for value in known):
                continue
            given = list(zip(settings, constants, strict=True))
            attributes = dict(fixed) | {name: value.number for name, value in given if name}
            inputs = [x, *(value for name, value in given if name is None)]
            params = {"kind": kind, "attributes": attributes}
            return Step("activation", inputs, params, [y], last.scope)
    return None


def _softmax(y: Value, last: Step) -> Step | None:
    for name, function in _SOFTMAXES.items():
        end, (argument,) = _pattern(function, 0)
        for match in _matches(end, y, {}):
            inner = [value.step for part, value in match.items() if part.step and value.step]
            axes = {_reduced_axes(step) for step in inner} - {None}
            if len(axes) == 1 and len(axis := axes.pop() or ()) == 1:
                return Step(name, [match[argument]], {"axis": axis[0]}, [y], last.scope)
    return None


def _reduced_axes(step: Step) -> tuple[int, ...] | None:
    """The axes that a reduction takes away, or that a broadcast puts back."""
    if step.name == "broadcast_in_dim":
        kept = step.params["broadcast_dimensions"]
        return tuple(axis for axis in range(step.outputs[0].ndim) if axis not in kept)
    return tuple(step.params["axes"]) if "axes" in step.params else None


def _mean(y: Value, last: Step) -> Step | None:
    if last.name != "div" or last.inputs[0].shape != y.shape:
        return None
    total, divisor = last.inputs[0], _count(last.inputs[1])
    if window := total.made_by("reduce_window_sum"):
        if divisor != math.prod(window.params["window_dimensions"]):
            return None
        return Step("reduce_window_mean", window.inputs, window.params, [y], last.scope)
    broadcast = total.made_by("broadcast_in_dim")
    total = broadcast.inputs[0] if broadcast else total
    summed = total.made_by("reduce_sum")
    if not summed or divisor != math.prod(summed.inputs[0].shape[a] for a in summed.params["axes"]):
        return None
    mean = Value.like(total) if broadcast else y
    step = Step("reduce_mean", summed.inputs, summed.params, [mean], last.scope)
    if not broadcast:
        return step
    # The caller looks one step back, and must still find what the mean reads.
    Step(broadcast.name, [mean], broadcast.params, [y], last.scope)
    return step


def _count(value: Value) -> Any:
    """The number or the free size that `value` holds."""
    if value.step and value.step.name in ("convert_element_type", "broadcast_in_dim"):
        is_exact = value.dtype in (jnp.int32, jnp.int64, jnp.float32)
        return _count(value.step.inputs[0]) if is_exact else None
    if size := value.made_by("dim_as_value"):
        return size.params["dim"]
    number = value.number
    return int(number) if number is not None and float(number).is_integer() else None


@functools.cache
def _pattern(function: Callable[..., Any], settings: int) -> tuple[Value, list[Value]]:
    dtype = np.dtype(np.float32)
    arguments = [Value((2, 3), dtype), *(Value((), dtype) for _ in range(settings))]
    return inline(trace(function, arguments), arguments)[0], arguments


def _matches(pattern: Value, value: Value, match: Match) -> Iterator[Match]:
    """Each way to extend `match` so that `value` is computed as `pattern` is."""
    if pattern in match:
        if match[pattern] is value:
            yield match
    elif pattern.dtype != value.dtype:
        return
    elif pattern.constant is not None:
        if value.number == pattern.constant.flat[0]:
            yield match
    elif pattern.step is None:
        yield match | {pattern: value}
    elif (step := value.made_by(pattern.step.name)) and _is_alike(step, pattern.step):
        orders = [step.inputs, step.inputs[::-1]] if step.name in _COMMUTATIVE else [step.inputs]
        for inputs in orders:
            yield from _all_match(pattern.step.inputs, inputs, match | {pattern: value})


def _is_alike(step: Step, other: Step) -> bool:
    powers = step.params.get("y"), other.params.get("y")
    return len(step.inputs) == len(other.inputs) and powers[0] == powers[1]


def _all_match(patterns: list[Value], values: list[Value], match: Match) -> Iterator[Match]:
    if not patterns:
        yield match
        return
    for extended in _matches(patterns[0], values[0], match):
        yield from _all_match(patterns[1:], values[1:], extended)
