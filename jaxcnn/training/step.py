"""One step of training, as a pure function."""

import contextlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array
from jax.typing import ArrayLike

from jaxcnn.core.errors import LayerError
from jaxcnn.core.layer import Layer, Params, State, as_layer, init_shapes
from jaxcnn.core.mode import as_key, fold, train_mode
from jaxcnn.core.printing import format_value
from jaxcnn.core.settings import require_number
from jaxcnn.core.shapes import PyTree, abstract, describe
from jaxcnn.kernels.dtypes import widen
from jaxcnn.training import optimizers
from jaxcnn.training.batches import Batch
from jaxcnn.training.carry import (
    all_finite,
    is_float,
    require_same_tree,
    stayed_finite,
    typed_like,
    widened,
)
from jaxcnn.training.loss_scaling import LossScale, backward, first_loss_scale
from jaxcnn.training.losses import cross_entropy
from jaxcnn.training.objective import Metrics, Objective, Score

Augment = Callable[[Array, PyTree, PyTree], Batch]


class TrainState(NamedTuple):
    """Everything that a step changes. `ema` is `None` unless weights are averaged."""

    params: Params
    state: State
    opt_state: optax.OptState
    ema: Params | None
    step: Array
    #: With `optax.lookahead`, its slow params; `params` are its fast ones.
    slow: Params | None = None
    #: For a model that casts to float16.
    loss_scale: LossScale | None = None

    @property
    def optimizer_params(self) -> Any:
        """The params in the form that the optimizer takes."""
        return self.params if self.slow is None else optax.LookaheadParams(self.params, self.slow)

    @property
    def has_other_result(self) -> bool:
        """Whether `result_params` differ from `params`."""
        return self.ema is not None or optimizers.trains_other_params(self.opt_state)

    @property
    def result_params(self) -> Params:
        """The params to use: the average if there is one, and else those the optimizer means."""
        if self.ema is not None:
            return self.ema
        params = self.params if self.slow is None else self.slow
        return optimizers.result_params(self.opt_state, params)


class StepRecord(NamedTuple):
    """What one step measured."""

    #: The batch's means.
    scores: dict[str, Array]
    #: For each `Metric`, what adds up over batches.
    statistics: dict[str, PyTree]
    #: The gradient's norm and the learning rates, if they were asked for.
    logged: dict[str, Array]


