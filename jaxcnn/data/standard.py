"""Small, well-known data sets."""

import os
from pathlib import Path

import numpy as np

from jaxcnn import extras
from jaxcnn.data.dataset import Dataset, Labelled, find_file
from jaxcnn.data.idx import read_idx
from jaxcnn.data.splitting import split
from jaxcnn.io.paths import local_path

DIGITS = tuple("0123456789")
CLOTHES = (
    *("T-shirt/top", "Trouser", "Pullover", "Dress", "Coat"),
    *("Sandal", "Shirt", "Sneaker", "Bag", "Ankle boot"),
)

DEBIAN_FOLDER = Path("/usr/share/datasets/fashion-mnist")
FASHION_URL = "https://raw.githubusercontent.com/zalandoresearch/fashion-mnist/master/data/fashion/"
# As Zalando publishes them. Debian compresses the files again, so its copies have other hashes.
FASHION_HASHES = {
    "train-images-idx3-ubyte.gz": "md5:8d4fb7e6c68d591d4c3dfef9ec88bf0d",
    "train-labels-idx1-ubyte.gz": "md5:25c81989df183df01b3e8a0aad5dffbe",
    "t10k-images-idx3-ubyte.gz": "md5:bef4ecab320f06d8554ea6380940ec79",
    "t10k-labels-idx1-ubyte.gz": "md5:bb300cfdad3c16e7a12a480ee83cd310",
}


def digits() -> Dataset:
    """1,797 handwritten digits of 8×8, a fifth of them held out. It needs no network.

    They are the UCI optical digits of E. Alpaydin and C. Kaynak, from the copy in scikit-learn.

    Example:
        >>> jc.data.digits()
        Dataset(train (1438, 8, 8, 1), test (359, 8, 8, 1), 10 classes)
    """
    found = extras.require("sklearn.datasets", "data").load_digits()
    images = np.round(found.images * (255 / 16)).astype(np.uint8)[..., None]
    return Dataset(*split((images, found.target.astype(np.int32)), 0.2), DIGITS)


def fashion_mnist(directory: str | os.PathLike[str] | None = None) -> Dataset:
    """Zalando's Fashion-MNIST: 60,000 and 10,000 pictures of clothes, 28×28.

    It is read from `directory`; or else from Debian's `dataset-fashion-mnist` package; or else it
    is downloaded to the user's cache and checked against its hashes.
    """
    if directory is None:
        directory = DEBIAN_FOLDER if DEBIAN_FOLDER.is_dir() else _download_fashion()
    return _read_folder(local_path(directory), CLOTHES)


def mnist(directory: str | os.PathLike[str]) -> Dataset:
    """MNIST's four IDX files, gzipped or not, from `directory` or a folder below it."""
    return _read_folder(local_path(directory), DIGITS)


def _download_fashion() -> Path:
    pooch = extras.require("pooch", "data")
    folder = Path(pooch.os_cache("jaxcnn")) / "fashion-mnist"
    for name, known_hash in FASHION_HASHES.items():
        pooch.retrieve(FASHION_URL + name, known_hash, name, folder)
    return folder


def _read_folder(folder: Path, classes: tuple[str, ...]) -> Dataset:
    def read(part: str) -> Labelled:
        images, labels = (
            read_idx(find_file(folder, f"{part}-{n}[-.]idx?-ubyte*")) for n in ("images", "labels")
        )
        fits = images.ndim == 3 and images.dtype == labels.dtype == np.uint8
        if not (fits and labels.shape == images.shape[:1] and (labels < len(classes)).all()):
            raise ValueError(
                f"{folder} does not hold one label under {len(classes)} for each {part} image: the "
                f"images are {images.dtype} {images.shape}, and the labels {labels.shape}."
            )
        return images[..., None], labels.astype(np.int32)

    return Dataset(read("train"), read("t10k"), classes)
