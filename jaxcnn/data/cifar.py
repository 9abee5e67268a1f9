"""CIFAR-10 and CIFAR-100 in their binary form. The Python form is a pickle, and is never read."""

import os
from pathlib import Path

import numpy as np

from jaxcnn.data.dataset import Dataset, Labelled, find_file
from jaxcnn.io.paths import local_path

_PIXELS = 3 * 32 * 32
#: The most images that one file may hold.
MOST_IMAGES = 1_000_000


def cifar10(directory: str | os.PathLike[str]) -> Dataset:
    """CIFAR-10, from the unpacked `cifar-10-binary.tar.gz`."""
    folder = local_path(directory)
    classes = _names(folder, "batches.meta.txt", 10)
    parts = [_read(folder, f"data_batch_{n}.bin", 1, 0, 10) for n in range(1, 6)]
    images, labels = (np.concatenate(arrays) for arrays in zip(*parts, strict=True))
    return Dataset((images, labels), _read(folder, "test_batch.bin", 1, 0, 10), classes)


def cifar100(directory: str | os.PathLike[str], *, coarse: bool = False) -> Dataset:
    """CIFAR-100, from the unpacked `cifar-100-binary.tar.gz`; `coarse` gives 20 classes."""
    folder = local_path(directory)
    level, column, count = ("coarse", 0, 20) if coarse else ("fine", 1, 100)
    classes = _names(folder, f"{level}_label_names.txt", count)
    train, test = (_read(folder, f"{part}.bin", 2, column, count) for part in ("train", "test"))
    return Dataset(train, test, classes)


def _find(folder: Path, name: str) -> Path:
    try:
        return find_file(folder, name)
    except FileNotFoundError as error:
        message = f"{error} jaxcnn reads CIFAR's binary version, not the pickled Python one."
        raise FileNotFoundError(message) from None


def _names(folder: Path, name: str, count: int) -> tuple[str, ...]:
    path = _find(folder, name)
    names = tuple(filter(None, map(str.strip, path.read_text("utf-8-sig").splitlines())))
    if len(names) != count:
        raise ValueError(f"{path} must name {count} classes, but names {len(names)}.")
    return names


def _read(folder: Path, name: str, label_bytes: int, column: int, classes: int) -> Labelled:
    path = _find(folder, name)
    size, record = path.stat().st_size, label_bytes + _PIXELS
    if size % record or not 0 < size <= MOST_IMAGES * record:
        raise ValueError(
            f"{path} is cut off or damaged: {size:,} bytes are not 1 to {MOST_IMAGES:,} records "
            f"of {record:,}."
        )
    records = np.fromfile(path, np.uint8).reshape(-1, record)
    labels = records[:, column].astype(np.int32)
    if labels.max() >= classes:
        raise ValueError(f"{path} is damaged: it has label {labels.max()}, of {classes} classes.")
    images = records[:, label_bytes:].reshape(-1, 3, 32, 32).transpose(0, 2, 3, 1)
    return np.ascontiguousarray(images), labels
