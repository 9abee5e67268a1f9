"""Max and average pooling, and their gradients."""

from jaxcnn.kernels.pool.cpu import PoolGradient
from jaxcnn.kernels.pool.problem import Pool

__all__ = ["Pool", "PoolGradient"]
