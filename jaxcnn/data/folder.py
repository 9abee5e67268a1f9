"""A folder of pictures with one subfolder for each class."""

import collections
import os
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from jaxcnn.data.classes import are_splits, class_names, composed, named_labels, shared_classes
from jaxcnn.data.dataset import Labelled
from jaxcnn.data.depth import Range
from jaxcnn.data.images import Size, image_reader
from jaxcnn.data.splitting import hold_out
from jaxcnn.io.paths import local_path

#: Files with these endings are pictures. One that Pillow cannot decode is an error, not a skip.
EXTENSIONS = (
    *(".apng", ".avif", ".bmp", ".dib", ".gif", ".heic", ".heif", ".j2k", ".jfif", ".jp2", ".jpe"),
    *(".jpeg", ".jpg", ".jxl", ".mpo", ".pbm", ".pcx", ".pfm", ".pgm", ".png", ".pnm", ".ppm"),
    *(".qoi", ".tga", ".tif", ".tiff", ".webp"),
)
_SYSTEM_FOLDERS = frozenset(
    ["__macosx", "$recycle.bin", "system volume information", "@eadir", "lost+found", "__pycache__"]
)
_BATCHES_AHEAD = 2


@dataclass(frozen=True, repr=False, eq=False)
class ImageFolder:
    """The pictures that `image_folder` found, in sorted order. They are decoded on demand."""

    files: tuple[Path, ...]
    labels: np.ndarray
    classes: tuple[str, ...]
    #: Gives one file's pixels.
    read: Callable[[Path], np.ndarray]

    def __len__(self) -> int:
        return len(self.files)

    def __repr__(self) -> str:
        return f"ImageFolder({len(self)} images, {len(self.classes)} classes)"

    def arrays(self, *, workers: int | None = None) -> Labelled:
        """All the `(images, labels)`, decoded in `workers` threads; by default one a core."""
        images = np.empty((len(self), *self.read(self.files[0]).shape), np.uint8)
        for index, (batch, _) in enumerate(self.stream(64, shuffle=False, workers=workers)):
            images[64 * index : 64 * (index + 1)] = batch
        return images, named_labels(self.labels, self.classes)

    def stream(
        self, batch_size: int, *, shuffle: bool = True, seed: int = 0, workers: int | None = None
    ) -> "ImageStream":
        """Batches for sets larger than memory, decoded ahead in threads. The last may be short."""
        threads = os.cpu_count() or 1 if workers is None else workers
        for name, value in (("batch_size", batch_size), ("workers", threads)):
            if not isinstance(value, int | np.integer) or value < 1:
                raise ValueError(f"{name} must be a positive integer, but got {value!r}.")
        return ImageStream(self, batch_size, seed if shuffle else None, threads)

    def split(self, share: float, *, seed: int = 0) -> tuple["ImageFolder", "ImageFolder"]:
        """`(rest, held out)`, where `share` of the pictures, and of each class, is held out."""
        held = hold_out(self.labels, share, seed)
        return self._only(~held), self._only(held)

    def _only(self, mask: np.ndarray) -> "ImageFolder":
        files = tuple(self.files[index] for index in np.flatnonzero(mask))
        return replace(self, files=files, labels=self.labels[mask])


