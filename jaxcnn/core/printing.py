"""Layers as the code that would build them."""

import collections
import functools
import inspect
import itertools
import textwrap
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np

_WIDTH = 88
#: From this many digits on, a float is printed in full.
_FLOAT_DIGITS = 16


def format_call(name: str, arguments: list[str]) -> str:
    """`name(arguments)`, on one line if that is short and else with an argument a line."""
    line = f"{name}({', '.join(arguments)})"
    if len(line) <= _WIDTH and "\n" not in line:
        return line
    return f"{name}(\n" + "".join(textwrap.indent(f"{a},\n", "    ") for a in arguments) + ")"


def format_arguments(signature: inspect.Signature, settings: Mapping[str, Any]) -> list[str]:
    """The settings as arguments, less those at their defaults."""
    arguments = []
    for name, parameter in signature.parameters.items():
        value, default = settings[name], parameter.default
        text = format_value(value)
        if default is parameter.empty:
            arguments.append(text)
        elif value is not default and (callable(value) or text != format_value(default)):
            arguments.append(f"{name}={text}")
    return arguments


def format_setting(value: Any) -> str:
    """A value in full, on one line."""
    return value if isinstance(value, str) else " ".join(format_value(value).split())


def format_settings(values: Sequence[Any]) -> list[str]:
    """Labels for the values of one setting: short, but different wherever the values are."""
    # Functions can differ and yet have one name, so they are told apart by identity.
    keys = [(type(v), format_setting(v), id(v) if callable(v) else 0) for v in values]
    distinct = dict(zip(keys, values, strict=True))
    in_full = {format_setting(value) for value in values}
    for digits in itertools.count(4):
        labels = {key: _shortened(value, digits) for key, value in distinct.items()}
        if len(set(labels.values())) >= len(in_full):
            break
    seen: collections.Counter[str] = collections.Counter()
    for key, label in labels.items():
        seen[label] += 1
        if seen[label] > 1:
            labels[key] = f"{label} #{seen[label]}"
    return [labels[key] for key in keys]


def _shortened(value: Any, digits: int) -> str:
    """A float to that many digits, or other text to ten times as many characters."""
    text = format_setting(value)
    if isinstance(value, float | np.floating) and digits < _FLOAT_DIGITS:
        rounded = f"{value:.{digits}g}"
        # 0.999999 is not 1.
        return text if float(rounded).is_integer() and not float(value).is_integer() else rounded
    return text if len(text) <= 10 * digits else f"{text[: 10 * digits]}…"


def format_value(value: Any) -> str:
    if isinstance(value, jax.core.Tracer):
        return "<traced>"
    if isinstance(value, np.ndarray | np.generic | jax.Array):
        return repr(value.tolist())
    if isinstance(value, functools.partial):
        named = [f"{name}={format_value(v)}" for name, v in value.keywords.items()]
        return format_call("partial", [*map(format_value, (value.func, *value.args)), *named])
    if isinstance(value, np.dtype) or (isinstance(value, type) and hasattr(value, "dtype")):
        return repr(np.dtype(value).name)
    if isinstance(value, tuple | list) and any(map(callable, value)):
        return f"({', '.join(map(format_value, value))},)"
    if callable(value):
        return public_name(value) or getattr(value, "__name__", type(value).__name__)
    return repr(value)


def public_name(value: Any) -> str | None:
    """The name of one of JAX's functions or dtypes, such as `jax.nn.relu`."""
    name = getattr(value, "__name__", "")
    for module in (jax.nn, jax.nn.initializers, jax.numpy):
        if vars(module).get(name) is value:
            return f"{module.__name__}.{name}"
    return None
