"""Data sets and readers. Images are always uint8, 0–255, `(N, height, width, channels)`."""

from jaxcnn.data.bad_files import BadFilesError
from jaxcnn.data.cifar import cifar10, cifar100
from jaxcnn.data.collection import ImageFolder
from jaxcnn.data.dataset import Dataset
from jaxcnn.data.folder import image_folder
from jaxcnn.data.idx import read_idx
from jaxcnn.data.images import read_image
from jaxcnn.data.pairing import mask_folder
from jaxcnn.data.splitting import folds, split
from jaxcnn.data.standard import digits, fashion_mnist, mnist
from jaxcnn.data.table import image_files

__all__ = [
    "BadFilesError",
    "Dataset",
    "ImageFolder",
    "cifar10",
    "cifar100",
    "digits",
    "fashion_mnist",
    "folds",
    "image_files",
    "image_folder",
    "mask_folder",
    "mnist",
    "read_idx",
    "read_image",
    "split",
]
