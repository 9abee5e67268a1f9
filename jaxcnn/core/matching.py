"""Matching trees of weights to a model."""

from collections.abc import Iterable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxcnn.core.errors import LayerError, join
from jaxcnn.core.layer import Layer, Params, State, as_layer, init_shapes
from jaxcnn.core.paths import flatten_paths, unflatten_paths
from jaxcnn.core.shapes import PyTree

#: A shape in which `None` stands for any size.
Sketch = tuple[int | None, ...]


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
    Only those under the paths in `fresh` are initialised, as `model.init(key, x)` would. Any other
    that is missing, left over or of another shape is an error.

    Example:
        >>> key, old = jax.random.key(0), jc.serial(body=jc.dense(8), head=jc.dense(10))
        >>> new = jc.serial(body=jc.frozen(jc.dense(8)), head=jc.dense(2))
        >>> params, state = jc.transfer(new, key, (1, 4), *old.init(key, (1, 4)), fresh=["head"])
        >>> list(params), list(state)
        (['head'], ['body'])
    """
    model, renewed = as_layer(model), [fresh] if isinstance(fresh, str) else list(fresh)
    needed = [flatten_paths(tree) for tree in init_shapes(model, x)]
    given, shapes = one_tree(params, state), needed[0] | needed[1]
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
    new_params, new_state = (unflatten_paths({p: leaves[p] for p in tree}) for tree in needed)
    return new_params, new_state


def one_tree(params: Params, state: State) -> dict[str, Any]:
    """The leaves of both trees by path."""
    first, second = flatten_paths(params), flatten_paths(state)
    if both := first.keys() & second.keys():
        raise LayerError(f"{min(both)!r} is in both params and state. Each needs its own name.")
    return first | second


def check_weights(model: Layer, params: Params, state: State, x: PyTree, complaint: str) -> None:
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
        return _sketch(layer.wrapped, path, frozen or layer.kind == "frozen", unknown)
    if layer.children:
        parts = [_sketch(c, join(path, n), frozen, unknown) for n, c in layer.children.items()]
        return {name: shape for part in parts for name, shape in part.items()}
    try:
        # A size that is the same for a tiny input and a huge one does not depend on the input.
        sketches = [_shapes(*init_shapes(layer, x)) for x in layer.probes or ()] or [{}]
    except LayerError:
        sketches = []  # Its initialiser takes only some shapes.
    if layer.probes is None or not sketches:
        unknown += [join("params", path), join("state", path)]
        return {}
    sketch = {}
    for name in sketches[0]:
        tree, leaf = name.split("/", 1)
        sizes = zip(*(one[name] for one in sketches), strict=True)
        shape = tuple(n[0] if len(set(n)) == 1 else None for n in sizes)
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
    more = [f"and {len(problems) - 4} more"] if len(problems) > 4 else []
    return "; ".join(problems[:4] + more) + "." if problems else ""


def _fits(sketch: Sketch, shape: tuple[int, ...]) -> bool:
    return len(sketch) == len(shape) and all(
        n in (None, m) for n, m in zip(sketch, shape, strict=True)
    )


def _is_under(path: str, roots: list[str]) -> bool:
    return any(f"{path}/".startswith(f"{root.rstrip('/')}/") for root in roots)
