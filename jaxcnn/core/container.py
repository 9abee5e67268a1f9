"""What every layer with children shares: their names, their keys and their parts of the trees."""

import collections
import contextvars
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, Protocol

import jax
from jax import Array
from jax.extend.core import get_opaque_trace_state

from jaxcnn.core import ops
from jaxcnn.core.contract import require_only
from jaxcnn.core.deferred import defer, finish, like
from jaxcnn.core.errors import LayerError, inside
from jaxcnn.core.fingerprint import fingerprint
from jaxcnn.core.layer import Apply, Layer, Params, State, as_layer, output_shape
from jaxcnn.core.made_by import MadeBy
from jaxcnn.core.mode import MissingKeyError, Mode, eval_mode, fold
from jaxcnn.core.printing import format_value
from jaxcnn.core.repeats import is_unchanged, shared_traces
from jaxcnn.core.shapes import PyTree

_NESTED = "inside a JAX transformation, such as lax.scan, lax.cond or vmap"
#: Output shapes by layer and input, so that repeated blocks are traced once. They are kept only
#: while the outermost `init` runs.
_known_outputs: contextvars.ContextVar[dict[tuple, PyTree]] = contextvars.ContextVar("outputs")


class Call(Protocol):
    """Gives a child's output; `mode` stands in for the container's.

    The output, and a container's input, may be deferred: a wiring must `finish` such a value
    before it computes with it, or gives it to a second child.
    """

    def __call__(self, name: str, x: PyTree, mode: Mode | None = None) -> PyTree: ...


#: Routes a container's input through its children, by `call`.
Wiring = Callable[[Mapping[str, Layer], Call, PyTree, Mode], PyTree]
#: Gives each child's `(params, state)`, from a key and the shapes of the container's input.
InitChildren = Callable[
    [Mapping[str, Layer], Wiring, Array, PyTree], Mapping[str, tuple[Params, State]]
]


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
    made_by: MadeBy,
    op: ops.Op,
    children: Mapping[str, Layer],
    wire: Wiring,
    *,
    init_children: InitChildren | None = None,
    arguments: Callable[[Mapping[str, Layer]], list[str]] | None = None,
) -> Layer:
    """A layer that routes its input through `children` with `wire`.

    `wire` must depend on nothing but the type of `op` and the settings, which make the fingerprint.
    Without `init_children`, it must call each child once, and take shapes in place of arrays.
    """
    settings = made_by.settings
    applies = {name: child.apply for name, child in children.items()}
    if isinstance(op, ops.Serial):
        applies |= shared_traces(children)

    def init(key: Array, x: PyTree) -> tuple[Params, State]:
        trees = (init_children or _init_in_turn)(children, wire, key, x)
        params = {name: params for name, (params, _) in trees.items()}
        state = {name: state for name, (_, state) in trees.items()}
        return _without_empty(params), _without_empty(state)

    def apply(params: Params, state: State, x: PyTree, mode: Mode) -> tuple[PyTree, State]:
        call = _Calls(children, applies, params, dict(state), mode)
        y = wire(children, call, x, mode)
        require_only("params", params, children)
        require_only("state", state, children)
        return like(x, y), _without_empty(call.state)

    def rebuild(others: Mapping[str, Layer]) -> Layer:
        return container(
            made_by, op, others, wire, init_children=init_children, arguments=arguments
        )

    inner = {name: child.fingerprint for name, child in children.items()}
    return Layer(
        init,
        apply,
        made_by.function.__name__,
        settings,
        children,
        rebuild,
        op=op,
        fuses=True,
        fingerprint=fingerprint(type(op), tuple(settings.items()), inner=inner),
        arguments=lambda: arguments(children) if arguments else _arguments(children, settings),
        made_by=made_by,
    )


def _init_in_turn(
    children: Mapping[str, Layer], wire: Wiring, key: Array, x: PyTree
) -> dict[str, tuple[Params, State]]:
    trees, known = {}, _known_outputs.get({})

    def call(name: str, x: PyTree, mode: Mode | None = None) -> PyTree:
        with inside(name):
            trees[name] = children[name].init(fold(key, name), x)
            if children[name].fingerprint is None:
                return output_shape(children[name], *trees[name], x)
            leaves, structure = jax.tree.flatten(x)
            case = children[name].fingerprint, structure, *leaves
            if case not in known:
                known[case] = output_shape(children[name], *trees[name], x)
            return known[case]

    token = _known_outputs.set(known)
    try:
        wire(children, call, x, eval_mode())
    finally:
        _known_outputs.reset(token)
    return trees


@dataclass
class _Calls:
    """The `Call` of one `apply`. It gives each call its own key, and the child's latest state."""

    children: Mapping[str, Layer]
    applies: Mapping[str, Apply]
    params: Params
    state: State
    mode: Mode
    counts: collections.Counter[str] = field(default_factory=collections.Counter)
    trace: object = field(default_factory=get_opaque_trace_state)

    def __call__(self, name: str, x: PyTree, mode: Mode | None = None) -> PyTree:
        child, state = self.children[name], self.state.get(name, {})
        is_nested = get_opaque_trace_state() != self.trace
        if mode is None:
            # A loop's body is traced once, so one key would give every round the same draw.
            mode = Mode(self.mode.training) if is_nested else self.mode
        mode = mode.fold(f"{name}/{self.counts[name]}" if self.counts[name] else name)
        self.counts[name] += 1

        given = defer(x) if child.fuses else finish(x)
        with inside(name), jax.named_scope(name):
            try:
                y, updated = self.applies[name](self.params.get(name, {}), state, given, mode)
            except MissingKeyError as error:
                if is_nested:
                    error.problem = (
                        f"is random, and runs {_NESTED}. Give each round a key of its own: "
                        f"m.{name}(x, mode=m.mode.fold(index))."
                    )
                raise
            if not is_nested:
                self.state[name] = updated
            elif not is_unchanged(state, updated):
                raise LayerError(
                    f"updates its state {_NESTED}, where the update would be lost. Use a Python "
                    f"loop, jnp.where or jc.remat instead, or a layer with no state.",
                    child.kind,
                )
        return y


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
