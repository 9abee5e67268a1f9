"""Finding every file that cannot be used, so that one error names them all."""

import os
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

_MOST_NAMED = 100
_FILES_A_TASK = 32


class BadFilesError(ValueError):
    """Some files are missing, unpaired or unreadable. `.files` has the reason for each."""

    files: dict[Path, str]


def find_unreadable(files: Sequence[Path], check: Callable[[int], object]) -> dict[Path, str]:
    """The message of each file for whose position `check` raises."""

    def check_some(start: int) -> dict[Path, str]:
        faults = {}
        for row in range(start, min(start + _FILES_A_TASK, len(files))):
            try:
                check(row)
            except ValueError as error:
                faults[files[row]] = str(error)
        return faults

    with ThreadPoolExecutor(count_cores()) as pool:
        found = pool.map(check_some, range(0, len(files), _FILES_A_TASK))
        return {file: reason for faults in found for file, reason in faults.items()}


def refuse(faults: Mapping[Path, str]) -> None:
    """Raise a `BadFilesError` if there are any `faults`."""
    if not faults:
        return
    lines = list(faults.values())[:_MOST_NAMED]
    if len(faults) > _MOST_NAMED:
        lines.append(f"This error's .files has the other {len(faults) - _MOST_NAMED:,} too.")
    error = BadFilesError("\n  ".join([f"{len(faults):,} of the files cannot be used:", *lines]))
    error.files = dict(faults)
    raise error


def count_cores() -> int:
    """The cores that this process may use, which on a cluster are fewer than the machine's."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
