"""Loading a PyTorch `state_dict` into the matching jaxcnn model. PyTorch itself is not needed."""

import functools
import itertools
import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxcnn.core import ops
from jaxcnn.core.layer import Layer, Params, State, as_layer, init_shapes
from jaxcnn.core.matching import one_tree, transfer
from jaxcnn.core.paths import join, leaves_under, unflatten_paths, walk
from jaxcnn.core.shapes import PyTree
from jaxcnn.core.taps import leaf_shapes
from jaxcnn.io.state_dict import Tensors, keeps_its_order, running_order, split_modules
from jaxcnn.layers.dense import dense
from jaxcnn.layers.patches import Patches

Shape = tuple[int, ...]

_VECTORS = {
    "bias": ("bias",),
    "scale": ("weight", "gamma", "layer_scale"),
    "slope": ("weight",),
    "mean": ("running_mean",),
    "var": ("running_var",),
}


class Features(NamedTuple):
    """How the values that reach a layer relate to PyTorch's."""

    #: For each of our flat features, its index in PyTorch's; `None` where the two agree.
    order: np.ndarray | None = None
    #: Whether PyTorch has the channels first, if they are a sequence `(N, length, channels)`.
    channels_first: bool = False
    #: Whether they come straight from an adaptive pool that made the maps smaller.
    shrunk: bool = False


class Slot(NamedTuple):
    """A layer with weights, which one module must fill."""

    path: str
    layer: Layer
    shapes: dict[str, Shape]
    features: Features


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
    model, found = as_layer(model), split_modules(state_dict)
    slots = _slots(model, x)
    if "inception3a.branch1.conv" in found:
        found = _torchvision_googlenet(model, found, len(slots))

    @functools.cache
    def fits(module: str, index: int) -> bool:
        try:
            return index < len(slots) and bool(_convert(slots[index], found[module]))
        except ValueError:
            return False

    paths = [slot.path for slot in slots]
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


def _slots(model: Layer, x: PyTree) -> list[Slot]:
    """The layers with weights, in running order."""
    calls, weights = leaf_shapes(model, x), one_tree(*init_shapes(model, x))
    slots: list[Slot] = []
    first_call: dict[str, int] = {}
    for index, leaf in enumerate(calls):
        for path in itertools.accumulate(leaf.split("/"), join):
            first_call.setdefault(path, index)

    def follow(layer: Layer, path: str, features: Features) -> Features:
        if not layer.children:
            if own := leaves_under(weights, path):
                slots.extend(_leaf_slots(layer, path, own, features))
            before, after = (_first_shape(tree) for tree in calls[path][0])
            return _features_after(layer.op, path, before, after, features)

        is_chain, ends = isinstance(layer.op, ops.Serial), []
        for name in sorted(layer.children, key=lambda name: first_call[join(path, name)]):
            ends.append(follow(layer.children[name].core, join(path, name), features))
            features = ends[-1] if is_chain else features
        if isinstance(layer.op, ops.Residual) and len(ends) == 1:
            ends.insert(0, features)
        if not is_chain and any(end.order is not None for end in ends):
            raise ValueError(
                f"Flattened maps are merged at {path!r}, so their order cannot be followed."
            )
        return ends[-1]

    follow(model.core, "", Features())
    return slots


def _leaf_slots(layer: Layer, path: str, weights: dict[str, Any], features: Features) -> list[Slot]:
    if isinstance(layer.op, ops.SqueezeExcite):
        slots = []
        for name in ("reduce", "expand"):
            part = leaves_under(weights, name)
            slots += _leaf_slots(dense(part["bias"].size), join(path, name), part, Features())
        return slots
    return [Slot(path, layer, {name: weight.shape for name, weight in weights.items()}, features)]


def _first_shape(tree: PyTree) -> Shape:
    return next((leaf.shape for leaf in jax.tree.leaves(tree)), ())


def _features_after(
    op: ops.Op | None, path: str, before: Shape, after: Shape, features: Features
) -> Features:
    are_maps = len(before) > 3 or (len(before) == 3 and features.channels_first)
    match op:
        case ops.Reshape():
            raise ValueError(
                f"The order of PyTorch's axes at the reshape {path!r} cannot be known."
            )
        case ops.Dense():
            return Features()
        case ops.Elementwise() | ops.LayerNorm() | ops.Softmax():
            return features
        case Patches():
            return Features(_channels_first_order((*op.window.size, before[-1])))
        case ops.Flatten() if are_maps:
            return Features(_channels_first_order(before[1:]), shrunk=features.shrunk)
        case ops.Flatten():
            return features
    may_flatten = op is None and are_maps and after[1:] == (math.prod(before[1:]),)
    if features.order is not None or (may_flatten and after[-1] > max(before[1:])):
        raise ValueError(
            f"The order of flattened features cannot be followed through the layer at {path!r}. "
            f"Flatten with jc.flatten(), and give an activation after it op=jc.ops.Elementwise()."
        )
    if isinstance(op, ops.AdaptiveAvgPool):
        return Features(channels_first=True, shrunk=bool(np.less(after, before).any()))
    if isinstance(op, ops.Recurrent):
        return Features()
    slides = isinstance(op, ops.Windowed | ops.ConvTranspose | ops.Upsample | ops.GlobalPool)
    return Features(channels_first=slides or features.channels_first)


def _channels_first_order(shape: Shape) -> np.ndarray | None:
    """For each value of a flattened channels-last `shape`, its index with the channels first."""
    if math.prod(shape[:-1]) == 1:
        return None
    channels_first = np.arange(math.prod(shape)).reshape(shape[-1], *shape[:-1])
    return np.moveaxis(channels_first, 0, -1).ravel()


def _convert(slot: Slot, module: Tensors) -> Tensors:
    """The layer's weights from the module's tensors, or a `ValueError` that says why not."""
    tensors, order = dict(module), slot.features.order

    def take(*names: str) -> np.ndarray:
        for name in names:
            if name in tensors:
                return tensors.pop(name)
        raise ValueError(f"it has no {names[0]}.")

    converted = {}
    if isinstance(slot.layer.op, ops.Recurrent):
        converted = {"kernel": take("weight_ih").T, "recurrent_kernel": take("weight_hh").T}
        if "recurrent_bias" in slot.shapes:
            converted |= {"bias": take("bias_ih"), "recurrent_bias": take("bias_hh")}
        elif "bias" in slot.shapes:
            converted["bias"] = take("bias_ih") + take("bias_hh")
    elif "kernel" in slot.shapes:
        converted["kernel"] = _kernel(slot, take("weight"))
        order = None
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


def _require_no_sliding(slot: Slot, module: Tensors) -> None:
    """A convolution stands in for a dense layer only while it covers its whole input."""
    is_window = math.prod(np.shape(module.get("weight", ()))[2:]) > 1
    if isinstance(slot.layer.op, ops.Dense) and is_window and slot.features.shrunk:
        raise ValueError(
            "its weight is a convolution's, which would slide over the maps that the model "
            "pools. For timm's VGG, build the model with sliding=True."
        )


def _kernel(slot: Slot, weight: np.ndarray) -> np.ndarray:
    op, order = slot.layer.op, slot.features.order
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
