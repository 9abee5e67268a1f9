"""The equations of recurrent cells, with PyTorch's gate order.

A step takes the gates' inputs in two lists, `given` by the sequence and `recalled` from the hidden
state, and the carry, whose first part is the hidden state. It works on arrays and on a kernel's
vectors alike.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

from jaxcnn.kernels.activations import ACTIVATIONS
from jaxcnn.kernels.compiler import Vector, vector

Values = list[Any]


class Gradients(NamedTuple):
    given: Values
    recalled: Values
    #: All but the share that reaches the hidden state through `recalled`.
    carry: Values


def _activate(name: str, x: Any) -> Any:
    forms = ACTIVATIONS[name]
    return forms.forward(x, None) if isinstance(x, Vector) else forms.plain(x, None)


@dataclass(frozen=True)
class Simple:
    """Its activation is one of the kernels' by name or, for the plain form only, any function."""

    activation: str | Callable[[Any], Any]
    gates = 1
    carried = ("hidden",)
    #: Whether `given` and `recalled` are only ever added, and so have one gradient.
    adds_inputs = True

    def step(self, given: Values, recalled: Values, carry: Values) -> Values:
        total = given[0] + recalled[0]
        if isinstance(self.activation, str):
            return [_activate(self.activation, total)]
        return [self.activation(total)]

    def backward(self, given: Values, recalled: Values, carry: Values, pulls: Values) -> Gradients:
        assert isinstance(self.activation, str)
        d_total = ACTIVATIONS[self.activation].backward(pulls[0], given[0] + recalled[0], None)
        return Gradients([d_total], [d_total], [vector(0)])


@dataclass(frozen=True)
class LongShortTerm:
    gates = 4
    carried = "hidden", "memory"
    adds_inputs = True

    def step(self, given: Values, recalled: Values, carry: Values) -> Values:
        admit, keep, candidate, show = self._gates(given, recalled)
        memory = keep * carry[1] + admit * candidate
        return [show * _activate("tanh", memory), memory]

    def backward(self, given: Values, recalled: Values, carry: Values, pulls: Values) -> Gradients:
        admit, keep, candidate, show = self._gates(given, recalled)
        shown = _activate("tanh", keep * carry[1] + admit * candidate)
        d_memory = pulls[1] + pulls[0] * show * (1 - shown * shown)
        d_gates = [
            d_memory * candidate * admit * (1 - admit),
            d_memory * carry[1] * keep * (1 - keep),
            d_memory * admit * (1 - candidate * candidate),
            pulls[0] * shown * show * (1 - show),
        ]
        return Gradients(d_gates, d_gates, [vector(0), d_memory * keep])

    def _gates(self, given: Values, recalled: Values) -> Values:
        names = "sigmoid", "sigmoid", "tanh", "sigmoid"
        return [_activate(n, a + b) for n, a, b in zip(names, given, recalled, strict=True)]


@dataclass(frozen=True)
class Gated:
    gates = 3
    carried = ("hidden",)
    adds_inputs = False

    def step(self, given: Values, recalled: Values, carry: Values) -> Values:
        _, keep, candidate = self._gates(given, recalled)
        return [candidate + keep * (carry[0] - candidate)]

    def backward(self, given: Values, recalled: Values, carry: Values, pulls: Values) -> Gradients:
        reset, keep, candidate = self._gates(given, recalled)
        d_candidate = pulls[0] * (1 - keep) * (1 - candidate * candidate)
        d_reset = d_candidate * recalled[2] * reset * (1 - reset)
        d_keep = pulls[0] * (carry[0] - candidate) * keep * (1 - keep)
        return Gradients(
            [d_reset, d_keep, d_candidate],
            [d_reset, d_keep, d_candidate * reset],
            [pulls[0] * keep],
        )

    def _gates(self, given: Values, recalled: Values) -> Values:
        reset, keep = (_activate("sigmoid", given[i] + recalled[i]) for i in (0, 1))
        return [reset, keep, _activate("tanh", given[2] + reset * recalled[2])]


Cell = Simple | LongShortTerm | Gated
