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
        name = getattr(value, "__name__", type(value).__name__)
        maker = getattr(jax.nn.initializers, getattr(value, "__qualname__", "").split(".")[0], None)
        if name == "init" and maker:
            # JAX's initialisers are closures over their makers' arguments.
            held = inspect.getclosurevars(value).nonlocals
            known = [n for n in inspect.signature(maker).parameters if held.get(n) is not None]
            named = [f"{n}={format_value(held[n])}" for n in known]
            return f"jax.nn.initializers.{maker.__name__}({', '.join(named)})"
        homes = (
            ("jax.nn", jax.nn),
            ("jax.nn.initializers", jax.nn.initializers),
            ("jax.numpy", jax.numpy),
        )
        return next((f"{at}.{name}" for at, home in homes if vars(home).get(name) is value), name)
    return repr(value)
