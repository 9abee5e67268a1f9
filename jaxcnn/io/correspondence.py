"""How one PyTorch module's tensors correspond to one layer's weights, in both directions."""

import math
from collections.abc import Callable

import numpy as np

from jaxcnn.core import ops
from jaxcnn.io.slots import Slot
from jaxcnn.io.state_dict import Tensors

_VECTORS = {
    "bias": ("bias",),
    "scale": ("weight", "gamma", "layer_scale"),
    "slope": ("weight",),
    "mean": ("running_mean",),
    "var": ("running_var",),
}


def from_module(slot: Slot, module: Tensors, add: Callable[..., np.ndarray] = np.add) -> Tensors:
    """The layer's weights from the module's tensors, or a `ValueError` that says why not.

    It only moves values, apart from `add`, which joins two biases where we have one.
    """
    tensors, order = dict(module), slot.features.order

    def take(*names: str) -> np.ndarray:
        for name in names:
            if name in tensors:
                return tensors.pop(name)
        raise ValueError(f"it has no {names[0]}.")

    converted = {}
    if isinstance(slot.op, ops.Recurrent):
        converted = {"kernel": take("weight_ih").T, "recurrent_kernel": take("weight_hh").T}
        if "recurrent_bias" in slot.shapes:
            converted |= {"bias": take("bias_ih"), "recurrent_bias": take("bias_hh")}
        elif "bias" in slot.shapes:
            converted["bias"] = add(take("bias_ih"), take("bias_hh"))
    elif "kernel" in slot.shapes:
        weight = take("weight")
        converted["kernel"], order = _kernel(slot, weight), None
        if isinstance(slot.layer.op, ops.SpectralNorm):
            converted["v"] = _input_vector(slot, weight, take("v"))
    elif isinstance(slot.op, ops.Embedding):
        converted["table"] = take("weight")
    elif "slope" in slot.shapes and np.shape(tensors.get("weight", ())) == (1,):
        converted["slope"] = np.full(slot.shapes["slope"], take("weight"))
    for name in sorted(slot.shapes.keys() - converted.keys()):
        vector = take(*_VECTORS.get(name, (name,)))
        vector = vector.ravel() if vector.size == max(vector.shape, default=1) else vector
        converted[name] = (
            vector[order] if order is not None and vector.shape == order.shape else vector
        )
    if tensors:
        raise ValueError(f"{list(tensors)} would be left over.")
    for name, value in converted.items():
        if value.shape != slot.shapes[name]:
            raise ValueError(f"{name} must be {slot.shapes[name]}, but comes to {value.shape}.")
    return converted


def to_module(slot: Slot, weights: Tensors, like: Tensors) -> Tensors:
    """`from_module` undone. It is run on the values' places, to see where each of ours is from."""
    ends = np.cumsum([tensor.size for tensor in like.values()])

    def cut(flat: np.ndarray) -> Tensors:
        parts = zip(like.items(), np.split(flat, ends[:-1]), strict=True)
        return {name: part.reshape(tensor.shape) for (name, tensor), part in parts}

    # Of two biases, the first takes all of ours and the second stays zero.
    sources = from_module(slot, cut(np.arange(ends[-1])), add=lambda first, second: first)
    values = np.zeros(ends[-1], np.float32)
    for name, places in sources.items():
        values[places] = weights[name]
        if not np.array_equal(values[places], weights[name], equal_nan=True):
            raise ValueError(f"it has one {name} for all channels, and the layer's differ.")
    return cut(values)


def _input_vector(slot: Slot, weight: np.ndarray, vector: np.ndarray) -> np.ndarray:
    """A spectral norm's `v`, which is laid out as one output's weights, in our kernel's order."""
    outputs = 1 if isinstance(slot.op, ops.ConvTranspose) else 0
    if getattr(slot.op, "groups", 1) != 1 and outputs == 1:
        raise ValueError("with groups, PyTorch normalises another matrix.")
    shape = [1 if axis == outputs else n for axis, n in enumerate(weight.shape)]
    return _kernel(slot, np.broadcast_to(vector.reshape(shape), weight.shape))[..., 0].ravel()


def _kernel(slot: Slot, weight: np.ndarray) -> np.ndarray:
    op, order = slot.op, slot.features.order
    if weight.ndim < 2:
        raise ValueError("its weight is not a kernel.")
    if isinstance(op, ops.Dense):
        # A convolution that covers its whole input is a dense layer on the flattened map.
        if math.prod(weight.shape[2:]) > 1 and order is None:
            raise ValueError("its weight is a convolution's.")
        kernel = weight.reshape(len(weight), -1).T
        fits = order is not None and kernel.shape == slot.shapes["kernel"]
        return kernel[order] if fits else kernel
    if isinstance(op, ops.ConvTranspose):
        grouped = weight.reshape(op.groups, -1, *weight.shape[1:]).swapaxes(1, 2)
        weight = grouped.reshape(-1, *grouped.shape[2:])
    return np.moveaxis(weight, (0, 1), (-1, -2))
