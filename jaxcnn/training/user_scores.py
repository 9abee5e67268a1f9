"""Calling a user's own loss or metric, and refusing one that would give a wrong number."""

import inspect
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxcnn.core.shapes import PyTree, abstract, describe
from jaxcnn.training.accumulation import Metric, spread_over_pixels
from jaxcnn.training.broadcasts import refuse_broadcasts
from jaxcnn.training.totals import Totals


def users_totals(
    name: str, fn: Callable[..., Any], outputs: PyTree, targets: PyTree, kept: Array
) -> Totals:
    """The totals of a function that gives a value for each sample or pixel."""
    if _asks_for_kept(fn):
        mask = spread_over_pixels(kept, outputs)
        values = _call_with_mask(name, lambda y, t, m: fn(y, t, kept=m), outputs, targets, mask)
    else:
        refuse_broadcasts(name, fn, outputs, targets, len(kept))
        values = fn(outputs, targets)
    if getattr(values, "shape", ())[:1] != (len(kept),):
        raise ValueError(
            f"The {name} must give one value per sample, shape ({len(kept)},), but gave "
            f"{describe(values)}. Leave the mean over the batch to jaxcnn."
        )
    if values.shape[: kept.ndim] != kept.shape:
        kept = kept.any(range(1, kept.ndim))  # It has averaged over the pixels itself.
    return Totals.of(jnp.asarray(values), kept)


def users_statistics(
    name: str, metric: Metric, outputs: PyTree, targets: PyTree, kept: Array
) -> PyTree:
    """What `metric` measures in one batch."""
    count, kept = len(kept), spread_over_pixels(kept, outputs)
    measured = _call_with_mask(name, metric.measure, outputs, targets, kept)
    statistics = jax.tree.map(jnp.asarray, measured)
    have_rows = [leaf.shape[:1] == (count,) for leaf in jax.tree.leaves(statistics)]
    if metric.gather and not all(have_rows):
        raise ValueError(
            f"With gather=True, {name} must measure a row for each of the {count} samples, but "
            f"gave {describe(statistics)}."
        )
    if not metric.gather and any(have_rows):
        # That may be chance, as with as many classes as samples.
        doubled = jax.tree.map(_doubled, abstract((outputs, targets, kept)))
        if describe(jax.eval_shape(metric.measure, *doubled)) != describe(statistics):
            raise ValueError(
                f"{name} must measure sums over the batch, but gave {describe(statistics)} for "
                f"{count} samples. Sum them, or pass gather=True."
            )
    return statistics


def first_length(*trees: PyTree) -> int:
    """The length of the first array in `trees` that has one."""
    return next((len(leaf) for leaf in jax.tree.leaves(trees) if leaf.ndim), 0)


def _asks_for_kept(fn: Callable[..., Any]) -> bool:
    return "kept" in inspect.signature(fn).parameters


def _call_with_mask(
    name: str, fn: Callable[..., Any], outputs: PyTree, targets: PyTree, kept: Array
) -> Any:
    def on_any_batch(outputs: PyTree, targets: PyTree) -> Any:
        shape = first_length(targets, outputs), *kept.shape[1:]
        return fn(outputs, targets, jnp.ones(shape, bool))

    refuse_broadcasts(name, on_any_batch, outputs, targets, len(kept))
    return fn(outputs, targets, kept)


def _doubled(leaf: Any) -> Any:
    return leaf.update(shape=(2 * leaf.shape[0], *leaf.shape[1:])) if leaf.shape else leaf
