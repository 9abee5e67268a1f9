"""The layers that PyTorch's modules must fill, and the order of the features that reach each."""

import dataclasses
import itertools
import math
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.extend.core import jaxprs_in_params

from jaxcnn.core import ops
from jaxcnn.core.flow import trace_flow
from jaxcnn.core.layer import Layer, init_shapes
from jaxcnn.core.matching import one_tree
from jaxcnn.core.paths import join, leaves_under, walk
from jaxcnn.core.shapes import PyTree
from jaxcnn.core.taps import call_shapes, core_inputs
from jaxcnn.layers.dense import dense
from jaxcnn.layers.patches import Patches

Shape = tuple[int, ...]

#: Layers that hold dense layers, which are modules of their own in PyTorch.
_PARTS = {ops.SqueezeExcite: ("reduce", "expand"), ops.Attention: ("qkv", "output")}
#: PyTorch has the channels first around these.
_ON_MAPS = (
    *(ops.Windowed, ops.ConvTranspose, ops.GlobalPool, ops.InstanceNorm),
    *(ops.Upsample, ops.Resize, ops.PixelShuffle),
)


@dataclasses.dataclass(frozen=True, eq=False)
class Features:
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

    @property
    def op(self) -> ops.Op | None:
        return _arithmetic(self.layer.op)


def find_slots(model: Layer, x: PyTree) -> list[Slot]:
    """The layers with weights, in the order in which they first run."""
    calls, weights = call_shapes(model, x), one_tree(*init_shapes(model, x))
    slots: dict[str, list[Slot]] = {}

    def follow(path: str, features: Features) -> Features:
        layer = model[path].core
        if not layer.children:
            slots.setdefault(path, _leaf_slots(layer, path, leaves_under(weights, path), features))
            before, after = (_first_shape(tree) for tree in calls[path][0])
            return _features_after(_arithmetic(layer.op), path, before, after, features)
        if isinstance(layer.op, ops.Module):
            return follow_module(path, features)

        is_chain, ends = isinstance(layer.op, ops.Serial), []
        for name in layer.children:
            ends.append(follow(join(path, name), features))
            features = ends[-1] if is_chain else features
        if isinstance(layer.op, ops.Residual) and len(ends) == 1:
            ends.insert(0, features)
        return ends[-1] if is_chain else _merged(ends, path)

    def follow_module(path: str, features: Features) -> Features:
        flow = trace_flow(model[path].core, core_inputs(model[path], [calls[path][0][0]])[0])
        computed, latest = Features(), features

        def resolved(facts: PyTree) -> Features:
            # What the forward function computes is taken to keep the layout that came last.
            guess = Features(channels_first=latest.channels_first)
            found = [guess if one is computed else one for one in jax.tree.leaves(facts)]
            return found[0] if len(found) == 1 else _merged(found, path)

        def child(name: str, facts: PyTree) -> Features:
            nonlocal latest
            latest = follow(join(path, name), resolved(facts))
            return latest

        outputs, operands = flow.follow(features, child, computed)
        if _reorders_features(flow.jaxpr) or any(one.order is not None for one in operands):
            raise ValueError(
                f"The order of flattened features cannot be followed through the forward function "
                f"at {path!r}. Flatten with a jc.flatten() child and hand its output straight to "
                f"the next, or reshape with the channels first, as PyTorch does."
            )
        return resolved(outputs)

    follow("", Features())
    for path, _ in walk(model):
        if path not in calls and leaves_under(weights, path):
            raise ValueError(
                f"The layer at {path!r} runs only in training, so it cannot be matched. Load "
                f"the model without it, and add it with jc.transfer."
            )
    return list(itertools.chain.from_iterable(slots.values()))


def _arithmetic(op: ops.Op | None) -> ops.Op | None:
    return op.layer if isinstance(op, ops.SpectralNorm) else op


def _leaf_slots(layer: Layer, path: str, weights: dict[str, Any], features: Features) -> list[Slot]:
    if not weights:
        return []
    if type(layer.op) not in _PARTS:
        return [Slot(path, layer, {name: w.shape for name, w in weights.items()}, features)]
    slots = []
    for name in _PARTS[type(layer.op)]:
        part = leaves_under(weights, name)
        slots += _leaf_slots(dense(part["bias"].size), join(path, name), part, Features())
    return slots


def _merged(ends: list[Features], path: str) -> Features:
    if any(end.order is not None for end in ends):
        raise ValueError(
            f"Flattened maps are merged at {path!r}, so their order cannot be followed."
        )
    return ends[-1] if ends else Features()


def _reorders_features(jaxpr: Any) -> bool:
    """Whether it reshapes between rows and channels-last maps, whose order is not PyTorch's."""
    transposes = [equation for equation in jaxpr.eqns if equation.primitive.name == "transpose"]
    transposed = {id(variable) for one in transposes for variable in (*one.invars, *one.outvars)}
    for equation in jaxpr.eqns:
        if any(map(_reorders_features, jaxprs_in_params(equation.params))):
            return True
        if equation.primitive.name == "reshape":
            ends = equation.invars[0], equation.outvars[0]
            rows, maps = sorted(ends, key=lambda variable: variable.aval.ndim)
            is_flattening = rows.aval.ndim == 2 and maps.aval.ndim > 2
            mixes = is_flattening and 1 < maps.aval.shape[-1] < rows.aval.shape[-1]
            if mixes and id(maps) not in transposed:
                return True
    return False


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
    if isinstance(op, ops.Recurrent | ops.Embedding):
        return Features()
    return Features(channels_first=isinstance(op, _ON_MAPS) or features.channels_first)


def _channels_first_order(shape: Shape) -> np.ndarray | None:
    """For each value of a flattened channels-last `shape`, its index with the channels first."""
    if math.prod(shape[:-1]) == 1:
        return None
    channels_first = np.arange(math.prod(shape)).reshape(shape[-1], *shape[:-1])
    return np.moveaxis(channels_first, 0, -1).ravel()
