"""Convolution and its two gradients, each by the algorithm that suits its shape and platform."""

from jaxcnn.kernels.conv.primitive import conv_p, convolve
from jaxcnn.kernels.conv.problem import Convolution

__all__ = ["Convolution", "conv_p", "convolve"]
