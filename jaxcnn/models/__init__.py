"""Well-known architectures, and published weights for them.

A classifier is `serial(body=..., head=...)` and takes floats, so put `rescale` before it for uint8.
"""

from jaxcnn.io.pytorch import from_torch, to_torch
from jaxcnn.models.backbone import feature_paths
from jaxcnn.models.convnext import convnext, convnext_atto, convnext_tiny
from jaxcnn.models.densenet import densenet, densenet121, densenet161, densenet169, densenet201
from jaxcnn.models.efficientnet import (
    efficientnet,
    efficientnet_b0,
    efficientnet_b1,
    efficientnet_b2,
    efficientnet_b3,
    efficientnet_b4,
)
from jaxcnn.models.googlenet import googlenet
from jaxcnn.models.hub import Pretrained, pretrained
from jaxcnn.models.mobilenet import mobilenet_v2, mobilenet_v3_large, mobilenet_v3_small
from jaxcnn.models.pyramid import feature_pyramid
from jaxcnn.models.regnet import regnet, regnet_x, regnet_y
from jaxcnn.models.resnet import (
    resnet,
    resnet18,
    resnet34,
    resnet50,
    resnet101,
    resnet152,
    resnext50,
    resnext101,
    wide_resnet50,
    wide_resnet101,
)
from jaxcnn.models.small import convnet, lenet, mlp
from jaxcnn.models.unet import encoder_unet, unet
from jaxcnn.models.vgg import vgg, vgg11, vgg13, vgg16, vgg19

__all__ = [
    "Pretrained",
    "convnet",
    "convnext",
    "convnext_atto",
    "convnext_tiny",
    "densenet",
    "densenet121",
    "densenet161",
    "densenet169",
    "densenet201",
    "efficientnet",
    "efficientnet_b0",
    "efficientnet_b1",
    "efficientnet_b2",
    "efficientnet_b3",
    "efficientnet_b4",
    "encoder_unet",
    "feature_paths",
    "feature_pyramid",
    "from_torch",
    "googlenet",
    "lenet",
    "mlp",
    "mobilenet_v2",
    "mobilenet_v3_large",
    "mobilenet_v3_small",
    "pretrained",
    "regnet",
    "regnet_x",
    "regnet_y",
    "resnet",
    "resnet18",
    "resnet34",
    "resnet50",
    "resnet101",
    "resnet152",
    "resnext50",
    "resnext101",
    "to_torch",
    "unet",
    "vgg",
    "vgg11",
    "vgg13",
    "vgg16",
    "vgg19",
    "wide_resnet50",
    "wide_resnet101",
]
