"""Seeing inside a model by rewriting it. The result is still a pure function."""

from collections.abc import Callable, Collection, Mapping, Sequence

import jax
from jax.extend.core import get_opaque_trace_state

from jaxcnn.core import ops
from jaxcnn.core.errors import LayerError
from jaxcnn.core.layer import Layer, Params, State, init_shapes
from jaxcnn.core.matching import arrange, check_weights, one_tree
from jaxcnn.core.mode import Mode, eval_mode
from jaxcnn.core.paths import layer_at, rewrite, walk
from jaxcnn.core.shapes import PyTree, abstract
from jaxcnn.core.wrappers import wrapper

#: `tap(path, x, y)` sees a layer's input and output, and gives the output to go on with.
Tap = Callable[[str, PyTree, PyTree], PyTree]
#: By path, the input and output shapes of each call of a layer that runs in eval mode.
Calls = dict[str, list[tuple[PyTree, PyTree]]]


def run_tapped(
    model: Layer,
    params: Params,
    state: State,
    x: PyTree,
    mode: Mode,
    paths: Collection[str],
    tap: Tap,
) -> PyTree:
    """The model's output, with `tap` after the layers at `paths` and nothing fused."""
    for path in paths:
        layer_at(model, path)
    check_weights(model, params, state, x)

    def attach(path: str, layer: Layer) -> Layer:
        return layer if path not in paths and layer.children else tapped(path, layer)

    def tapped(path: str, layer: Layer) -> Layer:
        def apply(params: Params, state: State, x: PyTree, mode: Mode) -> tuple[PyTree, State]:
            y, updated = layer.apply(params, state, x, mode)
            return tap(path, x, y) if path in paths else y, updated

        # A wrapper takes no deferred values, so it is not fused with its neighbours.
        return wrapper(lambda other: tapped(path, other), None, layer, layer.init, apply)

    thawed = thaw(model)
    params, state = arrange(one_tree(params, state), *init_shapes(thawed, x))
    return rewrite(thawed, attach).apply(params, state, x, mode)[0]


def require_reachable(trace: object) -> None:
    """Refuse to take a value out of a trace other than `trace`, which JAX would not allow."""
    if get_opaque_trace_state() != trace:
        raise LayerError(
            "runs inside a JAX transformation, such as lax.scan, lax.cond or vmap, so its output "
            "cannot be read. Ask for the module around it, or use a Python loop."
        )


def outputs_by_path(seen: Mapping[str, list[PyTree]], paths: Sequence[str]) -> dict[str, PyTree]:
    """The output of each of those layers, or a tuple of them if it ran more than once."""
    if idle := [path for path in paths if not seen.get(path)]:
        raise LayerError(f"There is no output at {idle}, which did not run in this mode.")
    return {path: seen[path][0] if len(seen[path]) == 1 else tuple(seen[path]) for path in paths}


def call_shapes(model: Layer, x: PyTree) -> Calls:
    """The input and output shapes of each call of each layer, in the order in which they end."""
    calls: Calls = {}

    def note(path: str, x: PyTree, y: PyTree) -> PyTree:
        calls.setdefault(path, []).append((abstract(x), abstract(y)))
        return y

    def run(params: Params, state: State, x: PyTree) -> PyTree:
        paths = {path for path, _ in walk(model)}
        return run_tapped(model, params, state, x, eval_mode(jax.random.key(0)), paths, note)

    jax.eval_shape(run, *init_shapes(model, x), abstract(x))
    return calls


def core_inputs(layer: Layer, inputs: list[PyTree]) -> list[PyTree]:
    """What the calls of `layer.core` get, when those of `layer` get `inputs`."""
    if isinstance(layer.op, ops.Shared):
        inputs = [one for x in inputs for one in x]
    return core_inputs(layer.wrapped, inputs) if layer.wrapped else inputs


def thaw(model: Layer) -> Layer:
    """The same function without `frozen` and `remat`, whose inner traces would also reach a tap."""

    def unwrap(layer: Layer) -> Layer:
        if layer.wrapped is None or layer.rewrap is None:
            return layer
        inner = unwrap(layer.wrapped)
        match layer.op:
            case ops.Frozen():
                return _in_eval_mode(inner)
            case ops.Remat():
                return inner
        return layer.rewrap(inner)

    return rewrite(model, lambda path, layer: unwrap(layer))


def _in_eval_mode(layer: Layer) -> Layer:
    def apply(params: Params, state: State, x: PyTree, mode: Mode) -> tuple[PyTree, State]:
        return layer.apply(params, state, x, Mode(False, mode.key))

    return wrapper(_in_eval_mode, None, layer, layer.init, apply)
