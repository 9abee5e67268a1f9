"""The one training loop, and the only writer of a `Run`.

`fit` gives it one trial, and `sweep` gives it groups of them.
"""

import contextlib
import copy
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from jaxcnn.training import memory
from jaxcnn.training.checkpoint import Checkpoint, Saved, find_checkpoints, lock_folders
from jaxcnn.training.epoch import Diverged, EpochRunner, Finished
from jaxcnn.training.identity import identify, require_same_in_all_processes
from jaxcnn.training.programs import first_states
from jaxcnn.training.progress import Progress
from jaxcnn.training.run import Run, Snapshot, StepLog
from jaxcnn.training.stacks import fetched
from jaxcnn.training.trial import Group, Trial
from jaxcnn.training.uploads import ResidentData

Checkpoints = dict[Trial, Checkpoint]


def train(
    groups: list[Group],
    progress: Progress,
    rungs: Sequence[int] = (),
    eliminate: Callable[[int], Iterable[Run]] = lambda epoch: (),
    on_begin: Callable[[Checkpoints], None] = lambda checkpoints: None,
) -> None:
    """Train every trial to its end. Once all reach a rung, `eliminate` names those to stop there.

    Groups take turns only at rungs, so just one holds compiled programs and state on the devices.
    `on_begin` runs before any training, once the folders are locked and known to be this job's.
    """
    runs = [trial.run for group in groups for trial in group.trials]
    with lock_folders(groups), _marking_interruptions(runs):
        checkpoints = _begin(groups)
        on_begin(checkpoints)
        eliminated: set[Run] = set()
        resident: ResidentData = {}
        for rung in (*rungs, None):
            for group in groups:
                trials = [trial for trial in group.trials if trial.run not in eliminated]
                _train_until(rung or math.inf, group, trials, resident, checkpoints, progress)
            for run in eliminate(rung) if rung else ():
                eliminated.add(run)
                if run.status == "running":
                    run.status = "stopped"


def _begin(groups: list[Group]) -> Checkpoints:
    """Put each run at its start, or where its checkpoint says that it was."""
    starts = {
        trial: state
        for group in groups
        for trial, state in zip(group.trials, first_states(group), strict=True)
    }
    identities = identify(groups, starts)
    checkpoints = find_checkpoints(groups, identities)
    saved = {trial: checkpoint.load(starts[trial]) for trial, checkpoint in checkpoints.items()}
    epochs = {trial: found.latest.epoch for trial, found in saved.items() if found}
    require_same_in_all_processes(groups, identities, epochs)
    for group in groups:
        runner = EpochRunner(group, trials=1, size=1, resident={})
        for trial in group.trials:
            start = starts[trial]
            trial.run.latest = Snapshot(0, start.params, start.state, start)
            if found := saved.get(trial):
                _restore(trial, found, runner)
    return checkpoints


def _restore(trial: Trial, saved: Saved, runner: EpochRunner) -> None:
    run, latest, best = trial.run, saved.latest, saved.best
    if saved.lacks_result:
        latest, best = runner.with_result(trial, latest), best and runner.with_result(trial, best)
    run.history, run.latest, run.best = saved.history, latest, best
    run.steps = saved.steps
    if saved.diverged_at:
        run.status, run.diverged_at = "diverged", saved.diverged_at
    else:
        _review(trial, saved.stopped_by_callback)


def _train_until(
    epoch: float,
    group: Group,
    trials: list[Trial],
    resident: ResidentData,
    checkpoints: Checkpoints,
    progress: Progress,
) -> None:
    if not _due(trials, epoch):
        return
    # The width ignores how many are due, so that a resumed sweep runs the same programs.
    size = memory.first_size(group, len(trials))
    while _due(trials, epoch):
        runner = EpochRunner(group, len(trials), size, resident)
        try:
            for stack in _stacks(_due(trials, epoch), runner.programs.width or 1):
                _train_stack(epoch, stack, runner, checkpoints, progress)
        except memory.NeedsLessAtOnce as less:
            size = less.size


