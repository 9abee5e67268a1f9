"""Convolution and its two gradients, each by the algorithm that suits its shape and platform."""

from jaxcnn.kernels.conv.primitive import conv, conv_p, conv_transpose

__all__ = ["conv", "conv_p", "conv_transpose"]
