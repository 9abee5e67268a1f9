"""Ways to join layers."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp

from jaxcnn.core import ops
from jaxcnn.core.container import Call, container, name_children
from jaxcnn.core.deferred import Deferred, finish
from jaxcnn.core.errors import LayerError
from jaxcnn.core.layer import Layer, afresh
from jaxcnn.core.made_by import MadeBy
from jaxcnn.core.mode import Mode
from jaxcnn.core.ops import Merge
from jaxcnn.core.shapes import PyTree, describe
from jaxcnn.kernels.concat import concatenate
from jaxcnn.kernels.dtypes import widen


def serial(*layers: Layer, **named: Layer) -> Layer:
    """Apply layers one after another. Using one layer object twice makes two sets of weights.

    Example:
        >>> model = jc.serial(jc.dense(8), jc.relu(), head=jc.dense(2))
        >>> params, state = model.init(jax.random.key(0), (1, 4))
        >>> list(params)
        ['dense_0', 'head']
    """
    return container(MadeBy(serial, {}), ops.Serial(), name_children(layers, named), _chain)


def residual(body: Layer, shortcut: Layer | None = None) -> Layer:
    """`body(x) + x`, or `body(x) + shortcut(x)`. The two must have the same shape.

    Example:
        >>> jc.residual(jc.conv(8, 3), shortcut=jc.conv(8, 1))
        residual(body=conv(8, 3), shortcut=conv(8, 1))
    """
    named = {"body": body} if shortcut is None else {"body": body, "shortcut": shortcut}
    return container(MadeBy(residual, {}), ops.Residual(), name_children((), named), _add_shortcut)


def parallel(
    *branches: Layer, merge: Merge | Callable[..., PyTree] = "concat", **named: Layer
) -> Layer:
    """Give the input to every branch, and merge their outputs.

    `merge` is `"concat"` (on the channel axis), `"sum"`, `"product"` (axes of length 1 broadcast,
    for gates), `"dict"` (keyed by the branches' names), `None` (a tuple), or a function, which
    gets the outputs as its arguments.

    Example:
        >>> model = jc.parallel(jc.conv(8, 1), jc.conv(4, 3))
        >>> jc.summary(model, (1, 5, 5, 3)).output.shape
        (1, 5, 5, 12)
    """
    if not (callable(merge) or (isinstance(merge, str | None) and merge in _MERGES)):
        raise LayerError(
            f"merge must be one of {list(_MERGES)} or a function, but got {merge!r}.", "parallel"
        )
    children = name_children(branches, named)
    if not children:
        raise LayerError("needs at least one branch.", "parallel")

    def wire(children: Mapping[str, Layer], call: Call, x: PyTree, mode: Mode) -> PyTree:
        x = finish(x)
        outputs = {name: call(name, x) for name in children}
        if merge != "sum":
            outputs = {name: finish(y) for name, y in outputs.items()}
        if callable(merge):
            return _combine(afresh(merge), *outputs.values())
        return _MERGES[merge](outputs)

    op = ops.Branches(merge) if callable(merge) else ops.Parallel(merge)
    return container(MadeBy(parallel, {"merge": merge}), op, children, wire)


def _chain(children: Mapping[str, Layer], call: Call, x: PyTree, mode: Mode) -> PyTree:
    for name in children:
        x = call(name, x)
    return x


def _add_shortcut(children: Mapping[str, Layer], call: Call, x: PyTree, mode: Mode) -> PyTree:
    x = finish(x)
    y, skip = call("body", x), call("shortcut", x) if "shortcut" in children else x
    if describe(y) != describe(skip):
        raise LayerError(
            f"cannot add the body's {describe(y)} to the shortcut's {describe(skip)}. Give it a "
            f"shortcut of the body's shape, such as shortcut=jc.conv(features, 1, stride=stride)."
        )
    return _add(y, skip)


def _add(y: PyTree, other: PyTree) -> PyTree:
    if isinstance(y, Deferred):
        return y.plus(finish(other))
    return _combine(functools.partial(jax.tree.map, jnp.add), y, finish(other))


def _concat(outputs: dict[str, PyTree]) -> PyTree:
    if len({shape[:-1] for shape in _shapes(outputs)}) > 1:
        raise LayerError(f"needs shapes that differ only in channels, but got {describe(outputs)}.")
    return _combine(lambda *arrays: concatenate(arrays), *outputs.values())


def _sum(outputs: dict[str, PyTree]) -> PyTree:
    if len(set(_shapes(outputs))) > 1:
        raise LayerError(f"needs branches of one shape to sum, but got {describe(outputs)}.")
    return functools.reduce(_add, outputs.values())


def _product(outputs: dict[str, PyTree]) -> PyTree:
    shapes = _shapes(outputs)
    one_rank = len({len(shape) for shape in shapes}) == 1
    if not one_rank or any(len(set(lengths) - {1}) > 1 for lengths in zip(*shapes, strict=True)):
        raise LayerError(f"needs axes that are equal or of length 1, but got {describe(outputs)}.")
    return _combine(_multiply, *outputs.values())


def _multiply(*arrays: jax.Array) -> jax.Array:
    """The product, in which axes of length 1 broadcast."""
    dtype = jnp.result_type(*arrays)
    if jnp.issubdtype(dtype, jnp.floating):
        # A gate's gradient is a sum over all the positions that it is broadcast to.
        arrays = tuple(map(widen, arrays))
    return functools.reduce(jnp.multiply, arrays).astype(dtype)


def _shapes(outputs: dict[str, PyTree]) -> list[tuple[int, ...]]:
    if not all(hasattr(output, "shape") for output in outputs.values()):
        raise LayerError(f"merges single arrays, but got {describe(outputs)}. Try merge=None.")
    return [output.shape for output in outputs.values()]


def _combine(fn: Callable[..., PyTree], *values: PyTree) -> PyTree:
    """`fn(*values)`; during `init`, when there are only shapes, the shape of that."""
    if any(isinstance(leaf, jax.ShapeDtypeStruct) for leaf in jax.tree.leaves(values)):
        return jax.eval_shape(fn, *values)
    return fn(*values)


_MERGES: dict[Merge, Callable[[dict[str, PyTree]], Any]] = {
    "concat": _concat,
    "sum": _sum,
    "product": _product,
    "dict": dict,
    None: lambda outputs: tuple(outputs.values()),
}
