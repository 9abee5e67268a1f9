"""Digests that tell, without tracing, that two layers compute the same thing."""

import hashlib
import inspect
import sys
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from jaxcnn.core.mode import is_key
from jaxcnn.core.printing import public_name


def fingerprint(*parts: Any, inner: Mapping[str, str | None] | None = None) -> str | None:
    """A digest of `parts`, or `None` if what any of them means could change later.

    `inner` has, by name, the digests of any layers or arrays that belong to it too.
    """
    texts, inner = [_text(part) for part in parts], inner or {}
    if None in texts or None in inner.values():
        return None
    return hashlib.sha256(repr((texts, inner)).encode()).hexdigest()


def array_digest(array: Any) -> str | None:
    """A digest of what `array` holds now, or `None` if that cannot be read."""
    if isinstance(array, jax.core.Tracer) or is_key(array):
        return None
    values = hashlib.sha256(np.asarray(array).tobytes()).hexdigest()
    return f"{jax.typeof(array)!r} {array.dtype} {values}"


def _text(value: Any) -> str | None:
    # Exact types, as a subclass may hold more than it prints.
    if value is None or type(value) in (bool, int, float, str) or isinstance(value, np.dtype):
        return repr(value)
    if isinstance(value, np.number | np.bool_ | jax.Array):
        return array_digest(value)
    if inspect.isclass(value) and issubclass(value, np.number | np.bool_):
        return repr(np.dtype(value))
    if type(value) is tuple:
        return fingerprint(*value)
    return public_name(value) or _name_in_package(value)


def _name_in_package(value: Any) -> str | None:
    """The name of a function or class at the top of one of our modules, which holds no values."""
    if not (inspect.isfunction(value) or inspect.isclass(value)):
        return None
    module, name = str(value.__module__), value.__name__
    is_ours = module.startswith("jaxcnn.") and getattr(sys.modules[module], name, None) is value
    return f"{module}.{name}" if is_ours else None
