"""Matching trees of weights to a model."""

from collections.abc import Iterable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxcnn.core import ops
from jaxcnn.core.errors import LayerError
from jaxcnn.core.fingerprint import array_digest, fingerprint
from jaxcnn.core.layer import Layer, Params, Sketch, State, amend, as_layer, init_shapes
from jaxcnn.core.mode import is_key
from jaxcnn.core.paths import flatten_paths, join, rewrite_leaves, unflatten_paths
from jaxcnn.core.shapes import PyTree

_MISFIT = "The weights do not fit the model"


def with_weights(layer: Layer, params: Params, state: State) -> Layer:
    """The same layer, whose `init` gives copies of these weights whatever its key.

    Each inner layer holds its own, so they last through `replace`, `frozen` and nesting. They are
    matched by path across both trees, as in `transfer`.

    Example:
        >>> ones = jc.with_weights(jc.layer_scale(0.0), {"scale": jnp.ones(2)}, {})
        >>> jc.serial(body=ones).init(jax.random.key(0), (1, 2))
        ({'body': {'scale': Array([1., 1.], dtype=float32)}}, {})
    """
    if not (isinstance(params, Mapping) and isinstance(state, Mapping)):
        got = f"{type(params).__name__} and {type(state).__name__}"
        raise LayerError(f"needs params and state as dicts, but got {got}.", "with_weights")
    unclaimed = unflatten_paths(one_tree(params, state))
    needed: dict[str, Sketch] = {}
    checked: dict[str, Any] = {}

    def hold(path: str, leaf: Layer) -> Layer:
        weights = flatten_paths(_take_branch(unclaimed, path))
        # A user's layer declares no shapes, so its weights are checked by `init`.
        if leaf.weight_shapes is not None:
            checked.update({join(path, name): array for name, array in weights.items()})
            for name, shape in leaf.weight_shapes.items():
                needed[join(path, name.partition("/")[2])] = shape
        return leaf if leaf.weight_shapes == {} else _holding(leaf.without_weights or leaf, weights)

    model = rewrite_leaves(as_layer(layer), hold)
    if problems := _differences(needed, checked | flatten_paths(unclaimed)):
        raise LayerError(f"{_MISFIT}: {problems}", "with_weights")
    return model


def _take_branch(tree: dict[str, Any], path: str) -> dict[str, Any]:
    """Move the branch at `path` out of `tree`. It is empty if there is none."""
    for name in filter(None, path.split("/")):
        tree = tree.get(name, {})
        if not isinstance(tree, dict):
            return {}
    branch = dict(tree)
    tree.clear()
    return branch


def _holding(layer: Layer, weights: Mapping[str, Any]) -> Layer:
    """`layer`, starting from `weights`, which are by path."""
    # Our own copies, which the caller can neither write to nor donate.
    held = {
        path: leaf if isinstance(leaf, jax.core.Tracer) or is_key(leaf) else np.array(leaf)
        for path, leaf in weights.items()
    }

    def init(key: Array, x: PyTree) -> tuple[Params, State]:
        params, state = init_shapes(layer, x)
        shapes = one_tree(params, state)
        if problems := _differences({path: leaf.shape for path, leaf in shapes.items()}, held):
            raise LayerError(f"was given weights that do not fit its input: {problems}")
        copies = {path: jnp.array(held[path], leaf.dtype) for path, leaf in shapes.items()}
        return arrange(copies, params, state)

    values = fingerprint(inner={path: array_digest(leaf) for path, leaf in held.items()})
    known = fingerprint(inner={"layer": layer.fingerprint, "weights": values})
    return amend(layer, init=init, without_weights=layer, fingerprint=known)


