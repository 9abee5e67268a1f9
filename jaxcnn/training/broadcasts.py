"""Finding the broadcasts in a user's loss or metric that give a plausible but wrong number."""

import enum
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import jax
from jax.extend.core import Jaxpr, Literal, jaxprs_in_params, subjaxprs

from jaxcnn.core.shapes import PyTree, abstract, describe

# Operations after which a class number is still just that number, at most scaled or shifted.
_KEEP_LABELS = {"add", "broadcast_in_dim", "convert_element_type", "div", "mul", "neg", "reshape"}


class _Origin(enum.Enum):
    OUTPUTS = enum.auto()
    LABELS = enum.auto()
    OTHER = enum.auto()


def refuse_broadcasts(
    name: str, fn: Callable[..., Any], outputs: PyTree, targets: PyTree, count: int
) -> None:
    """Refuse `fn` if it lines up axes of `outputs` and `targets` that have nothing in common.

    NumPy's rules allow that only for an axis of length 1, or one that happens to be as long as
    the batch of `count` samples. So `fn` is traced for a batch whose length no other axis has.
    """
    shapes = abstract((outputs, targets))
    lengths = {length for leaf in jax.tree.leaves(shapes) for length in leaf.shape[1:]}
    if not lengths & {1, count}:
        return
    size = next(n for n in itertools.count(2 * count, count) if n not in lengths)
    problem = (
        f"The {name} broadcasts outputs {describe(outputs)} against targets {describe(targets)}"
    )
    outputs, targets = jax.tree.map(lambda leaf: _resized(leaf, count, size), shapes)

    jaxpr = _try_to_trace(fn, outputs, targets)
    if jaxpr is None:
        if count in lengths:
            raise ValueError(
                f"{problem}, which fit only because another axis is as long as the batch, {count}. "
                f"Give the two the same shape; for class numbers, use jc.losses.cross_entropy."
            )
    elif _pairs_samples(jaxpr, size) and not _means_to_pair(fn, outputs, targets, size):
        raise ValueError(
            f"{problem}, comparing every sample with every other. Add or drop the targets' last "
            f"axis of length 1."
        )
    elif _is_column(outputs, targets) and _scales_by_labels(jaxpr, outputs.shape):
        raise ValueError(
            f"{problem}, multiplying every output by the one target. If the targets are class "
            f"numbers, turn them into one-hot rows, or use jc.losses.cross_entropy."
        )


def _resized(leaf: Any, count: int, size: int) -> Any:
    return leaf.update(shape=(size, *leaf.shape[1:])) if leaf.shape[:1] == (count,) else leaf


def _try_to_trace(fn: Callable[..., Any], outputs: PyTree, targets: PyTree) -> Jaxpr | None:
    try:
        return jax.make_jaxpr(lambda *pair: fn(*pair))(outputs, targets).jaxpr
    except (TypeError, ValueError, IndexError, AssertionError):
        return None


def _shapes_made(jaxpr: Jaxpr) -> Iterator[tuple[int, ...]]:
    for eqn in jaxpr.eqns:
        yield from (getattr(variable.aval, "shape", ()) for variable in eqn.outvars)
    for inner in subjaxprs(jaxpr):
        yield from _shapes_made(inner)


def _pairs_samples(jaxpr: Jaxpr, size: int) -> bool:
    return any(shape.count(size) > 1 for shape in _shapes_made(jaxpr))


def _means_to_pair(fn: Callable[..., Any], outputs: PyTree, targets: PyTree, size: int) -> bool:
    """Whether `fn` pairs samples whatever the targets' last axis, as a contrastive loss does."""
    output_shapes = [leaf.shape for leaf in jax.tree.leaves(outputs)]

    def drop_axis(leaf: Any) -> Any:
        return leaf.update(shape=leaf.shape[:-1]) if leaf.shape[-1:] == (1,) else leaf

    def add_axis(leaf: Any) -> Any:
        return leaf.update(shape=(*leaf.shape, 1)) if (*leaf.shape, 1) in output_shapes else leaf

    leaves, structure = jax.tree.flatten(targets)
    for change in (drop_axis, add_axis):
        changed = list(map(change, leaves))
        one_by_one = [[*leaves[:i], leaf, *leaves[i + 1 :]] for i, leaf in enumerate(changed)]
        for candidate in [changed, *one_by_one]:
            jaxpr = _try_to_trace(fn, outputs, jax.tree.unflatten(structure, candidate))
            if jaxpr is not None and not _pairs_samples(jaxpr, size):
                return False
    return True


def _is_column(outputs: PyTree, targets: PyTree) -> bool:
    """Whether they are like `(N, classes)` and `(N, 1)`."""
    shape: tuple[int, ...] = getattr(outputs, "shape", ())
    return len(shape) > 1 and shape[-1] > 1 and getattr(targets, "shape", ()) == (*shape[:-1], 1)


def _scales_by_labels(jaxpr: Jaxpr, shape: tuple[int, ...]) -> bool:
    """Whether a value for each class is multiplied by the label, as if that were a one-hot row."""
    products: list[tuple[int, ...]] = []
    _follow(jaxpr, [_Origin.OUTPUTS, _Origin.LABELS], products)
    return shape in products


def _follow(jaxpr: Jaxpr, inputs: list[_Origin], products: list[tuple[int, ...]]) -> list[_Origin]:
    """The origins of `jaxpr`'s results. Adds each product of outputs and labels to `products`."""
    origins = dict(zip(jaxpr.invars, inputs, strict=True))

    def origin(atom: Any) -> _Origin:
        return _Origin.OTHER if isinstance(atom, Literal) else origins.get(atom, _Origin.OTHER)

    for eqn in jaxpr.eqns:
        given, called = list(map(origin, eqn.invars)), list(jaxprs_in_params(eqn.params))
        if eqn.primitive.name == "mul" and set(given) == {_Origin.OUTPUTS, _Origin.LABELS}:
            products.append(getattr(eqn.outvars[0].aval, "shape", ()))
        if len(called) == 1 and _is_plain_call(eqn, called[0]):
            results = _follow(called[0], given, products)
        elif _Origin.OUTPUTS in given:
            results = [_Origin.OUTPUTS] * len(eqn.outvars)
        elif _Origin.LABELS in given and eqn.primitive.name in _KEEP_LABELS:
            results = [_Origin.LABELS]
        else:
            continue
        origins.update(zip(eqn.outvars, results, strict=True))
    return list(map(origin, jaxpr.outvars))


def _is_plain_call(eqn: Any, called: Jaxpr) -> bool:
    return (len(eqn.invars), len(eqn.outvars)) == (len(called.invars), len(called.outvars))
