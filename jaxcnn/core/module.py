"""Layers whose forward pass is a plain JAX function."""

import contextlib
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.extend.core import jaxpr_as_fun

from jaxcnn.core import ops
from jaxcnn.core.container import Call, Wiring, container, name_children
from jaxcnn.core.contract import require_signature
from jaxcnn.core.deferred import finish
from jaxcnn.core.errors import LayerError, inside
from jaxcnn.core.layer import Layer, Params, State, afresh, is_pair, output_shape
from jaxcnn.core.made_by import Keywords, MadeBy
from jaxcnn.core.mode import Mode, fold
from jaxcnn.core.printing import format_call, format_value
from jaxcnn.core.shapes import PyTree, abstract


def module(
    forward: Callable[[Any, PyTree], PyTree], /, **children: Layer | Sequence[Layer]
) -> Layer:
    """A layer that computes `forward(m, x)`, in which `m.name(x)` runs the child of that name.

    Any JAX code may stand between the calls, and `m.mode` is the mode. A child that is called twice
    shares its weights, draws anew and updates its state in turn. A list of children is named
    `name_0`, `name_1` and so on, and `m.name` is the list.

    Example:
        >>> def forward(m, inputs):
        ...     x, t = inputs
        ...     return x + m.mix(jax.nn.silu(x + m.time(t)[:, None, None]))
        >>> block = jc.module(forward, time=jc.dense(8), mix=jc.conv(8, 3))
        >>> params, state = block.init(jax.random.key(0), ((1, 6, 6, 8), (1, 4)))
        >>> params["time"]["kernel"].shape
        (4, 8)
    """
    require_signature(forward, "forward", "m, x")
    attributes, named = _name(children)

    def wire(children: Mapping[str, Layer], call: Call, x: PyTree, mode: Mode) -> PyTree:
        y = forward(Children(attributes, call, mode), finish(x))
        if y is None or any(map(callable, jax.tree.leaves(y))):
            raise LayerError(f"forward must return arrays, but gave {y!r:.100}.")
        return y

    def arguments(children: Mapping[str, Layer]) -> list[str]:
        def text(names: str | list[str]) -> str:
            if isinstance(names, str):
                return repr(children[names])
            return f"[{format_call('', [repr(children[name]) for name in names])[1:-1]}]"

        return [format_value(forward), *(f"{k}={text(names)}" for k, names in attributes.items())]

    return container(
        MadeBy(module, {"forward": forward}, attributes),
        ops.Module(forward),
        name_children((), named),
        wire,
        init_children=_init_by_tracing,
        arguments=arguments,
    )


class Children:
    """The `m` of a forward function: a function for each child, and the mode."""

    def __init__(self, attributes: Keywords, call: Call, mode: Mode) -> None:
        self.mode = mode
        for keyword, names in attributes.items():
            if isinstance(names, str):
                setattr(self, keyword, _runner(call, names))
            else:
                setattr(self, keyword, [_runner(call, name) for name in names])

    def __getattr__(self, name: str) -> Any:
        raise AttributeError(f"The module has no child {name!r}. m has {list(vars(self))}.")


def _runner(call: Call, name: str) -> Callable[..., PyTree]:
    def run(*inputs: PyTree, mode: Mode | None = None) -> PyTree:
        if len(inputs) != 1:
            raise LayerError(
                f"gave {name!r} {len(inputs)} arguments, but a layer takes one. Pass several "
                f"inputs as a tuple: m.{name}((x, y))."
            )
        return finish(call(name, inputs[0], mode))

    return run


def _name(children: Mapping[str, Any]) -> tuple[Keywords, dict[str, Any]]:
    """The names that each keyword stands for, and the children by name."""
    attributes: dict[str, str | list[str]] = {}
    named: dict[str, Any] = {}
    for keyword, given in children.items():
        if isinstance(given, list | tuple) and not is_pair(given):
            members = {f"{keyword}_{index}": child for index, child in enumerate(given)}
            attributes[keyword] = list(members)
        else:
            members, attributes[keyword] = {keyword: given}, keyword
        taken = {"mode"} if keyword == "mode" else members.keys() & named.keys()
        if taken:
            raise LayerError(f"cannot name a child {min(taken)!r}: the name is taken.", "module")
        named |= members
    return attributes, named


def _init_by_tracing(
    children: Mapping[str, Layer], wire: Wiring, key: Array, x: PyTree
) -> dict[str, tuple[Params, State]]:
    """Trace the forward function to find each child's input, and then draw their weights."""
    inits: dict[str, _TracedInit] = {}

    def call(outer: Mode, name: str, x: PyTree, mode: Mode | None = None) -> PyTree:
        with inside(name):
            if name not in inits:
                inits[name] = _TracedInit(children[name], key, abstract(x))
            params, state = inits[name].shapes
            y = _output_in(mode or outer, children[name], params, state, x)
        return jax.tree.map(lambda leaf: jnp.zeros(leaf.shape, leaf.dtype), y)

    def run(x: PyTree, mode: Mode) -> PyTree:
        return wire(children, functools.partial(call, mode), x, mode)

    jax.eval_shape(run, x, Mode(False, key))
    if len(inits) < len(children):  # Such as an auxiliary head.
        jax.eval_shape(run, x, Mode(True, key))
    if unused := [name for name in children if name not in inits]:
        raise LayerError(f"never calls {unused}, in either mode. Call each child, or leave it out.")
    return {name: inits[name](fold(key, name)) for name in children}


class _TracedInit:
    """A layer's `init`, traced once for both its shapes and its values.

    Calling `init` for each would double the work at every level of nested modules.
    """

    def __init__(self, layer: Layer, key: Array, x: PyTree) -> None:
        trace = jax.make_jaxpr(lambda key: layer.init(key, x), return_shape=True)
        self.jaxpr, self.shapes = trace(key)

    def __call__(self, key: Array) -> tuple[Params, State]:
        leaves = map(jnp.asarray, jaxpr_as_fun(self.jaxpr)(key))
        return jax.tree.unflatten(jax.tree.structure(self.shapes), leaves)


def _output_in(mode: Mode, layer: Layer, params: Params, state: State, x: PyTree) -> PyTree:
    if mode.training:
        # An example batch may be too small to train on, as one sample is for a batch norm.
        with contextlib.suppress(LayerError):
            return jax.eval_shape(afresh(layer.apply), params, state, x, mode)[0]
    return output_shape(layer, params, state, x)
