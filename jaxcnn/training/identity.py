"""The identity of a job: facts, by name, about all that decides its result.

A fact is text, or the sketch of what a function gives on a probe. Only facts that two identities
both have are compared, so one from another release is held to what it recorded.
"""

import contextlib
import functools
import json
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxcnn.core import ops
from jaxcnn.core.layer import Layer, output_shape
from jaxcnn.core.paths import walk
from jaxcnn.core.printing import format_value
from jaxcnn.core.shapes import PyTree, abstract, describe
from jaxcnn.training import compiled, probes
from jaxcnn.training.batches import Arrays, Batches, Stream
from jaxcnn.training.digests import digest_arrays, digest_data, sample_stream, stable_text
from jaxcnn.training.loss_scaling import cast_dtypes
from jaxcnn.training.metrics import ClassMetric
from jaxcnn.training.shares import of_all_shares
from jaxcnn.training.step import TrainState
from jaxcnn.training.trial import Group, Traced, Trial

Fact = str | list[probes.Sketch]
Identity = dict[str, Fact]

#: Stands for a function among a layer's settings. Its name decides nothing; the probe tells.
A_FUNCTION = "a function"
#: Begins the name of a fact that a stream's own randomness may change.
_SAMPLED = "sampled "
_OPTIMIZER_STEPS = 128

# Another release or processor rounds differently, and a network adds that up layer by layer.
_TOLERANCE, _MODEL_TOLERANCE, _HALF_PRECISION_TOLERANCE = 1e-4, 1e-3, 5e-2


def identify(groups: list[Group], starts: dict[Trial, TrainState]) -> dict[Trial, Identity]:
    """The identities of the trials that need one: to be saved, or compared between processes."""
    identities: dict[Trial, Identity] = {}
    known_data: dict[tuple[str, int], Identity] = {}
    for group in groups:
        saves = any(trial.options.checkpoint is not None for trial in group.trials)
        if not (saves or group.devices.several_processes):
            continue
        shared = _batch_facts(group)
        for name, batches in (("data", group.train), ("validation", group.validation)):
            source = name, id(getattr(group.trials[0].options, name))
            if source not in known_data:
                known_data[source] = _data_facts(name, batches)
            shared |= known_data[source]
        probe, inputs = compiled.jit(functools.partial(_probe, group)), _probe_inputs(group)
        for trial in group.trials:
            weights = starts[trial].params, starts[trial].state
            responses = probe(*group.devices.put_locally((group.settings(trial), weights, inputs)))
            responses |= _metric_scores(trial, responses)
            sketches = {name: probes.sketch(response) for name, response in responses.items()}
            identities[trial] = _trial_facts(trial, weights) | shared | sketches
    return identities


def differences(then: Identity, now: Identity, group: Group) -> dict[str, str]:
    """For each fact that has changed, a phrase that says so."""
    changed = {}
    for name in (name for name in now if name in then):
        old, new = then[name], now[name]
        if isinstance(old, list) and isinstance(new, list):
            if not probes.sketches_agree(old, new, _tolerance(name, group)):
                changed[name] = f"its {name} now gives other values"
        elif old != new:
            old, new = (fact if isinstance(fact, str) else A_FUNCTION for fact in (old, new))
            changed[name] = f"its {name} was {old:.200} and is now {new:.200}"
    if any(name.startswith(_SAMPLED) for name in changed):
        # What differs between two readings of one stream says nothing about another stream.
        for role, batches in (("data", group.train), ("validation", group.validation)):
            for name, digest in _sampled_facts(role, batches, again=True).items():
                if digest != now.get(name):
                    changed.pop(name, None)
    return changed


def defines_the_run(name: str) -> bool:
    """Whether a fact is about the key or the architecture, which nothing may change in a run."""
    return name == "key" or name.startswith(("layer", "setting "))


def require_same_in_all_processes(
    groups: list[Group], identities: dict[Trial, Identity], saved_epochs: dict[Trial, int]
) -> None:
    jobs = [(g, trial) for g in groups if g.devices.several_processes for trial in g.trials]
    if not jobs:
        return
    own = [
        {name: fact for name, fact in identities[trial].items() if not name.startswith(_SAMPLED)}
        | {
            "number of epochs": str(trial.options.epochs),
            "early stopping": str(trial.stopping),
            "checkpoint's epoch": str(saved_epochs.get(trial, 0)),
        }
        for _, trial in jobs
    ]
    first, *others = map(json.loads, jobs[0][0].devices.gather(json.dumps(own)))
    for other in others:
        changes = [] if len(other) == len(first) else ["their numbers of trials differ"]
        for (group, _), then, now in zip(jobs, first, other, strict=False):
            changes += [f"their {name} differs" for name in differences(then, now, group)]
        if changes:
            raise ValueError(
                f"Processes that share devices must run the same job, but {changes[0]}. Give each "
                f"the same key, data and options, or devices=jax.local_devices() to train apart."
            )


def model_settings(model: Layer) -> dict[str, Any]:
    """The layers of `model` and their settings, by name. `remat` changes no result, so it hides."""
    settings: dict[str, Any] = {"layers": str([path for path, _ in walk(model)])}
    for path, layer in walk(model):
        settings[f"layer {path!r}"] = layer.core.kind
        settings[f"setting frozen of layer {path!r}"] = _is_frozen(layer)
        for name, value in layer.core.settings.items():
            settings[f"setting {name} of layer {path!r}"] = value
    return settings


