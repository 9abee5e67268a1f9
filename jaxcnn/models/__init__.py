"""Well-known architectures, and published weights for them.

A classifier is `serial(body=..., head=...)` and takes floats, so put `rescale` before it for uint8.
"""

from jaxcnn.io.pytorch import from_torch
from jaxcnn.models.convnext import convnext, convnext_atto, convnext_tiny
from jaxcnn.models.googlenet import googlenet
from jaxcnn.models.hub import Pretrained, pretrained
from jaxcnn.models.resnet import resnet, resnet18, resnet34, resnet50, resnet101
from jaxcnn.models.small import convnet, lenet, mlp
from jaxcnn.models.unet import unet
from jaxcnn.models.vgg import vgg, vgg11, vgg13, vgg16, vgg19

__all__ = [
    "Pretrained",
    "convnet",
    "convnext",
    "convnext_atto",
    "convnext_tiny",
    "from_torch",
    "googlenet",
    "lenet",
    "mlp",
    "pretrained",
    "resnet",
    "resnet18",
    "resnet34",
    "resnet50",
    "resnet101",
    "unet",
    "vgg",
    "vgg11",
    "vgg13",
    "vgg16",
    "vgg19",
]
