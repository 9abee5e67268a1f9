"""Checkpoints: a folder with one file for each run, replaced after each of its epochs."""

import bisect
import collections
import contextlib
import itertools
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import filelock

from jaxcnn.io.atomic import remove_partial_files
from jaxcnn.io.files import FORMAT_VERSION
from jaxcnn.io.paths import local_path
from jaxcnn.training import checkpoint_file, optimizers
from jaxcnn.training.checkpoint_file import Header, config_as_json
from jaxcnn.training.digests import digest_text, stable_text
from jaxcnn.training.identity import Identity, defines_the_run, differences
from jaxcnn.training.run import History, Snapshot, StepLog
from jaxcnn.training.step import TrainState
from jaxcnn.training.trial import Group, Trial

_LOCK = ".jaxcnn.lock"
RUN_FILES = "run-*.safetensors"
#: The file of a `fit`. A version 1 sweep numbered its trials from there.
_FIT = "run-0000.safetensors"
_NUMBERED = "run-[0-9][0-9][0-9][0-9].safetensors", "run-[0-9][0-9][0-9][0-9][0-9].safetensors"


class Saved(NamedTuple):
    """How far a run had got."""

    history: History
    latest: Snapshot
    best: Snapshot | None
    diverged_at: int | None
    stopped_by_callback: bool
    #: Whether the snapshots hold only the weights of training, as in version 1.
    lacks_result: bool
    steps: StepLog


class Checkpoint:
    """The file of one trial. It is read from `source`, which for a version 1 sweep is another."""

    def __init__(
        self, trial: Trial, group: Group, identity: Identity, path: Path, source: Path | None
    ) -> None:
        self.trial, self.group, self._identity = trial, group, identity
        self.path, self.source = path, source
        #: What `source` recorded, which may differ from `identity` until the next save.
        self.loaded_identity: Identity | None = None
        self._default_monitor: str | None = None

    def load(self, start: TrainState) -> Saved | None:
        """What the file holds, if there is one. It must be this job's, or changed on purpose."""
        if self.source is None:
            return None
        trial, (header, arrays) = self.trial, checkpoint_file.read(self.source)
        if header.default_monitor in trial.score_names and trial.options.monitor is None:
            self._default_monitor = header.default_monitor
            trial.stopping = trial.stopping_on(header.default_monitor)
        self.loaded_identity = header.identity
        changes = self._changes(header)
        if changes and not header.epochs:
            return None  # It diverged at once, so there is nothing to mistake or to lose.
        self._require_resumable(header, changes)
        latest, best = checkpoint_file.snapshots(self.source, header, arrays, start)
        lacks_result = header.version == 1 and start.has_other_result and header.epochs > 0
        saved = Saved(
            header.history,
            latest,
            best,
            header.diverged_at,
            header.stopped_by_callback,
            lacks_result,
            checkpoint_file.step_log(arrays),
        )
        if trial.options.resume != "changed":
            return saved
        opt_state = optimizers.with_settings_of(start.opt_state, latest.training.opt_state)
        diverged_at = None if changes or header.version == 1 else header.diverged_at
        # The steps of an epoch that diverged are about to be taken again.
        last = diverged_at or int(latest.training.step)
        count = bisect.bisect(saved.steps.get("step", ()), last)
        return saved._replace(
            latest=latest._replace(training=latest.training._replace(opt_state=opt_state)),
            best=None if self._changes_the_monitor(changes) else best,
            diverged_at=diverged_at,
            steps={name: values[:count] for name, values in saved.steps.items()},
            stopped_by_callback=False,
        )

    def save(self, *, stopped_by_callback: bool = False) -> None:
        trial, run = self.trial, self.trial.run
        # A fit that diverges at once leaves the folder free for the next attempt.
        if not self.group.devices.leads or not (run.epochs or trial.is_swept):
            return
        header = Header(
            version=FORMAT_VERSION,
            identity=self.identity,
            history=run.history,
            best_epoch=run.best.epoch if run.best else None,
            diverged_at=run.diverged_at,
            stopped_by_callback=stopped_by_callback,
            config=config_as_json(run.config) if trial.is_swept else None,
            patience=trial.options.patience,
            default_monitor=self._default_monitor,
            directions=trial.directions,
        )
        checkpoint_file.write(self.path, header, run)
        if self.source not in (None, self.path):
            self.source.unlink(missing_ok=True)
        self.source = self.path

    @property
    def identity(self) -> Identity:
        monitor = self.trial.stopping and self.trial.stopping.monitor
        return self._identity | {
            "early stopping": str(monitor and monitor.name),
            "maximize": str(monitor and monitor.maximize),
        }

    def _changes(self, header: Header) -> dict[str, str]:
        changes = differences(header.identity, self.identity, self.group)
        # With more patience the run so far is the same. With less it might have stopped sooner.
        patience = self.trial.options.patience
        if header.patience and patience and patience < header.patience:
            changes["patience"] = f"its patience was {header.patience} and is now {patience}"
        return changes

    def _require_resumable(self, header: Header, changes: dict[str, str]) -> None:
        options, refusal = self.trial.options, f"Cannot resume from {self.source}, which"
        if header.epochs > options.epochs:
            raise ValueError(
                f"{refusal} has had {header.epochs} epochs, more than the {options.epochs} asked "
                f"for. epochs counts from the start of the run."
            )
        if defining := [change for name, change in changes.items() if defines_the_run(name)]:
            raise ValueError(f"{refusal} is another run: {defining[0]}. Give another folder.")
        if changes and options.resume != "changed":
            raise ValueError(
                f"{refusal} is another job: {'; '.join(changes.values())}. Give another folder, "
                f"or pass resume='changed' to go on from there with the change."
            )

    def _changes_the_monitor(self, changes: dict[str, str]) -> bool:
        """Whether earlier epochs were judged in another way, so that none can stay the best."""
        if self.trial.stopping is None:
            return True
        name = self.trial.stopping.monitor.name
        score = name.removeprefix("val_")
        inputs = ["validation"] if score != name else ["data", "number of samples", "augmentation"]
        causes = [*inputs, score, "early stopping", "maximize"]
        return any(cause in change for change in changes for cause in causes)


