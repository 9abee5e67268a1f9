"""A labelled data set, and finding its files."""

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


def find_file(folder: Path, pattern: str) -> Path:
    """The file that matches `pattern` in `folder` or, as archives unpack, in a folder below."""
    for depth in range(3):
        found = sorted(path for path in folder.glob("*/" * depth + pattern) if path.is_file())
        if len({path.parent for path in found}) > 1:
            raise ValueError(
                f"{folder} holds several data sets: {found[0]} and {found[-1]}. Name one."
            )
        if found:
            return found[0]
    raise FileNotFoundError(f"There is no file like {pattern} in {folder}.")
