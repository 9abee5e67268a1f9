"""The file that says what no trial's own file can: a sweep's space, and how it is ranked."""

import itertools
import json
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxcnn.core.printing import format_settings
from jaxcnn.io import files
from jaxcnn.sweeps.ranking import Ranking
from jaxcnn.sweeps.space import Config, hashable, partition, setting_names
from jaxcnn.training.checkpoint import Checkpoint
from jaxcnn.training.digests import digest_text, without_addresses
from jaxcnn.training.identity import Identity
from jaxcnn.training.stopping import EarlyStopping, Monitor
from jaxcnn.training.trial import Trial

NAME = "sweep.jaxcnn"


class Entry(NamedTuple):
    """What a manifest says of one trial."""

    config: Config
    key: jax.Array
    #: The names that its file may have, the newer first, each with a digest of its identity.
    files: list[tuple[str, str]]
    epochs: int
    score_names: list[str]
    stopping: EarlyStopping | None
    is_dropped: bool


class Manifest(NamedTuple):
    monitor: Monitor
    entries: list[Entry]
    #: For each entry of the search space, its place in `entries`. Equal ones share a trial.
    space: list[int]


class ManifestWriter:
    """Keeps the manifest of each folder that a sweep has locked."""

    def __init__(self, space: list[Trial], ranking: Ranking) -> None:
        self._space, self._ranking = space, ranking
        self._checkpoints: dict[Trial, Checkpoint] = {}
        self._described: dict[Trial, dict[str, Any]] = {}

    def begin(self, checkpoints: dict[Trial, Checkpoint]) -> None:
        self._checkpoints = {t: c for t, c in checkpoints.items() if c.group.devices.leads}
        trials = list(self._checkpoints)
        configs = _encode_configs([trial.run.config for trial in trials])
        for trial, config in zip(trials, configs, strict=True):
            self._described[trial] = _describe(trial, checkpoints[trial]) | {"config": config}
        self.write()

    def write(self) -> None:
        monitor = self._ranking.monitor
        saved = [trial for trial in self._space if trial in self._checkpoints]
        for space in partition(saved, lambda trial: self._checkpoints[trial].path.parent):
            numbers = {trial: number for number, trial in enumerate(dict.fromkeys(space))}
            files.write(
                self._checkpoints[space[0]].path.with_name(NAME),
                "sweep",
                {},
                monitor=[monitor.name, monitor.maximize],
                space=[numbers[trial] for trial in space],
                trials=[
                    self._described[trial] | {"dropped": trial.run in self._ranking.dropped}
                    for trial in numbers
                ],
            )


def read(path: Path) -> Manifest:
    _, details = files.read(path)
    try:
        entries = [_entry(trial) for trial in details["trials"]]
        return Manifest(Monitor(*details["monitor"]), entries, details["space"])
    except (KeyError, TypeError, ValueError) as error:
        raise ValueError(f"{path} is damaged, or does not describe a sweep.") from error


def digest_identity(identity: Identity) -> str:
    return digest_text(json.dumps(identity, sort_keys=True))


def _describe(trial: Trial, checkpoint: Checkpoint) -> dict[str, Any]:
    names = [[checkpoint.path.name, digest_identity(checkpoint.identity)]]
    if checkpoint.source and checkpoint.loaded_identity:
        names.append([checkpoint.source.name, digest_identity(checkpoint.loaded_identity)])
    key, stopping = trial.run.key, trial.stopping
    return {
        "key": [str(jax.random.key_impl(key)), np.asarray(jax.random.key_data(key)).tolist()],
        "files": names,
        "epochs": int(trial.options.epochs),
        "scores": trial.score_names,
        "stopping": stopping
        and [int(stopping.patience), stopping.monitor.name, stopping.monitor.maximize],
    }


def _entry(trial: dict[str, Any]) -> Entry:
    (generator, key_data), stopping = trial["key"], trial["stopping"]
    return Entry(
        config={name: _decode(value) for name, value in trial["config"].items()},
        key=jax.random.wrap_key_data(jnp.array(key_data, "uint32"), impl=generator),
        files=[(Path(name).name, digest) for name, digest in trial["files"]],
        epochs=trial["epochs"],
        score_names=trial["scores"],
        stopping=stopping and EarlyStopping(stopping[0], Monitor(*stopping[1:])),
        is_dropped=trial["dropped"],
    )


def _encode_configs(configs: list[Config]) -> list[dict[str, Any]]:
    """A value that is not plain data, such as a function, becomes a label that no other has."""
    encoded: list[dict[str, Any]] = [dict.fromkeys(config) for config in configs]
    for name in setting_names(configs):
        keys = {n: hashable(config[name]) for n, config in enumerate(configs) if name in config}
        alike = partition(keys, keys.__getitem__)
        values = [configs[numbers[0]][name] for numbers in alike]
        taken = {value for value in values if isinstance(value, str)}
        for numbers, value, label in zip(alike, values, format_settings(values), strict=True):
            try:
                stored = _encode(value)
            except TypeError:
                stored = _unique(without_addresses(label), taken)
                taken.add(stored)
            for number in numbers:
                encoded[number][name] = stored
    return encoded


def _unique(label: str, taken: set[str]) -> str:
    numbered = (f"{label} #{number}" for number in range(2, len(taken) + 2))
    return next(text for text in itertools.chain([label], numbered) if text not in taken)


def _encode(value: Any) -> Any:
    """JSON that tells tuples from lists, and keeps a dict's keys as they are."""
    if type(value) in (type(None), bool, int, float, str):
        return value
    if isinstance(value, np.generic):
        return _encode(value.item())
    if type(value) is list:
        return [_encode(entry) for entry in value]
    if type(value) is tuple:
        return {"tuple": _encode(list(value))}
    if type(value) is dict:
        return {"dict": _encode([list(pair) for pair in value.items()])}
    raise TypeError(value)


def _decode(value: Any) -> Any:
    if isinstance(value, list):
        return [_decode(entry) for entry in value]
    if isinstance(value, dict):
        return tuple(_decode(value["tuple"])) if "tuple" in value else dict(_decode(value["dict"]))
    return value
