"""Takes a program's steps in turn, and gives each to its rule."""

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from jax.extend.core import InconclusiveDimensionOperation

from jaxcnn.io.onnx.folding import fold_into_weights
from jaxcnn.io.onnx.graph import Graph
from jaxcnn.io.onnx.idioms import join_idioms
from jaxcnn.io.onnx.program import inline, trace
from jaxcnn.io.onnx.tensors import Tensors
from jaxcnn.io.onnx.values import Step, Value, steps_for

#: Adds a step's nodes, and says where its outputs are. It may raise `NotImplementedError`.
Rule = Callable[["Translator", Step], None]


class Untranslatable(Exception):
    def __init__(self, operation: str, scope: str) -> None:
        super().__init__(operation, scope)
        self.operation, self.scope = operation, scope


class Translator:
    def __init__(self, rules: Mapping[str, Rule]) -> None:
        self.graph = Graph()
        self.tensors = Tensors(self.graph)
        self._rules = rules

    def run(self, jaxpr: Any, inputs: Sequence[Value], scope: str = "") -> list[Value]:
        """Add the nodes of a jaxpr, and give its outputs."""
        # The steps behind the inputs are in the graph already, and must not join any of these.
        starts = [replace(value, step=None) for value in inputs]
        for start, value in zip(starts, inputs, strict=True):
            self.tensors.share(start, value)
        outputs = inline(jaxpr, starts, scope)
        join_idioms(outputs)
        fold_into_weights(outputs)
        for step in steps_for(outputs):
            self._translate(step)
        return outputs

    def expand(self, step: Step, expansion: Callable[..., Any]) -> None:
        """Translate, in `step`'s place, one of `operators.Expansions`."""
        bound = functools.partial(expansion, result=step.outputs[0].type, **step.params)
        found = self.run(trace(bound, step.inputs), step.inputs, step.scope)
        for output, value in zip(step.outputs, found, strict=True):
            self.tensors.share(output, value)

    def _translate(self, step: Step) -> None:
        if step.name not in self._rules:
            raise Untranslatable(repr(step.name), step.scope)
        for value in (*step.inputs, *step.outputs):
            if not (isinstance(value.dtype, np.dtype) and value.dtype.kind in "biuf"):
                raise Untranslatable(f"{step.name!r} on {value.dtype}", step.scope)
        try:
            self._rules[step.name](self, step)
        except NotImplementedError as error:
            raise Untranslatable(f"{step.name!r} with {error}", step.scope) from None
        except InconclusiveDimensionOperation as error:
            raise Untranslatable(f"{step.name!r} along an axis of any size", step.scope) from error
