"""Running a trained model over a whole data set."""

from typing import Any

from jaxcnn.core.layer import Layer, Params, State, as_layer
from jaxcnn.core.shapes import PyTree
from jaxcnn.training import checks
from jaxcnn.training.batches import open_batches, open_inputs
from jaxcnn.training.losses import cross_entropy
from jaxcnn.training.objective import Metrics, Objective, Score
from jaxcnn.training.pixel_range import check_pixel_range
from jaxcnn.training.scoring import Forward, collect_outputs, run_ahead, score_data


def predict(model: Layer, params: Params, state: State, x: Any, *, batch_size: int = 128) -> PyTree:
    """The model's raw outputs in eval mode, as NumPy arrays, for arrays or an iterable of batches.

    Example:
        >>> model, x = jc.dense(2), jnp.ones((300, 4))
        >>> jc.predict(model, *model.init(jax.random.key(0), x), x).shape
        (300, 2)
    """
    model, batches = as_layer(model), open_inputs(x, batch_size)
    checks.check_layout(model, batches.example[0])
    check_pixel_range(model, batches)
    forward = Forward(model, params, state)
    return collect_outputs(forward.batches(batches), forward.bind)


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
    """The loss and the metrics in eval mode, each over every sample of `data`.

    Example:
        >>> model, data = jc.identity(), (jnp.eye(3), jnp.array([0, 1, 2]))
        >>> jc.evaluate(model, {}, {}, data)["accuracy"]
        1.0
    """
    model, objective = as_layer(model), Objective.of(loss, metrics)
    batches = open_batches(data, batch_size)
    checks.check_layout(model, batches.example[0])
    check_pixel_range(model, batches)
    checks.check_head(model, objective)
    forward = Forward(model, params, state)
    checks.check_values(batches, objective, forward.output_shape(batches.example))
    totals = forward.jit(objective.totals, objective.identity and ("totals", objective.identity))
    running = run_ahead(forward.batches(batches), forward.bind)
    scores = score_data(running, [objective], lambda outputs, y: totals(outputs, forward.put(y)))
    return {name: float(scores[name][0]) for name in objective.names}
