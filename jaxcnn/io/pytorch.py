"""Moving weights between a model and a PyTorch `state_dict`. PyTorch itself is not needed."""

import contextlib
import functools
import math
import re
from collections import OrderedDict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxcnn.core import ops
from jaxcnn.core.layer import Layer, Params, State, as_layer
from jaxcnn.core.matching import check_weights, one_tree, transfer
from jaxcnn.core.paths import join, unflatten_paths, walk
from jaxcnn.core.shapes import PyTree
from jaxcnn.io.correspondence import from_module, to_module
from jaxcnn.io.slots import Slot, find_slots
from jaxcnn.io.state_dict import Tensors, as_numpy, keeps_its_order, keys_by_module, running_order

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
    model = as_layer(model)
    leaves: Tensors = {}
    for match in _match(model, x, state_dict, modules):
        with _blaming(match):
            converted = from_module(match.slot, match.tensors)
        leaves |= {join(match.slot.path, name): value for name, value in converted.items()}
    return transfer(model, jax.random.key(0), x, unflatten_paths(leaves), {})


def to_torch(
    model: Layer,
    x: PyTree,
    params: Params,
    state: State,
    like: Mapping[str, Any],
    modules: Sequence[str] | None = None,
) -> dict[str, np.ndarray]:
    """The weights as NumPy arrays under the names of `like`, the state dict of the same network.

    It is the inverse of `from_torch`, and matches layers to modules in the same way. What the model
    has nothing for, such as `num_batches_tracked`, is copied from `like`. An RNN's or LSTM's bias
    goes to `bias_ih`, and `bias_hh` is zero.

    Example:
        >>> model, like = jc.dense(2, use_bias=False), {"fc.weight": np.zeros((2, 1))}
        >>> jc.models.to_torch(model, (1, 1), {"kernel": jnp.array([[3.0, 4.0]])}, {}, like)
        {'fc.weight': array([[3.],
               [4.]], dtype=float32)}
    """
    model = as_layer(model)
    check_weights(model, params, state, x)
    leaves = one_tree(params, state)
    filled: Tensors = {}
    for match in _match(model, x, like, modules):
        slot = match.slot
        weights = {name: as_numpy(leaves[join(slot.path, name)]) for name in slot.shapes}
        with _blaming(match):
            tensors = to_module(slot, weights, match.tensors)
        filled |= {match.keys[name]: tensor for name, tensor in tensors.items()}

    # An order that `from_torch` could trust must stay so, and one that it could not must too.
    keys = like if keeps_its_order(like) else sorted(like)
    result = OrderedDict((k, filled[k] if k in filled else as_numpy(like[k])) for k in keys)
    if isinstance(like, OrderedDict) and vars(like):
        vars(result).update(vars(like))
        return result
    return dict(result)


class _Match(NamedTuple):
    """A layer with weights, and its module."""

    slot: Slot
    module: str
    #: The module's tensors, and their keys in the state dict, by name.
    tensors: Tensors
    keys: dict[str, str]


def _match(
    model: Layer, x: PyTree, state_dict: Mapping[str, Any], modules: Sequence[str] | None
) -> Iterator[_Match]:
    keys = _as_layers(keys_by_module(state_dict))
    found = {
        module: {name: as_numpy(state_dict[key]) for name, key in names.items()}
        for module, names in keys.items()
    }
    slots = find_slots(model, x)
    if "inception3a.branch1.conv" in found:
        found = _torchvision_googlenet(model, found, len(slots))
    if {"features.1.block.0.0", "classifier.3"} <= found.keys():
        _require_torchvision_epsilon(slots)

    @functools.cache
    def fits(module: str, index: int) -> bool:
        try:
            return index < len(slots) and bool(from_module(slots[index], found[module]))
        except ValueError:
            return False

    paths = [slot.path for slot in slots]
    if modules is None:
        modules = _namesakes(list(found), paths)
    if modules is None:
        modules = running_order(list(found), paths, fits, in_order=keeps_its_order(state_dict))
    if sorted(modules) != sorted(found):
        raise ValueError(f"modules must name each of {list(found)} once, but got {modules}.")

    for slot, module in zip(slots, modules, strict=False):
        match = _Match(slot, module, found[module], keys[module])
        with _blaming(match):
            _require_no_sliding(slot, match.tensors)
        yield match
    if spare_layers := paths[len(modules) :]:
        raise ValueError(f"The layers {spare_layers} have nothing to match them.")
    if spare_modules := modules[len(paths) :]:
        raise ValueError(f"The modules {spare_modules} have nothing to match them.")


@contextlib.contextmanager
def _blaming(match: _Match) -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        shapes = {name: tensor.shape for name, tensor in match.tensors.items()}
        raise ValueError(
            f"The module {match.module!r}, with {shapes}, does not fit "
            f"{match.slot.layer} at {match.slot.path!r}: {error}"
        ) from None


def _as_layers(found: dict[str, dict[str, str]]) -> dict[str, dict[str, str]]:
    """The modules, with one for each of our layers, and plain names for their tensors."""
    layers: dict[str, dict[str, str]] = {}
    for module, keys in found.items():
        for name, original in keys.items():
            key = f"{module}.{name}"
            for theirs, ours in _RENAMED.items():
                if key.endswith(f".{theirs}"):
                    key = key.removesuffix(theirs) + ours
            owner, _, name = key.lstrip(".").rpartition(".")
            layers.setdefault(owner, {})[name] = original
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


def _require_no_sliding(slot: Slot, module: Tensors) -> None:
    """A convolution stands in for a dense layer only while it covers its whole input."""
    is_window = math.prod(np.shape(module.get("weight", ()))[2:]) > 1
    if isinstance(slot.op, ops.Dense) and is_window and slot.features.shrunk:
        raise ValueError(
            "its weight is a convolution's, which would slide over the maps that the model "
            "pools. For timm's VGG, build the model with sliding=True."
        )
