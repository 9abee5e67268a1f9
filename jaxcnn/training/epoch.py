"""One epoch, for as many trials of a group as run at once."""

import functools
from typing import NamedTuple

import jax
import numpy as np

from jaxcnn.core.layer import Params, State
from jaxcnn.core.shapes import PyTree
from jaxcnn.training import memory, optimizers, scoring, statistics
from jaxcnn.training.background import Background
from jaxcnn.training.calls import Calls, OnSteps, Pace
from jaxcnn.training.epoch_batches import EpochBatches
from jaxcnn.training.programs import Programs, TrialArguments, Upload
from jaxcnn.training.run import Snapshot, StepLog
from jaxcnn.training.stacks import Stack
from jaxcnn.training.step import TrainState
from jaxcnn.training.stopping import main_loss
from jaxcnn.training.tally import Tally
from jaxcnn.training.trial import Group, Trial
from jaxcnn.training.uploads import ResidentData, Uploader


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
    """Runs epochs of so many of a group's `trials`, at most `size` at once on each device."""

    def __init__(self, group: Group, trials: int, size: int, resident: ResidentData) -> None:
        self.group, self.programs = group, Programs(group, trials, size)
        options = group.trials[0].options
        is_shared = options.data is options.validation
        self.batches = EpochBatches(group.train, options.steps_per_epoch, is_shared=is_shared)
        self._uploader = Uploader(self.programs, resident)
        self._pace = Pace(group.devices.several_processes)
        self._last: Stack | None = None

    def run(
        self, trials: list[Trial], starts: list[Snapshot], on_steps: OnSteps
    ) -> list[Finished | Diverged]:
        """Train from `starts`, which are at one epoch, for the next; then score the result.

        Raises:
            NeedsLessAtOnce: If another runner is to take the epoch, in less memory.
        """
        try:
            return self._run(trials, starts, on_steps)
        except (jax.errors.JaxRuntimeError, ValueError) as error:
            memory.make_room(self.programs, error)
            raise

    def _run(
        self, trials: list[Trial], starts: list[Snapshot], on_steps: OnSteps
    ) -> list[Finished | Diverged]:
        programs, epoch = self.programs, starts[0].epoch
        arguments, start, steps_before = self._on_devices(trials, starts)
        tally = Tally(trials, optimizers.skips_bad_steps(self.group.shapes.opt_state))
        recent: list[Upload] = []
        copy_start = functools.partial(programs.devices.copy, start)
        with Background() as background:
            calls = Calls(programs, arguments, copy_start, tally, self._pace, on_steps, background)
            blocks = self.batches.blocks(epoch, _seeds(trials))
            for number, upload in enumerate(self._uploader.training(blocks, calls)):
                if number == 0:
                    memory.require_room(programs, arguments, start, upload)
                calls.train_on(upload)
                if not tally.sound:
                    break
                recent = _last_uploads([*recent, upload] if start.has_other_result else [])
            carry = calls.finish()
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

        self._last = stack = Stack(programs, trials, epoch + 1, arguments, carry, result)
        outcomes: list[Finished | Diverged] = [*failures]
        for i in tally.sound:
            means = {name: float(scores[name][i]) for name in trials[i].score_names}
            outcomes[i] = Finished(stack.snapshot(i), means, logs[i])
        return outcomes

    def with_result(self, trial: Trial, snapshot: Snapshot) -> Snapshot:
        """`snapshot` with the weights to use, worked out again from its state of training."""
        recent: list[Upload] = []
        blocks = self.batches.blocks(snapshot.epoch - 1, _seeds([trial]))
        for upload in self._uploader.training(blocks):
            recent = _last_uploads([*recent, upload])
        carry = self.programs.stack([snapshot.training])
        result = self._result(self.programs.arguments([trial]), carry, recent)
        ((params, state),) = self.programs.unstack(result, 1)
        return snapshot._replace(params=params, state=state)

    def _on_devices(
        self, trials: list[Trial], starts: list[Snapshot]
    ) -> tuple[TrialArguments, TrainState, int]:
        """The trials' arguments and state, which may be there already, and their steps so far."""
        last, self._last = self._last, None
        if last and (last.trials, last.epoch) == (trials, starts[0].epoch):
            steps = np.asarray(last.carry.step.addressable_data(0))
            return last.arguments, last.carry, int(steps.flat[0])
        del last  # Its memory is needed now.
        states = [start.training for start in starts]
        return self.programs.arguments(trials), self.programs.stack(states), int(states[0].step)

    def _result(
        self, arguments: TrialArguments, carry: TrainState, uploads: list[Upload]
    ) -> tuple[Params, State]:
        """The params to use, with statistics that fit them, from the last batches of `uploads`."""
        programs, done = self.programs, 0
        fitting = carry.state, programs.put_stacked(statistics.start_refit(carry.state))
        first = max(0, sum(upload.steps for upload in uploads) - statistics.BATCHES)
        for upload in uploads:
            (_, order), steps = upload.arguments(arguments, first, upload.steps)
            own = arguments, carry, fitting, order
            params, fitting = programs.refit(own, (steps, np.int32(done)))
            first, done = 0, done + upload.steps - first
        return params, fitting[0]

    def _validate(
        self,
        trials: list[Trial],
        arguments: TrialArguments,
        weights: tuple[Params, State],
        sound: list[int],
    ) -> dict[str, np.ndarray]:
        programs = self.programs
        if self.group.validation is None:
            return {}

        def forward(x: PyTree) -> scoring.Call:
            return programs.forward.bind((arguments, *weights), x)

        def totals(outputs: PyTree, y: PyTree) -> PyTree:
            return programs.totals((arguments, outputs), programs.put_batch(y))

        objectives = [trial.trainer.objective for trial in trials]
        split = functools.partial(programs.split_by_trial, trials=len(trials))
        # Another thread's call could cross with an exchange between processes.
        inline = programs.devices.several_processes
        outputs = scoring.run_ahead(self._uploader.validation(), forward, inline=inline)
        scores = scoring.score_data(outputs, objectives, totals, split, sound)
        return {f"val_{name}": values for name, values in scores.items()}


def _seeds(trials: list[Trial]) -> list[list[int]]:
    return [np.asarray(jax.random.key_data(trial.run.key)).tolist() for trial in trials]


def _last_uploads(uploads: list[Upload]) -> list[Upload]:
    """As few of the last uploads as have enough batches to fit statistics."""
    while sum(upload.steps for upload in uploads[1:]) >= statistics.BATCHES:
        uploads = uploads[1:]
    return uploads
