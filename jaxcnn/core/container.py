"""What every layer with children shares: their names, their keys and their parts of the trees."""

import collections
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from jax import Array

from jaxcnn.core import ops
from jaxcnn.core.contract import require_only
from jaxcnn.core.deferred import defer, finish, like
from jaxcnn.core.errors import LayerError, inside
from jaxcnn.core.fingerprint import fingerprint
from jaxcnn.core.layer import Layer, Params, State, as_layer, output_shape
from jaxcnn.core.mode import Mode, fold
from jaxcnn.core.printing import format_value
from jaxcnn.core.shapes import PyTree

#: `call(name, x)` gives that child's output. It, and a container's input, may be deferred: a wiring
#: must `finish` such a value before it computes with it, or gives it to a second child.
Call = Callable[[str, PyTree], PyTree]
#: Routes a container's input through its children, by `call`.
Wiring = Callable[[Mapping[str, Layer], Call, PyTree], PyTree]


def name_children(positional: Iterable[Any], named: Mapping[str, Any]) -> dict[str, Layer]:
    """Name the positional layers by kind and count, and the others by their keywords."""
    layers = [as_layer(candidate) for candidate in positional]
    children = dict(zip(_automatic_names(layers), layers, strict=True))
    for name, candidate in named.items():
        if name in children or not name or "/" in name:
            raise LayerError(f"cannot name a child {name!r}: names are unique, and have no '/'.")
        children[name] = as_layer(candidate)
    return children


def container(
    kind: str, op: ops.Op, children: Mapping[str, Layer], wire: Wiring, **settings: Any
) -> Layer:
    """A layer that routes its input through `children` with `wire`, calling each child once.

    `wire` must depend on nothing but the type of `op` and `settings`, which make the fingerprint.
    """

    def init(key: Array, x: PyTree) -> tuple[Params, State]:
        params: Params = {}
        state: State = {}

        def call(name: str, x: PyTree) -> PyTree:
            with inside(name):
                params[name], state[name] = children[name].init(fold(key, name), x)
                return output_shape(children[name], params[name], state[name], x)

        wire(children, call, x)
        return _without_empty(params), _without_empty(state)

    def apply(params: Params, state: State, x: PyTree, mode: Mode) -> tuple[PyTree, State]:
        updated: State = {}

        def call(name: str, x: PyTree) -> PyTree:
            given = defer(x) if children[name].fuses else finish(x)
            with inside(name):
                y, updated[name] = children[name].apply(
                    params.get(name, {}), state.get(name, {}), given, mode.fold(name)
                )
            return y

        y = wire(children, call, x)
        require_only("params", params, children)
        require_only("state", state, children)
        return like(x, y), _without_empty(updated)

    inner = {name: child.fingerprint for name, child in children.items()}
    return Layer(
        init,
        apply,
        kind,
        settings,
        children,
        rebuild=lambda others: container(kind, op, others, wire, **settings),
        op=op,
        fuses=True,
        fingerprint=fingerprint(type(op), tuple(settings.items()), inner=inner),
        arguments=lambda: _arguments(children, settings),
    )


def _automatic_names(layers: Iterable[Layer]) -> list[str]:
    counts: collections.Counter[str] = collections.Counter()
    names = []
    for layer in layers:
        while layer.wrapped and not isinstance(layer.op, ops.Shared):
            layer = layer.wrapped
        names.append(f"{layer.kind}_{counts[layer.kind]}")
        counts[layer.kind] += 1
    return names


def _without_empty(tree: dict[str, Any]) -> dict[str, Any]:
    return {name: part for name, part in tree.items() if part}


def _arguments(children: Mapping[str, Layer], settings: Mapping[str, Any]) -> list[str]:
    arguments, positional = [], True
    automatic = _automatic_names(children.values())
    for (name, child), expected in zip(children.items(), automatic, strict=True):
        positional = positional and name == expected
        if positional:
            arguments.append(repr(child))
        elif name.isidentifier():
            arguments.append(f"{name}={child}")
        else:
            arguments.append(f"**{{{name!r}: {child}}}")
    return arguments + [f"{name}={format_value(value)}" for name, value in settings.items()]