@contextlib.contextmanager
def lock_folders(groups: list[Group]) -> Iterator[None]:
    """Hold the trials' folders. Where there is `flock`, a lock is freed when its process dies."""
    with contextlib.ExitStack() as stack:
        for folder, members in _by_folder(groups).items():
            folder.mkdir(parents=True, exist_ok=True)
            if members[0][1].devices.leads:
                lock = filelock.FileLock(folder / _LOCK, blocking=False)
                try:
                    stack.enter_context(lock)
                except filelock.Timeout:
                    raise BlockingIOError(
                        f"{folder} is in use by a run that is still going. Wait for it to end, or "
                        f"give another folder. If no run is going, delete {folder / _LOCK}."
                    ) from None
                remove_partial_files(folder)
            if any(folder.glob(RUN_FILES)) and not all(
                trial.options.resume for trial, _ in members
            ):
                raise FileExistsError(
                    f"{folder} already holds a run. Pass resume=True to continue it, or another "
                    f"folder."
                )
        yield


def find_checkpoints(
    groups: list[Group], identities: dict[Trial, Identity]
) -> dict[Trial, Checkpoint]:
    """A checkpoint for each trial that has a folder."""
    checkpoints: dict[Trial, Checkpoint] = {}
    for folder, members in _by_folder(groups).items():
        numbered = {
            path: checkpoint_file.read(path)[0].config
            for pattern in _NUMBERED
            for path in sorted(folder.glob(pattern))
        }
        has_fit = None in numbered.values()
        if members[0][0].is_swept:
            if has_fit:
                raise ValueError(f"Cannot resume from {folder}, which holds a fit, not a sweep.")
            checkpoints |= _sweep_checkpoints(folder, members, identities, numbered)
        else:
            if any(folder.glob(RUN_FILES)) and not has_fit:
                raise ValueError(f"Cannot resume from {folder}, which holds a sweep, not a fit.")
            ((trial, group),), path = members, folder / _FIT
            source = path if path in numbered else None
            checkpoints[trial] = Checkpoint(trial, group, identities[trial], path, source)
    return checkpoints


def _sweep_checkpoints(
    folder: Path,
    members: list[tuple[Trial, Group]],
    identities: dict[Trial, Identity],
    version_1: dict[Path, dict | None],
) -> dict[Trial, Checkpoint]:
    """Find each trial's file by its settings and seed, wherever it stands in the space."""
    by_stem, old_by_config = collections.defaultdict(list), collections.defaultdict(list)
    for path in sorted(folder.glob(RUN_FILES)):
        by_stem[path.name.split(".")[0]].append(path)
    for path, config in version_1.items():
        old_by_config[stable_text(config)].append(path)
    alike = collections.defaultdict(list)
    for trial, group in members:
        alike[_stem(trial)].append((trial, group))

    checkpoints = {}
    for stem, namesakes in alike.items():
        existing = by_stem[stem]
        old = old_by_config[stable_text(config_as_json(namesakes[0][0].run.config))]
        sources = _match(namesakes, existing + old, identities)
        names = (
            f"{stem}.{n}.safetensors" if n else f"{stem}.safetensors" for n in itertools.count()
        )
        free = (folder / name for name in names if folder / name not in existing)
        for trial, group in namesakes:
            source = sources.get(trial)
            path = source if source in existing else next(free)
            checkpoints[trial] = Checkpoint(trial, group, identities[trial], path, source)
    return checkpoints


def _stem(trial: Trial) -> str:
    settings = dict(trial.run.config)
    seed = settings.pop("seed", 0)
    return f"run-{digest_text(stable_text(settings))}-seed{seed}"


def _match(
    namesakes: list[tuple[Trial, Group]], paths: list[Path], identities: dict[Trial, Identity]
) -> dict[Trial, Path]:
    """Settings such as two lambdas read the same, so their files are told apart by identity."""
    matched: dict[Trial, Path] = {}
    if len(namesakes) > 1 or len(paths) > 1:
        recorded = {path: checkpoint_file.read(path)[0].identity for path in paths}
        for (trial, group), path in itertools.product(namesakes, paths):
            is_free = trial not in matched and path not in matched.values()
            if is_free and not differences(recorded[path], identities[trial], group):
                matched[trial] = path
    # What is left on both sides is a job that has changed, which loading will say.
    trials = [trial for trial, _ in namesakes if trial not in matched]
    left = [path for path in paths if path not in matched.values()]
    return matched | dict(zip(trials, left, strict=False))


def _by_folder(groups: list[Group]) -> dict[Path, list[tuple[Trial, Group]]]:
    folders = collections.defaultdict(list)
    for group in groups:
        for trial in group.trials:
            if trial.options.checkpoint is not None:
                folders[local_path(trial.options.checkpoint).resolve()].append((trial, group))
    return folders
