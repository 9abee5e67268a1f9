"""What a trainer's functions give on small fixed inputs.

Functions cannot be compared, and the text of their programs changes with every release of JAX.
Their results can be, and stay the same to rounding.
"""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array, lax

from jaxcnn.core.layer import Layer, Params, State
from jaxcnn.core.mode import eval_mode, is_key, train_mode
from jaxcnn.core.shapes import PyTree
from jaxcnn.training import optimizers
from jaxcnn.training.batches import Batch
from jaxcnn.training.carry import typed_like, widened
from jaxcnn.training.ignored import is_ignored
from jaxcnn.training.step import Trainer, TrainState

#: An array in a few numbers: its size, its count of NaNs and infinities, and then its root mean
#: square and two fixed projections.
Sketch = list[float]

#: Every early step, and then later ones about 0.2% apart: where a schedule is looked at.
STEP_COUNTS = np.concatenate([np.arange(2**14), np.geomspace(2**14, 2**24, 2**12)]).astype(np.int32)

# NumPy promises that this generator never changes. The length is a prime, so no axis repeats.
_NOISE = np.random.RandomState(0).uniform(-1, 1, 65537).astype(np.float32)
# Clipping and epsilons each show only at their own size of gradient.
_GRADIENT_SCALES = np.float32([1, 30, 1e-6, 1e-2, 1e3, 0.2, 1e-4])
_AUGMENTATION_DRAWS, _MOST_AUGMENTATION_DRAWS, _MOST_VALUES_TO_AUGMENT = 4, 256, 2**25
_MOST_LOSS_DRAWS = 64


def optimizer_response(
    optimizer: optax.GradientTransformation, params: Params, steps: int, counts: np.ndarray
) -> PyTree:
    """The updates for no gradient, for `steps` in a row, and for one step at each of `counts`."""
    tiny = jax.tree.map(lambda p: 0.05 * noise([min(n, 2) for n in p.shape]), params)
    try:
        return _optimizer_response(optimizer, tiny, steps, counts)
    except (TypeError, ValueError):
        # It holds arrays of the real shapes, such as a mask for pruning.
        whole = jax.tree.map(lambda p: 0.05 * noise(p.shape), params)
        return _optimizer_response(optimizer, whole, min(steps, 4), _a_few(counts))


def _optimizer_response(optimizer: Any, params: Params, steps: int, counts: np.ndarray) -> PyTree:
    params = jax.tree.map(jnp.asarray, params)
    first = optimizer.init(params)
    slow = params if optimizers.keeps_slow_params(first) else None
    start = TrainState(params, {}, first, None, jnp.int32(0), slow).optimizer_params

    def update(opt_state: Any, at: Any, scale: Any, phase: Any) -> Any:
        """One update on a parabola around `at`, with a slope that `phase` turns."""
        centre = at.fast if slow else at
        slope = jax.tree.map(lambda p: scale * jnp.cos(60 * p + phase), params)

        def value_fn(point: Params) -> Array:
            offset = optax.tree.sub(point, centre)
            return 1 + optax.tree.vdot(slope, offset) + optax.tree.vdot(offset, offset)

        return optimizers.update(
            optimizer,
            slope,
            opt_state,
            at,
            value=jnp.float32(1),
            value_fn=value_fn,
            grad_fn=jax.grad(value_fn),
        )

    def in_a_row(carry: Any, inputs: Any) -> Any:
        updates, opt_state = update(*carry, *inputs)
        carried = opt_state, optax.apply_updates(carry[1], updates)
        return typed_like(carry, carried), updates

    def at_count(number: Array) -> PyTree:
        def set_counter(leaf: Array) -> Array:
            is_counter = leaf.ndim == 0 and jnp.issubdtype(leaf.dtype, jnp.signedinteger)
            return number.astype(leaf.dtype) if is_counter else leaf

        updates, _ = update(jax.tree.map(set_counter, first), start, 1.0, 0.0)
        return jax.tree.map(lambda leaf: jnp.abs(leaf).sum(), updates)

    first = typed_like(first, first)
    first = widened(lambda opt_state: update(opt_state, start, 1.0, 0.0)[1], first)
    if jax.make_jaxpr(at_count)(counts[0]).effects:
        counts = _a_few(counts)  # Under vmap, a debug print is repeated in the program for each.
    inputs = np.resize(_GRADIENT_SCALES, steps), np.arange(steps, dtype=np.float32)
    return (
        update(first, start, 0.0, 0.0)[0],
        lax.scan(in_a_row, (first, start), inputs)[1],
        jax.vmap(at_count)(jnp.asarray(counts)),
    )


def _a_few(counts: np.ndarray) -> np.ndarray:
    return counts[:: math.ceil(len(counts) / 4)]


def model_response(model: Layer, weights: tuple[Params, State], x: PyTree) -> PyTree:
    """The outputs in both modes, and the new state."""

    def without_zeros(param: Array) -> Array:
        """A weight that starts at zero would hide all that comes before it."""
        small = 0.05 * jnp.cos(jnp.arange(param.size) % 101).reshape(param.shape)
        return jnp.where(param == 0, small.astype(param.dtype), param)

    params, state, key = jax.tree.map(without_zeros, weights[0]), weights[1], jax.random.key(0)
    return (
        model.apply(params, state, x, eval_mode(key))[0],
        model.apply(params, state, x, train_mode(key)),
    )


