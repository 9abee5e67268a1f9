"""Loading a PyTorch `state_dict` into the matching jaxcnn model. PyTorch itself is not needed."""

import itertools
import re
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np

from jaxcnn.analysis.summary import Row, summary
from jaxcnn.core.errors import join
from jaxcnn.core.layer import Layer, Params, State, as_layer, init_shapes
from jaxcnn.core.matching import one_tree, transfer
from jaxcnn.core.paths import unflatten_paths, walk
from jaxcnn.core.shapes import PyTree

Tensors = dict[str, np.ndarray]
#: For each of our flat features, its index in PyTorch's; `None` where the two agree.
Order = np.ndarray | None

_VECTORS = {
    "bias": ("bias",),
    "scale": ("weight", "gamma", "layer_scale"),
    "slope": ("weight",),
    "mean": ("running_mean",),
    "var": ("running_var",),
}


def from_torch(
    model: Layer, x: PyTree, state_dict: Mapping[str, Any], modules: Sequence[str] | None = None
) -> tuple[Params, State]:
    """`(params, state)` for `model` on input like `x`, from PyTorch's tensors or NumPy arrays.

    The model's layers with weights are matched, in order, to the modules of `state_dict`. Where the
    modules were defined in another order than they run, name them in order in `modules`. Kernels
    are transposed, and the weights after a `flatten` are put in channels-last order. Anything
    unmatched is an error.

    Example:
        >>> model = jc.serial(jc.flatten(), jc.dense(1, use_bias=False))
        >>> params, _ = jc.models.from_torch(model, (1, 1, 2, 2), {"fc.weight": np.eye(1, 4, 1)})
        >>> params["dense_0"]["kernel"].ravel().tolist()
        [0.0, 0.0, 1.0, 0.0]
    """
    model, found = as_layer(model), split_modules(state_dict)
    rows = {row.path: row for row in summary(model, x).rows}
    layers = {path: layer.core for path, layer in walk(model) if path in rows}
    needs = {
        path: one_tree(*init_shapes(layer, rows[path].input)) for path, layer in layers.items()
    }
    paths = [path for path in needs if needs[path]]
    names = list(found if modules is None else modules)
    if sorted(names) != sorted(found):
        raise ValueError(f"modules must name each of {list(found)} once, but got {names}.")

    orders: dict[str, Order] = {}
    _trace_order(model, "", None, rows, orders)
    leaves: dict[str, Any] = {}
    for path, name in zip(paths, names, strict=False):
        try:
            converted = _convert(layers[path], dict(found[name]), needs[path], orders[path])
        except ValueError as error:
            shapes = {key: tensor.shape for key, tensor in found[name].items()}
            raise ValueError(
                f"The module {name!r}, with {shapes}, does not fit "
                f"{layers[path]} at {path!r}: {error}"
            ) from None
        leaves |= {join(path, leaf): value for leaf, value in converted.items()}
    if len(paths) != len(names):
        extra = (
            f"layers {paths[len(names) :]}"
            if paths[len(names) :]
            else f"modules {names[len(paths) :]}"
        )
        raise ValueError(f"The {extra} have nothing to match them.")
    return transfer(model, jax.random.key(0), x, unflatten_paths(leaves), {})


def split_modules(state_dict: Mapping[str, Any]) -> dict[str, Tensors]:
    """Tensors by module: numbered siblings in their order, and a parent after its children."""
    if not isinstance(state_dict, Mapping):
        raise TypeError(f"Expected module.state_dict(), but got a {type(state_dict).__name__}.")
    found: dict[str, Tensors] = {}
    for key, tensor in state_dict.items():
        module, _, name = str(key).rpartition(".")
        if recurrent := re.fullmatch(r"(\w+_[ih]h)_(l\d+(?:_reverse)?)", name):
            module, name = f"{module}.{recurrent[2]}".lstrip("."), recurrent[1]
        if not hasattr(tensor, "shape"):
            raise TypeError(
                f"A state_dict holds tensors, but {key!r} is a {type(tensor).__name__}."
            )
        if name != "num_batches_tracked":
            array = tensor.detach().cpu().float() if hasattr(tensor, "detach") else tensor
            found.setdefault(module, {})[name] = np.asarray(array).astype(np.float32)

    seen: dict[tuple[str, ...], int] = {}

    def place(module: str) -> list[float]:
        parts = tuple(filter(None, module.split(".")))
        ranks = [
            int(p) if p.isdecimal() else seen.setdefault(parts[: i + 1], len(seen))
            for i, p in enumerate(parts)
        ]
        return [*ranks, float("inf")]

    return {module: found[module] for module in sorted(found, key=place)}


