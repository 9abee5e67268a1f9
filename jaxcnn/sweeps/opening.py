"""A sweep's trials and ranking, from its folder alone."""

import ast
import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import jax
import jax.numpy as jnp

from jaxcnn.io import files
from jaxcnn.io.paths import PathLike, local_path
from jaxcnn.sweeps import manifest
from jaxcnn.sweeps.ranking import Ranking, default_monitor, halving_rungs, shared_scores
from jaxcnn.sweeps.saved_trial import SavedTrial, TrialFile
from jaxcnn.sweeps.space import hashable, partition, without_seed
from jaxcnn.training.checkpoint import RUN_FILES
from jaxcnn.training.run import Run
from jaxcnn.training.stopping import Monitor

_MOST_ERRORS = 10


class _Folder(NamedTuple):
    #: A trial for each entry of the search space.
    trials: list[SavedTrial]
    dropped: set[Run]
    monitor: str | None
    #: Whether more is better, by the name of a score without its `val_`.
    directions: dict[str, bool]
    notes: list[str]


def open_folder(
    path: PathLike, monitor: str | None, maximize: bool | None
) -> tuple[list[Run], Ranking, list[str]]:
    """The runs in the order of the space, their ranking, and what a reader should be told."""
    folder = local_path(path).resolve()
    if not folder.is_dir():
        raise FileNotFoundError(f"There is no folder {folder}. Give the sweep's checkpoint folder.")
    saved = _with_manifest(folder) if (folder / manifest.NAME).exists() else _files_alone(folder)
    trials = list(dict.fromkeys(saved.trials))
    known = shared_scores(trials)
    name = monitor or saved.monitor or default_monitor(known)
    ranking = Ranking(trials, Monitor.of(name, maximize, known, saved.directions))
    ranking.dropped.update(saved.dropped)
    return [trial.run for trial in saved.trials], ranking, saved.notes


def _with_manifest(folder: Path) -> _Folder:
    monitor, entries, space = manifest.read(folder / manifest.NAME)
    present = {path.name for path in folder.glob(RUN_FILES)}
    names = [next((name for name, _ in e.files if name in present), None) for e in entries]
    read = {file.path.name: file for file in _read_all([folder / name for name in names if name])}
    trials = [
        _trial(entry, read.get(name or "")) for entry, name in zip(entries, names, strict=True)
    ]
    notes = []
    if others := present - {name for entry in entries for name, _ in entry.files}:
        notes.append(
            f"Left out: {len(others)} of the folder's files, which are not in the search space "
            f"that ran there last."
        )
    directions = _directions(list(read.values()))
    directions[monitor.name.removeprefix("val_")] = monitor.maximize
    dropped = {trial.run for trial, entry in zip(trials, entries, strict=True) if entry.is_dropped}
    return _Folder([trials[number] for number in space], dropped, monitor.name, directions, notes)


def _trial(entry: manifest.Entry, file: TrialFile | None) -> SavedTrial:
    if file is None:
        run = Run(entry.key, entry.config, status="interrupted")
        return SavedTrial(run, entry.score_names, entry.stopping)
    if (file.path.name, manifest.digest_identity(file.header.identity)) not in entry.files:
        raise ValueError(
            f"{file.path} is from another sweep than the one that {manifest.NAME} describes. Keep "
            f"each sweep in a folder of its own."
        )
    run = file.run(entry.key, entry.config)
    if run.status == "interrupted":
        if entry.stopping and entry.stopping.is_due(run):
            run.status = "stopped"
        elif run.epochs >= entry.epochs:
            run.status = "completed"
        elif entry.is_dropped:
            run.status = "stopped"
    # After resume="changed", a score may be new.
    names = [name for name in entry.score_names if name in run.history or not run.epochs]
    return SavedTrial(run, names, entry.stopping)


