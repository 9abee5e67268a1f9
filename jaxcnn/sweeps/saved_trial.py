"""A trial as its checkpoint holds it. Its weights stay in the file until they are asked for."""

import functools
from dataclasses import dataclass
from pathlib import Path
from typing import Any, cast

import jax
import numpy as np

from jaxcnn.core.layer import Params, State
from jaxcnn.core.paths import leaves_under, unflatten_paths
from jaxcnn.sweeps.manifest import digest_identity
from jaxcnn.sweeps.space import Config
from jaxcnn.training import checkpoint_file
from jaxcnn.training.checkpoint_file import Header
from jaxcnn.training.run import Run, Snapshot, StepLog
from jaxcnn.training.step import TrainState
from jaxcnn.training.stopping import EarlyStopping


@dataclass(eq=False)
class SavedTrial:
    run: Run
    score_names: list[str]
    stopping: EarlyStopping | None = None


@dataclass(frozen=True)
class TrialFile:
    """A checkpoint that has passed its checksum, without its weights."""

    path: Path
    header: Header
    steps: StepLog

    @classmethod
    def read(cls, path: Path) -> "TrialFile":
        header, arrays = checkpoint_file.read(path)
        return cls(path, header, checkpoint_file.step_log(arrays))

    def run(self, key: jax.Array, config: Config) -> Run:
        """Its status is as far as the file alone can tell."""
        header = self.header
        run = Run(key, config, header.history, "interrupted", header.diverged_at, steps=self.steps)
        run.latest = cast(Snapshot, _LazySnapshot(self, header.epochs, ""))
        if header.best_epoch:
            run.best = cast(Snapshot, _LazySnapshot(self, header.best_epoch, "best"))
        if header.diverged_at:
            run.status = "diverged"
        elif header.stopped_by_callback:
            run.status = "stopped"
        return run

    def arrays(self) -> dict[str, np.ndarray]:
        header, arrays = checkpoint_file.read(self.path)
        then, now = ((h.epochs, digest_identity(h.identity)) for h in (self.header, header))
        if then != now:
            raise ValueError(
                f"{self.path} has changed since its sweep was opened, so its weights are not those "
                f"that were scored. Open the sweep again."
            )
        return arrays


@dataclass(eq=False)
class _LazySnapshot:
    """Stands for a `Snapshot`: the arrays under `prefix`."""

    file: TrialFile
    epoch: int
    prefix: str

    @property
    def params(self) -> Params:
        return self._trees.get("params", {})

    @property
    def state(self) -> State:
        return self._trees.get("state", {})

    @property
    def training(self) -> TrainState:
        """Without its optimizer, `opt_state` can only be nested dicts."""
        trees, last = self._trees, self._trees.get("last", self._trees)
        weights = last.get("params", {}), last.get("state", {})
        return TrainState(*weights, trees.get("opt_state", {}), trees.get("ema"), trees["step"])

    @functools.cached_property
    def _trees(self) -> dict[str, Any]:
        return unflatten_paths(leaves_under(self.file.arrays(), self.prefix))
