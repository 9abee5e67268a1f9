"""Running a trained model over a whole data set."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from jaxcnn.core.layer import Layer, Params, State, as_layer
from jaxcnn.core.shapes import PyTree
from jaxcnn.training import checks, compiled
from jaxcnn.training.batches import Batches, open_batches, open_inputs
from jaxcnn.training.losses import cross_entropy
from jaxcnn.training.objective import Metrics, Objective, Score
from jaxcnn.training.scoring import Forward, collect_outputs, mean_scores


def predict(model: Layer, params: Params, state: State, x: Any, *, batch_size: int = 128) -> PyTree:
    """The model's raw outputs in eval mode, as NumPy arrays, for arrays or an iterable of batches.

    Example:
        >>> model, x = jc.dense(2), jnp.ones((300, 4))
        >>> jc.predict(model, *model.init(jax.random.key(0), x), x).shape
        (300, 2)
    """
    batches = open_inputs(x, batch_size)
    return collect_outputs(batches, compiled_forward(as_layer(model), params, state, batches))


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
    batches = open_batches(data, batch_size)
    forward = compiled_forward(model, params, state, batches)
    checks.check_head(model, objective)
    checks.check_values(batches, objective, forward.output_shape(batches.example[0]))
    totals = compiled.jit(objective.totals, objective.identity and ("totals", objective.identity))
    scores = mean_scores(batches, objective, lambda batch: totals(forward(batch[0]), batch[1]))
    return {name: float(score) for name, score in scores.items()}


def compiled_forward(model: Layer, params: Params, state: State, batches: Batches) -> Forward:
    """The model in eval mode, as a function of the inputs of one of `batches`."""
    checks.check_layout(model, batches.example[0])
    return Forward(model, params, state)


def over_samples(batches: Batches, fn: Callable[[Any], PyTree], axis: int = 0) -> PyTree:
    parts = [
        jax.tree.map(lambda a, n=real: np.asarray(a).take(range(n), axis), fn(batch))
        for batch, real in batches.batches()
    ]
    return jax.tree.map(lambda *leaves: np.concatenate(leaves, axis), *parts)
