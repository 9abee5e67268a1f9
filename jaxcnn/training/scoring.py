"""Running a compiled function over every sample: for outputs, and for scores."""

import contextlib
from collections.abc import Callable, Container, Generator, Iterable, Iterator
from typing import Any

import jax
import numpy as np

from jaxcnn.core.layer import Layer, Params, State
from jaxcnn.core.mode import eval_mode
from jaxcnn.core.shapes import PyTree, describe
from jaxcnn.training import compiled
from jaxcnn.training.accumulation import Accumulators
from jaxcnn.training.arrays import count_samples
from jaxcnn.training.background import Background
from jaxcnn.training.batches import Batch, Batches, padded_to_multiple
from jaxcnn.training.devices import Devices
from jaxcnn.training.objective import Objective

#: Batches, each with its count of real samples.
Scored = Iterable[tuple[Batch, int]]
#: Runs a model on a batch that it has been given, and gives the outputs.
Call = Callable[[], PyTree]
#: Each batch's outputs, with the batch and its count of real samples.
Outputs = Generator[tuple[PyTree, Batch, int], None, None]


class Forward:
    """A model in eval mode with its weights, as a compiled function of a batch of inputs."""

    def __init__(self, model: Layer, params: Params, state: State) -> None:
        def forward(weights: tuple[Params, State], x: PyTree) -> PyTree:
            return model.apply(*weights, x, eval_mode())[0]

        #: The devices that each hold the weights, and so can share a batch, if there are several.
        self.devices = Devices.holding((params, state))
        self.jit = self.devices.jit if self.devices else compiled.jit
        self.put: Callable[[PyTree], PyTree] = self.devices.put_batch if self.devices else _as_is
        identity = None if model.fingerprint is None else ("forward", model.fingerprint)
        self._program = self.jit(forward, identity)
        self._weights = (self.devices.put if self.devices else jax.device_put)((params, state))

    def bind(self, x: PyTree) -> Call:
        return self._program.bind(self._weights, self.put(x))

    def batches(self, data: Batches) -> Iterator[tuple[Batch, int]]:
        """`data.batches()`, in sizes that the devices can share."""
        return padded_to_multiple(data.batches(), self.devices.count if self.devices else 1)

    def output_shape(self, batch: Batch) -> PyTree:
        """The shapes and dtypes of the outputs for `batch`, which are not computed."""
        size, multiple = count_samples(batch), self.devices.count if self.devices else 1
        (((x, _), _),) = padded_to_multiple([(batch, size)], multiple)

        def unpadded(leaf: jax.ShapeDtypeStruct) -> jax.ShapeDtypeStruct:
            is_by_sample = leaf.shape[:1] == (count_samples(x),)
            return leaf.update(shape=(size, *leaf.shape[1:])) if is_by_sample else leaf

        return jax.tree.map(unpadded, self._program.output_shape(self._weights, self.put(x)))


def run_ahead(batches: Scored, bind: Callable[[PyTree], Call], *, inline: bool = False) -> Outputs:
    """Run `bind(x)()` on each batch while the next is read. Close the result, to end its thread."""
    running: list[Any] = []
    with Background(inline=inline) as background:
        for batch, real in batches:
            call = bind(batch[0])
            # Programs on several devices must start in one order, so the caller's come between.
            yield from ((outputs.result(), *rest) for outputs, *rest in running)
            running = [(background.start(call), batch, real)]
        yield from ((outputs.result(), *rest) for outputs, *rest in running)


def collect_outputs(batches: Scored, bind: Callable[[PyTree], Call]) -> PyTree:
    """`bind(x)()` for every sample, in order, as NumPy arrays."""

    def checked(outputs: PyTree, batch: Batch, real: int) -> PyTree:
        size = count_samples(batch)
        if any(leaf.shape[:1] != (size,) for leaf in jax.tree.leaves(outputs)):
            raise ValueError(
                f"Outputs need one row per sample, {size}, but are {describe(outputs)}."
            )
        return outputs

    with contextlib.closing(run_ahead(batches, bind)) as running:
        parts = [
            jax.tree.map(lambda leaf, real=real: leaf[:real], outputs)
            for outputs, real in _results(running, checked)
        ]
    return jax.tree.map(lambda *leaves: np.concatenate(leaves), *parts)


def score_data(
    running: Outputs,
    objectives: list[Objective],
    totals: Callable[[PyTree, PyTree], dict[str, PyTree]],
    unstack: Callable[[PyTree], list[PyTree]] = lambda tree: [tree],
    sound: Container[int] | None = None,
) -> dict[str, np.ndarray]:
    """Each score over all samples, in float64, with a value for each trial's objective.

    `totals` gives `Objective.totals`, with or without a first axis of trials, and `unstack`
    gives each trial's part of that. A `Metric` is scored only for the `sound` trials.
    """
    objective = objectives[0]

    def run(outputs: PyTree, batch: Batch, real: int) -> dict[str, PyTree]:
        if objective.is_built_in or real == count_samples(batch):
            return totals(outputs, batch[1])
        # Any other function may relate samples to each other, so it must not see the padding.
        return totals(outputs, jax.tree.map(lambda y: y[:real], batch[1]))

    # For each term of each mean: the sum of its values, and that of their weights.
    sums: dict[str, Any] = {name: 0 for name in objective.names if name not in objective.metrics}
    accumulators = Accumulators([own.metrics for own in objectives])
    with contextlib.closing(running):
        for scores, real in _results(running, run):
            for name in sums:
                sums[name] += np.array(scores[name])[..., :real].sum(-1, np.float64)
            for trial, own in enumerate(
                unstack({name: scores[name] for name in objective.metrics})
            ):
                accumulators.add(trial, own)
    if not any(terms[:, 1].any() for terms in sums.values()):
        raise ValueError("Every target in the data is ignored, so there is nothing to score.")
    with np.errstate(invalid="ignore"):
        means = {name: (terms[:, 0] / terms[:, 1]).sum(0) for name, terms in sums.items()}
    return jax.tree.map(np.atleast_1d, means) | accumulators.results(sound)


def _results(running: Outputs, finish: Callable[..., PyTree]) -> Iterator[tuple[PyTree, int]]:
    """What `finish` makes of each batch's outputs, on the host, with its count of real samples."""
    # Each is read a batch late, once the devices have the next to work on.
    pending: list[tuple[PyTree, int]] = []
    for outputs, batch, real in running:
        pending.append((finish(outputs, batch, real), real))
        if len(pending) > 1:
            yield jax.device_get(pending.pop(0))
    yield from jax.device_get(pending)


def _as_is(tree: PyTree) -> PyTree:
    return tree
