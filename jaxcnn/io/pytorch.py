"""Loading a PyTorch `state_dict` into the matching jaxcnn model. PyTorch itself is not needed."""

import functools
import math
import re
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np

from jaxcnn.core import ops
from jaxcnn.core.layer import Layer, Params, State, as_layer
from jaxcnn.core.matching import transfer
from jaxcnn.core.paths import join, unflatten_paths, walk
from jaxcnn.core.shapes import PyTree
from jaxcnn.io.slots import Slot, find_slots
from jaxcnn.io.state_dict import Tensors, keeps_its_order, running_order, split_modules

_VECTORS = {
    "bias": ("bias",),
    "scale": ("weight", "gamma", "layer_scale"),
    "slope": ("weight",),
    "mean": ("running_mean",),
    "var": ("running_var",),
}
#: The tensors of PyTorch's two spectral norms, and of its `MultiheadAttention`.
_RENAMED = {
    "parametrizations.weight.original": "weight",
    "parametrizations.weight.0._u": "u",
    "parametrizations.weight.0._v": "v",
    "weight_orig": "weight",
    "weight_u": "u",
    "weight_v": "v",
    "in_proj_weight": "in_proj.weight",
    "in_proj_bias": "in_proj.bias",
}


def from_torch(
    model: Layer, x: PyTree, state_dict: Mapping[str, Any], modules: Sequence[str] | None = None
) -> tuple[Params, State]:
    """`(params, state)` for `model` on input like `x`, from PyTorch's tensors or NumPy arrays.

    The model's layers with weights are matched, in order, to the modules of `state_dict`. Where the
    modules were defined in another order than they run, name your layers after them, or list them
    in order in `modules`. If the dict has been sorted, the order is worked out from names and
    shapes. Kernels are transposed, and the weights after a `flatten` are put in channels-last
    order. Anything unmatched or ambiguous is an error.

    Example:
        >>> model = jc.serial(jc.flatten(), jc.dense(1, use_bias=False))
        >>> params, _ = jc.models.from_torch(model, (1, 1, 2, 2), {"fc.weight": np.eye(1, 4, 1)})
        >>> params["dense_0"]["kernel"].ravel().tolist()
        [0.0, 0.0, 1.0, 0.0]
    """
    model, found = as_layer(model), _as_layers(split_modules(state_dict))
    slots = find_slots(model, x)
    if "inception3a.branch1.conv" in found:
        found = _torchvision_googlenet(model, found, len(slots))
    if {"features.1.block.0.0", "classifier.3"} <= found.keys():
        _require_torchvision_epsilon(slots)

    @functools.cache
    def fits(module: str, index: int) -> bool:
        try:
            return index < len(slots) and bool(_convert(slots[index], found[module]))
        except ValueError:
            return False

    paths = [slot.path for slot in slots]
    if modules is None:
        modules = _namesakes(list(found), paths)
    if modules is None:
        modules = running_order(list(found), paths, fits, in_order=keeps_its_order(state_dict))
    if sorted(modules) != sorted(found):
        raise ValueError(f"modules must name each of {list(found)} once, but got {modules}.")

    leaves: dict[str, Any] = {}
    for slot, module in zip(slots, modules, strict=False):
        try:
            converted = _convert(slot, found[module])
            _require_no_sliding(slot, found[module])
        except ValueError as error:
            shapes = {name: tensor.shape for name, tensor in found[module].items()}
            raise ValueError(
                f"The module {module!r}, with {shapes}, does not fit "
                f"{slot.layer} at {slot.path!r}: {error}"
            ) from None
        leaves |= {join(slot.path, name): value for name, value in converted.items()}
    if spare_layers := paths[len(modules) :]:
        raise ValueError(f"The layers {spare_layers} have nothing to match them.")
    if spare_modules := modules[len(paths) :]:
        raise ValueError(f"The modules {spare_modules} have nothing to match them.")
    return transfer(model, jax.random.key(0), x, unflatten_paths(leaves), {})


def _as_layers(found: dict[str, Tensors]) -> dict[str, Tensors]:
    """The modules, with one for each of our layers, and plain names for their tensors."""
    layers: dict[str, Tensors] = {}
    for module, tensors in found.items():
        for name, tensor in tensors.items():
            key = f"{module}.{name}"
            for theirs, ours in _RENAMED.items():
                if key.endswith(f".{theirs}"):
                    key = key.removesuffix(theirs) + ours
            owner, _, name = key.lstrip(".").rpartition(".")
            layers.setdefault(owner, {})[name] = tensor
    return layers


def _namesakes(modules: list[str], paths: list[str]) -> list[str] | None:
    """Each path's module, as `blocks.0.conv` is that of `blocks_0/conv`, if all have one."""
    by_name = {re.sub("[._]", "/", module): module for module in modules}
    names = [path.replace("_", "/") for path in paths]
    are_paired = len(modules) == len(paths) and sorted(names) == sorted(by_name)
    return [by_name[name] for name in names] if are_paired else None


def _require_torchvision_epsilon(slots: list[Slot]) -> None:
    epsilons = [slot.op.epsilon for slot in slots if isinstance(slot.op, ops.BatchNorm)]
    if not np.allclose(np.array(epsilons), 1e-3):
        raise ValueError(
            "torchvision's MobileNetV3 has a batch-norm epsilon of 1e-3, which a state dict does "
            "not hold. Use jc.models.mobilenet_v3_small(epsilon=1e-3), or mobilenet_v3_large."
        )


def _torchvision_googlenet(
    model: Layer, found: dict[str, Tensors], layers: int
) -> dict[str, Tensors]:
    """Its modules, less the auxiliary heads if the model has no layers for them."""
    if not any("transform_input" in layer.children for _, layer in walk(model)):
        raise ValueError(
            "torchvision's GoogLeNet may rescale its input, and a state dict does not say whether. "
            "Use jc.models.googlenet(transform_input=True) for its published weights and any "
            "tuned from them, and False for others. In a model of your own, name the layer that "
            "does so, or a jc.identity(), transform_input."
        )
    main = {name: found[name] for name in found if not name.startswith(("aux1.", "aux2."))}
    return main if len(main) == layers else found


def _convert(slot: Slot, module: Tensors) -> Tensors:
    """The layer's weights from the module's tensors, or a `ValueError` that says why not."""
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
            converted["bias"] = take("bias_ih") + take("bias_hh")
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


def _input_vector(slot: Slot, weight: np.ndarray, vector: np.ndarray) -> np.ndarray:
    """A spectral norm's `v`, which is laid out as one output's weights, in our kernel's order."""
    outputs = 1 if isinstance(slot.op, ops.ConvTranspose) else 0
    if getattr(slot.op, "groups", 1) != 1 and outputs == 1:
        raise ValueError("with groups, PyTorch normalises another matrix.")
    shape = [1 if axis == outputs else n for axis, n in enumerate(weight.shape)]
    return _kernel(slot, np.broadcast_to(vector.reshape(shape), weight.shape))[..., 0].ravel()


def _require_no_sliding(slot: Slot, module: Tensors) -> None:
    """A convolution stands in for a dense layer only while it covers its whole input."""
    is_window = math.prod(np.shape(module.get("weight", ()))[2:]) > 1
    if isinstance(slot.op, ops.Dense) and is_window and slot.features.shrunk:
        raise ValueError(
            "its weight is a convolution's, which would slide over the maps that the model "
            "pools. For timm's VGG, build the model with sliding=True."
        )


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