@dataclass(repr=False, eq=False)
class ImageStream:
    """Batches of an `ImageFolder`. Each pass has its own order, decided by the seed and `epoch`."""

    folder: ImageFolder
    batch_size: int
    seed: int | None
    workers: int
    epoch: int = 0

    @property
    def classes(self) -> tuple[str, ...]:
        """What the labels mean. `fit` compares those of its data and its validation data."""
        return self.folder.classes

    def __len__(self) -> int:
        return len(self._cuts()) + 1

    def unshuffled(self) -> "ImageStream":
        """This stream in the folder's own order. `predict` calls this."""
        return replace(self, seed=None)

    def describe_files(self) -> str:
        """Each file's name, size and label. By this a checkpoint knows the data, wherever it is."""
        pairs = zip(self.folder.files, self.folder.labels.tolist(), strict=True)
        return "\n".join(f"{file.name} {file.stat().st_size} {label}" for file, label in pairs)

    def set_epoch(self, epoch: int) -> None:
        """Choose the next pass's order. `fit` calls this, so that a resumed run agrees."""
        self.epoch = epoch

    def __iter__(self) -> Iterator[Labelled]:
        order = np.arange(len(self.folder))
        if self.seed is not None:
            order = np.random.default_rng([self.seed, self.epoch]).permutation(order)
        self.epoch += 1
        return self._decode(np.split(order, self._cuts()))

    def _cuts(self) -> range:
        """A last image would be a batch that batch norm cannot train on, so it joins the others."""
        spare = self.seed is not None and self.batch_size > 1
        return range(self.batch_size, len(self.folder) - spare, self.batch_size)

    def _decode(self, batches: list[np.ndarray]) -> Iterator[Labelled]:
        folder = self.folder
        ahead: collections.deque[tuple[list[Future], np.ndarray]] = collections.deque()

        def read(rows: np.ndarray) -> list[np.ndarray]:
            return [folder.read(folder.files[row]) for row in rows]

        def finish() -> Labelled:
            parts, rows = ahead.popleft()
            images = [image for part in parts for image in part.result()]
            return np.stack(images), folder.labels[rows]

        pool = ThreadPoolExecutor(self.workers)
        try:
            for rows in batches:
                parts = [pool.submit(read, part) for part in np.array_split(rows, self.workers)]
                ahead.append((parts, rows))
                if len(ahead) > _BATCHES_AHEAD:
                    yield finish()
            while ahead:
                yield finish()
        finally:
            pool.shutdown(wait=False, cancel_futures=True)


def image_folder(
    directory: str | os.PathLike[str],
    size: Size,
    *,
    classes: Iterable[str | int] | None = None,
    grey: bool = False,
    crop: bool = True,
    value_range: Range | None = None,
    page: int | None = None,
) -> ImageFolder:
    """The pictures under `directory`, labelled by the subfolder that holds them, at any depth.

    Classes are numbered in sorted order. If `directory` is one of sibling folders named like
    `train`, `val` and `test`, the classes of them all count, so the numbers agree even where one
    lacks a class. For any other layout, pass `classes=train.classes`. Hidden and system files, and
    files that are not pictures, are passed over. The other arguments are `read_image`'s.
    """
    root = local_path(directory)
    read = image_reader(size, grey=grey, crop=crop, value_range=value_range, page=page)
    if not root.is_dir():
        raise FileNotFoundError(f"There is no folder {root}.")
    found = _by_class(root)
    if loose := next((path for path in _entries(root) if _is_picture(path)), None):
        raise ValueError(
            f"{loose} has no class. Each picture must be in a subfolder named for its class."
        )
    if not found:
        raise ValueError(f"There are no pictures in subfolders of {root}.")
    if are_splits(found):
        raise ValueError(f"{root} holds the splits {list(found)}, not classes. Pass one of them.")

    names = shared_classes(root, found, _classes_in) if classes is None else class_names(classes)
    numbers = {name: number for number, name in enumerate(names)}
    if unknown := [name for name in found if name not in numbers]:
        raise ValueError(f"{root} has the classes {unknown}, which are not among {list(names)}.")
    files = tuple(path for paths in found.values() for path in paths)
    labels = np.repeat([numbers[name] for name in found], [len(p) for p in found.values()])
    return ImageFolder(files, labels.astype(np.int32), names, read)


def _classes_in(root: Path) -> set[str]:
    return {composed(p.name) for p in _entries(root) if p.is_dir() and any(_pictures(p))}


def _by_class(root: Path) -> dict[str, list[Path]]:
    found = collections.defaultdict(list)
    for folder in filter(Path.is_dir, _entries(root)):
        for picture in _pictures(folder):
            found[composed(folder.name)].append(picture)
    return found


def _pictures(folder: Path, above: tuple[Path, ...] = ()) -> Iterator[Path]:
    if (real := folder.resolve()) in above:
        return  # A link back to a folder that is being read.
    for path in _entries(folder):
        if path.is_dir():
            yield from _pictures(path, (*above, real, real.parent))
        elif _is_picture(path):
            yield path


def _entries(folder: Path) -> list[Path]:
    visible = (
        p for p in folder.iterdir() if p.name[0] != "." and p.name.lower() not in _SYSTEM_FOLDERS
    )
    return sorted(visible, key=lambda path: composed(path.name))


def _is_picture(path: Path) -> bool:
    return path.suffix.lower() in EXTENSIONS and not path.is_dir()
