"""Layers as the code that would build them."""

import functools
import inspect
import textwrap
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

_WIDTH = 88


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
    """A value for a table or a label: short, and on one line."""
    if isinstance(value, float):
        return f"{value:.4g}"
    return value if isinstance(value, str) else " ".join(format_value(value).split())[:40]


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