def _train_stack(
    epoch: float,
    stack: list[Trial],
    runner: EpochRunner,
    checkpoints: Checkpoints,
    progress: Progress,
) -> None:
    """Train trials that run at once until `epoch`. Each then leaves the devices."""
    try:
        while stack:
            _train_epoch(stack, runner, checkpoints, progress)
            going_on = _due(stack, epoch)
            _fetch(set(stack) - set(going_on))
            stack = going_on
    finally:
        _fetch(stack)


def _train_epoch(
    stack: list[Trial], runner: EpochRunner, checkpoints: Checkpoints, progress: Progress
) -> None:
    runs = [trial.run for trial in stack]
    with progress.epoch(runs, runner.batches.steps) as on_steps:
        starts = [run.latest for run in runs if run.latest]
        for trial, outcome in zip(stack, runner.run(stack, starts, on_steps), strict=True):
            _record(trial, outcome)
            if trial in checkpoints:
                checkpoints[trial].save()
    for trial in stack:
        if trial.run.status == "running":
            stops = _callback_stops(trial, runner.group)
            if stops and trial in checkpoints:
                checkpoints[trial].save(stopped_by_callback=True)
            _review(trial, stops)


def _due(trials: list[Trial], epoch: float) -> list[Trial]:
    return [t for t in trials if t.run.status == "running" and t.run.epochs < epoch]


def _fetch(trials: Iterable[Trial]) -> None:
    for trial in trials:
        trial.run.latest = fetched(trial.run.latest)


def _stacks(trials: list[Trial], width: int) -> Iterator[list[Trial]]:
    """The trials in lists of at most `width` that are at one epoch."""
    for epoch in sorted({trial.run.epochs for trial in trials}, reverse=True):
        level = [trial for trial in trials if trial.run.epochs == epoch]
        trials = [trial for trial in trials if trial.run.epochs != epoch]
        yield from (level[start : start + width] for start in range(0, len(level), width))


def _record(trial: Trial, outcome: Finished | Diverged) -> None:
    run, stopping = trial.run, trial.stopping
    run.steps = _extended(run.steps, outcome.log)
    if isinstance(outcome, Diverged):
        run.status, run.diverged_at = "diverged", outcome.step
        return
    # After resume="changed", a score may be new or gone.
    unscored = [math.nan] * run.epochs
    history = {
        name: [*run.history.get(name, unscored), outcome.scores.get(name, math.nan)]
        for name in outcome.scores | run.history
    }
    best = run.best
    if stopping and (best is None or stopping.improves(history, best.epoch)):
        best = outcome.snapshot
    run.history, run.latest, run.best = history, outcome.snapshot, best


def _extended(steps: StepLog, more: StepLog) -> StepLog:
    """`steps` and then `more`. A column that one lacks, after resume="changed", is NaN there."""

    def column(log: StepLog, name: str) -> list[Any]:
        return log.get(name) or [math.nan] * len(log.get("step", ()))

    return {name: column(steps, name) + column(more, name) for name in steps | more}


def _review(trial: Trial, stopped_by_callback: bool) -> None:
    """End the run, if its time has come."""
    run = trial.run
    if stopped_by_callback or (trial.stopping and trial.stopping.is_due(run)):
        run.status = "stopped"
    elif run.epochs == trial.options.epochs:
        run.status = "completed"


def _callback_stops(trial: Trial, group: Group) -> bool:
    """Only a boolean counts, since a callback may end in `file.write(...)` or the like."""
    answer: Any = None
    if trial.options.callback is not None:
        view = copy.copy(trial.run)
        view.history = copy.deepcopy(trial.run.history)
        view.steps = {name: list(values) for name, values in trial.run.steps.items()}
        answer = trial.options.callback(view)
    is_boolean = isinstance(answer, bool) or getattr(answer, "dtype", None) == "bool"
    # One process cannot train on without another.
    return "stop" in group.devices.gather("stop" if is_boolean and answer else "more")


@contextlib.contextmanager
def _marking_interruptions(runs: list[Run]) -> Iterator[None]:
    try:
        yield
    finally:
        for run in runs:
            if run.status == "running":
                run.status = "interrupted"
