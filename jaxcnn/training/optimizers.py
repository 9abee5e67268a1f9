"""What optax's optimizers ask of a training loop, beyond gradients.

A chain does not say what its members are, but its state does: each keeps a state of its own type.
"""

import inspect
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax import Array, lax
from jax.flatten_util import ravel_pytree
from optax import contrib

from jaxcnn.core.layer import Params

OptState = Any

_LINE_SEARCHES = (optax.ScaleByBacktrackingLinesearchState, optax.ScaleByZoomLinesearchState)
_INJECTED = (optax.InjectHyperparamsState, optax.InjectStatefulHyperparamsState)
# `MultiSteps` passes only every k-th call on to the optimizer inside it.
_MOST_ACCUMULATED_STEPS = 4096


def update(
    optimizer: optax.GradientTransformation,
    grads: Params,
    opt_state: OptState,
    params: Any,
    *,
    value: Array,
    value_fn: Callable[[Params], Array],
    grad_fn: Callable[[Params], Params],
) -> tuple[Any, OptState]:
    """`optimizer.update`, with those of optax's extra arguments that it can take."""
    extras = {
        "value": value,
        "grad": grads,
        "value_fn": value_fn,
        "obj_fn": value_fn,
        "grad_fn": lambda params, _step=None: grad_fn(params),
    }
    taken = {name: extras[name] for name in _taken_arguments(optimizer, opt_state, list(extras))}
    try:
        return optimizer.update(grads, opt_state, params, **taken)
    except ValueError as error:
        if isinstance(params, optax.LookaheadParams):
            error.add_note(
                "In a chain with optax.lookahead, every member gets both its fast and its slow "
                "params. Put those that read params, such as weight decay, inside the lookahead."
            )
        raise


def _taken_arguments(optimizer: Any, opt_state: OptState, offered: list[str]) -> list[str]:
    is_plain = not isinstance(optimizer, optax.GradientTransformationExtraArgs)
    if is_plain and isinstance(optimizer, optax.GradientTransformation):
        return []
    parameters = inspect.signature(optimizer.update).parameters
    if not any(one.kind is one.VAR_KEYWORD for one in parameters.values()):
        return [name for name in list(parameters)[3:] if name in offered]
    # These two refuse arguments that they have no use for.
    if _has(opt_state, contrib.SAMState):
        return ["grad_fn"]
    if _has(opt_state, _LINE_SEARCHES):
        return ["value", "grad", "value_fn"]
    return offered


def require_batch_gradients(opt_state: OptState) -> None:
    """Refuse an optimizer that would take each gradient's first axis for the samples."""
    if _has(opt_state, contrib.DifferentiallyPrivateAggregateState):
        raise ValueError(
            "dpsgd and differentially_private_aggregate need a gradient for each sample, and here "
            "would get the batch's. Use jax.vmap(jax.grad(loss)) in a loop of your own."
        )


def may_widen(opt_state: OptState) -> bool:
    """Whether an update could need a wider dtype or shape for some of `opt_state`.

    Only a trace tells which. That is spared where all are arrays of floats, or counts of steps.
    """
    count = (jax.tree_util.GetAttrKey("count"),)
    return any(
        (leaf.ndim == 0 or not jnp.issubdtype(leaf.dtype, jnp.inexact)) and path[-1:] != count
        for path, leaf in jax.tree.leaves_with_path(opt_state)
    )


def keeps_slow_params(opt_state: OptState) -> bool:
    """Whether the optimizer takes `optax.LookaheadParams`."""
    return _has(opt_state, optax.LookaheadState)


def trains_other_params(opt_state: OptState) -> bool:
    """Whether the params at which gradients are taken differ from those meant for use."""
    return _has(opt_state, (optax.LookaheadState, contrib.ScheduleFreeState)) or any(
        state.cache is not None for state in _find(opt_state, contrib.SAMState)
    )


def result_params(opt_state: OptState, params: Params) -> Params:
    """`params` without SAM's perturbation, and at schedule-free's point of evaluation."""
    for state in _find(opt_state, (contrib.SAMState, contrib.ScheduleFreeState)):
        if isinstance(state, contrib.ScheduleFreeState):
            params = _map_unmasked(_evaluation_point, state, state.z, params)
        elif state.cache is not None:
            params = _map_unmasked(_unperturbed, state, state.cache, params)
    return params


def _evaluation_point(state: Any, z: Array, param: Array) -> Any:
    return contrib.schedule_free_eval_params(state._replace(z=z), param).astype(param.dtype)


def _unperturbed(state: Any, cached: Array, param: Array) -> Array:
    return jnp.where(state.steps_since_sync == 0, param, cached)


