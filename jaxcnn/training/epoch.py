"""One epoch, for as many trials of a group as run at once."""

import functools
import time
from collections.abc import Callable
from typing import NamedTuple

import jax
import numpy as np

from jaxcnn.core.layer import Params, State
from jaxcnn.core.shapes import PyTree
from jaxcnn.training import optimizers, scoring, statistics
from jaxcnn.training.batches import Block
from jaxcnn.training.epoch_batches import EpochBatches
from jaxcnn.training.programs import Programs, Steps, TrialArguments
from jaxcnn.training.run import Snapshot, StepLog
from jaxcnn.training.step import TrainState
from jaxcnn.training.stopping import main_loss
from jaxcnn.training.tally import Tally
from jaxcnn.training.trial import Group, Trial

#: Told `(steps, samples, mean loss)` after each compiled call.
OnSteps = Callable[[int, int, float], None]

# Long enough to hide a call's cost, and short enough for the progress bar and for Ctrl-C.
_SECONDS_PER_CALL = 1.0
_STEPS_ACROSS_PROCESSES = 32


class Finished(NamedTuple):
    snapshot: Snapshot
    scores: dict[str, float]
    log: StepLog


class Diverged(NamedTuple):
    #: Counted from 1, from the start of the run.
    step: int
    #: Up to that step.
    log: StepLog


