"""The resampling that ONNX's `Resize` does exactly."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.extend.core import JaxprEqn

from jaxcnn.io.onnx.operators import operator, shaped

_LINEAR = {"mode": "linear", "coordinate_transformation_mode": "half_pixel"}
_REPEAT = {"coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor"}


def enlarge(x: Array, factors: tuple[int, ...], *, linear: bool) -> Array:
    lengths = {axis: x.shape[axis] * factor for axis, factor in enumerate(factors, start=1)}
    scales, method = np.float32([1, 1, *factors]), _LINEAR if linear else _REPEAT
    return operator(
        "Resize", x, None, scales, result=shaped(x, lengths), channels_first=True, **method
    )


def recognise(call: JaxprEqn) -> Callable[[Array], Array] | None:
    """For a call of `jax.image.resize` that interpolates images linearly, the same as `Resize`."""
    if call.params.get("name") != "_resize" or not len(call.invars) == len(call.outvars) == 1:
        return None
    x: Any = call.invars[0].aval
    y: Any = call.outvars[0].aval
    if not (3 <= x.ndim == y.ndim <= 5 and x.dtype == jnp.float32):
        return None
    if (x.shape[0], x.shape[-1]) != (y.shape[0], y.shape[-1]):
        return None

    def is_traced_by(antialias: bool) -> bool:
        resize = functools.partial(
            jax.image.resize, shape=y.shape, method="linear", antialias=antialias
        )
        calls = jax.make_jaxpr(resize)(shaped(x, {})).eqns
        return str(calls[-1].params.get("jaxpr")) == str(call.params["jaxpr"])

    # Antialiasing changes only an axis that shrinks.
    grows = all(
        jax.core.max_dim(old, new) == new for old, new in zip(x.shape, y.shape, strict=True)
    )
    if not (is_traced_by(antialias=False) or (grows and is_traced_by(antialias=True))):
        return None
    sizes = (y.shape[0], y.shape[-1], *y.shape[1:-1])
    return lambda x: operator(
        "Resize", x, None, None, sizes, result=y, channels_first=True, **_LINEAR
    )
