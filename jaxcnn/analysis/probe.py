"""The outputs of a model's inner layers."""

from collections.abc import Iterable

from jax.extend.core import get_opaque_trace_state

from jaxcnn.core.layer import Layer, Params, State, as_layer
from jaxcnn.core.mode import Mode, eval_mode
from jaxcnn.core.paths import walk
from jaxcnn.core.shapes import PyTree
from jaxcnn.core.taps import outputs_by_path, require_reachable, run_tapped


def activations(
    model: Layer,
    params: Params,
    state: State,
    x: PyTree,
    paths: str | Iterable[str] | None = None,
    mode: Mode | None = None,
) -> PyTree:
    """The output of the layer at one path; or, for several paths or for all, a dict of them.

    `mode` defaults to eval mode. A layer that runs more than once gives a tuple.

    Example:
        >>> model, x = jc.serial(jc.conv(4, 3), jc.relu(), jc.max_pool(2)), jnp.ones((1, 8, 8, 1))
        >>> jc.activations(model, *model.init(jax.random.key(0), x), x, "relu_0").shape
        (1, 8, 8, 4)
    """
    model = as_layer(model)
    if paths is None:
        wanted = [path for path, _ in walk(model) if path]
    else:
        wanted = [paths] if isinstance(paths, str) else list(paths)
    seen: dict[str, list[PyTree]] = {path: [] for path in wanted}
    trace = get_opaque_trace_state()

    def keep(path: str, x: PyTree, y: PyTree) -> PyTree:
        if paths is not None:
            require_reachable(trace)
        if get_opaque_trace_state() == trace:
            seen[path].append(y)
        return y

    run_tapped(model, params, state, x, mode or eval_mode(), seen, keep)
    found = outputs_by_path(seen, [path for path in wanted if seen[path] or paths is not None])
    return found[paths] if isinstance(paths, str) else found
