"""One step of training, as a pure function."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array
from jax.typing import ArrayLike

from jaxcnn.core.layer import Layer, Params, State, as_layer
from jaxcnn.core.mode import as_key, fold, train_mode
from jaxcnn.core.printing import format_value
from jaxcnn.core.settings import require_number
from jaxcnn.core.shapes import PyTree, abstract, describe
from jaxcnn.training.losses import cross_entropy
from jaxcnn.training.objective import Metrics, Objective, Score

Batch = tuple[PyTree, PyTree]
Augment = Callable[[Array, PyTree, PyTree], Batch]

# Line searches and SAM refuse arguments that they do not use, and a chain does not say what its
# members take. So these sets are tried in turn, while the step is traced.
_EXTRA_ARGUMENTS = (("value", "grad", "value_fn"), ("grad_fn",), ("obj_fn",), ())


class TrainState(NamedTuple):
    """Everything that a step changes. `ema` is `None` unless weights are averaged."""

    params: Params
    state: State
    opt_state: optax.OptState
    ema: Params | None
    step: Array


@dataclass(frozen=True)
class Trainer:
    """A model with all that it takes to train it. It unpacks as `(init, step)`."""

    model: Layer
    optimizer: optax.GradientTransformationExtraArgs
    objective: Objective
    augment: Augment | None
    ema: ArrayLike | None

    def __iter__(self) -> Any:
        return iter((self.init, self.step))

    def init(
        self, key: Array, x: PyTree, weights: tuple[Params, State] | None = None
    ) -> TrainState:
        """The state before the first step: from `model.init(key, x)`, or from `(params, state)`."""
        params, state = self.model.init(key, x) if weights is None else weights
        ema = None if self.ema is None else params
        start = TrainState(params, state, self.optimizer.init(params), ema, jnp.zeros((), "int32"))
        # A weakly typed leaf would change type in the first step, which would then trace twice.
        return _typed_like(start, start)

    def step(
        self, carry: TrainState, batch: Batch, key: Array
    ) -> tuple[TrainState, dict[str, Array]]:
        """Train on one batch; give the new state and the batch's mean scores.

        The step's number is folded into `key`, so one key may serve a whole run.
        """
        key = fold(as_key(key), carry.step)
        x, y = self.augmented(fold(key, "augment"), batch)
        mode = train_mode(fold(key, "model"))

        def forward(params: Params) -> tuple[Array, tuple[State, dict[str, Array]]]:
            outputs, state = self.model.apply(params, carry.state, x, mode)
            scores = jax.tree.map(jnp.mean, self.objective.measure(outputs, y))
            return scores["loss"], (state, scores)

        def loss_at(params: Params, *_: Any) -> Array:
            return forward(params)[0]

        (loss, (state, scores)), grads = jax.value_and_grad(forward, has_aux=True)(carry.params)
        extras = {
            "value": loss,
            "grad": grads,
            "value_fn": loss_at,
            "obj_fn": loss_at,
            "grad_fn": jax.grad(loss_at),
        }
        updates, opt_state = self._update(grads, carry, extras)
        params: Any = optax.apply_updates(carry.params, updates)
        stepped = TrainState(
            params, state, opt_state, self._averaged(carry, params), carry.step + 1
        )
        return _typed_like(carry, stepped), scores

    def augmented(self, key: Array, batch: Batch) -> Batch:
        """`batch` as the model and the loss see it in training."""
        if self.augment is None:
            return batch
        result = self.augment(key, *batch)
        if not (isinstance(result, tuple) and len(result) == 2):
            raise ValueError(f"augment(key, x, y) must give (x, y), but gave {describe(result)}.")
        return result

    def example(self, batch: Batch) -> Batch:
        """The shapes of `batch` after augmentation."""
        return jax.eval_shape(lambda b: self.augmented(jax.random.key(0), b), abstract(batch))

    def _update(self, grads: Params, carry: TrainState, extras: dict[str, Any]) -> Any:
        errors = []
        for names in _EXTRA_ARGUMENTS:
            try:
                given = {name: extras[name] for name in names}
                return self.optimizer.update(grads, carry.opt_state, carry.params, **given)
            except (TypeError, ValueError) as error:
                errors.append(error)
        raise errors[0]

    def _averaged(self, carry: TrainState, params: Params) -> Any:
        if self.ema is None:
            return None
        # Dividing by the weights' total keeps the random start out of a short run's average.
        decay = jnp.asarray(self.ema, jnp.float32)
        share = (1 - decay) / (1 - decay ** (carry.step + 1).astype(jnp.float32))
        return optax.incremental_update(params, carry.ema, share)


def trainer(
    model: Layer,
    optimizer: optax.GradientTransformation,
    *,
    loss: Score = cross_entropy,
    metrics: Metrics = (),
    augment: Augment | None = None,
    ema: ArrayLike | None = None,
) -> Trainer:
    """The `(init, step)` pair that `fit` runs, for a loop of your own. The options are `fit`'s.

    Both functions are pure: `jit`, `scan` and `vmap` them as you like.

    Example:
        >>> init, step = jc.trainer(jc.dense(2), optax.sgd(0.1))
        >>> key, batch = jax.random.key(0), (jnp.eye(2), jnp.arange(2))
        >>> carry, scores = jax.jit(step)(init(key, batch[0]), batch, key)
        >>> sorted(scores)
        ['accuracy', 'loss']
    """
    if not (hasattr(optimizer, "init") and hasattr(optimizer, "update")):
        raise TypeError(
            f"Expected an optax optimizer, such as optax.adam(1e-3), but got "
            f"{format_value(optimizer):.60}."
        )
    if "lookahead" in getattr(optimizer.init, "__qualname__", ""):
        raise TypeError(
            "optax.lookahead keeps two sets of params in a container of its own, which no model "
            "takes. Use ema= to average weights, or write the loop yourself."
        )
    if augment is not None and not callable(augment):
        raise TypeError(
            "augment must be a function of (key, x, y). Random layers go in the model itself."
        )
    if ema is not None:
        require_number("ema", ema, 0, 1 - 1e-7)
    with_extras = optax.with_extra_args_support(optimizer)
    return Trainer(as_layer(model), with_extras, Objective.of(loss, metrics), augment, ema)


def _typed_like(before: TrainState, after: TrainState) -> TrainState:
    if len({jax.tree.structure(carry.state) for carry in (before, after)}) > 1:
        raise ValueError(
            f"A layer must return state like the state it got, but {describe(before.state)} "
            f"became {describe(after.state)}."
        )
    return jax.tree.map(lambda old, new: jnp.asarray(new, jnp.asarray(old).dtype), before, after)
