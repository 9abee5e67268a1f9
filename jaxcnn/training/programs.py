"""The compiled part of training: pure functions of one trial, and their lifting to many."""

import functools
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array, lax

from jaxcnn.core.geometry import ceil_div
from jaxcnn.core.layer import Params, State
from jaxcnn.core.mode import eval_mode, fold, is_key, train_mode
from jaxcnn.core.paths import walk
from jaxcnn.core.shapes import PyTree
from jaxcnn.training import compiled, optimizers, statistics
from jaxcnn.training.arrays import how_many_fit
from jaxcnn.training.batches import Batch
from jaxcnn.training.carry import all_finite, float_vectors, stayed_finite
from jaxcnn.training.step import StepRecord, TrainState
from jaxcnn.training.trial import Group, Traced, Trial

#: The most that one call records about one trial's steps.
_TABLE_BYTES = 2**22


class TrialArguments(NamedTuple):
    """What tells one trial from another that shares its programs."""

    settings: Traced
    key: Array


class Steps(NamedTuple):
    """Steps `first` to `stop` of a block. They are traced, so all lengths share one program."""

    pool: Batch
    first: Any
    stop: Any


def first_states(group: Group) -> list[TrainState]:
    """The state of each trial before its first step, in this process."""

    def start(trial: TrialArguments, weights: tuple[Params, State] | None) -> TrainState:
        return group.trainer(trial.settings).init(trial.key, group.x, weights)

    program, states = compiled.jit(start), []
    for trial in group.trials:
        weights, model = trial.options.weights, trial.trainer.model
        # Inside a program, pretrained weights would be constants for XLA to copy and fold. And
        # compiling every layer's draws pays off only in a sweep, where JAX would otherwise keep
        # small programs for the shapes of every architecture.
        is_pretrained = any(layer.without_weights for _, layer in walk(model))
        if weights is None and (is_pretrained or not trial.is_swept):
            weights = model.init(trial.run.key, group.x)
        state = program(*group.devices.put_locally((_arguments(group, trial), weights)))
        states.append(state if group.size is None else jax.device_get(state))
    return states


class Programs:
    """A group's programs, which stay compiled for as long as this lives.

    Each takes a tuple of per-trial arguments, made by `stack`, and then one that trials share. If
    the group has a `size`, those and the results have a first axis of `width` trials, which is
    spread over the devices. Otherwise there is one trial, whose batches are split over them.
    """

    def __init__(self, group: Group, trials: int) -> None:
        self.group, self.devices = group, group.devices
        self.width = _width(group, trials)
        fingerprint = None if group.traced else group.trials[0].trainer.model.fingerprint
        self.advance = self._compile(_advance)
        self.refit = self._compile(_refit)
        self.forward = self._compile(_forward, fingerprint and ("forward", fingerprint))
        self.totals = self._compile(_totals)
        self.end_epoch = self._compile(_end_epoch)

    def arguments(self, trials: list[Trial]) -> TrialArguments:
        return self.stack([_arguments(self.group, trial) for trial in trials])

    def stack(self, trees: list[PyTree]) -> PyTree:
        """The trials' arguments as one; the last trial repeats to fill the width."""
        if self.width is None:
            return self.devices.put(trees[0])
        filled = trees + trees[-1:] * (self.width - len(trees))
        return self.put_stacked(jax.tree.map(_stack, *filled))

    def put_stacked(self, tree: PyTree) -> PyTree:
        return self.devices.put(tree, split=self.width is not None)

    def unstack(self, tree: PyTree, trials: int) -> list[PyTree]:
        """Each trial's part of a result. Parts of a stack go to the host, to leave room."""
        if self.width is None:
            return [tree]
        host = jax.device_get(tree)
        return [jax.tree.map(lambda a, i=i: a[i, ...].copy(), host) for i in range(trials)]

    def _compile(
        self, of_one_trial: Callable[..., PyTree], identity: Hashable | None = None
    ) -> Callable[..., PyTree]:
        fn = functools.partial(of_one_trial, self.group)
        identity = identity and (identity, self.width, self.devices.mesh)
        if self.width is None:
            return self.devices.jit(fn, identity, split=False)

        def alone(own: PyTree, shared: PyTree) -> PyTree:
            result = fn(jax.tree.map(lambda a: a[0], own), shared)
            return jax.tree.map(lambda a: a[None], result)

        lifted = alone if self.width == self.devices.count else jax.vmap(fn, (0, None))
        return self.devices.jit(self.devices.map_trials(lifted), identity, split=True)


