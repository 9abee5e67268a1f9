"""The compiled part of training: pure functions of one trial, and their lifting to many."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array, lax

from jaxcnn.core.geometry import ceil_div
from jaxcnn.core.layer import Params, State
from jaxcnn.core.mode import eval_mode, fold, is_key, train_mode
from jaxcnn.core.shapes import PyTree, abstract
from jaxcnn.training import compiled, optimizers, pools, statistics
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


class Order(NamedTuple):
    """A trial's way through a block."""

    #: Indices into the pool: `(room for steps, batch size)`.
    rows: Array
    #: A pool of its own, if trials do not share one.
    pool: Batch | None


class Steps(NamedTuple):
    """Steps `first` to `stop` of a block. They are traced, so all lengths share one program."""

    pool: pools.Pool | None
    first: Any
    stop: Any


class Upload(NamedTuple):
    """A block on the devices."""

    order: Order
    pool: pools.Pool | None
    steps: int
    #: The shapes of one batch.
    batch: Batch

    @property
    def batch_size(self) -> int:
        return self.order.rows.shape[-1]

    def arguments(self, trials: TrialArguments, first: int, stop: int) -> tuple[PyTree, Steps]:
        """What `Programs.advance` takes after the state, for steps `first` to `stop`."""
        return (trials, self.order), Steps(self.pool, np.int32(first), np.int32(stop))


def first_states(group: Group) -> list[TrainState]:
    """The state of each trial before its first step, in this process."""

    def start(trial: TrialArguments, weights: tuple[Params, State] | None) -> TrainState:
        return group.trainer(trial.settings).init(trial.key, group.x, weights)

    program, states = compiled.jit(start), []
    for trial in group.trials:
        weights, group.drawn = group.drawn or trial.first_weights(group.x), None
        state = program(*group.devices.put_locally((_arguments(group, trial), weights)))
        states.append(jax.device_get(state) if group.is_swept else state)
    group.shapes = abstract(states[0])
    return states


class Programs:
    """A group's programs, which stay compiled for as long as this lives.

    Each takes a tuple of per-trial arguments, made by `stack`, and then one that trials share. In a
    sweep, those and the results have a first axis of `width` trials, which is spread over the
    devices, at most `size` on each. Otherwise there is one trial, whose batches are split over
    them. `advance` takes the state apart from that tuple, first, and overwrites it.
    """

    def __init__(self, group: Group, trials: int, size: int) -> None:
        self.group, self.devices = group, group.devices
        self.width = _width(trials, size, self.devices.count) if group.is_swept else None
        self.size = self.width // self.devices.count if self.width else 1
        self._own = self.devices.split if self.width else self.devices.whole
        # Every process must be able to read these.
        read = self.devices.whole if self.devices.several_processes else self._own
        advance, jit = self._lifted(_advance), self.devices.jit
        self.advance = jit(
            lambda carry, own, steps: advance((carry, *own), steps),
            out_shardings=(self._own, read, read),
            donate_argnums=0,
        )
        fingerprint = None if group.traced else group.trials[0].trainer.model.fingerprint
        identity = fingerprint and ("forward", fingerprint, self.width, self.devices.mesh)
        self.forward = jit(self._lifted(_forward), identity)
        self.totals = jit(self._lifted(_totals), out_shardings=read)
        self.refit = jit(self._lifted(_refit), out_shardings=self._own)
        self.end_epoch = jit(self._lifted(_end_epoch), out_shardings=self._own)

    def most_steps(self, upload: Upload) -> int:
        """The most that `advance` can take in one call."""
        return _table_length(self.group.record_shapes(upload.batch), upload.order.rows.shape[-2])

    def arguments(self, trials: list[Trial]) -> TrialArguments:
        return self.stack([_arguments(self.group, trial) for trial in trials])

    def stack(self, trees: list[PyTree]) -> PyTree:
        """The trials' arguments as one; the last trial repeats to fill the width."""
        if self.width is None:
            return self.devices.put(trees[0])
        filled = trees + trees[-1:] * (self.width - len(trees))
        return self.put_stacked(jax.tree.map(_stack, *filled))

    def put_stacked(self, tree: PyTree) -> PyTree:
        return self.devices.put(tree, self._own)

    def put_batch(self, batch: PyTree) -> PyTree:
        """A batch for all the trials."""
        return self.devices.put(batch) if self.width else self.devices.put_batch(batch)

    def unstack(self, tree: PyTree, trials: int) -> list[PyTree]:
        """Each trial's part of a result. Parts of a stack go to the host, to leave room."""
        if self.width is None:
            return [self.devices.hand_over(tree)]
        return self.split_by_trial(self.devices.fetch(tree), trials)

    def split_by_trial(self, tree: PyTree, trials: int) -> list[PyTree]:
        """`unstack`, for a result that is on the host."""
        if self.width is None:
            return [tree]
        return [jax.tree.map(lambda a, i=i: a[i, ...].copy(), tree) for i in range(trials)]

    def _lifted(self, of_one_trial: Callable[..., PyTree]) -> Callable[..., PyTree]:
        fn = functools.partial(of_one_trial, self.group)
        if self.width is None:
            return fn

        def alone(own: PyTree, shared: PyTree) -> PyTree:
            result = fn(jax.tree.map(lambda a: a[0], own), shared)
            return jax.tree.map(lambda a: a[None], result)

        lifted = alone if self.size == 1 else jax.vmap(fn, (0, None))
        return self.devices.map_shards(lifted, self.devices.split)


