"""Picture files with their targets, which are decoded on demand."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from jaxcnn.core.settings import require_flag, require_int
from jaxcnn.data.bad_files import count_cores, find_unreadable, refuse
from jaxcnn.data.classes import named_labels
from jaxcnn.data.images import ImageReader
from jaxcnn.data.masks import MaskReader
from jaxcnn.data.partition import hold_out
from jaxcnn.data.stream import Batch, ImageStream, balanced_members

_FILES_AT_ONCE = 64


@dataclass(frozen=True, repr=False, eq=False)
class ImageFolder:
    """The pictures that `image_folder`, `image_files` or `mask_folder` found."""

    files: tuple[Path, ...]
    #: A target for each file, unless the targets are masks or there are none.
    labels: np.ndarray | None
    #: What class numbers, or the columns of multi-label rows, mean. It is empty if nothing says.
    classes: tuple[str, ...]
    #: Gives one file's pixels.
    read: ImageReader
    #: Each file's position before any split: its row in the data frame.
    rows: np.ndarray
    masks: tuple[Path, ...] = ()
    read_mask: MaskReader | None = None

    def __len__(self) -> int:
        return len(self.files)

    def __repr__(self) -> str:
        parts = [f"{len(self)} images"]
        if self.labels is None:
            parts.append("masks" if self.masks else "no labels")
        if self.classes:
            parts.append(f"{len(self.classes)} classes")
        return f"ImageFolder({', '.join(parts)})"

    def arrays(self, *, workers: int | None = None) -> Batch:
        """All the `(images, targets)`, decoded in `workers` threads; by default one a core."""
        images, targets = self.blank(np.arange(len(self)))
        stream = self.stream(_FILES_AT_ONCE, shuffle=False, workers=workers)
        for start, batch in zip(range(0, len(self), _FILES_AT_ONCE), stream, strict=True):
            images[start : start + _FILES_AT_ONCE] = batch[0]
            if self.masks:
                targets[start : start + _FILES_AT_ONCE] = batch[1]
        if targets is None or not self.classes:
            return images, targets
        return images, named_labels(targets, self.classes)

    def stream(
        self,
        batch_size: int,
        balanced: bool = False,
        *,
        shuffle: bool = True,
        seed: int = 0,
        workers: int | None = None,
    ) -> ImageStream:
        """Batches for sets larger than memory, decoded ahead in threads. The last may be short.

        With `balanced`, a pass has as many samples as without, and draws each class equally often.
        """
        require_int("seed", seed, least=0)
        threads = count_cores() if workers is None else workers
        for name, value in (("batch_size", batch_size), ("workers", threads)):
            if not isinstance(value, int | np.integer) or value < 1:
                raise ValueError(f"{name} must be a positive integer, but got {value!r}.")
        require_flag("balanced", balanced)
        if balanced and not shuffle:
            raise ValueError("A balanced stream draws at random, so it needs shuffle=True.")
        members = balanced_members(self.labels) if balanced else None
        return ImageStream(self, batch_size, seed if shuffle else None, threads, members)

    def split(
        self, share: float, seed: int = 0, *, groups: Any = None, stratify: Any = True
    ) -> tuple["ImageFolder", "ImageFolder"]:
        """`(rest, held out)`, as `jc.data.split` gives them."""
        held = hold_out(self.labels, len(self), share, seed, groups, stratify)
        return self.subset(~held), self.subset(held)

    def subset(self, rows: Any) -> "ImageFolder":
        """The pictures at the positions `rows`, or where it is true."""
        # NumPy takes an empty list for floats, which cannot index.
        chosen = np.arange(len(self))[np.asarray(rows, None if np.size(rows) else int)]
        if not len(chosen):
            raise ValueError("The subset has no pictures.")
        return replace(
            self,
            files=tuple(self.files[row] for row in chosen),
            labels=None if self.labels is None else self.labels[chosen],
            rows=self.rows[chosen],
            masks=tuple(self.masks[row] for row in chosen) if self.masks else (),
        )

    def blank(self, rows: np.ndarray) -> Batch:
        """A batch with the labels of `rows`, and room for their images and masks."""
        images = np.empty((len(rows), *self.read.shape), np.uint8)
        if self.masks:
            return images, np.empty(images.shape[:-1], np.int32)
        return images, None if self.labels is None else self.labels[rows]

    def decode(self, row: int, batch: Batch, position: int) -> None:
        """Put the image and the mask of `row` at `position` in `batch`."""
        batch[0][position], frame = self.read.with_frame(self.files[row])
        if self.read_mask:
            batch[1][position] = self.read_mask(self.masks[row], frame)


def collect(
    files: Sequence[Path],
    labels: np.ndarray | None,
    classes: tuple[str, ...],
    read: ImageReader,
    check: bool,
    *,
    masks: Sequence[Path] = (),
    read_mask: MaskReader | None = None,
    unpaired: Mapping[Path, str] | None = None,
) -> ImageFolder:
    """An `ImageFolder`, once its files are known to be there and, with `check`, to be readable."""
    frames = {}

    def check_image(row: int) -> None:
        if check or not files[row].is_file():
            frame = read.check(files[row])
            if masks:
                frames[row] = frame

    def check_mask(row: int) -> None:
        if read_mask:
            read_mask(masks[row], frames.get(row))

    faults = {**(unpaired or {}), **find_unreadable(files, check_image)}
    refuse(faults | find_unreadable(masks if check else (), check_mask))
    rows = np.arange(len(files))
    return ImageFolder(tuple(files), labels, classes, read, rows, tuple(masks), read_mask)
