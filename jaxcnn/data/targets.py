"""A column of targets as an array: class numbers, other numbers, or rows."""

import collections
import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from jaxcnn.data.classes import class_names
from jaxcnn.data.columns import as_list, as_name, is_missing, is_number, is_row, some
from jaxcnn.data.strata import are_label_rows

Classes = tuple[str, ...]

_NUMBER = re.compile(r"[-+]?[.,]?\d[\d.,]*([eE][-+]?\d+)?")


def encode_targets(
    targets: Any, files: Sequence[Path], classes: Iterable[object] | None
) -> tuple[np.ndarray | None, Classes]:
    """The targets of `files` as the model gets them, and the names of their classes, if any."""
    names = None if classes is None else class_names(classes)
    if targets is None:
        return None, names or ()
    values = [_plain(value) for value in as_list("targets", targets, len(files))]
    _require_all(files, [not is_missing(value) for value in values], "have no target")

    categories = getattr(getattr(targets, "dtype", None), "categories", None)
    if categories is not None and names is None:
        # A part of a data frame keeps all the categories, so every part is numbered alike.
        names = tuple(dict.fromkeys(map(as_name, categories)))
    if all(map(is_row, values)):
        labels, names = _from_rows(values, names, getattr(targets, "columns", None))
    elif any(map(is_row, values)):
        raise ValueError("Some targets are rows and others are single values. Give them one form.")
    elif names is None and all(map(is_number, values)):
        labels, names = _from_numbers(values)
    else:
        labels, names = _from_names(values, names)
    is_finite = np.isfinite(labels).reshape(len(files), -1).all(1)
    _require_all(files, is_finite, "have a target that is infinite in float32")
    return labels, names


def _plain(value: Any) -> Any:
    """An array or a tensor among the targets as a list or a number."""
    return value.tolist() if hasattr(value, "tolist") else value


def _from_numbers(values: list[Any]) -> tuple[np.ndarray, Classes]:
    """Numbers keep their values. Those that are all of 0, 1, 2 and so on also name classes."""
    numbers = np.array(values)
    if numbers.dtype.kind not in "biu" or (numbers.astype(np.int32) != numbers).any():
        return _as_float32(numbers), ()
    labels = numbers.astype(np.int32)
    distinct = np.unique(labels)
    are_classes = distinct[0] == 0 and distinct[-1] == len(distinct) - 1
    return labels, class_names(distinct) if are_classes else ()


def _from_names(values: list[Any], names: Classes | None) -> tuple[np.ndarray, Classes]:
    names = _sorted_names(values) if names is None else names
    numbers = {as_name(name): number for number, name in enumerate(names)}
    if not any(name.lstrip("-").isdigit() for name in numbers) and all(map(is_number, values)):
        # The classes are words and the targets are numbers, so the numbers count the classes.
        numbers |= {str(number): number for number in range(len(names))}
        values = [value if as_name(value) in numbers else float(value) for value in values]
    given = [as_name(value) for value in values]
    if unknown := sorted(set(given) - set(numbers)):
        raise ValueError(f"The targets {some(unknown)} are not among {list(names)!s:.500}.")
    return np.array([numbers[name] for name in given], np.int32), names


def _from_rows(rows: list[Any], names: Classes | None, columns: Any) -> tuple[np.ndarray, Classes]:
    entries = [entry for row in rows for entry in row]
    lengths = {len(row) for row in rows}
    is_table = len(lengths) == 1 and not any(isinstance(row, set | frozenset) for row in rows)
    if is_table and entries and all(map(is_number, entries)):
        table = _as_float32(np.array(rows))
        if names is None:
            has_names = columns is not None and are_label_rows(table)
            return table, class_names(columns) if has_names else ()
        if len(names) != table.shape[1]:
            raise ValueError(f"There are {len(names)} classes for rows of {table.shape[1]}.")
        return table, names
    if columns is not None and len(columns) == 1:
        return _from_names(entries, names)
    if columns is not None or not entries or not all(isinstance(e, str) for e in entries):
        raise ValueError(
            "Rows of targets must be numbers, with the same count in each, such as a 0 or 1 for "
            f"each class; or lists of class names. The first is {rows[0]!r:.200}."
        )
    numbers, names = _from_names(entries, names)
    table = np.zeros((len(rows), len(names)), np.float32)
    table[np.repeat(np.arange(len(rows)), [len(row) for row in rows]), numbers] = 1
    return table, names


def _sorted_names(values: list[Any]) -> Classes:
    if others := [value for value in values if not isinstance(value, str)]:
        words = sorted({repr(value) for value in values if isinstance(value, str)})
        raise ValueError(
            f"Targets must be all class names or all numbers, but hold {others[0]!r}"
            f"{' beside ' + some(words) if words else ''}. Convert them, or pass classes=."
        )
    names = sorted(set(map(as_name, values)))
    _refuse_numbers_as_text(names)
    spellings = collections.Counter(name.casefold() for name in names)
    if alike := [name for name in names if spellings[name.casefold()] > 1]:
        raise ValueError(
            f"The classes {some(alike)} differ only in case. Spell each one way, or pass "
            f"classes= if they are different classes."
        )
    return tuple(names)


def _refuse_numbers_as_text(names: list[str]) -> None:
    """One stray cell makes pandas read a whole column of measurements as text."""
    words = [name for name in names if not _NUMBER.fullmatch(name)]
    if 2 * len(words) < len(names) and not all(name.lstrip("-").isdigit() for name in names):
        raise ValueError(
            f"The targets are numbers written as text{', except ' + some(words) if words else ''}. "
            f"Convert them, as with pd.to_numeric, or pass classes= if they are class names."
        )


def _as_float32(numbers: np.ndarray) -> np.ndarray:
    with np.errstate(over="ignore"):
        return numbers.astype(np.float32)


def _require_all(files: Sequence[Path], right: Iterable[bool], fault: str) -> None:
    if wrong := [file for file, is_right in zip(files, right, strict=True) if not is_right]:
        raise ValueError(
            f"{len(wrong):,} of the files {fault}: {some(wrong)}. Fill in or drop their rows; "
            f"NaN, None and blanks count as missing."
        )
