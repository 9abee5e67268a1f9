"""Where the values in a module's forward function go, found by tracing it."""

import collections
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.extend.core import get_opaque_trace_state

from jaxcnn.core.layer import Layer, Params, State, init_shapes, output_shape
from jaxcnn.core.mode import Mode, eval_mode
from jaxcnn.core.shapes import PyTree, abstract

#: The number of any array that the forward function worked out itself.
_COMPUTED = -1


class Step(NamedTuple):
    """One call of a child. Both trees are like the data, with a number for each array."""

    name: str
    inputs: PyTree
    outputs: PyTree


@dataclass(frozen=True)
class Flow:
    """A module's calls in eval mode. An array that is handed on untouched keeps its number."""

    inputs: PyTree
    steps: list[Step]
    outputs: PyTree
    #: What the forward function does besides calling its children.
    jaxpr: Any
    #: The numbers of the arrays that it may compute with.
    operands: set[int]

    def follow(
        self, given: PyTree, child: Callable[[str, PyTree], PyTree], unknown: Any
    ) -> tuple[PyTree, list[Any]]:
        """Carry facts about arrays from the input through each `child(name, facts)`.

        Facts come as a tree like the data, or as one for all of it. `unknown` is the fact about
        whatever the forward function computes. Gives those of the output, and of the operands.
        """
        facts: dict[int, Any] = collections.defaultdict(lambda: unknown)

        def learn(numbers: PyTree, known: PyTree) -> None:
            if len({jax.tree.structure(numbers), jax.tree.structure(known)}) == 1:
                facts.update(zip(jax.tree.leaves(numbers), jax.tree.leaves(known), strict=True))
            elif jax.tree_util.all_leaves([known]):
                facts.update(dict.fromkeys(jax.tree.leaves(numbers), known))

        learn(self.inputs, given)
        for step in self.steps:
            learn(step.outputs, child(step.name, jax.tree.map(facts.__getitem__, step.inputs)))
        return jax.tree.map(facts.__getitem__, self.outputs), [facts[n] for n in self.operands]


def trace_flow(module: Layer, x: PyTree) -> Flow:
    """The flow of `module` on input like `x`. Its children only give zeros of the right shapes."""
    assert module.rebuild is not None
    params, state = init_shapes(module, x)
    arrays = _Numbering()
    steps, ends = [], []

    def stand_in(name: str, child: Layer) -> Layer:
        trees = params.get(name, {}), state.get(name, {})

        def apply(params: Params, state: State, x: PyTree, mode: Mode) -> tuple[PyTree, State]:
            shapes = output_shape(child, *trees, x)
            y = jax.tree.map(lambda leaf: jnp.zeros(leaf.shape, leaf.dtype), shapes)
            steps.append(Step(name, arrays.find(x), arrays.add(y)))
            return y, {}

        return Layer(child.init, apply, child.kind)

    hollow = module.rebuild({name: stand_in(name, c) for name, c in module.children.items()})

    def run(x: PyTree) -> tuple[dict[int, Any], PyTree]:
        ends.append(arrays.add(x))
        y, _ = hollow.apply({}, {}, x, eval_mode(jax.random.key(0)))
        ends.append(arrays.find(y))
        return arrays.in_this_trace(), y

    closed, (numbered, _) = jax.make_jaxpr(run, return_shape=True)(abstract(x))
    # The numbered arrays come first among the outputs, which tells us their variables.
    read = {id(variable) for equation in closed.jaxpr.eqns for variable in equation.invars}
    variables = zip(numbered, closed.jaxpr.outvars, strict=False)
    untouched = {number for number, variable in variables if id(variable) not in read}
    return Flow(ends[0], steps, ends[1], closed.jaxpr, set(range(len(arrays.seen))) - untouched)


class _Numbering:
    """Numbers arrays by their identity."""

    def __init__(self) -> None:
        #: Each array, and the trace that it belongs to.
        self.seen: list[tuple[Any, object]] = []
        self.numbers: dict[int, int] = {}

    def add(self, tree: PyTree) -> PyTree:
        for array in jax.tree.leaves(tree):
            self.numbers[id(array)] = len(self.seen)
            self.seen.append((array, get_opaque_trace_state()))
        return self.find(tree)

    def find(self, tree: PyTree) -> PyTree:
        return jax.tree.map(lambda array: self.numbers.get(id(array), _COMPUTED), tree)

    def in_this_trace(self) -> dict[int, Any]:
        current = get_opaque_trace_state()
        return {n: array for n, (array, trace) in enumerate(self.seen) if trace == current}
