"""Writing a file so that a crash or a full disk leaves the old one whole."""

import os
import secrets
import stat
from pathlib import Path

from jaxcnn.io.paths import PathLike, local_path

_PARTIAL_NAME = ".jaxcnn-{}.partial"
_RANDOM_BYTES = 8


def write_atomically(path: PathLike, content: bytes) -> None:
    """Replace the file at `path`, or the one that it links to, and keep its permissions.

    Missing folders are made.
    """
    target = local_path(path).resolve()
    if target.exists() and not (target.is_file() or target.is_dir()):
        raise ValueError(f"Could not write {path}: it is a device or a pipe, not a file.")
    target.parent.mkdir(parents=True, exist_ok=True)
    partial = target.with_name(_PARTIAL_NAME.format(secrets.token_hex(_RANDOM_BYTES)))
    try:
        _write_like(target, partial, content)
        partial.replace(target)
    except OSError as error:
        message = f"Could not write {path}: {error.strerror}. Any earlier version is unchanged."
        raise OSError(error.errno, message) from error
    finally:
        partial.unlink(missing_ok=True)


def remove_partial_files(folder: Path) -> None:
    """Delete what killed writes left in `folder`. No other write may be under way there."""
    for partial in folder.glob(_PARTIAL_NAME.format("[0-9a-f]" * 2 * _RANDOM_BYTES)):
        partial.unlink(missing_ok=True)


def _write_like(target: Path, partial: Path, content: bytes) -> None:
    """Write `partial`, which is at no moment open to more people than `target` is."""
    replaces = target.exists()
    mode = stat.S_IMODE(target.stat().st_mode) if replaces else 0o666
    with open(partial, "xb", opener=lambda name, flags: os.open(name, flags, mode)) as file:
        file.write(content)
        file.flush()
        os.fsync(file.fileno())
    if replaces:
        partial.chmod(mode)  # The umask may have taken some of it away.
