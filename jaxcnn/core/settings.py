"""Checks on settings. A float may be traced, and is checked only when it is concrete."""

import math
import numbers
from collections.abc import Collection, Iterable, Mapping
from typing import Any

import jax
import numpy as np

from jaxcnn.core.errors import LayerError


class TracedShapeError(LayerError):
    """A traced value was given where a shape depends on it."""


def require_int(name: str, value: Any, least: int = 1) -> int:
    if isinstance(value, jax.core.Tracer):
        raise TracedShapeError(f"{name} decides a shape, so it cannot be a traced value.")
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or int(value) < least:
        raise LayerError(f"{name} must be an integer of at least {least}, but got {value!r}.")
    return int(value)


def require_number(
    name: str, value: Any, low: float = -math.inf, high: float = math.inf, *, above: bool = False
) -> None:
    """Require a finite scalar from `low` to `high`; with `above`, not `low` itself."""
    if isinstance(value, jax.core.Tracer) and value.ndim == 0:
        return
    if _is_real_scalar(value):
        number = float(value)
        if math.isfinite(number) and low <= number <= high and not (above and number == low):
            return
    bounds = []
    if math.isfinite(low):
        bounds.append(f"above {low}" if above else f"at least {low}")
    if math.isfinite(high):
        bounds.append(f"at most {high}")
    needed = f"a finite number {' and '.join(bounds)}".rstrip()
    raise LayerError(f"{name} must be {needed}, but got {value!r}.")


def require_epsilon(value: Any) -> None:
    """A norm's epsilon stands where PyTorch's norms take their number of channels."""
    require_number("epsilon", value, 0, above=True)
    if isinstance(value, numbers.Integral) and int(value) > 1:
        raise LayerError(
            f"got {value} for epsilon. The number of channels is inferred, so leave it out."
        )


def require_flag(name: str, value: Any) -> None:
    if not isinstance(value, bool | np.bool_):
        raise LayerError(f"{name} must be True or False, but got {value!r}.")


def require_choice(name: str, value: Any, choices: Collection[Any]) -> None:
    if not any(type(value) is type(choice) and value == choice for choice in choices):
        raise LayerError(f"{name} must be one of {list(choices)}, but got {value!r}.")


def is_in_order(names: Any) -> bool:
    """Whether `names` lists things in turn. A set has no order, and a dict may give another."""
    return isinstance(names, Iterable) and not isinstance(names, str | set | frozenset | Mapping)


def _is_real_scalar(value: Any) -> bool:
    if isinstance(value, np.ndarray | jax.Array):
        return value.ndim == 0 and value.dtype.kind in "iufV"
    return isinstance(value, numbers.Real) and not isinstance(value, bool)
