"""Traces a block once, however often a `serial` repeats it."""

import collections
import itertools
from collections.abc import Mapping

import jax

from jaxcnn.core import ops
from jaxcnn.core.deferred import Deferred, finish
from jaxcnn.core.layer import Apply, Layer, Params, State
from jaxcnn.core.mode import Mode
from jaxcnn.core.shapes import PyTree

# For fewer, the call costs about as much to trace as it saves.
_FEWEST_CALLS = 3


def shared_traces(children: Mapping[str, Layer]) -> dict[str, Apply]:
    """By name, one `apply` for all the equal residual blocks that another such block follows.

    Those take and give finished arrays anyway, so no fusion is lost.
    """
    repeats = collections.defaultdict(list)
    for name, following in itertools.pairwise(children):
        block = children[name]
        if block.fingerprint and _starts_a_sum(block) and _starts_a_sum(children[following]):
            repeats[block.fingerprint].append(name)
    applies: dict[str, Apply] = {}
    for names in repeats.values():
        if len(names) >= _FEWEST_CALLS:
            applies |= dict.fromkeys(names, _traced_once(children[names[0]]))
    return applies


def is_unchanged(state: State, updated: State) -> bool:
    return list(map(id, jax.tree.leaves(state))) == list(map(id, jax.tree.leaves(updated)))


def _starts_a_sum(layer: Layer) -> bool:
    while isinstance(layer.op, ops.Serial) and layer.children:
        layer = next(iter(layer.children.values()))
    op = layer.op
    return isinstance(op, ops.Residual) or (isinstance(op, ops.Parallel) and op.merge == "sum")


def _traced_once(block: Layer) -> Apply:
    @jax.jit
    def repeated(params: Params, state: State, x: PyTree, mode: Mode) -> tuple[PyTree, PyTree]:
        y, updated = block.apply(params, state, x, mode)
        # Callers tell by identity that a state was not updated.
        return y, None if is_unchanged(state, updated) else updated

    def apply(params: Params, state: State, x: PyTree, mode: Mode) -> tuple[PyTree, State]:
        is_traced = isinstance(x, Deferred) and isinstance(x.array, jax.core.Tracer)
        if not is_traced:
            return block.apply(params, state, x, mode)
        y, updated = repeated(params, state, finish(x), mode)
        return y, state if updated is None else updated

    return apply