def _files_alone(folder: Path) -> _Folder:
    """Without a manifest, as in version 1, the longest trial is taken to be complete."""
    read = _read_all(sorted(folder.glob(RUN_FILES), key=lambda path: (len(path.name), path.name)))
    if not read:
        raise FileNotFoundError(f"{folder} holds no sweep. Give the sweep's checkpoint folder.")
    if fits := [file.path for file in read if file.header.config is None]:
        raise ValueError(f"{fits[0]} is from a fit, not a sweep. jc.load reads its weights.")
    trials = _trials_of_files(read)
    runs = [trial.run for trial in dict.fromkeys(trials.values())]
    longest = max(run.epochs for run in runs)
    monitor, dropped = None, set()
    notes = [f"The folder has no {manifest.NAME}, so its longest trials are taken to be complete."]
    if all(file.header.version == 1 for file in read):
        monitor, factor, count = _read_version_1(folder, trials)
        dropped = _halved(runs, halving_rungs(factor, longest) if factor > 1 else [])
        if count > len(read):
            notes.append(
                f"The sweep is unfinished: {count - len(read)} of {count} trials have no file."
            )
    interrupted = [run for run in runs if run.status == "interrupted"]
    for run in interrupted:
        if run.epochs == longest:
            run.status = "completed"
        elif run in dropped:
            run.status = "stopped"
    return _Folder(list(trials.values()), dropped, monitor, _directions(read), notes)


def _trials_of_files(read: list[TrialFile]) -> dict[Path, SavedTrial]:
    """Version 1 trained equal entries of the space twice. They become one trial."""
    names = list(dict.fromkeys(name for file in read for name in file.header.history)) or ["loss"]
    trials: dict[Path, SavedTrial] = {}
    for first, *others in partition(read, lambda file: hashable(file.header.config)):
        for other in others:
            if str(other.header.history) != str(first.header.history):
                raise ValueError(
                    f"{first.path} and {other.path.name} are different trials whose settings read "
                    f"the same. Run the sweep once with resume=True, which tells them apart."
                )
        with _damage_to(first.path):
            data = jnp.array(ast.literal_eval(str(first.header.identity["key"])), "uint32")
            key = jax.random.wrap_key_data(data, impl="threefry2x32" if len(data) == 2 else "rbg")
        run = first.run(key, first.header.config or {})
        trial = SavedTrial(run, list(run.history) or names)
        trials |= {file.path: trial for file in (first, *others)}
    return {file.path: trials[file.path] for file in read}


def _read_version_1(folder: Path, trials: dict[Path, SavedTrial]) -> tuple[str | None, int, int]:
    """Mark the trials that patience stopped; give the monitor, the halving and the trial count."""
    rules = {}
    for path, trial in trials.items():
        _, details = files.read(path)
        with _damage_to(path):
            facts = details["fingerprint"]
            watched = None if facts["early stopping"] == "None" else facts["early stopping"]
            factor, monitor = ast.literal_eval(facts["halving"]) or (0, watched)
            count, _ = facts["search space"].split(maxsplit=1)
            rules[facts["search space"], factor, monitor] = monitor, int(factor), int(count)
            if details["stopped"]:
                trial.run.status = "stopped"
    if len(rules) > 1:
        raise ValueError(f"{folder} mixes several sweeps. Keep each in a folder of its own.")
    return next(iter(rules.values()))


@contextlib.contextmanager
def _damage_to(path: Path) -> Iterator[None]:
    """Version 1 has no checksum, so its damage shows only when a fact is parsed."""
    try:
        yield
    except (KeyError, TypeError, ValueError, OverflowError, SyntaxError) as error:
        raise ValueError(f"{path} is damaged: its description cannot be read.") from error


def _halved(runs: list[Run], rungs: list[int]) -> set[Run]:
    """The runs of each configuration that went no further than a rung, though it could have."""
    return {
        run
        for seeds in partition(runs, lambda run: hashable(without_seed(run.config)))
        if max(run.epochs for run in seeds) in rungs
        and any(run.status == "interrupted" for run in seeds)
        for run in seeds
    }


def _directions(read: list[TrialFile]) -> dict[str, bool]:
    return {name: more for file in read for name, more in file.header.directions.items()}


def _read_all(paths: list[Path]) -> list[TrialFile]:
    """One error names every file that is damaged."""
    read, errors = [], []
    for path in paths:
        try:
            read.append(TrialFile.read(path))
        except ValueError as error:
            errors.append(str(error))
    if errors:
        raise ValueError(
            f"{len(errors)} of the sweep's {len(paths)} files cannot be read. Move them away to "
            f"open the rest, or to train them again with resume=True.\n"
            + "\n".join(errors[:_MOST_ERRORS])
        )
    return read
