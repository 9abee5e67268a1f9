"""Running a compiled function over every sample: for outputs, and for scores."""

from collections.abc import Callable, Container, Iterator
from typing import Any

import jax
import numpy as np

from jaxcnn.core.layer import Layer, Params, State
from jaxcnn.core.mode import eval_mode
from jaxcnn.core.shapes import PyTree, describe
from jaxcnn.training import compiled
from jaxcnn.training.accumulation import Accumulators
from jaxcnn.training.arrays import count_samples
from jaxcnn.training.batches import Batch, Batches
from jaxcnn.training.objective import Objective


class Forward:
    """A model in eval mode with its weights, as a compiled function of a batch of inputs."""

    def __init__(self, model: Layer, params: Params, state: State) -> None:
        def forward(weights: tuple[Params, State], x: PyTree) -> PyTree:
            return model.apply(*weights, x, eval_mode())[0]

        identity = None if model.fingerprint is None else ("forward", model.fingerprint)
        self._program = compiled.jit(forward, identity)
        self._weights = jax.device_put((params, state))

    def __call__(self, x: PyTree) -> PyTree:
        return self._program(self._weights, x)

    def output_shape(self, x: PyTree) -> PyTree:
        """The shapes and dtypes of the outputs for `x`, which are not computed."""
        return self._program.output_shape(self._weights, x)


def collect_outputs(batches: Batches, forward: Callable[[PyTree], PyTree]) -> PyTree:
    """`forward(x)` for every sample, in order, as NumPy arrays."""

    def run(batch: Batch, real: int) -> PyTree:
        outputs, size = forward(batch[0]), count_samples(batch)
        if any(leaf.shape[:1] != (size,) for leaf in jax.tree.leaves(outputs)):
            raise ValueError(
                f"Outputs need one row per sample, {size}, but are {describe(outputs)}."
            )
        return outputs

    parts = [
        jax.tree.map(lambda leaf, real=real: leaf[:real], outputs)
        for outputs, real in _results(batches, run)
    ]
    return jax.tree.map(lambda *leaves: np.concatenate(leaves), *parts)


def score_data(
    batches: Batches,
    objectives: list[Objective],
    totals: Callable[[Batch], dict[str, PyTree]],
    unstack: Callable[[PyTree], list[PyTree]] = lambda tree: [tree],
    sound: Container[int] | None = None,
) -> dict[str, np.ndarray]:
    """Each score over all samples, in float64, with a value for each trial's objective.

    `totals(batch)` gives `Objective.totals`, with or without a first axis of trials, and `unstack`
    gives each trial's part of that. A `Metric` is scored only for the `sound` trials.
    """
    objective = objectives[0]

    def run(batch: Batch, real: int) -> dict[str, PyTree]:
        if objective.is_built_in:
            return totals(batch)
        # Any other function may relate samples to each other, so it must not see the padding.
        return totals((batch[0], jax.tree.map(lambda y: y[:real], batch[1])))

    # For each term of each mean: the sum of its values, and that of their weights.
    sums: dict[str, Any] = {name: 0 for name in objective.names if name not in objective.metrics}
    accumulators = Accumulators([own.metrics for own in objectives])
    for scores, real in _results(batches, run):
        for name in sums:
            sums[name] += np.array(scores[name])[..., :real].sum(-1, np.float64)
        for trial, own in enumerate(unstack({name: scores[name] for name in objective.metrics})):
            accumulators.add(trial, own)
    if not any(terms[:, 1].any() for terms in sums.values()):
        raise ValueError("Every target in the data is ignored, so there is nothing to score.")
    with np.errstate(invalid="ignore"):
        means = {name: (terms[:, 0] / terms[:, 1]).sum(0) for name, terms in sums.items()}
    return jax.tree.map(np.atleast_1d, means) | accumulators.results(sound)


def _results(batches: Batches, run: Callable[[Batch, int], PyTree]) -> Iterator[tuple[PyTree, int]]:
    """Each batch's result on the host, with its count of real samples."""
    # One batch is kept in flight, so the host reads data while the device works.
    pending: list[tuple[PyTree, int]] = []
    for batch, real in batches.batches():
        pending.append((run(batch, real), real))
        if len(pending) > 1:
            yield jax.device_get(pending.pop(0))
    yield from jax.device_get(pending)
