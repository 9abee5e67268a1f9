"""Branches and loops, as `If` and `Loop`."""

from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
import onnx
from jax import Array

from jaxcnn.io.onnx.graph import declare
from jaxcnn.io.onnx.program import trace
from jaxcnn.io.onnx.rules.indexing import take
from jaxcnn.io.onnx.translator import Rule, Translator
from jaxcnn.io.onnx.values import Step, Value


def _subgraph(
    translator: Translator, inputs: Sequence[Value], body: Callable[..., Sequence[Value]]
) -> onnx.GraphProto:
    """The graph of `body`, for arguments of the types of `inputs`."""
    graph, tensors = translator.graph, translator.tensors
    arguments = [Value.like(value) for value in inputs]
    declared = [declare(graph.new_name("argument"), value) for value in arguments]
    for value, info in zip(arguments, declared, strict=True):
        tensors.put(value, info.name)
    with graph.nested() as nodes:
        results = [
            # Each result needs a node of its own in this graph.
            declare(graph.add("Identity", tensors.whole(y), name=graph.new_name("result")), y)
            for y in body(*arguments)
        ]
    return onnx.helper.make_graph(nodes, graph.new_name("body"), declared, results)


def _results(
    translator: Translator, kind: str, inputs: list[str], like: list[Value], **graphs: Any
) -> list[Value]:
    names = translator.graph.add_with_outputs(kind, inputs, len(like), "", graphs)
    results = [Value.like(value) for value in like]
    for value, name in zip(results, names, strict=True):
        translator.tensors.put(value, name)
    return results


def _call(translator: Translator, fn: Callable[..., Any], *inputs: Value) -> list[Value]:
    return translator.run(trace(fn, inputs), inputs)


def _finish(translator: Translator, step: Step, results: Sequence[Value]) -> None:
    for output, value in zip(step.outputs, results, strict=True):
        translator.tensors.share(output, value)


def _cond(translator: Translator, step: Step) -> None:
    index, *operands = step.inputs

    def choose(number: int) -> list[Value]:
        """The results of the branch that `index` names, which is `number` or an earlier one."""

        def branch() -> list[Value]:
            return translator.run(step.params["branches"][number], operands, step.scope)

        if number == 0:
            return branch()
        (is_this,) = _call(translator, lambda index: index == number, index)
        return _results(
            translator,
            "If",
            [translator.tensors.whole(is_this)],
            step.outputs,
            then_branch=_subgraph(translator, [], branch),
            else_branch=_subgraph(translator, [], lambda: choose(number - 1)),
        )

    _finish(translator, step, choose(len(step.params["branches"]) - 1))


#: The first two arguments of a loop's body: the round's number, and whether to go on.
_COUNTERS = Value((), np.dtype(np.int64)), Value((), np.dtype(bool))


def _while(translator: Translator, step: Step) -> None:
    params, tensors = step.params, translator.tensors
    first, second = params["cond_nconsts"], params["cond_nconsts"] + params["body_nconsts"]
    test_constants, constants = step.inputs[:first], step.inputs[first:second]
    start = step.inputs[second:]

    def goes_on(carry: Sequence[Value]) -> Value:
        (answer,) = translator.run(params["cond_jaxpr"], [*test_constants, *carry], step.scope)
        if answer.ndim:
            raise NotImplementedError("a condition for each sample")
        return answer

    def body(_: Value, __: Value, *carry: Value) -> list[Value]:
        after = translator.run(params["body_jaxpr"], [*constants, *carry], step.scope)
        return [goes_on(after), *after]

    inputs = ["", *map(tensors.whole, (goes_on(start), *start))]
    graph = _subgraph(translator, [*_COUNTERS, *start], body)
    _finish(translator, step, _results(translator, "Loop", inputs, step.outputs, body=graph))


def _scan(translator: Translator, step: Step) -> None:
    graph, tensors = translator.graph, translator.tensors
    jaxpr, length, reverse = (step.params[name] for name in ("jaxpr", "length", "reverse"))
    # What is scanned over, and what is stacked, has one more axis outside the body than in it.
    whole = sum(x.ndim == one.ndim for x, one in zip(step.inputs, jaxpr.in_avals, strict=True))
    carried = sum(y.ndim == one.ndim for y, one in zip(step.outputs, jaxpr.out_avals, strict=True))
    constants, start = step.inputs[: whole - carried], step.inputs[whole - carried : whole]

    def rows(index: Array, *sequences: Array) -> list[Array]:
        index = jnp.asarray(length - 1, index.dtype) - index if reverse else index
        return [take(sequence, index, 0) for sequence in sequences]

    def body(number: Value, goes_on: Value, *carry: Value) -> list[Value]:
        index = Value((), np.dtype(np.int32))
        tensors.put(index, graph.cast(tensors.whole(number), number.dtype, index.dtype))
        given = _call(translator, rows, index, *step.inputs[whole:])
        return [goes_on, *translator.run(jaxpr, [*constants, *carry, *given], step.scope)]

    inputs = [graph.add("Squeeze", graph.sizes([length])), graph.constant(np.array(True))]
    inputs += map(tensors.whole, start)
    rounds = _subgraph(translator, [*_COUNTERS, *start], body)
    results = _results(translator, "Loop", inputs, step.outputs, body=rounds)
    if reverse:
        stacked = results[carried:]
        results[carried:] = _call(translator, lambda *ys: [jnp.flip(y, 0) for y in ys], *stacked)
    _finish(translator, step, results)


RULES: dict[str, Rule] = {"cond": _cond, "while": _while, "scan": _scan}