def transfer(
    model: Layer,
    key: Array,
    x: PyTree,
    params: Params,
    state: State,
    fresh: str | Iterable[str] = (),
) -> tuple[Params, State]:
    """`(params, state)` for a changed `model`, from the trees of the model that it was.

    Leaves are matched by path across both trees, so freezing or unfreezing a layer moves them.
    Only those under the paths in `fresh` are drawn anew, even in a model that `with_weights` made.
    Any other that is missing, left over or of another shape is an error.

    Example:
        >>> key, old = jax.random.key(0), jc.serial(body=jc.dense(8), head=jc.dense(10))
        >>> new = jc.serial(body=jc.frozen(jc.dense(8)), head=jc.dense(2))
        >>> params, state = jc.transfer(new, key, (1, 4), *old.init(key, (1, 4)), fresh=["head"])
        >>> list(params), list(state)
        (['head'], ['body'])
    """
    model = rewrite_leaves(as_layer(model), lambda path, leaf: leaf.without_weights or leaf)
    renewed = [fresh] if isinstance(fresh, str) else list(fresh)
    needed = init_shapes(model, x)
    given, shapes = one_tree(params, state), one_tree(*needed)
    for path in renewed:
        if not any(_is_under(leaf, [path]) for leaf in (*shapes, *given)):
            raise LayerError(f"fresh names {path!r}, where there are no weights.", "transfer")
    kept = {path: leaf for path, leaf in given.items() if not _is_under(path, renewed)}
    wanted = {path: leaf.shape for path, leaf in shapes.items() if not _is_under(path, renewed)}
    if problems := _differences(wanted, kept):
        raise LayerError(f"{problems} List the layers that changed in fresh=.", "transfer")

    def draw(key: Array) -> dict[str, Array]:
        return {p: leaf for p, leaf in one_tree(*model.init(key, x)).items() if p not in kept}

    # Compiled, so that the weights which are kept are never drawn.
    leaves = {path: jnp.asarray(leaf, shapes[path].dtype) for path, leaf in kept.items()}
    leaves |= jax.jit(draw)(key) if renewed else {}
    return arrange(leaves, *needed)


def arrange(leaves: Mapping[str, Any], params: Params, state: State) -> tuple[Params, State]:
    """`leaves`, which are by path, as trees like `params` and `state`: `one_tree` undone."""

    def like(tree: dict[str, Any]) -> dict[str, Any]:
        return unflatten_paths({path: leaves[path] for path in flatten_paths(tree)})

    return like(params), like(state)


def one_tree(params: Params, state: State) -> dict[str, Any]:
    """The leaves of both trees by path."""
    first, second = flatten_paths(params), flatten_paths(state)
    if both := first.keys() & second.keys():
        raise LayerError(f"{min(both)!r} is in both params and state. Each needs its own name.")
    return first | second


def check_weights(
    model: Layer, params: Params, state: State, x: PyTree, complaint: str = _MISFIT
) -> None:
    """Refuse trees that are not `model`'s. Without `x`, sizes that depend on it are not checked."""
    given = flatten_paths({"params": params, "state": state})
    if x is None:
        unknown: list[str] = []
        needed = _sketch(model, "", False, unknown)
        given = {path: leaf for path, leaf in given.items() if not _is_under(path, unknown)}
    else:
        needed = _shapes(*init_shapes(model, x))
    if problems := _differences(needed, given):
        raise LayerError(f"{complaint}: {problems}")


def _sketch(layer: Layer, path: str, frozen: bool, unknown: list[str]) -> dict[str, Sketch]:
    """The shapes under `layer`, as far as settings fix them. Users' layers go in `unknown`."""
    if layer.wrapped:
        return _sketch(layer.wrapped, path, frozen or isinstance(layer.op, ops.Frozen), unknown)
    if layer.children or isinstance(layer.op, ops.Serial):
        parts = [_sketch(c, join(path, n), frozen, unknown) for n, c in layer.children.items()]
        return {name: shape for part in parts for name, shape in part.items()}
    if layer.weight_shapes is None:
        unknown += [join("params", path), join("state", path)]
        return {}
    sketch = {}
    for name, shape in layer.weight_shapes.items():
        tree, _, leaf = name.partition("/")
        sketch[join("state" if frozen else tree, path, leaf)] = shape
    return sketch


def _shapes(params: Params, state: State) -> dict[str, Sketch]:
    return {p: leaf.shape for p, leaf in flatten_paths({"params": params, "state": state}).items()}


def _differences(needed: Mapping[str, Sketch], given: Mapping[str, Any]) -> str:
    problems = []
    for path, shape in needed.items():
        if path not in given:
            problems.append(f"{path} is missing")
        elif not _fits(shape, jnp.shape(given[path])):
            problems.append(f"{path} has shape {jnp.shape(given[path])}, not {shape}")
    problems += [f"{path} is left over" for path in given if path not in needed]
    if len(problems) > 4:
        problems[4:] = [f"and {len(problems) - 4} more"]
    return "; ".join(problems) + "." if problems else ""


def _fits(sketch: Sketch, shape: tuple[int, ...]) -> bool:
    return len(sketch) == len(shape) and all(
        n in (None, m) for n, m in zip(sketch, shape, strict=True)
    )


def _is_under(path: str, roots: list[str]) -> bool:
    return any(f"{path}/".startswith(f"{root.rstrip('/')}/") for root in roots)