def _advance(group: Group, own: tuple[TrialArguments, TrainState, Array], steps: Steps) -> Any:
    """Train; give the state, a table of the steps' records, and whether the state is still finite.

    It stops early if the table is full.
    """
    trial, start, order = own
    trainer, key = group.trainer(trial.settings), fold(trial.key, "/steps")
    logs = any(one.options.log_every for one in group.trials)

    def step(index: Array, running: tuple[TrainState, StepRecord]) -> Any:
        def write(column: Array, value: Array) -> Array:
            return column.at[index - steps.first].set(value.astype(column.dtype))

        carry, table = running
        batch = _batch(group, steps, order, index)
        carry, record = trainer.advance(carry, batch, key, by_epoch=True, logs=logs)
        return carry, jax.tree.map(write, table, record)

    batch = jax.tree.map(
        lambda a: jax.ShapeDtypeStruct((order.shape[1], *a.shape[1:]), a.dtype), steps.pool
    )
    shapes = trainer.record_shapes(start, batch, logs=logs)
    record_bytes = sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(shapes))
    room = min(len(order), how_many_fit(record_bytes, _TABLE_BYTES))
    blank = jax.tree.map(lambda leaf: jnp.zeros((room, *leaf.shape), leaf.dtype), shapes)
    stop = jnp.minimum(steps.stop, steps.first + room)
    end, table = lax.fori_loop(steps.first, stop, step, (start, blank))
    sums_are_finite = stayed_finite(float_vectors(_sums(start)), float_vectors(_sums(end)))
    return end, table, all_finite(float_vectors(end.params)) & sums_are_finite


def _refit(
    group: Group, own: tuple[TrialArguments, TrainState, tuple[State, State], Array], shared: Any
) -> tuple[Params, tuple[State, State]]:
    """The result's params, and statistics moved towards them by some more batches."""
    (trial, carry, fitting, order), (steps, batches_done) = own, shared
    trainer, params = group.trainer(trial.settings), carry.result_params
    epoch_key = fold(fold(trial.key, "/statistics"), carry.step)

    def step(index: Array, fitting: tuple[State, State]) -> tuple[State, State]:
        key = fold(epoch_key, batches_done + index - steps.first)
        x, _ = trainer.augmented(fold(key, "augment"), _batch(group, steps, order, index))
        mode = train_mode(fold(key, "model"))
        fitted = statistics.refit(trainer.model, params, *fitting, x, mode)
        if optimizers.skips_bad_steps(carry.opt_state):
            return optax.tree.where(stayed_finite(fitting, fitted), fitted, fitting)
        return fitted

    if jax.tree.leaves(carry.state):
        fitting = lax.fori_loop(steps.first, steps.stop, step, fitting)
    return params, fitting


def _forward(group: Group, own: tuple[TrialArguments, Params, State], x: PyTree) -> PyTree:
    trial, params, state = own
    model = group.trainer(trial.settings).model
    return model.apply(params, state, _split(group, x), eval_mode())[0]


def _totals(group: Group, own: tuple[TrialArguments, PyTree], y: PyTree) -> PyTree:
    trial, outputs = own
    return group.trainer(trial.settings).objective.totals(outputs, y)


def _end_epoch(group: Group, own: tuple[TrialArguments, TrainState, Array], _: None) -> TrainState:
    trial, carry, loss = own
    return group.trainer(trial.settings).end_epoch(carry, loss)


def _batch(group: Group, steps: Steps, order: Array, index: Array) -> Batch:
    rows = order[index]
    return _split(
        group, jax.tree.map(lambda a: a.at[rows].get(mode="promise_in_bounds"), steps.pool)
    )


def _split(group: Group, batch: PyTree) -> PyTree:
    return group.devices.split_batch(batch) if group.size is None else batch


def _arguments(group: Group, trial: Trial) -> TrialArguments:
    return TrialArguments(group.settings(trial), trial.run.key)


def _width(group: Group, trials: int) -> int | None:
    """The width that divides `trials` into the fewest stacks, as evenly as it can."""
    if group.size is None:
        return None
    devices = group.devices.count
    stacks = ceil_div(trials, group.size * devices)
    return ceil_div(trials, stacks * devices) * devices


def _sums(carry: TrainState) -> PyTree:
    """What steps accumulate. An optimizer's scalars are left out: a line search stores infinity."""
    return carry.state, [leaf for leaf in jax.tree.leaves(carry.opt_state) if leaf.ndim]


def _stack(*leaves: Any) -> Any:
    if is_key(leaves[0]):
        data: Any = np.stack([jax.random.key_data(leaf) for leaf in leaves])
        return jax.random.wrap_key_data(data, impl=jax.random.key_impl(leaves[0]))
    return np.stack(leaves)
