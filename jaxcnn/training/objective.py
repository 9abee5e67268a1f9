"""A loss with its metrics, and the rule that each gives one value per sample."""

import functools
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import optax
from jax import Array

from jaxcnn.core.printing import format_value
from jaxcnn.core.shapes import PyTree, describe
from jaxcnn.kernels.dtypes import widen
from jaxcnn.training import losses

Score = Callable[[PyTree, PyTree], Array]
Metrics = Mapping[str, Score] | Iterable[Score]

SOFTMAX_LOSSES = (
    losses.cross_entropy,
    optax.softmax_cross_entropy,
    optax.softmax_cross_entropy_with_integer_labels,
)
SIGMOID_LOSSES = (losses.binary_cross_entropy, optax.sigmoid_binary_cross_entropy)


@dataclass(frozen=True)
class Objective:
    """The loss and the metrics, by name. Equal objectives share compiled programs."""

    scores: tuple[tuple[str, Score], ...]

    @classmethod
    def of(cls, loss: Score, metrics: Metrics) -> "Objective":
        if isinstance(metrics, str) or not isinstance(metrics, Iterable):
            metrics = [metrics]
        if isinstance(metrics, Mapping):
            extra = list(metrics.items())
        else:
            extra = [(getattr(bare(fn), "__name__", "metric"), fn) for fn in metrics]
        for name, fn in [("loss", loss), *extra]:
            if not callable(fn):
                raise TypeError(
                    f"The {name} must be a function of (outputs, targets), such as those in "
                    f"jc.losses, but got {format_value(fn):.60}."
                )
        names = ["loss", *(name for name, _ in extra)]
        if len(set(names)) < len(names) or any(name.startswith("val_") for name in names):
            raise ValueError(
                f"Metrics need names of their own, not 'loss' or 'val_…', but got {names[1:]}. "
                f"Name them in a dict."
            )
        scores = {"loss": loss}
        if bare(loss) in SOFTMAX_LOSSES:
            scores["accuracy"] = losses.accuracy
        if bare(loss) in SIGMOID_LOSSES:
            scores["accuracy"] = losses.binary_accuracy
        return cls(tuple((scores | dict(extra)).items()))

    @property
    def loss(self) -> Score:
        return self.scores[0][1]

    @property
    def names(self) -> list[str]:
        return [name for name, _ in self.scores]

    def measure(self, outputs: PyTree, targets: PyTree) -> dict[str, Array]:
        """Each score for each sample."""
        outputs = jax.tree.map(lambda y: widen(y) if y.dtype.kind in "fV" else y, outputs)
        return {name: _per_sample(name, fn, outputs, targets) for name, fn in self.scores}


def bare(fn: Score) -> Score:
    """`fn` without the settings that `functools.partial` gave it."""
    return fn.func if isinstance(fn, functools.partial) else fn


def _per_sample(name: str, fn: Score, outputs: PyTree, targets: PyTree) -> Array:
    count = len(jax.tree.leaves((targets, outputs))[0])
    _refuse_broadcast(name, fn, outputs, targets)
    values = fn(outputs, targets)
    if getattr(values, "shape", ())[:1] != (count,):
        raise ValueError(
            f"The {name} must give one value per sample, shape ({count},), but gave "
            f"{describe(values)}. Leave the mean over the batch to jaxcnn."
        )
    return losses.sample_mean(jnp.asarray(values))


def _refuse_broadcast(name: str, fn: Score, outputs: PyTree, targets: PyTree) -> None:
    """Find `(N, 1) - (N,)` inside a score, where a later mean would hide the `(N, N)` it makes."""
    for output in jax.tree.leaves(outputs):
        for target in jax.tree.leaves(targets):
            if not losses.differ_by_last_axis(output.shape, target.shape) or len(output) == 1:
                continue
            try:
                crossed = jnp.broadcast_shapes(output.shape, target.shape)
            except ValueError:
                continue
            known = {leaf.shape for leaf in jax.tree.leaves((outputs, targets))}
            equations = jax.make_jaxpr(fn)(outputs, targets).eqns
            made = {getattr(var.aval, "shape", None) for eqn in equations for var in eqn.outvars}
            if crossed in made - known:
                raise ValueError(
                    f"The {name} broadcasts outputs {output.shape} against targets {target.shape}, "
                    f"comparing every sample with every other. Give the two the same shape."
                )