def _trace_order(
    layer: Layer, path: str, order: Order, rows: dict[str, Row], orders: dict[str, Order]
) -> Order:
    """Record the order of each layer's input features in `orders`, and give that of the output."""
    layer = layer.core
    if not layer.children:
        orders[path] = order
        shape: tuple[int, ...] = getattr(rows[path].input, "shape", ())
        if layer.kind == "reshape":
            raise ValueError(
                f"The order of PyTorch's axes at the reshape {path!r} cannot be known."
            )
        if layer.kind == "flatten" and _is_channels_first_in_torch(path, rows):
            channels_first = np.arange(np.prod(shape[1:])).reshape(shape[-1], *shape[1:-1])
            return np.moveaxis(channels_first, 0, -1).ravel()
        return None if layer.kind == "dense" else order

    ends = []
    for name, child in layer.children.items():
        ends.append(_trace_order(child, join(path, name), order, rows, orders))
        order = ends[-1] if layer.kind == "serial" else order
    ends += [order] if layer.kind == "residual" and len(ends) == 1 else []
    if layer.kind != "serial" and any(end is not None for end in ends):
        raise ValueError(
            f"Flattened maps are merged at {path!r}, so their order cannot be followed."
        )
    return ends[-1]


def _is_channels_first_in_torch(path: str, rows: dict[str, Row]) -> bool:
    """Images are. Input `(N, length, features)` is only if a convolution or a pool made it."""
    rank = len(getattr(rows[path].input, "shape", ()))
    before = [row.kind for row in itertools.takewhile(lambda row: row.path != path, rows.values())]
    for kind in reversed(before if rank == 3 else []):
        if kind in ("dense", "rnn", "lstm", "gru"):
            return False
        if "conv" in kind or "pool" in kind:
            return True
    return rank > 3


def _convert(layer: Layer, tensors: Tensors, needs: dict[str, Any], order: Order) -> Tensors:
    def take(*names: str) -> np.ndarray:
        for name in names:
            if name in tensors:
                return tensors.pop(name)
        raise ValueError(f"it has no {names[0]}.")

    converted = {}
    if layer.kind in ("rnn", "lstm", "gru"):
        converted = {"kernel": take("weight_ih").T, "recurrent_kernel": take("weight_hh").T}
        if "recurrent_bias" in needs:
            converted |= {"bias": take("bias_ih"), "recurrent_bias": take("bias_hh")}
        elif "bias" in needs:
            converted["bias"] = take("bias_ih") + take("bias_hh")
    elif "kernel" in needs:
        converted["kernel"] = _kernel(layer, take("weight"), needs["kernel"].shape, order)
        order = None
    for name in needs.keys() - converted.keys():
        vector = take(*_VECTORS.get(name, (name,)))
        vector = vector.ravel() if vector.size == max(vector.shape, default=1) else vector
        converted[name] = (
            vector[order] if order is not None and vector.shape == order.shape else vector
        )
    if tensors:
        raise ValueError(f"{list(tensors)} would be left over.")
    for name, value in converted.items():
        if value.shape != needs[name].shape:
            raise ValueError(f"{name} must be {needs[name].shape}, but comes to {value.shape}.")
    return converted


def _kernel(layer: Layer, weight: np.ndarray, shape: tuple[int, ...], order: Order) -> np.ndarray:
    if weight.ndim < 2:
        raise ValueError("its weight is not a kernel.")
    if layer.kind == "dense":
        # A convolution that covers its whole input is a dense layer on the flattened map.
        kernel = weight.reshape(len(weight), -1).T
        if weight.ndim > 2 and max(weight.shape[2:]) > 1 and order is None:
            raise ValueError("its weight is a convolution's.")
        return kernel[order] if order is not None and kernel.shape == shape else kernel
    if layer.kind == "conv_transpose":
        grouped = weight.reshape(layer.settings["groups"], -1, *weight.shape[1:]).swapaxes(1, 2)
        weight = grouped.reshape(-1, *grouped.shape[2:])
    return np.moveaxis(weight, (0, 1), (-1, -2))
