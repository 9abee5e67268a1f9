"""Noticing images that have been scaled already, before a model scales them from 0–255 again."""

import collections
from collections.abc import Callable, Collection

import jax
import jax.numpy as jnp
import numpy as np

from jaxcnn.core import ops
from jaxcnn.core.layer import Layer, init_shapes
from jaxcnn.core.mode import eval_mode
from jaxcnn.core.paths import walk
from jaxcnn.core.shapes import PyTree
from jaxcnn.core.taps import run_tapped
from jaxcnn.training.batches import Arrays, Batch, Batches

#: The brightest that a 0–1 image gets, with some noise or a cubic filter's overshoot.
_BRIGHTEST_SCALED = 1.5
#: The range of images that have been standardised with ImageNet's statistics, or similar ones.
_DARKEST_STANDARDISED, _BRIGHTEST_STANDARDISED = -2.2, 2.9
#: Below this, a value is no filter's undershoot of black.
_CLEARLY_NEGATIVE = -0.25


def check_pixel_range(
    model: Layer, batches: Batches, augment: Callable[[Batch], Batch] | None = None
) -> None:
    """Refuse scaled images for a model that takes 0–255.

    Arrays are judged as a whole, so they may hold any number of dark images, and a stream by its
    first batch.
    """
    scalers = {path: layer for path, layer in walk(model) if _takes_bytes(layer.core.op)}
    batch = _scaled_batch(batches) if scalers else None
    if batch is None:
        return
    # The augmentation, or the model itself, may bring them back to 0–255.
    x, _ = augment(batch) if augment else batch
    for path, pixels in _values_reaching(model, scalers, x).items():
        if _looks_scaled(pixels):
            raise ValueError(
                f"The images seem to be scaled already: they run from {pixels.min():.3g} to "
                f"{pixels.max():.3g}. The model takes 0–255, and scales them itself with "
                f"{scalers[path]} at {path!r}. Pass them unscaled, as in x * 255 for images from 0 "
                f"to 1, or take that layer out with jc.replace. If they really are this dark, pass "
                f"them as uint8."
            )


def _takes_bytes(op: ops.Op | None) -> bool:
    """Whether `op` brings values from 0 to 255 down to about 1."""
    match op:
        case ops.Rescale():
            return bool(1 / 257 < np.asarray(op.factor) < 1 / 126)
        case ops.Normalize():
            return bool(np.min(op.std) >= 32 and np.max(op.std) <= 256)
    return False


def _scaled_batch(batches: Batches) -> Batch | None:
    """A batch with an input that looks scaled, if that input is nowhere too bright to be."""
    samples = batches.batches() if isinstance(batches, Arrays) else [(batches.example, 0)]
    suspects = list(range(len(jax.tree.leaves(batches.example[0]))))
    found: dict[int, Batch] = {}
    for batch, _ in samples:
        inputs = jax.tree.leaves(batch[0])
        suspects = [index for index in suspects if _could_be_scaled(inputs[index])]
        if not suspects:
            return None
        found |= {i: batch for i in suspects if i not in found and _looks_scaled(inputs[i])}
    return next((found[index] for index in suspects if index in found), None)


def _could_be_scaled(x: np.ndarray) -> bool:
    if not x.size or not jnp.issubdtype(x.dtype, jnp.floating):
        return False
    return bool(x.min() >= _DARKEST_STANDARDISED and x.max() <= _BRIGHTEST_STANDARDISED)


def _looks_scaled(x: np.ndarray) -> bool:
    if not _could_be_scaled(x):
        return False
    if x.min() < _CLEARLY_NEGATIVE:
        return True
    # Whole numbers are the darkest levels of 0–255.
    return bool(x.max() <= _BRIGHTEST_SCALED and (x % 1).any())


def _values_reaching(model: Layer, paths: Collection[str], x: PyTree) -> dict[str, np.ndarray]:
    """All that each of the layers at `paths` is given. Nothing after them is compiled or run."""
    seen: dict[str, list[np.ndarray]] = collections.defaultdict(list)

    def note(path: str, x: PyTree, y: PyTree) -> PyTree:
        # A callback, since the layer may run inside a scan or a vmap.
        jax.debug.callback(seen[path].append, x)
        return y

    def run(x: PyTree) -> None:
        params, state = jax.tree.map(jnp.zeros_like, init_shapes(model, x))
        run_tapped(model, params, state, x, eval_mode(jax.random.key(0)), paths, note)

    jax.jit(run)(x)
    jax.effects_barrier()
    return {path: np.concatenate(parts, axis=None) for path, parts in seen.items() if parts}