def augmentation_response(trainer: Trainer, batch: Batch) -> list[Batch]:
    keys = jax.random.split(jax.random.key(0), _AUGMENTATION_DRAWS)
    return [trainer.augmented(key, batch) for key in keys]


def augmentation_sums(trainer: Trainer, batch: Batch) -> Batch:
    """A weighted sum of each array in many draws, to show how often a whole batch is changed."""

    def weighted_sum(leaf: Array) -> Array:
        values = jnp.where(is_ignored(leaf), -1, leaf).ravel()
        return (values * jnp.cos(jnp.arange(values.size) % 101)).sum()

    def draw(key: Array) -> Batch:
        return jax.tree.map(weighted_sum, trainer.augmented(key, batch))

    affordable = _MOST_VALUES_TO_AUGMENT // sum(leaf.size for leaf in jax.tree.leaves(batch))
    draws = min(max(affordable, _AUGMENTATION_DRAWS), _MOST_AUGMENTATION_DRAWS)
    return lax.map(draw, jax.random.split(jax.random.key(0), draws))


def score_response(trainer: Trainer, draws: list[Batch], batch: Batch) -> dict[str, Array]:
    """The scores of `draws`, whose targets are like those of `batch` after augmentation."""
    before_augment = batch[1] if trainer.augment else None
    scores = [trainer.objective.measure(*draw, before_augment) for draw in draws]
    return jax.tree.map(lambda *values: jnp.stack(values), *scores)


def made_up(trainer: Trainer, batch: Batch, outputs: PyTree) -> dict[str, PyTree]:
    """From shapes: a `batch` to augment, an `x` for the model, and `draws` to score."""
    x, targets = trainer.example(batch)
    return {
        "batch": (_inputs(batch[0]), _targets(batch[1], outputs)),
        "x": _inputs(x),
        "draws": _draws(outputs, targets),
    }


def _inputs(shapes: PyTree) -> PyTree:
    """Bytes take any value, as pixels do; other whole numbers, which may be indices, 0 or 1."""

    def fill(leaf: Any) -> np.ndarray:
        unit = (noise(leaf.shape) + 1) / 2
        if jnp.issubdtype(leaf.dtype, jnp.inexact):
            return unit.astype(leaf.dtype)
        return (unit * 255 if leaf.dtype == np.uint8 else unit > 0.5).astype(leaf.dtype)

    return jax.tree.map(fill, shapes)


def _targets(shapes: PyTree, outputs: PyTree, draw: int = 0) -> PyTree:
    """Targets that a loss is likely to take: class numbers in turn, or rows that sum to 1."""
    output_shapes = [leaf.shape for leaf in jax.tree.leaves(outputs)]

    def fill(leaf: Any) -> np.ndarray:
        is_row = leaf.shape in output_shapes and len(leaf.shape) > 1 and leaf.shape[-1] > 1
        if is_row and jnp.issubdtype(leaf.dtype, jnp.inexact):
            weights = np.exp(3 * noise(leaf.shape))
            return (weights / weights.sum(-1, keepdims=True)).astype(leaf.dtype)
        shape = leaf.shape[:-1] if is_row else leaf.shape
        classes = leaf.shape[-1] if is_row else _classes(outputs)
        size = math.prod(shape)
        labels = (draw * size + np.arange(size)).reshape(shape) % classes
        return (labels[..., None] == np.arange(classes) if is_row else labels).astype(leaf.dtype)

    return jax.tree.map(fill, shapes)


def _draws(outputs: PyTree, targets: PyTree) -> list[Batch]:
    """Batches of outputs and targets, enough for every class to have its turn."""
    labels_a_draw = math.prod(jax.tree.leaves(outputs)[0].shape[:-1])
    draws = min(_MOST_LOSS_DRAWS, math.ceil(_classes(outputs) / labels_a_draw))
    values = jax.tree.map(lambda leaf: (3 * noise(leaf.shape)).astype(leaf.dtype), outputs)
    return [(values, _targets(targets, outputs, draw)) for draw in range(draws)]


def _classes(outputs: PyTree) -> int:
    """As many as the narrowest output can tell apart."""
    return max(2, min(a.shape[-1] if len(a.shape) > 1 else 2 for a in jax.tree.leaves(outputs)))


def noise(shape: Any, offset: int = 0) -> np.ndarray:
    """Fixed values from -1 to 1."""
    return _NOISE[(np.arange(math.prod(shape)) - offset) % len(_NOISE)].reshape(shape)


def sketch(tree: PyTree) -> list[Sketch]:
    sketches = []
    for leaf in jax.tree.leaves(tree):
        values = np.asarray(jax.random.key_data(leaf) if is_key(leaf) else leaf).ravel()
        values = (values.real + values.imag if values.dtype.kind == "c" else values).astype(float)
        finite = np.isfinite(values)
        values = np.where(finite, values, 0) / math.sqrt(max(1, values.size))
        projections = [
            float((values * noise(values.shape, offset)).sum()) for offset in (1000, 2000)
        ]
        sketches.append(
            [values.size, int((~finite).sum()), math.sqrt((values**2).sum()), *projections]
        )
    return sketches


def sketches_agree(first: list[Sketch], second: list[Sketch], tolerance: float) -> bool:
    """Whether each array is within `tolerance` of its twin, relative to its root mean square."""
    return len(first) == len(second) and all(
        a[:2] == b[:2] and np.allclose(a[2:], b[2:], rtol=0, atol=tolerance * max(a[2], b[2]))
        for a, b in zip(first, second, strict=True)
    )
