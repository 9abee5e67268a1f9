"""What fits on a device: the data, and how many trials at once."""

import math
from collections.abc import Iterator
from typing import Any

import jax
from jax.extend.core import Jaxpr, jaxprs_in_params

from jaxcnn.core.layer import afresh
from jaxcnn.core.mode import train_mode
from jaxcnn.core.shapes import PyTree
from jaxcnn.training.batches import Arrays
from jaxcnn.training.calls import REPLAY_BYTES
from jaxcnn.training.programs import Programs, TrialArguments, Upload
from jaxcnn.training.step import TrainState
from jaxcnn.training.trial import Group

# The rest is for gaps between buffers, and for the convolution library's workspace.
_USABLE_SHARE = 0.8
_CPU_CACHE_BYTES = 2**24
# Fewer trials do not repay the programs that halving would need for each new width.
_LEAST_TO_VMAP_ON_A_CPU = 32


class NeedsLessAtOnce(Exception):
    """An epoch did not fit in memory. It is to start again, with `size` trials on each device."""

    def __init__(self, size: int) -> None:
        self.size = size


def first_size(group: Group, trials: int) -> int:
    """The most trials that a device could run under `vmap`. `require_room` has the last word."""
    memory = group.devices.memory()
    if group.size_that_failed:
        return group.size_that_failed // 2
    if group.size or trials <= group.devices.count:
        return group.size or 1
    if memory is None and len(group.trials) < _LEAST_TO_VMAP_ON_A_CPU:
        return 1
    model, shapes = group.trials[0].trainer.model, group.shapes
    arguments = shapes.params, shapes.state, group.x, train_mode(jax.random.key(0))
    activations = list(map(_bytes, _values(jax.make_jaxpr(afresh(model.apply))(*arguments).jaxpr)))
    state = sum(map(_bytes, jax.tree.leaves(shapes)))
    if memory is None:
        # On a CPU `vmap` only shares out each operation's overhead, so a group must fit the cache.
        return max(1, _CPU_CACHE_BYTES // (2 * (sum(activations) + 3 * state)))
    # At the least: the largest activation with its gradient, and the state with its copies.
    return max(1, memory // (2 * max(activations, default=0) + 3 * state))


def require_room(
    programs: Programs, arguments: TrialArguments, carry: TrainState, upload: Upload
) -> None:
    """Raise `NeedsLessAtOnce` if the compiler's plan for the step does not fit on a device."""
    group, memory = programs.group, programs.devices.memory()
    if memory is None or group.size or programs.size == 1:
        return
    step = programs.advance.planned_bytes(carry, *upload.arguments(arguments, 0, 1))
    pool = _bytes_on_a_device(upload.pool)
    # Besides the step's own: the state after the last epoch, and a copy for replays.
    for_trials = step - pool + 2 * _bytes_on_a_device(carry)
    for_data = pool if group.train.resident else 2 * pool + min(REPLAY_BYTES, memory // 8)
    if isinstance(group.validation, Arrays) and group.validation.resident:
        for_data += group.validation.nbytes
    room = int(memory * _USABLE_SHARE) - for_data
    if for_trials > room:
        raise NeedsLessAtOnce(max(1, programs.size * room // for_trials))


def make_room(programs: Programs, error: Exception) -> None:
    """If the devices ran out of memory, and less would do, raise `NeedsLessAtOnce`."""
    group = programs.group
    # Another process would not know that this one starts again.
    if "RESOURCE_EXHAUSTED" not in str(error) or group.devices.several_processes:
        return
    if programs.size > 1:
        group.size_that_failed = programs.size
        raise NeedsLessAtOnce(programs.size // 2) from error
    if group.train.resident:
        group.keep_data_on_devices(0)
        raise NeedsLessAtOnce(1) from error


def _values(jaxpr: Jaxpr) -> Iterator[Any]:
    """The types of what `jaxpr` computes, inside `remat` and other calls too."""
    for equation in jaxpr.eqns:
        inner = [value for called in jaxprs_in_params(equation.params) for value in _values(called)]
        yield from inner or (variable.aval for variable in equation.outvars)


def _bytes(array: Any) -> int:
    return math.prod(array.shape) * array.dtype.itemsize


def _bytes_on_a_device(tree: PyTree) -> int:
    return sum(_bytes(leaf.addressable_data(0)) for leaf in jax.tree.leaves(tree))
