"""Working out, once, the steps that read only weights and other constants."""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax.extend.core import JaxprEqn

from jaxcnn.io.onnx.values import Value
from jaxcnn.kernels.window import is_fixed

_NEVER = "onnx", "dim_as_value", "scan", "while", "cond"


def _broadcast(x: np.ndarray, *, shape: tuple, broadcast_dimensions: tuple, **_: Any) -> np.ndarray:
    lengths = dict(zip(broadcast_dimensions, x.shape, strict=True))
    ordered = x.transpose(np.argsort(broadcast_dimensions))
    return ordered.reshape([lengths.get(axis, 1) for axis in range(len(shape))])


#: NumPy does these with no compiling, and leaves a broadcast small.
_IN_NUMPY: dict[str, Callable[..., Any]] = {
    "broadcast_in_dim": _broadcast,
    "transpose": lambda x, permutation: x.transpose(permutation),
    "squeeze": lambda x, dimensions: x.squeeze(dimensions),
    "add": lambda a, b, **_: a + b,
    "sub": lambda a, b, **_: a - b,
}


def evaluate(equation: JaxprEqn, inputs: list[Value]) -> list[Value] | None:
    """The equation's results as constants, if they can be known now."""
    name = equation.primitive.name
    types: list[Any] = [var.aval for var in equation.outvars]
    if all(0 in one.shape for one in types):  # Runtimes get some empty tensors' shapes wrong.
        return [Value.like(one, np.zeros([int(n != 0) for n in one.shape])) for one in types]
    if name in _NEVER or equation.effects or any(value.constant is None for value in inputs):
        return None
    are_numbers = all(isinstance(value.dtype, np.dtype) for value in inputs)
    if are_numbers and name in _IN_NUMPY:
        with np.errstate(all="ignore"):
            results = [_IN_NUMPY[name](*(value.constant for value in inputs), **equation.params)]
    elif not is_fixed([one.shape for one in (*inputs, *types)]):
        return None
    elif are_numbers and name == "reshape" and equation.params["dimensions"] is None:
        results = [_whole(inputs[0], inputs[0].dtype).reshape(equation.params["new_sizes"])]
    else:
        pairs: Any = zip(inputs, equation.invars, strict=True)
        arrays = [_whole(value, var.aval.dtype) for value, var in pairs]
        found = equation.primitive.bind(*arrays, **equation.params)
        results = found if equation.primitive.multiple_results else [found]
    weights = [value for value in inputs if value.label]
    label = max(weights, key=lambda value: value.constant.size).label if weights else ""
    return [Value.like(one, result, label) for one, result in zip(types, results, strict=True)]


def _whole(value: Value, dtype: Any) -> Any:
    if isinstance(value.constant, np.ndarray):
        return np.broadcast_to(value.constant.astype(dtype, copy=False), value.shape)
    return jnp.asarray(value.constant)
