"""The nodes and weights of an ONNX graph as it is built, and its arithmetic on free sizes."""

import ast
import collections
import contextlib
import functools
import hashlib
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import onnx

from jaxcnn.kernels.window import is_fixed

#: An ONNX file is one Protocol Buffers message, which must be under 2 GiB. This leaves room for
#: the nodes.
MOST_BYTES = 2**31 - 2**24

_SIZE_OPERATORS = {ast.Add: "Add", ast.Sub: "Sub", ast.Mult: "Mul", ast.Pow: "Pow"}


def require_room(size: int) -> None:
    if size > MOST_BYTES:
        raise ValueError(
            f"An ONNX file holds less than 2 GiB, but this model's weights take "
            f"{size / 2**30:.2f} GiB in float32. Export its parts one by one, or use jc.save."
        )


def element_type(dtype: Any) -> int:
    return onnx.helper.np_dtype_to_tensor_dtype(np.dtype(dtype))


def declare(name: str, array: Any, names: dict[str, str] | None = None) -> onnx.ValueInfoProto:
    """An input or output like `array`. A free size that is not in `names` has no name."""
    shape = [int(n) if is_fixed(n) else (names or {}).get(str(n)) for n in array.shape]
    return onnx.helper.make_tensor_value_info(name, element_type(array.dtype), shape)


class Graph:
    """Tensors are known by name. A node or a constant that is asked for twice is made once."""

    def __init__(self) -> None:
        self.nodes: list[onnx.NodeProto] = []
        self.constants: dict[str, np.ndarray] = {}
        #: For each of JAX's dimension variables: an input, its axis, and that over the variable.
        self.variables: dict[str, tuple[str, int, int]] = {}
        self._made: collections.ChainMap[Any, list[str]] = collections.ChainMap()
        self._constant_names: dict[Any, str] = {}
        self._names: collections.Counter[str] = collections.Counter()

    def new_name(self, wanted: str) -> str:
        name = wanted
        while name in self._names:
            name = f"{wanted}_{self._names[wanted]}"
            self._names[wanted] += 1
        self._names[name] = 1
        return name

    def add(self, kind: str, *inputs: str, name: str = "", **attributes: Any) -> str:
        return self.add_with_outputs(kind, inputs, 1, name, attributes)[0]

    def add_with_outputs(
        self, kind: str, inputs: Sequence[str], count: int, name: str, attributes: dict[str, Any]
    ) -> list[str]:
        key = kind, tuple(inputs), count, name, repr(attributes)
        if key not in self._made:
            outputs = self._made[key] = [self.new_name(name or kind) for _ in range(count)]
            self.nodes.append(
                onnx.helper.make_node(kind, inputs, outputs, outputs[0], **attributes)
            )
        return self._made[key]

    def cast(self, name: str, dtype: Any, to: Any) -> str:
        return name if dtype == to else self.add("Cast", name, to=element_type(to))

    def constant(self, array: np.ndarray, label: str = "") -> str:
        array = np.asarray(array, order="C")
        key = label, array.dtype, array.shape, hashlib.sha256(array.data).digest()
        if key not in self._constant_names:
            name = self._constant_names[key] = self.new_name(label or "constant")
            self.constants[name] = array
        return self._constant_names[key]

    @contextlib.contextmanager
    def nested(self) -> Iterator[list[onnx.NodeProto]]:
        """Collect the nodes of a branch or a loop's body. They may read what was made before."""
        outer = self.nodes, self._made
        self.nodes, self._made = [], self._made.new_child()
        try:
            yield self.nodes
        finally:
            self.nodes, self._made = outer

    def sizes(self, sizes: Sequence[Any]) -> str:
        """A vector of int64, from integers and JAX's symbolic dimensions."""
        if is_fixed(sizes):
            return self.constant(np.array(sizes, np.int64))
        # Their text is the form that `jax.export.symbolic_shape` reads.
        texts = [str(size).replace("^", "**") for size in sizes]
        parts = [self._size(ast.parse(text.strip(), mode="eval").body) for text in texts]
        return parts[0] if len(parts) == 1 else self.add("Concat", *parts, axis=0)

    def length(self, name: str, axis: int) -> str:
        return self.add("Shape", name, start=axis, end=axis + 1)

    def _size(self, expression: ast.expr) -> str:
        match expression:
            case ast.Constant(value):
                return self.sizes([value])
            case ast.Name(variable):
                name, axis, multiple = self.variables[variable]
                length = self.length(name, axis)
                return length if multiple == 1 else self.add("Div", length, self.sizes([multiple]))
            case ast.UnaryOp(ast.USub(), operand):
                return self.add("Neg", self._size(operand))
            case ast.BinOp(left, operation, right):
                kind = _SIZE_OPERATORS[type(operation)]
                return self.add(kind, self._size(left), self._size(right))
            case ast.Call(ast.Name("floordiv"), [left, right]):
                # `Div` rounds towards zero, and `Mod` has the divisor's sign, as in Python.
                a, b = self._size(left), self._size(right)
                return self.add("Div", self.add("Sub", a, self.add("Mod", a, b)), b)
            case ast.Call(ast.Name("mod" | "max" | "min" as function), arguments):
                combine = functools.partial(self.add, function.title())
                return functools.reduce(combine, map(self._size, arguments))
        raise NotImplementedError(f"the size {ast.unparse(expression)}")