class EpochRunner:
    """Runs epochs of a group's trials. Its programs and its copy of the data go when it does."""

    def __init__(self, group: Group, trials: int) -> None:
        self.group, self.programs = group, Programs(group, trials)
        options = group.trials[0].options
        is_shared = options.data is options.validation
        self.batches = EpochBatches(group.train, options.steps_per_epoch, is_shared=is_shared)
        self._steps_per_call = 1
        self._resident_pool: PyTree = None

    def run(
        self, trials: list[Trial], starts: list[Snapshot], on_steps: OnSteps
    ) -> list[Finished | Diverged]:
        """Train from `starts`, which are at one epoch, for the next; then score the result."""
        programs, epoch = self.programs, starts[0].epoch
        arguments = programs.arguments(trials)
        carry = programs.stack([start.training for start in starts])
        tally = Tally(trials, optimizers.skips_bad_steps(carry.opt_state))
        recent: list[Block] = []
        for block in self.batches.blocks(epoch, _seeds(trials)):
            carry = self._train_on(block, arguments, carry, tally, on_steps)
            if all(tally.diverged_at):
                break
            recent = _last_blocks([*recent, block] if carry.has_other_result else [])
        steps_before = int(starts[0].training.step)
        logs = tally.logs(steps_before, [trial.options.log_every for trial in trials])
        failures = [
            Diverged(steps_before + step, log)
            for step, log in zip(tally.diverged_at, logs, strict=True)
        ]
        if not tally.sound:
            return [*failures]
        if self.batches.steps is None:
            self.group.train.steps = tally.steps

        result = self._result(arguments, carry, recent) if carry.has_other_result else None
        weights = result or (carry.params, carry.state)
        scores = tally.scores() | self._validate(trials, arguments, weights, tally.sound)
        if optimizers.watches_plateaus(carry.opt_state):
            losses = list(scores[main_loss(list(scores))][: len(trials)].astype(np.float32))
            carry = programs.end_epoch((arguments, carry, programs.stack(losses)), None)

        outcomes: list[Finished | Diverged] = []
        for i, (own_result, own) in enumerate(programs.unstack((result, carry), len(trials))):
            if tally.diverged_at[i]:
                outcomes.append(failures[i])
            else:
                params, state = own_result or (own.params, own.state)
                means = {name: float(scores[name][i]) for name in trials[i].score_names}
                outcomes.append(Finished(Snapshot(epoch + 1, params, state, own), means, logs[i]))
        return outcomes

    def with_result(self, trial: Trial, snapshot: Snapshot) -> Snapshot:
        """`snapshot` with the weights to use, worked out again from its state of training."""
        blocks: list[Block] = []
        for block in self.batches.blocks(snapshot.epoch - 1, _seeds([trial])):
            blocks = _last_blocks([*blocks, block])
        carry = self.programs.stack([snapshot.training])
        result = self._result(self.programs.arguments([trial]), carry, blocks)
        ((params, state),) = self.programs.unstack(result, 1)
        return snapshot._replace(params=params, state=state)

    def _train_on(
        self,
        block: Block,
        arguments: TrialArguments,
        carry: TrainState,
        tally: Tally,
        on_steps: OnSteps,
    ) -> TrainState:
        pool, order = self._pool(block), self.programs.stack(list(block.order))
        batch_size, first, singly_until = block.order.shape[-1], 0, 0
        while first < block.steps and not all(tally.diverged_at):
            length = 1 if first < singly_until else self._steps_per_call
            stop, began = min(block.steps, first + length), time.perf_counter()
            steps = Steps(pool, np.int32(first), np.int32(stop))
            advanced, *report = self.programs.advance((arguments, carry, order), steps)
            table, finite = jax.device_get(report)
            if self.programs.width is None:
                table, finite = jax.tree.map(lambda a: a[None], (table, finite))
            stop = min(stop, first + table.scores["loss"].shape[1])
            self._pace(stop - first, time.perf_counter() - began)
            table = jax.tree.map(lambda a, rows=stop - first: a[:, :rows], table)
            if tally.add(table, finite, batch_size):
                on_steps(stop - first, (stop - first) * batch_size, tally.recent_loss)
                carry, first = advanced, stop
            else:
                singly_until = stop
        return carry

    def _result(
        self, arguments: TrialArguments, carry: TrainState, blocks: list[Block]
    ) -> tuple[Params, State]:
        """The params to use, with statistics that fit them, from the last batches of `blocks`."""
        programs, done = self.programs, 0
        fitting = carry.state, programs.put_stacked(statistics.start_refit(carry.state))
        first = max(0, sum(block.steps for block in blocks) - statistics.BATCHES)
        for block in blocks:
            steps = Steps(self._pool(block), np.int32(first), np.int32(block.steps))
            own = arguments, carry, fitting, programs.stack(list(block.order))
            params, fitting = programs.refit(own, (steps, np.int32(done)))
            first, done = 0, done + block.steps - first
        return params, fitting[0]

    def _validate(
        self,
        trials: list[Trial],
        arguments: TrialArguments,
        weights: tuple[Params, State],
        sound: list[int],
    ) -> dict[str, np.ndarray]:
        programs, validation = self.programs, self.group.validation
        if validation is None:
            return {}

        def totals(batch: PyTree) -> PyTree:
            x, y = programs.devices.put(batch)
            return programs.totals((arguments, programs.forward((arguments, *weights), x)), y)

        objectives = [trial.trainer.objective for trial in trials]
        unstack = functools.partial(programs.unstack, trials=len(trials))
        scores = scoring.score_data(validation, objectives, totals, unstack, sound)
        return {f"val_{name}": values for name, values in scores.items()}

    def _pool(self, block: Block) -> PyTree:
        if not self.group.train.resident:
            return self.group.devices.put(block.pool)
        if self._resident_pool is None:
            self._resident_pool = self.group.devices.put(block.pool)
        return self._resident_pool

    def _pace(self, steps: int, seconds: float) -> None:
        """Choose the next call's length, which changes no result."""
        if self.group.devices.several_processes:
            self._steps_per_call = _STEPS_ACROSS_PROCESSES  # Their clocks would disagree.
        else:
            self._steps_per_call = max(2, round(steps * _SECONDS_PER_CALL / seconds))


def _seeds(trials: list[Trial]) -> list[list[int]]:
    return [np.asarray(jax.random.key_data(trial.run.key)).tolist() for trial in trials]


def _last_blocks(blocks: list[Block]) -> list[Block]:
    """As few of the last blocks as have enough batches to fit statistics."""
    while sum(block.steps for block in blocks[1:]) >= statistics.BATCHES:
        blocks = blocks[1:]
    return blocks
