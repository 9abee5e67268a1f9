"""Data sets and readers. Images are always uint8, 0–255, `(N, height, width, channels)`."""

from jaxcnn.data.cifar import cifar10, cifar100
from jaxcnn.data.dataset import Dataset
from jaxcnn.data.folder import ImageFolder, image_folder
from jaxcnn.data.idx import read_idx
from jaxcnn.data.images import read_image
from jaxcnn.data.splitting import split
from jaxcnn.data.standard import digits, fashion_mnist, mnist

__all__ = [
    "Dataset",
    "ImageFolder",
    "cifar10",
    "cifar100",
    "digits",
    "fashion_mnist",
    "image_folder",
    "mnist",
    "read_idx",
    "read_image",
    "split",
]
