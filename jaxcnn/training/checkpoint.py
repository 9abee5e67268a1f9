"""Checkpoints: a folder with one file for each run, replaced after each of its epochs."""

import json
from pathlib import Path
from typing import Any

import jax
import numpy as np

from jaxcnn.core.mode import is_key
from jaxcnn.core.paths import flatten_paths, walk
from jaxcnn.core.printing import format_value
from jaxcnn.core.shapes import describe
from jaxcnn.io import files
from jaxcnn.io.atomic import PARTIAL_SUFFIX
from jaxcnn.io.files import PathLike
from jaxcnn.training.batches import Feed
from jaxcnn.training.run import Run
from jaxcnn.training.step import Trainer, TrainState

#: Facts about a run, as text, that must be the same for it to be resumed.
Fingerprint = dict[str, str]


def fingerprint(trainer: Trainer, train: Feed, validation: Feed | None, run: Run) -> Fingerprint:
    facts = {
        "key": str(np.asarray(jax.random.key_data(run.key)).tolist()),
        "number of samples": train.extent,
        "number of validation samples": str(validation and validation.extent),
        "batch": describe(train.example),
        "scores": str(trainer.objective.names),
        "ema": format_value(trainer.ema),
        "layers": str([(path, layer.kind) for path, layer in walk(trainer.model)]),
    }
    for path, layer in walk(trainer.model):
        for name, value in layer.core.settings.items():
            if not name.endswith("_init"):
                facts[f"setting {name} of layer {path!r}"] = format_value(value)
    return facts


class Checkpoints:
    """The folder of one `fit` or `sweep`. Without a folder it does nothing."""

    def __init__(self, folder: PathLike | None, resume: bool, leads: bool, epochs: int) -> None:
        self.folder, self.leads = None if folder is None else Path(folder), leads
        self.epochs = epochs
        self.fingerprints: dict[Run, tuple[int, Fingerprint]] = {}
        if self.folder is None:
            if resume:
                raise ValueError("resume=True needs the run's folder: checkpoint=path.")
            return
        self.folder.mkdir(parents=True, exist_ok=True)
        if any(self.folder.glob("run-*.safetensors")) and not resume:
            raise FileExistsError(
                f"{folder} already holds a run. Pass resume=True to continue it, or another folder."
            )
        if leads:
            for leftover in self.folder.glob(f".*{PARTIAL_SUFFIX}"):
                leftover.unlink()

    def restore(self, number: int, run: Run, shapes: TrainState, facts: Fingerprint) -> None:
        """Register `run`, and bring it to where its file says that it was, if there is one."""
        self.fingerprints[run] = number, facts
        if self.folder is None or not self._path(number).exists():
            return
        path = self._path(number)
        arrays, details = files.read(path)
        try:
            saved, history = dict(details["fingerprint"]), _history(details["history"])
            best, diverged_at = details["best_epoch"], details["diverged_at"]
            stopped, finished = details["stopped"], len(history.get("loss", ()))
            if not all(isinstance(n, int | None) for n in (best, diverged_at)):
                raise TypeError(best, diverged_at)
            if not (saved and (finished or diverged_at) and (best is None or 0 < best <= finished)):
                raise ValueError(best, finished)
        except (KeyError, TypeError, ValueError, OverflowError) as error:
            raise ValueError(f"{path} is damaged, or is not a checkpoint.") from error
        if finished > self.epochs:
            raise ValueError(
                f"Cannot resume from {path}, which has had {finished} epochs, more than the "
                f"{self.epochs} asked for. epochs counts from the start of the run."
            )
        # The search space comes first: where it differs, it explains all the rest.
        for name, then in sorted(saved.items(), key=lambda fact: fact[0] != "search space"):
            if facts.get(name) != then:
                raise ValueError(
                    f"Cannot resume from {path}, which is another run: its {name} was "
                    f"{then!s:.300} and is now {facts.get(name)!s:.300}."
                )
        run.history, run.diverged_at = history, diverged_at
        run.status = "diverged" if diverged_at else "stopped" if stopped else "running"
        run.latest = _state(path, arrays, "", shapes)
        run.best = None if best is None else (best, _state(path, arrays, "best/", shapes))
        if arrays:
            raise ValueError(f"Cannot resume from {path}: this run has no {next(iter(arrays))}.")

    def save(self, run: Run) -> None:
        if self.folder is None or not self.leads:
            return
        number, facts = self.fingerprints[run]
        arrays = flatten_paths(run.latest)
        if run.best:
            arrays |= flatten_paths({"best": run.best[1]})
        files.write(
            self._path(number),
            "checkpoint",
            arrays,
            fingerprint=facts,
            history=list(run.history.items()),
            best_epoch=run.best and run.best[0],
            diverged_at=run.diverged_at,
            stopped=run.status == "stopped",
            config=json.loads(json.dumps(run.config, default=format_value)),
        )

    def _path(self, number: int) -> Path:
        assert self.folder is not None
        return self.folder / f"run-{number:04d}.safetensors"


def _history(saved: Any) -> dict[str, list[float]]:
    history = {str(name): [float(value) for value in values] for name, values in saved}
    if len({len(values) for values in history.values()}) > 1:
        raise ValueError("uneven history")
    return history


def _state(
    path: Path, arrays: dict[str, np.ndarray], prefix: str, shapes: TrainState
) -> TrainState:
    """Take the arrays of one `TrainState` out of `arrays`."""
    leaves = []
    for name, shape in flatten_paths(shapes).items():
        leaf: Any = arrays.pop(prefix + name, None)
        if leaf is not None and is_key(shape):
            leaf = jax.random.wrap_key_data(leaf)
        if leaf is None or (leaf.shape, leaf.dtype) != (shape.shape, shape.dtype):
            got = "nothing" if leaf is None else f"{leaf.dtype} {leaf.shape}"
            raise ValueError(
                f"Cannot resume from {path}, which has another model or optimizer: {name} must be "
                f"{shape.dtype} {shape.shape}, but it holds {got}."
            )
        leaves.append(leaf)
    return jax.tree.unflatten(jax.tree.structure(shapes), leaves)
