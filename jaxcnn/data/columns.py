"""Lists, arrays and data frames' columns, all read by position and never by index."""

import os
from collections.abc import Iterable, Mapping, Set
from typing import Any

import numpy as np

from jaxcnn.data.classes import composed

_MOST_SHOWN = 20


def as_list(name: str, column: Any, length: int | None = None) -> list[Any]:
    """The values of `column`. Those of a table are its rows, as lists."""
    not_a_column = str | bytes | os.PathLike | Mapping | Set
    is_scalar = not isinstance(column, Iterable) or getattr(column, "ndim", 1) == 0
    if isinstance(column, not_a_column) or is_scalar:
        raise ValueError(
            f"{name} must be a sequence with an entry for each sample, such as a list or a data "
            f"frame's column, but got {column!r:.100}."
        )
    values = np.asanyarray(column).tolist() if hasattr(column, "__array__") else list(column)
    if length is not None and len(values) != length:
        raise ValueError(f"{name} has {len(values)} entries, but there are {length} samples.")
    return values


def as_codes(name: str, column: Any, length: int) -> np.ndarray:
    """A number from 0 for each distinct value of `column`, or row of a table, in sorted order."""
    values = as_list(name, column, length)
    if gaps := [row for row, value in enumerate(values) if is_missing(value)]:
        raise ValueError(f"{name} has no value at the positions {some(gaps)}. Fill them in.")
    if all(map(is_number, values)):
        return np.unique(values, return_inverse=True)[1]
    return np.unique([as_name(value) for value in values], return_inverse=True)[1]


def as_name(value: Any) -> str:
    """`value` as text, alike for `3` and `3.0`, and with or without spaces around it."""
    if is_row(value):
        return repr([as_name(entry) for entry in value])
    if isinstance(value, float | np.floating) and float(value).is_integer():
        value = int(value)
    return composed(str(value)).strip()


def is_missing(value: Any) -> bool:
    """Whether `value` is `None`, NaN, pandas' NA or blank, or is a row that holds one."""
    if isinstance(value, str):
        return not value.strip()
    if is_row(value):
        return any(map(is_missing, value))
    equals_itself = value == value
    return value is None or not isinstance(equals_itself, bool | np.bool_) or not equals_itself


def is_number(value: Any) -> bool:
    return isinstance(value, int | float | np.number | np.bool_)


def is_row(value: Any) -> bool:
    return isinstance(value, list | tuple | set | frozenset | np.ndarray)


def some(values: list[Any]) -> str:
    """The first of `values`, for a message."""
    shown, others = ", ".join(map(str, values[:_MOST_SHOWN])), len(values) - _MOST_SHOWN
    return f"{shown} and {others:,} more" if others > 0 else shown
