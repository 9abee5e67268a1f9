"""The outputs of a model's inner layers."""

from collections.abc import Iterable

from jaxcnn.core.layer import Layer, Params, State, as_layer
from jaxcnn.core.mode import Mode, eval_mode
from jaxcnn.core.paths import walk
from jaxcnn.core.shapes import PyTree
from jaxcnn.core.taps import run_tapped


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
