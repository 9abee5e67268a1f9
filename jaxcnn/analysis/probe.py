"""Seeing inside a model by rewriting it. The result is still a pure function."""

from collections.abc import Callable, Collection, Iterable

from jaxcnn.core.layer import Layer, Params, State, as_layer, init_shapes
from jaxcnn.core.matching import check_weights, one_tree
from jaxcnn.core.mode import Mode, eval_mode
from jaxcnn.core.paths import flatten_paths, rewrite, unflatten_paths, walk
from jaxcnn.core.shapes import PyTree
from jaxcnn.core.wrappers import require_path, shared, wrapper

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
        require_path(model, path)
    check_weights(model, params, state, x, "The weights do not fit the model")

    def attach(path: str, layer: Layer) -> Layer:
        if path not in paths and layer.kind != "max_pool":
            return layer

        def apply(params: Params, state: State, x: PyTree, mode: Mode) -> tuple[PyTree, State]:
            y, updated = layer.apply(params, state, x, mode)
            return tap(path, x, y) if path in paths else y, updated

        # Under this kind, `serial` no longer moves a pool ahead of the layer before it.
        return Layer(layer.init, apply, "tapped")

    thawed, leaves = thaw(model), one_tree(params, state)
    trees = (
        unflatten_paths({p: leaves[p] for p in flatten_paths(t)}) for t in init_shapes(thawed, x)
    )
    return rewrite(thawed, attach).apply(next(trees), next(trees), x, mode)[0]


def thaw(model: Layer) -> Layer:
    """The same function without `frozen` and `remat`, whose inner traces would also reach a tap."""

    def unwrap(layer: Layer) -> Layer:
        if layer.wrapped is None:
            return layer
        return {"frozen": _in_eval_mode, "shared": shared, "remat": as_layer}[layer.kind](
            unwrap(layer.wrapped)
        )

    return rewrite(model, lambda path, layer: unwrap(layer))


def _in_eval_mode(layer: Layer) -> Layer:
    def apply(params: Params, state: State, x: PyTree, mode: Mode) -> tuple[PyTree, State]:
        return layer.apply(params, state, x, Mode(False, mode.key))

    return wrapper("thawed", layer, layer.init, apply, _in_eval_mode)


def activations(
    model: Layer,
    params: Params,
    state: State,
    x: PyTree,
    paths: str | Iterable[str] | None = None,
    mode: Mode | None = None,
) -> PyTree:
    """The output of the layer at one path; or, for several paths or for all, a dict of them.

    `mode` defaults to eval mode. A layer that runs more than once, inside `shared`, gives a tuple.

    Example:
        >>> model, x = jc.serial(jc.conv(4, 3), jc.relu(), jc.max_pool(2)), jnp.ones((1, 8, 8, 1))
        >>> jc.activations(model, *model.init(jax.random.key(0), x), x, "relu_0").shape
        (1, 8, 8, 4)
    """
    model = as_layer(model)
    if paths is None:
        paths = [path for path, _ in walk(model) if path]
    seen: dict[str, list[PyTree]] = {
        path: [] for path in ([paths] if isinstance(paths, str) else paths)
    }

    def keep(path: str, x: PyTree, y: PyTree) -> PyTree:
        seen[path].append(y)
        return y

    run_tapped(model, params, state, x, mode or eval_mode(), seen, keep)
    found = {path: ys[0] if len(ys) == 1 else tuple(ys) for path, ys in seen.items()}
    return found[paths] if isinstance(paths, str) else found