def _map_unmasked(fn: Callable[..., Array], state: Any, kept: Params, params: Params) -> Params:
    """`fn` on the params that `state` is in charge of, which under `partition` are only some."""

    def is_masked(node: Any) -> bool:
        return isinstance(node, optax.MaskedNode)

    if isinstance(kept, Array):  # Under `optax.flatten` it keeps one vector for them all.
        flat, unflatten = ravel_pytree(params)
        return unflatten(fn(state, kept, flat))
    return jax.tree.map(
        lambda own, param: param if is_masked(own) else fn(state, own, param),
        kept,
        params,
        is_leaf=is_masked,
    )


def skips_bad_steps(opt_state: OptState) -> bool:
    """Whether the optimizer is meant to survive gradients that are not finite."""
    return _has(opt_state, (optax.ApplyIfFiniteState, optax.ZeroNansState)) or any(
        state.skip_state for state in _find(opt_state, optax.MultiStepsState)
    )


def learning_rates(opt_state: OptState) -> dict[str, Array]:
    """The rates that `inject_hyperparams` last used, by name, with a plateau's reduction."""
    found = [state.hyperparams.get("learning_rate") for state in _find(opt_state, _INJECTED)]
    rates = [rate for rate in found if getattr(rate, "shape", None) == ()]
    plateaus = list(_find(opt_state, contrib.ReduceLROnPlateauState))
    if len(plateaus) == 1:  # Of several, the state does not show which rate each one scales.
        rates = [rate * plateaus[0].scale for rate in rates]
    return {f"learning_rate_{i}" if i else "learning_rate": rate for i, rate in enumerate(rates)}


def with_settings_of(fresh: OptState, opt_state: OptState) -> OptState:
    """`opt_state` with the settings that `fresh` holds, for optimizers that keep theirs there."""

    def renewed(state: Any, new: Any) -> Any:
        if isinstance(state, contrib.ScheduleFreeState):
            return state._replace(b1=new.b1)
        return state._replace(hyperparams=new.hyperparams)

    return _map(renewed, (*_INJECTED, contrib.ScheduleFreeState), opt_state, fresh)


# With `accumulation_size=1`, its default, `reduce_on_plateau` takes each value for an epoch's
# score. It is therefore paused during steps and told that score afterwards. Such a one never has a
# `count` of values; one that accumulates is meant for batches' losses, and gets them.


def watches_plateaus(opt_state: OptState) -> bool:
    return _has(opt_state, contrib.ReduceLROnPlateauState)


def pause_plateaus(opt_state: OptState) -> OptState:
    """`opt_state` for one update, in which no plateau is declared on a single batch's loss."""

    def paused(state: Any) -> Any:
        return state._replace(cooldown_count=jnp.where(state.count == 0, 1, state.cooldown_count))

    return _map(paused, contrib.ReduceLROnPlateauState, opt_state)


def unpause_plateaus(updated: OptState, before: OptState) -> OptState:
    def unpaused(new: Any, old: Any) -> Any:
        only_counted = old._replace(count=new.count, avg_value=new.avg_value)
        return optax.tree.where(old.count == 0, only_counted, new)

    return _map(unpaused, contrib.ReduceLROnPlateauState, updated, before)


def report_epoch(advance: Callable[[OptState], OptState], opt_state: OptState) -> OptState:
    """`opt_state` with only its plateau detectors moved on, by `advance`, an update."""

    def detectors(tree: OptState) -> list[Array]:
        return jax.tree.leaves(list(_find(tree, contrib.ReduceLROnPlateauState)))

    def is_unheard(carry: tuple[Array, OptState]) -> Array:
        calls, tree = carry
        pairs = zip(detectors(tree), detectors(opt_state), strict=True)
        unchanged = jnp.array([new == old for new, old in pairs]).all()
        return unchanged & (calls < most_calls)

    most_calls = _MOST_ACCUMULATED_STEPS if _has(opt_state, optax.MultiStepsState) else 1
    _, heard = lax.while_loop(
        is_unheard, lambda carry: (carry[0] + 1, advance(carry[1])), (jnp.int32(0), opt_state)
    )

    def moved_on(old: Any, new: Any) -> Any:
        return optax.tree.where((old.count == 0) & (new.count == 0), new, old)

    return _map(moved_on, contrib.ReduceLROnPlateauState, opt_state, heard)


def _has(opt_state: OptState, types: Any) -> bool:
    return next(_find(opt_state, types), None) is not None


def _find(opt_state: OptState, types: Any) -> Iterator[Any]:
    """The states of those types, each before any inside it."""
    for node in jax.tree.leaves(opt_state, is_leaf=lambda node: isinstance(node, types)):
        if isinstance(node, types):
            yield node
            yield from _find(tuple(node), types)


def _map(fn: Callable[..., Any], types: Any, opt_state: OptState, *others: OptState) -> OptState:
    """`opt_state` with `fn(state, *same in others)` for each state of those types."""

    def visit(node: Any, *twins: Any) -> Any:
        if not isinstance(node, types):
            return node
        fields = _map(fn, types, tuple(node), *map(tuple, twins))
        return fn(node._make(fields), *twins)

    return jax.tree.map(visit, opt_state, *others, is_leaf=lambda node: isinstance(node, types))
