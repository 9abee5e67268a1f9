"""A labelled data set: finding its files, and splitting it."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

Labelled = tuple[np.ndarray, np.ndarray]


@dataclass(frozen=True, repr=False)
class Dataset:
    """`train` and `test` are each `(images, labels)`. A label is an index into `classes`."""

    train: Labelled
    test: Labelled
    classes: tuple[str, ...]

    def __repr__(self) -> str:
        shapes = f"train {self.train[0].shape}, test {self.test[0].shape}"
        return f"Dataset({shapes}, {len(self.classes)} classes)"


def split(data: Labelled, share: float, *, seed: int = 0) -> tuple[Labelled, Labelled]:
    """`(rest, held out)`, where `share` of each class is held out.

    Classes are given as whole numbers or one-hot rows. Other targets are split at random.

    Example:
        >>> train, validation = jc.data.split((np.zeros((10, 4)), np.arange(10) % 2), 0.2)
        >>> validation[1].tolist()
        [0, 1]
    """
    images, labels = map(np.asarray, data)
    if not labels.size or labels.shape[:1] != images.shape[:1]:
        raise ValueError(
            f"Expected one label per image, but got {labels.shape} for {images.shape}."
        )
    held = hold_out(_classes(labels), share, seed)
    return (images[~held], labels[~held]), (images[held], labels[held])


def _classes(targets: np.ndarray) -> np.ndarray:
    rows = targets.reshape(len(targets), -1)
    if rows.dtype.kind != "f" or (rows == rows.round()).all():
        if rows.shape[1] == 1:
            return rows[:, 0]
        if targets.ndim == 2 and (np.count_nonzero(rows, 1) == 1).all():
            return rows.argmax(1)
    return np.zeros(len(rows), int)


def find_file(folder: Path, pattern: str) -> Path:
    """The file that matches `pattern` in `folder` or, as archives unpack, in a folder below."""
    for depth in range(3):
        found = sorted(
            path for path in folder.expanduser().glob("*/" * depth + pattern) if path.is_file()
        )
        if len({path.parent for path in found}) > 1:
            raise ValueError(
                f"{folder} holds several data sets: {found[0]} and {found[-1]}. Name one."
            )
        if found:
            return found[0]
    raise FileNotFoundError(f"There is no file like {pattern} in {folder}.")


def hold_out(labels: np.ndarray, share: float, seed: int) -> np.ndarray:
    """A mask over `share` of each class. A class of two or more is on both sides."""
    if not (isinstance(share, float) and 0 < share < 1):
        raise ValueError(f"share must be a number between 0 and 1, but got {share!r}.")
    rng, held = np.random.default_rng(seed), np.zeros(len(labels), bool)
    for label in np.unique(labels):
        members = rng.permutation(np.flatnonzero(labels == label))
        held[members[: min(max(1, round(share * len(members))), len(members) - 1)]] = True
    if not held.any():
        raise ValueError("Nothing can be held out, since no class has two samples.")
    return held