def setting_text(value: Any) -> str:
    text = stable_text(value)
    is_function = callable(value) and not isinstance(value, type | Layer)
    return A_FUNCTION if is_function and not text.startswith("jax.") else text


def _is_frozen(layer: Layer | None) -> bool:
    return layer is not None and (isinstance(layer.op, ops.Frozen) or _is_frozen(layer.wrapped))


def _trial_facts(trial: Trial, weights: PyTree) -> Identity:
    options, trainer = trial.options, trial.trainer
    facts: Identity = {"key": str(np.asarray(jax.random.key_data(trial.run.key)).tolist())}
    for name, value in model_settings(trainer.model).items():
        if "_init of layer" not in name:  # The starting weights show what initialisers do.
            facts[name] = value if name.startswith("layer") else setting_text(value)
    facts["initialisation"] = probes.sketch(weights)
    if options.weights is not None:
        facts["starting weights' digest"] = digest_arrays(weights)
    facts["scores"] = str(trainer.objective.names)
    for name, metric in trainer.objective.metrics.items():
        if isinstance(metric, ClassMetric):  # Made-up targets are balanced, and ignore nothing.
            reader = metric.reader
            settings = metric.name, metric.setting, reader.multilabel, reader.ignore
            facts[f"metric {name}'s definition"] = stable_text(settings)
    facts["ema"] = format_value(trainer.ema)
    facts["augmentation"] = "none"  # Its probe replaces this, if there is one.
    return facts


def _batch_facts(group: Group) -> Identity:
    held_out = group.validation
    return {
        "number of samples": of_all_shares(group.train, group.train.extent),
        "number of validation samples": of_all_shares(held_out, str(held_out and held_out.extent)),
        "batch": of_all_shares(group.train, describe(group.train.example)),
        "steps_per_epoch": str(group.trials[0].options.steps_per_epoch),
    }


def _data_facts(name: str, batches: Batches | None) -> Identity:
    digest = batches and digest_data(batches)
    if not digest:
        return _sampled_facts(name, batches)
    return {f"{name}'s digest": of_all_shares(batches, digest)}


def _sampled_facts(name: str, batches: Batches | None, *, again: bool = False) -> Identity:
    if not isinstance(batches, Stream):
        return {}
    digests = sample_stream(batches, again=again)
    return {
        f"{_SAMPLED}{name}'s {part}": of_all_shares(batches, digest)
        for part, digest in digests.items()
    }


def _probe_inputs(group: Group) -> dict[str, PyTree]:
    trainer, shapes, example = group.trials[0].trainer, group.shapes, group.train.example
    outputs = output_shape(trainer.model, shapes.params, shapes.state, group.x)
    inputs = probes.made_up(trainer, abstract(example), outputs)
    if isinstance(group.train, Arrays) and trainer.augment is None:
        # Made-up targets never hold a label that the loss is to ignore.
        made_up_outputs, _ = inputs["draws"][0]
        inputs["real draws"] = [(made_up_outputs, example[1])]
    return inputs


def _probe(
    group: Group, settings: Traced, weights: PyTree, inputs: dict[str, PyTree]
) -> dict[str, PyTree]:
    trainer = group.trainer(settings)
    responses = {
        "optimizer": probes.optimizer_response(
            trainer.optimizer, weights[0], _OPTIMIZER_STEPS, probes.STEP_COUNTS
        )
    }
    for name, score in probes.score_response(trainer, inputs["draws"], inputs["batch"]).items():
        responses[name if name == "loss" else f"metric {name}"] = score
    if "real draws" in inputs:
        scores = probes.score_response(trainer, inputs["real draws"], inputs["batch"])
        responses["loss on the data"] = scores["loss"]
    if trainer.augment is not None:
        responses["augmentation"] = probes.augmentation_sums(trainer, inputs["batch"])
    # Settings say all there is to say about our own layers.
    if group.trials[0].trainer.model.fingerprint is None:
        responses["model"] = probes.model_response(trainer.model, weights, inputs["x"])
    return responses


def _metric_scores(trial: Trial, responses: dict[str, PyTree]) -> dict[str, np.ndarray]:
    """What each `Metric` makes of its statistics in the probe's first draw."""
    scores = {}
    for name, metric in trial.trainer.objective.metrics.items():
        first = jax.tree.map(lambda leaf: leaf[0], jax.device_get(responses[f"metric {name}"]))
        # A user's score may refuse so small a sample, as one that lacks a class.
        with contextlib.suppress(ValueError, ArithmeticError):
            scores[f"metric {name}'s score"] = np.array(metric.score_of_batch(first))
    return scores


def _tolerance(name: str, group: Group) -> float:
    if name != "model":
        return _TOLERANCE
    casts = cast_dtypes(group.trials[0].trainer.model)
    is_half_precision = casts & {jnp.dtype("float16"), jnp.dtype("bfloat16")}
    return _HALF_PRECISION_TOLERANCE if is_half_precision else _MODEL_TOLERANCE
