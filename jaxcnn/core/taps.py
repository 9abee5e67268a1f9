"""Seeing inside a model by rewriting it. The result is still a pure function."""

from collections.abc import Callable, Collection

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
    check_weights(model, params, state, x, "The weights do not fit the model")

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


def leaf_shapes(model: Layer, x: PyTree) -> dict[str, list[tuple[PyTree, PyTree]]]:
    """The input and output shapes of each call of each layer without children, in running order."""
    calls: dict[str, list[tuple[PyTree, PyTree]]] = {}
    leaves = {path for path, layer in walk(model) if not layer.children}

    def note(path: str, x: PyTree, y: PyTree) -> PyTree:
        calls.setdefault(path, []).append((abstract(x), abstract(y)))
        return y

    def run(params: Params, state: State, x: PyTree) -> PyTree:
        return run_tapped(model, params, state, x, eval_mode(jax.random.key(0)), leaves, note)

    jax.eval_shape(run, *init_shapes(model, x), abstract(x))
    return calls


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
