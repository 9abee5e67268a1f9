"""Pictures and their targets from two columns of a table."""

import os
from collections.abc import Iterable
from typing import Any

from jaxcnn.data.collection import ImageFolder, collect
from jaxcnn.data.columns import as_list, is_missing, some
from jaxcnn.data.depth import Range
from jaxcnn.data.images import Size, image_reader
from jaxcnn.data.listing import existing_folder
from jaxcnn.data.targets import encode_targets
from jaxcnn.io.paths import PathLike, local_path


def image_files(
    paths: Iterable[PathLike],
    targets: Any,
    size: Size,
    *,
    root: PathLike | None = None,
    classes: Iterable[str | int] | None = None,
    grey: bool = False,
    crop: bool = True,
    value_range: Range | None = None,
    page: int | None = None,
    check: bool = True,
) -> ImageFolder:
    """The pictures at `paths`, in that order, each with the target at the same position.

    Both are any sequences, such as a data frame's columns. Relative paths start at `root`. The
    other options are `image_folder`'s.

    Targets are one of:

    - Class names, numbered in the order of `classes`, of a categorical's categories, or sorted.
    - Numbers, which keep their values: class numbers, or targets for regression.
    - Rows of numbers, such as a frame with a 0 or 1 for each label; or lists of class names, which
      become such rows.
    - `None`, for `predict`.
    """
    read = image_reader(size, grey=grey, crop=crop, value_range=value_range, page=page)
    names = as_list("paths", paths)
    if not names:
        raise ValueError("There are no paths.")
    if wrong := [row for row, name in enumerate(names) if not _is_path(name)]:
        raise ValueError(
            f"paths must be file names, but has none at the positions {some(wrong)}. The first of "
            f"those is {names[wrong[0]]!r:.100}."
        )
    files = list(map(local_path, names))
    if root is not None:
        folder = existing_folder(root)
        files = [folder / file for file in files]
    return collect(files, *encode_targets(targets, files, classes), read, check)


def _is_path(value: Any) -> bool:
    return isinstance(value, str | os.PathLike) and not is_missing(value)