@dataclass(frozen=True)
class Trainer:
    """A model with all that it takes to train it. It unpacks as `(init, step)`."""

    model: Layer
    optimizer: optax.GradientTransformation
    objective: Objective
    augment: Augment | None
    ema: ArrayLike | None

    def __iter__(self) -> Any:
        return iter((self.init, self.step))

    def init(
        self, key: Array, x: PyTree, weights: tuple[Params, State] | None = None
    ) -> TrainState:
        """The state before the first step: from `model.init(key, x)`, or from `(params, state)`."""
        params, state = self.weights(key, x, weights)
        opt_state = self.optimizer.init(params)
        optimizers.require_batch_gradients(opt_state)
        start = TrainState(
            params,
            state,
            typed_like(opt_state, opt_state),
            ema=None if self.ema is None else params,
            step=jnp.zeros((), "int32"),
            slow=params if optimizers.keeps_slow_params(opt_state) else None,
            loss_scale=first_loss_scale(self.model),
        )

        def next_state(state: State, x: PyTree) -> State:
            return self.model.apply(params, state, x, train_mode(as_key(key)))[1]

        def next_opt_state(opt_state: optax.OptState) -> optax.OptState:
            return self._idle_update(start._replace(opt_state=opt_state), jnp.float32(0))

        if any(leaf.ndim == 0 or not is_float(leaf) for leaf in jax.tree.leaves(state)):
            with contextlib.suppress(LayerError):  # Batch norm cannot train on an example of one.
                state = widened(next_state, state, abstract(x))
        if optimizers.may_widen(start.opt_state):
            start = start._replace(opt_state=widened(next_opt_state, start.opt_state))
        return start._replace(state=state)

    def weights(
        self, key: Array, x: PyTree, given: tuple[Params, State] | None
    ) -> tuple[Params, State]:
        """The `(params, state)` from which `init` starts, as arrays."""
        weights = self.model.init(key, x) if given is None else self._restored(given, x)
        return typed_like(weights, weights)

    def step(
        self, carry: TrainState, batch: Batch, key: Array
    ) -> tuple[TrainState, dict[str, Array]]:
        """Train on one batch; give the new state and the batch's scores.

        The step's number is folded into `key`, so one key may serve a whole run.
        """
        carry, (scores, statistics, _) = self.advance(carry, batch, key)
        for name, metric in self.objective.metrics.items():
            scores[name] = metric.score_in_program(statistics[name])
        return carry, scores

    def advance(
        self,
        carry: TrainState,
        batch: Batch,
        key: Array,
        *,
        by_epoch: bool = False,
        logs: bool = False,
    ) -> tuple[TrainState, StepRecord]:
        """`step`, for `fit`. With `by_epoch`, `reduce_on_plateau` waits for `end_epoch`."""
        forward = self._forward(carry, batch, key)

        def differentiate(params: Params) -> Any:
            loss, pullback, measured = jax.vjp(forward, params, has_aux=True)
            return *backward(pullback, loss, params, carry.loss_scale), *measured

        grads, loss_scale, state, scores, statistics = differentiate(carry.params)
        require_same_tree(carry.state, state)
        if optimizers.skips_bad_steps(carry.opt_state):
            is_sound = all_finite(scores["loss"]) & stayed_finite(carry.state, state)
            state = optax.tree.where(is_sound, state, carry.state)

        updates, opt_state = optimizers.update(
            self.optimizer,
            grads,
            optimizers.pause_plateaus(carry.opt_state) if by_epoch else carry.opt_state,
            carry.optimizer_params,
            value=scores["loss"],
            value_fn=lambda params: forward(params)[0],
            grad_fn=lambda params: differentiate(params)[0],
        )
        require_same_tree(carry.opt_state, opt_state)
        if by_epoch:
            opt_state = optimizers.unpause_plateaus(opt_state, carry.opt_state)
        updated: Any = optax.apply_updates(carry.optimizer_params, updates)
        params, slow = (updated, None) if carry.slow is None else (updated.fast, updated.slow)
        stepped = TrainState(params, state, opt_state, None, carry.step + 1, slow, loss_scale)
        stepped = stepped._replace(ema=self._averaged(carry, stepped))
        logged = {}
        if logs:
            norm = optax.tree.norm(jax.tree.map(widen, grads))
            logged = {"grad_norm": norm} | optimizers.learning_rates(opt_state)
        return typed_like(carry, stepped), StepRecord(scores, statistics, logged)

    def record_shapes(self, carry: TrainState, batch: Batch, *, logs: bool) -> StepRecord:
        """The shapes of what `advance` records, without tracing its gradients."""
        scalar, metrics = jax.ShapeDtypeStruct((), jnp.float32), self.objective.metrics

        def measure(carry: TrainState, batch: Batch) -> dict[str, PyTree]:
            return self._forward(carry, batch, jax.random.key(0))(carry.params)[1][2]

        means: Any = {name: scalar for name in self.objective.names if name not in metrics}
        names = ["grad_norm", *optimizers.learning_rates(carry.opt_state)] if logs else []
        logged: Any = dict.fromkeys(names, scalar)
        return StepRecord(means, jax.eval_shape(measure, carry, batch) if metrics else {}, logged)

    def end_epoch(self, carry: TrainState, loss: Array) -> TrainState:
        """Tell `reduce_on_plateau` an epoch's loss."""

        def advance(opt_state: optax.OptState) -> optax.OptState:
            updated = self._idle_update(carry._replace(opt_state=opt_state), loss)
            return typed_like(opt_state, updated)

        return carry._replace(opt_state=optimizers.report_epoch(advance, carry.opt_state))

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

    def _forward(self, carry: TrainState, batch: Batch, key: Array) -> Callable[[Params], Any]:
        """This step's function of the params: the loss, with the state, scores and statistics."""
        key = fold(as_key(key), carry.step)
        x, y = self.augmented(fold(key, "augment"), batch)
        mode = train_mode(fold(key, "model"))

        def forward(params: Params) -> tuple[Any, Any]:
            outputs, state = self.model.apply(params, carry.state, x, mode)
            measured = self.objective.measure(outputs, y, batch[1] if self.augment else None)
            statistics = {name: measured.pop(name) for name in self.objective.metrics}
            scores = jax.tree.map(jnp.mean, measured)
            return scores["loss"], (state, scores, statistics)

        return forward

    def _restored(self, weights: tuple[Params, State], x: PyTree) -> tuple[Params, State]:
        """Weights that were stored in half precision, in the dtypes that the model gives them."""
        weights = typed_like(weights, weights)
        if not any(is_float(leaf) and leaf.itemsize < 4 for leaf in jax.tree.leaves(weights)):
            return weights
        shapes = init_shapes(self.model, x)
        if len({jax.tree.structure(tuple(weights)), jax.tree.structure(shapes)}) > 1:
            return weights  # Applying the model says what is wrong.
        return jax.tree.map(lambda leaf, own: leaf.astype(own.dtype), tuple(weights), shapes)

    def _idle_update(self, carry: TrainState, loss: Array) -> optax.OptState:
        """The optimizer's next state where the loss is flat."""
        return optimizers.update(
            self.optimizer,
            optax.tree.zeros_like(carry.params),
            carry.opt_state,
            carry.optimizer_params,
            value=loss,
            value_fn=lambda params: loss,
            grad_fn=optax.tree.zeros_like,
        )[1]

    def _averaged(self, before: TrainState, after: TrainState) -> Any:
        if self.ema is None:
            return None
        # Dividing by the weights' total keeps the random start out of a short run's average.
        decay = jnp.asarray(self.ema, jnp.float32)
        share = (1 - decay) / (1 - decay ** after.step.astype(jnp.float32))
        return optax.incremental_update(after.result_params, before.ema, share)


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
    if augment is not None and not callable(augment):
        raise TypeError(
            "augment must be a function of (key, x, y). Random layers go in the model itself."
        )
    if ema is not None:
        require_number("ema", ema, 0, 1 - 1e-7)
    return Trainer(as_layer(model), optimizer, Objective.of(loss, metrics), augment, ema)
