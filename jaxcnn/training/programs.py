"""The compiled part of training: pure functions of one trial, and their lifting to many."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxcnn.core.layer import Params, State
from jaxcnn.core.mode import eval_mode, fold, is_key
from jaxcnn.core.shapes import PyTree
from jaxcnn.training.devices import Devices
from jaxcnn.training.step import Batch, Trainer, TrainState

Settings = dict[str, Any]
#: Makes the trainer of a trial from its traced settings.
Build = Callable[[Settings], Trainer]


class Identity(NamedTuple):
    """What tells one trial from another that shares its program."""

    settings: Settings
    key: Array


class Programs:
    """Start, advance and score trials. Each function takes `(own, shared)` arguments.

    With `width=None` there is one trial, whose batches are divided over the devices. Otherwise
    `own` and the results have a first axis of `width` trials, which is spread over the devices.
    """

    def __init__(self, build: Build, example: PyTree, devices: Devices, width: int | None) -> None:
        self.devices, self.width = devices, width
        divide = devices.divide if width is None else lambda batch: batch

        def start(own: Identity, weights: tuple[Params, State] | None) -> TrainState:
            return build(own.settings).init(own.key, example, weights)

        def advance(
            own: tuple[Identity, TrainState, Array], shared: tuple[Batch, Array, Array]
        ) -> Any:
            (identity, carry, order), (pool, first, stop) = own, shared
            trainer, key = build(identity.settings), fold(identity.key, "/steps")

            def step(index: Array, running: tuple[TrainState, dict[str, Array]]) -> Any:
                batch = jax.tree.map(
                    lambda a: a.at[order[index]].get(mode="promise_in_bounds"), pool
                )
                carry, scores = trainer.step(running[0], divide(batch), key)
                return carry, {
                    k: v.at[index].set(scores[k].astype(v.dtype)) for k, v in running[1].items()
                }

            # The bounds are traced, so calls of any length share one program.
            blank = {name: jnp.zeros(len(order), "float32") for name in trainer.objective.names}
            carry, scores = lax.fori_loop(first, stop, step, (carry, blank))
            largest = [jnp.abs(leaf).max(initial=0) for leaf in jax.tree.leaves(carry.params)]
            return carry, scores, jnp.isfinite(jnp.asarray(largest)).all()

        def score(own: tuple[Identity, Params, State], batch: Batch) -> dict[str, Array]:
            (identity, params, state), (x, y) = own, divide(batch)
            trainer = build(identity.settings)
            outputs, _ = trainer.model.apply(params, state, x, eval_mode())
            return trainer.objective.measure(outputs, y)

        self.start = self._compile(start)
        self.advance = self._compile(advance)
        self.score = self._compile(score)

    def stack(self, trees: list[PyTree]) -> PyTree:
        """The trials' own arguments as one; the last trial repeats to fill the width."""
        if self.width is None:
            return self.devices.put(trees[0])
        filled = trees + trees[-1:] * (self.width - len(trees))
        return self.devices.put(jax.tree.map(_stack, *filled), split=True)

    def unstack(self, tree: PyTree, trials: int) -> list[PyTree]:
        """Each trial's part of a result. Parts of a stack go to the host, to leave room."""
        if self.width is None:
            return [tree]
        host = jax.device_get(tree)
        return [jax.tree.map(lambda a, i=i: a[i, ...].copy(), host) for i in range(trials)]

    def _compile(self, fn: Callable[[PyTree, PyTree], PyTree]) -> Callable[..., PyTree]:
        if self.width is None:
            return self.devices.jit(fn, split=False)

        def alone(own: PyTree, shared: PyTree) -> PyTree:
            result = fn(jax.tree.map(lambda a: a[0], own), shared)
            return jax.tree.map(lambda a: a[None], result)

        lifted = alone if self.width == self.devices.count else jax.vmap(fn, (0, None))
        return self.devices.jit(self.devices.spread(lifted), split=True)


def _stack(*leaves: Any) -> Any:
    if is_key(leaves[0]):
        data: Any = np.stack([jax.random.key_data(leaf) for leaf in leaves])
        return jax.random.wrap_key_data(data, impl=jax.random.key_impl(leaves[0]))
    return np.stack(leaves)
