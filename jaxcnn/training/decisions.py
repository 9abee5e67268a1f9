"""A classifier's outputs and targets, of any kind, as a yes or no for each class."""

import dataclasses
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxcnn.core.settings import require_flag, require_int
from jaxcnn.core.shapes import describe
from jaxcnn.training.ignored import IGNORED_LABEL, is_ignored
from jaxcnn.training.labels import (
    as_pairs,
    as_probabilities,
    check_binary,
    check_labels,
    require_arrays,
)

_VALUES_PER_BLOCK = 2**22
#: Fewer logits than this may well all lie between 0 and 1.
_FEWEST_TO_JUDGE = 8


class Decisions(NamedTuple):
    """Arrays with a row for each sample or pixel, and a column for each class."""

    logits: Array
    #: False wherever `kept` is, as is `actual`. NaN logits predict no class.
    predicted: Array
    actual: Array
    kept: Array
    #: Whether each class is a question of its own. Otherwise a row has one true class.
    multilabel: bool


@dataclass(frozen=True)
class Reader:
    """How targets are to be read. A single logit stands for the two classes, 0 and 1."""

    multilabel: bool | None = None
    ignore: int | None = None
    #: Whether the loss applies a sigmoid or a softmax, if that is known.
    sigmoid_loss: bool | None = None

    def __post_init__(self) -> None:
        if self.multilabel is not None:
            require_flag("multilabel", self.multilabel)
        if self.ignore is not None:
            require_int("ignore", self.ignore, IGNORED_LABEL)

    def for_loss(self, sigmoid: bool | None, ignore: int | None) -> "Reader":
        """This reader, with what it leaves open taken from the loss."""
        ignore = ignore if self.ignore is None else self.ignore
        return dataclasses.replace(self, ignore=ignore, sigmoid_loss=sigmoid)

    def for_data(self, outputs: np.ndarray, targets: np.ndarray) -> "Reader":
        """This reader where there is no loss: rows that all sum to 1 have one class each."""
        if targets.shape != outputs.shape or _is_single(outputs):
            return self
        sums = targets.sum(-1, dtype=np.float32)
        are_classes = (abs(sums - 1) < 1e-2) | is_ignored(sums)
        return dataclasses.replace(self, sigmoid_loss=not are_classes.all())

    def check(self, outputs: Any, targets: Any, first_sample: int = 0) -> None:
        """Refuse concrete targets that cannot be read. Only the shape of `outputs` counts."""
        require_arrays(outputs, targets)
        if _is_single(outputs) or self._is_multilabel(outputs, targets):
            check_binary(np.where(is_ignored(targets), 0, targets), self.ignore, first_sample)
        else:
            check_labels(outputs, targets, self.ignore, first_sample)

    def read(self, outputs: Array, targets: Any) -> Decisions:
        require_arrays(outputs, targets)
        is_single = _is_single(outputs)
        multilabel = not is_single and self._is_multilabel(outputs, targets)
        if is_single or multilabel:
            logits, shares, kept = as_pairs(outputs, targets, self.ignore)
            predicted, actual = logits > 0, shares > 0.5
        else:
            logits, shares = outputs, as_probabilities(outputs, targets, self.ignore)
            kept = jnp.broadcast_to((shares != 0).any(-1, keepdims=True), shares.shape)
            predicted = _largest(logits) & ~jnp.isnan(logits).any(-1, keepdims=True)
            actual = _largest(shares)
        if is_single:
            predicted = jnp.stack([logits <= 0, predicted], -1)
            logits = jnp.stack([jnp.zeros_like(logits), logits], -1)
            actual, kept = jnp.stack([~actual, actual], -1), jnp.stack([kept, kept], -1)
        tables = logits, predicted & kept, actual & kept, kept
        logits, predicted, actual, kept = (a.reshape(-1, a.shape[-1]) for a in tables)
        return Decisions(logits, predicted, actual, kept, multilabel)

    def read_in_blocks(
        self, outputs: np.ndarray, targets: np.ndarray, *, for_ranking: bool = False
    ) -> Iterator[Decisions]:
        """Check and read a whole data set, some samples at a time.

        `for_ranking` says that the samples will be ranked by their outputs, as for a ROC curve.
        """
        for name, array in (("outputs", outputs), ("labels", targets)):
            if not (array.ndim and array.size) or array.dtype.kind not in "biufV":
                raise ValueError(
                    f"The {name} must be numbers for each sample, but got {array.dtype} "
                    f"{array.shape}."
                )
        if len(outputs) != len(targets):
            raise ValueError(f"There are {len(outputs)} samples, but labels has {len(targets)}.")
        if outputs.shape == targets.shape and outputs.dtype.kind in "iu" and targets.max() > 1:
            raise ValueError(
                "The outputs look like class numbers. Pass the logits, as jc.predict gives them."
            )
        size = max(1, _VALUES_PER_BLOCK // outputs[0].size)
        self._require_logits(outputs[:size], targets, for_ranking)
        for start in range(0, len(outputs), size):
            logits, labels = outputs[start : start + size], targets[start : start + size]
            self.check(logits, labels, start)
            yield self.read(jnp.asarray(logits, float), labels.astype(np.float32))

    def _require_logits(self, outputs: np.ndarray, targets: np.ndarray, for_ranking: bool) -> None:
        """Refuse probabilities where taking them for logits would change the score."""
        least, most = float(outputs.min()), float(outputs.max())
        is_unsure = ((outputs > 0) & (outputs <= 0.5)).any()
        if outputs.size < _FEWEST_TO_JUDGE or not (least >= 0 and most <= 1 and is_unsure):
            return
        if _is_single(outputs) or self._is_multilabel(outputs, targets):
            # An untrained model's logits may all lie in a narrow part of that range.
            are_misread = not for_ranking and most - least > 0.5
            fix = "outputs > 0.5"
        else:
            are_misread = for_ranking and outputs.shape[-1] > 2
            are_misread &= np.allclose(outputs.sum(-1, np.float32), 1, atol=1e-2)
            fix = "np.log(outputs)"
        if are_misread:
            raise ValueError(
                f"The outputs look like probabilities. Pass the logits, as jc.predict gives them, "
                f"or {fix}."
            )

    def _is_multilabel(self, outputs: Any, targets: Any) -> bool:
        if self.multilabel is not None:
            return self.multilabel
        if targets.shape[1:] != outputs.shape[1:]:
            return False
        if self.sigmoid_loss is None:
            raise ValueError(
                "The targets have a value for each output, and the loss does not say whether they "
                "are independent labels or the probabilities of one class. Give the metric "
                "multilabel=True or multilabel=False."
            )
        if self.sigmoid_loss and len(outputs.shape) == 3:
            raise ValueError(
                f"The last axis of outputs {describe(outputs)} could be pixels or labels. For "
                f"pixels, add an axis of one channel; for labels, pass multilabel=True."
            )
        return self.sigmoid_loss


def _is_single(outputs: Any) -> bool:
    return len(outputs.shape) == 1 or outputs.shape[-1] == 1


def _largest(values: Array) -> Array:
    columns = jax.lax.broadcasted_iota(jnp.int32, values.shape, values.ndim - 1)
    return columns == values.argmax(-1, keepdims=True)
