"""Whether `build` gives, for traced settings, what it gives for plain numbers.

It may fail on a tracer, by using it as a shape or in a branch. It may also quietly do something
else, by asking for its type. Only trials for which it does neither can share a program.
"""

import functools
import numbers
from typing import Any

import jax
import numpy as np

from jaxcnn.core.layer import init_shapes, output_shape
from jaxcnn.core.shapes import PyTree
from jaxcnn.sweeps.building import Build
from jaxcnn.sweeps.space import without_seed
from jaxcnn.training import compiled, probes
from jaxcnn.training.batches import Batch
from jaxcnn.training.identity import model_settings, setting_text
from jaxcnn.training.step import Trainer
from jaxcnn.training.traces import with_numbers_as_arguments
from jaxcnn.training.trial import Traced, Trial

# A traced setting has been rounded to float32, and `1 - decay` magnifies that.
_TOLERANCE = 1e-3
_OPTIMIZER_STEPS = 2
_MOST_VALUES_TO_PROBE = 16
_STEP_COUNTS = probes.STEP_COUNTS[np.geomspace(1, len(probes.STEP_COUNTS) - 1, 16).astype(int)]


def first_untraceable(
    build: Build, trials: list[Trial], names: list[str], batch: Batch
) -> Trial | None:
    """The first of `trials` for which tracing the settings `names` fails, or changes anything."""
    trial = trials[0]
    try:
        comparison = _Comparison(build, trials, names, batch)
        for trial in trials:
            if not comparison.agrees(trial):
                return trial
    except Exception:  # Whatever is wrong besides tracing is raised when the trial runs alone.
        return trial
    return None


class _Comparison:
    """Probes the traced trainer by one program, and compiles nothing more for each trial's own."""

    def __init__(self, build: Build, trials: list[Trial], names: list[str], batch: Batch) -> None:
        self.build, self.names, self.settings = build, names, without_seed(trials[0].run.config)
        self.trainers = [trial.trainer for trial in trials]
        model, (x, _) = self.trainers[0].model, self.trainers[0].example(batch)
        self.params, state = init_shapes(model, x)
        outputs = output_shape(model, self.params, state, x)
        self.inputs = probes.made_up(self.trainers[0], batch, outputs)
        # Tracing sets these two.
        self.texts: list[str] = []
        self.parts: list[str] = []
        self.probed = _covering(trials, names)
        self.probe_traced = compiled.jit(self._probe_traced)

    def agrees(self, trial: Trial) -> bool:
        settings = {name: np.float32(trial.run.config[name]) for name in self.names}
        traced_numbers, traced = jax.device_get(self.probe_traced(settings, self.inputs))
        texts, own_numbers = _description(trial.trainer)
        if texts != self.texts or not np.allclose(traced_numbers, own_numbers, rtol=1e-5, atol=0):
            return False
        if trial not in self.probed:
            return True
        own = {part: self._own_response(trial.trainer, part) for part in self.parts}
        return probes.sketches_agree(probes.sketch(own), probes.sketch(traced), _TOLERANCE)

    def _probe_traced(self, settings: Traced, inputs: dict[str, PyTree]) -> PyTree:
        traced = self.build.trainer(self.settings | settings)
        jax.eval_shape(lambda x: traced.init(jax.random.key(0), x), inputs["x"])
        self.texts, traced_numbers = _description(traced)
        # What is one object in all of them cannot differ, and nor can layers with equal settings.
        self.parts = [
            part
            for part in ("model", "optimizer", "objective", "augment")
            if any(getattr(own, part) != getattr(traced, part) for own in self.trainers)
        ]
        if "model" in self.parts and all(own.model.fingerprint for own in self.trainers):
            self.parts.remove("model")
        return traced_numbers, {part: self._response(traced, part, inputs) for part in self.parts}

    def _own_response(self, trainer: Trainer, part: str) -> PyTree:
        respond = functools.partial(self._response, trainer, part, self.inputs)
        if part != "optimizer":
            return respond()
        # Its hundred or so operations would each be compiled, where one program serves all trials.
        program, values = with_numbers_as_arguments(respond)
        return compiled.jit(program)(values)

    def _response(self, trainer: Trainer, part: str, inputs: dict[str, PyTree]) -> PyTree:
        if part == "model":
            weights = trainer.model.init(jax.random.key(0), inputs["x"])
            return weights, probes.model_response(trainer.model, weights, inputs["x"])
        if part == "objective":
            return probes.score_response(trainer, inputs["draws"], inputs["batch"])
        if part == "augment":
            return probes.augmentation_response(trainer, inputs["batch"])
        with jax.disable_jit():  # Its loops would be compiled for each trial.
            return probes.optimizer_response(
                trainer.optimizer, self.params, _OPTIMIZER_STEPS, _STEP_COUNTS
            )


def _covering(trials: list[Trial], names: list[str]) -> set[Trial]:
    """Trials that have every value of each setting or, of very many, some from least to most."""
    chosen = set()
    for name in names:
        by_value = {trial.run.config[name]: trial for trial in trials}
        ordered = [by_value[value] for value in sorted(by_value)]
        places = np.linspace(0, len(ordered) - 1, _MOST_VALUES_TO_PROBE).round().astype(int)
        chosen |= {ordered[place] for place in places}
    return chosen


def _description(trainer: Trainer) -> tuple[list[str], list[Any]]:
    """The trainer's settings: as text with the numbers left out, and those numbers."""
    settings = model_settings(trainer.model) | {"ema": trainer.ema}
    texts, found = [*trainer.objective.names, *settings], []
    for leaf in jax.tree.leaves(list(settings.values()), is_leaf=lambda node: node is None):
        is_scalar = isinstance(leaf, jax.Array | np.ndarray) and leaf.ndim == 0
        if is_scalar or isinstance(leaf, numbers.Real):
            texts.append("a number")
            found.append(leaf * 1.0)
        elif isinstance(leaf, jax.Array | np.ndarray):
            texts.append(f"an array {leaf.shape}")
            found.extend(leaf.ravel() * 1.0)
        else:
            texts.append(setting_text(leaf))
    return texts, found
