"""A folder of pictures: with a subfolder for each class, or flat and with no labels."""

import collections
from collections.abc import Iterable
from pathlib import Path

import numpy as np

from jaxcnn.data.classes import are_splits, class_names, composed, shared_classes
from jaxcnn.data.collection import ImageFolder, collect
from jaxcnn.data.depth import Range
from jaxcnn.data.images import Size, image_reader
from jaxcnn.data.listing import entries, existing_folder, is_picture, pictures
from jaxcnn.io.paths import PathLike


def image_folder(
    directory: PathLike,
    size: Size,
    *,
    classes: Iterable[str | int] | None = None,
    grey: bool = False,
    crop: bool = True,
    value_range: Range | None = None,
    page: int | None = None,
    check: bool = True,
) -> ImageFolder:
    """The pictures under `directory`, labelled by the subfolder that holds them, at any depth.

    Classes are numbered in sorted order. If `directory` is one of sibling folders named like
    `train`, `val` and `test`, the classes of them all count, so the numbers agree even where one
    lacks a class. For any other layout, pass `classes=train.classes`. A flat folder gives pictures
    with no labels, for `predict`. Hidden and system files, and files that are not pictures, are
    passed over.

    With `check`, every file is decoded once now, and a `BadFilesError` names those that cannot be.
    The other arguments are `read_image`'s.
    """
    read = image_reader(size, grey=grey, crop=crop, value_range=value_range, page=page)
    root = existing_folder(directory)
    found, loose = _by_class(root), list(filter(is_picture, entries(root)))
    if not found:
        if not loose:
            raise ValueError(f"There are no pictures in {root} or its subfolders.")
        return collect(loose, None, () if classes is None else class_names(classes), read, check)
    if loose:
        raise ValueError(
            f"{loose[0]} has no class. Each picture must be in a subfolder named for its class, "
            f"or none may be. To read some without labels, pass them to jc.data.image_files."
        )
    if are_splits(found):
        raise ValueError(f"{root} holds the splits {list(found)}, not classes. Pass one of them.")

    names = shared_classes(root, found, _classes_in) if classes is None else class_names(classes)
    numbers = {name: number for number, name in enumerate(names)}
    if unknown := [name for name in found if name not in numbers]:
        raise ValueError(f"{root} has the classes {unknown}, which are not among {list(names)}.")
    files = [path for paths in found.values() for path in paths]
    labels = np.repeat([numbers[name] for name in found], [len(p) for p in found.values()])
    return collect(files, labels.astype(np.int32), names, read, check)


def _classes_in(root: Path) -> set[str]:
    return {composed(p.name) for p in entries(root) if p.is_dir() and any(pictures(p))}


def _by_class(root: Path) -> dict[str, list[Path]]:
    found = collections.defaultdict(list)
    for folder in filter(Path.is_dir, entries(root)):
        for picture in pictures(folder):
            found[composed(folder.name)].append(picture)
    return found
