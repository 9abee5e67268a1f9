"""The one training loop. `fit` runs it on a single run, and `sweep` on many."""

import functools
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import jax
import numpy as np

from jaxcnn.core.layer import Params, State, output_shape
from jaxcnn.core.shapes import PyTree, abstract
from jaxcnn.inference import over_samples
from jaxcnn.training import checks
from jaxcnn.training.batches import Block, Feed
from jaxcnn.training.programs import Identity, Programs
from jaxcnn.training.run import Run
from jaxcnn.training.step import Trainer, TrainState

#: Told `(steps, samples, mean loss)` after each compiled call.
OnSteps = Callable[[int, int, float], None]

# Long enough to hide a call's cost, and short enough for the progress bar and for Ctrl-C.
_SECONDS_PER_CALL = 1.0
_STEPS_ACROSS_PROCESSES = 32


def prepare(
    trainer: Trainer, train: Feed, validation: Feed | None, weights: tuple[Params, State] | None
) -> tuple[PyTree, TrainState]:
    """Check all that can be checked before training; give the model's input and state as shapes."""
    model, objective = trainer.model, trainer.objective
    x, y = trainer.example(train.example)
    checks.check_layout(model, x)
    checks.check_head(model, objective)
    checks.check_masks_move(model, y)
    shapes = jax.eval_shape(lambda w: trainer.init(jax.random.key(0), x, w), abstract(weights))
    outputs = output_shape(model, shapes.params, shapes.state, x)
    augment = jax.jit(functools.partial(trainer.augmented, jax.random.key(0)))
    checks.check_values(train, objective, outputs, trainer.augment and augment)
    if validation is not None:
        x_held, y_held = abstract(validation.example)
        checks.check_layout(model, x_held)
        outputs = output_shape(model, shapes.params, shapes.state, x_held)
        checks.check_values(validation, objective, outputs)
        jax.eval_shape(objective.measure, outputs, y_held)
    return x, shapes


def score_names(trainer: Trainer, validation: Feed | None) -> list[str]:
    names = trainer.objective.names
    return names + [f"val_{name}" for name in names if validation is not None]


@dataclass
class Loop:
    """Trains runs that share compiled programs, up to `programs.width` of them at a time."""

    programs: Programs
    train: Feed
    validation: Feed | None
    #: The scores' names, in the order for the history.
    names: list[str]
    #: The names of the settings that are traced.
    traced: list[str] = field(default_factory=list)
    _steps_per_call: int = 1
    _resident: Any = None

    def start(self, runs: list[Run], weights: tuple[Params, State] | None = None) -> None:
        """Give each run its state before the first step."""
        states = self.programs.start(self._identities(runs), self.programs.devices.put(weights))
        for run, state in zip(runs, self.programs.unstack(states, len(runs)), strict=True):
            run.latest = state

    def epoch(self, runs: list[Run], on_steps: OnSteps) -> None:
        """Train `runs`, which are at one epoch, for the next. One that diverges stays as it was."""
        programs, identities = self.programs, self._identities(runs)
        carry = programs.stack([run.latest for run in runs])
        seeds = [np.asarray(jax.random.key_data(run.key)).tolist() for run in runs]
        tally = _Tally(runs)
        for block in self.train.blocks(runs[0].epochs, seeds):
            pool, order, first = self._pool(block), programs.stack(list(block.order)), 0
            while first < block.steps:
                stop, began = min(block.steps, first + self._steps_per_call), time.perf_counter()
                bounds = np.int32(first), np.int32(stop)
                carry, *report = programs.advance((identities, carry, order), (pool, *bounds))
                scores, finite = jax.device_get(report)
                self._pace(stop - first, time.perf_counter() - began)
                steps = {name: np.atleast_2d(v)[:, first:stop] for name, v in scores.items()}
                tally.add(steps, np.atleast_1d(finite), block.order.shape[-1])
                if all(run.status == "diverged" for run in runs):
                    return
                on_steps(stop - first, (stop - first) * block.order.shape[-1], tally.loss)
                first = stop
        if self.train.steps is None:
            self.train.steps = tally.steps

        means = tally.means() | self._validate(identities, carry)
        states = programs.unstack(carry, len(runs))
        for i, (run, state) in enumerate(zip(runs, states, strict=True)):
            if run.status != "diverged":
                history = {k: [*run.history.get(k, ()), float(means[k][i])] for k in self.names}
                run.latest, run.history = state, history

    def release(self) -> None:
        """Free the device's copy of the data."""
        self._resident = None

    def _identities(self, runs: list[Run]) -> Identity:
        def identity(run: Run) -> Identity:
            return Identity({name: np.float32(run.config[name]) for name in self.traced}, run.key)

        return self.programs.stack([identity(run) for run in runs])

    def _pool(self, block: Block) -> PyTree:
        if not self.train.resident:
            return self.programs.devices.put(block.pool)
        if self._resident is None:
            self._resident = self.programs.devices.put(block.pool)
        return self._resident

    def _pace(self, steps: int, seconds: float) -> None:
        """Choose the next call's length, which changes no result."""
        if self.programs.devices.several_processes:
            self._steps_per_call = _STEPS_ACROSS_PROCESSES  # Their clocks would disagree.
        else:
            self._steps_per_call = max(2, round(steps * _SECONDS_PER_CALL / seconds))

    def _validate(self, identities: Identity, carry: TrainState) -> dict[str, np.ndarray]:
        if self.validation is None:
            return {}
        programs, own = self.programs, (identities, carry.params, carry.state)
        scores = over_samples(
            self.validation,
            lambda batch: programs.score(own, programs.devices.put(batch)),
            axis=0 if programs.width is None else 1,
        )
        return {f"val_{k}": np.atleast_2d(v).mean(1, np.float64) for k, v in scores.items()}


class _Tally:
    """The scores of an epoch's steps, for each run; it marks the runs that diverge."""

    def __init__(self, runs: list[Run]) -> None:
        self.runs = runs
        self.scores: dict[str, list[np.ndarray]] = {}
        self.sizes: list[int] = []
        self.loss = float("nan")

    @property
    def steps(self) -> int:
        return len(self.sizes)

    def add(self, scores: dict[str, np.ndarray], finite: np.ndarray, batch_size: int) -> None:
        losses = scores["loss"]
        for run, steps, weights_finite in zip(self.runs, losses, finite, strict=False):
            bad = np.flatnonzero(~np.isfinite(steps))
            if run.status != "diverged" and (bad.size or not weights_finite):
                assert run.latest is not None
                within = int(bad[0]) + 1 if bad.size else len(steps)
                run.status, run.diverged_at = "diverged", int(run.latest.step) + self.steps + within
        for name, values in scores.items():
            self.scores.setdefault(name, []).append(values)
        self.sizes += [batch_size] * losses.shape[1]
        self.loss = float(losses[0].mean(dtype=np.float64))

    def means(self) -> dict[str, np.ndarray]:
        """Each score's mean over samples, which does not depend on how calls divided the steps."""
        with np.errstate(invalid="ignore"):
            return {
                name: np.average(np.concatenate(parts, 1).astype(np.float64), 1, self.sizes)
                for name, parts in self.scores.items()
            }