def _advance(group: Group, own: tuple[TrainState, TrialArguments, Order], steps: Steps) -> Any:
    """Train; give the state, a table of the steps' records, and whether the state stayed finite."""
    start, trial, order = own
    trainer, key = group.trainer(trial.settings), fold(trial.key, "/steps")

    def step(index: Array, running: tuple[TrainState, StepRecord]) -> Any:
        def write(column: Array, value: Array) -> Array:
            return column.at[index - steps.first].set(value.astype(column.dtype))

        carry, table = running
        batch = _batch(group, steps, order, index)
        carry, record = trainer.advance(carry, batch, key, by_epoch=True, logs=group.logs)
        return carry, jax.tree.map(write, table, record)

    shapes = group.record_shapes(jax.eval_shape(functools.partial(_batch, group), steps, order, 0))
    length = _table_length(shapes, len(order.rows))
    blank = jax.tree.map(lambda leaf: jnp.zeros((length, *leaf.shape), leaf.dtype), shapes)
    end, table = lax.fori_loop(steps.first, steps.stop, step, (start, blank))
    sums_are_finite = stayed_finite(float_vectors(_sums(start)), float_vectors(_sums(end)))
    return end, table, all_finite(float_vectors(end.params)) & sums_are_finite


def _refit(
    group: Group, own: tuple[TrialArguments, TrainState, tuple[State, State], Order], shared: Any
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


def _batch(group: Group, steps: Steps, order: Order, index: Array) -> Batch:
    pool: Any = steps.pool if order.pool is None else order.pool
    return _split(group, pools.take(pool, order.rows[index], group.devices))


def _split(group: Group, batch: PyTree) -> PyTree:
    return batch if group.is_swept else group.devices.split_batch(batch)


def _table_length(record: StepRecord, steps: int) -> int:
    record_bytes = sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(record))
    return min(steps, how_many_fit(record_bytes, _TABLE_BYTES))


def _arguments(group: Group, trial: Trial) -> TrialArguments:
    return TrialArguments(group.settings(trial), trial.run.key)


def _width(trials: int, size: int, devices: int) -> int:
    """The width that divides `trials` into the fewest stacks, as evenly as it can."""
    stacks = ceil_div(trials, size * devices)
    return ceil_div(trials, stacks * devices) * devices


def _sums(carry: TrainState) -> PyTree:
    """What steps accumulate. An optimizer's scalars are left out: a line search stores infinity."""
    return carry.state, [leaf for leaf in jax.tree.leaves(carry.opt_state) if leaf.ndim]


def _stack(*leaves: Any) -> Any:
    if is_key(leaves[0]):
        data: Any = np.stack([jax.random.key_data(leaf) for leaf in leaves])
        return jax.random.wrap_key_data(data, impl=jax.random.key_impl(leaves[0]))
    return np.stack(leaves)
