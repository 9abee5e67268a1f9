"""Moved to `jaxcnn.core.geometry`."""

from jaxcnn.core.geometry import Geometry

__all__ = ["Geometry"]
