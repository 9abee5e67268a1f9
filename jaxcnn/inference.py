"""Running a trained model over a whole data set."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax import Array

from jaxcnn.core.layer import Layer, Params, State, as_layer, output_shape
from jaxcnn.core.mode import eval_mode
from jaxcnn.core.shapes import PyTree, describe
from jaxcnn.training import checks
from jaxcnn.training.batches import Feed, count, open_feed, open_inputs
from jaxcnn.training.losses import cross_entropy
from jaxcnn.training.objective import Metrics, Objective, Score
from jaxcnn.training.step import Batch

_measure = jax.jit(Objective.measure, static_argnums=0)


def predict(model: Layer, params: Params, state: State, x: Any, *, batch_size: int = 128) -> PyTree:
    """The model's raw outputs in eval mode, as NumPy arrays, for arrays or an iterable of batches.

    Example:
        >>> model, x = jc.dense(2), jnp.ones((300, 4))
        >>> jc.predict(model, *model.init(jax.random.key(0), x), x).shape
        (300, 2)
    """
    feed = open_inputs(x, batch_size)
    forward = compiled_forward(as_layer(model), params, state, feed)
    return over_samples(feed, lambda batch: forward(batch[0]))


def evaluate(
    model: Layer,
    params: Params,
    state: State,
    data: Any,
    *,
    loss: Score = cross_entropy,
    metrics: Metrics = (),
    batch_size: int = 128,
) -> dict[str, float]:
    """The loss and the metrics in eval mode, each a mean over every sample of `data`.

    Example:
        >>> model, data = jc.identity(), (jnp.eye(3), jnp.array([0, 1, 2]))
        >>> jc.evaluate(model, {}, {}, data)["accuracy"]
        1.0
    """
    model, objective = as_layer(model), Objective.of(loss, metrics)
    feed = open_feed(data, batch_size)
    forward = compiled_forward(model, params, state, feed)
    checks.check_head(model, objective)
    checks.check_values(feed, objective, output_shape(model, params, state, feed.example[0]))
    scores = over_samples(feed, lambda batch: _measure(objective, forward(batch[0]), batch[1]))
    return {name: float(scores[name].mean(dtype=np.float64)) for name in objective.names}


def over_samples(feed: Feed, fn: Callable[[Batch], PyTree], axis: int = 0) -> PyTree:
    """`fn`'s results for every sample of `feed`, joined on the host along their sample `axis`."""

    def fetch(result: PyTree, size: int, real: int) -> PyTree:
        if any(leaf.shape[axis : axis + 1] != (size,) for leaf in jax.tree.leaves(result)):
            raise ValueError(
                f"Outputs need one row per sample, {size}, but are {describe(result)}."
            )
        return jax.tree.map(lambda a: np.asarray(a)[(slice(None),) * axis + (slice(real),)], result)

    # One batch is kept in flight, so the host reads data while the device works.
    results, pending = [], []
    for batch, real in feed.batches():
        pending.append((fn(batch), count(batch), real))
        if len(pending) > 1:
            results.append(fetch(*pending.pop(0)))
    results.append(fetch(*pending.pop()))
    return jax.tree.map(lambda *parts: np.concatenate(parts, axis), *results)


def compiled_forward(
    model: Layer, params: Params, state: State, feed: Feed
) -> Callable[[PyTree], Array]:
    """The model in eval mode, as a function of a batch of `feed`'s inputs."""
    checks.check_layout(model, feed.example[0])
    # JAX keeps this program for as long as the model lives, so later calls do not compile.
    apply, weights = jax.jit(model.apply), jax.device_put((params, state))
    return lambda x: apply(*weights, x, eval_mode())[0]
