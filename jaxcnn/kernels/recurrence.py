"""A recurrent layer over a whole sequence, and its gradient.

Samples do not meet, so a task takes a few of them through every step, with their carry in the cache
and no waiting between threads. The products that are not recurrent are done for all steps at once,
as pointwise convolutions.
"""

import functools
import math
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxcnn.kernels.block import Block
from jaxcnn.kernels.cells import Cell
from jaxcnn.kernels.compiler import (
    Buffers,
    Index,
    Mask,
    Pointer,
    Size,
    Vector,
    ceil_div,
    launch,
    loop,
    minimum,
    routine,
    scratch,
    tasks,
    vectors_in,
)
from jaxcnn.kernels.conv import Convolution
from jaxcnn.kernels.conv.product import Product, Rows, list_offsets, new_table
from jaxcnn.kernels.dtypes import wide_dtype, widen
from jaxcnn.kernels.paired import Arrays, Shapes
from jaxcnn.kernels.stream.images import Image, copy, even_part, fill, is_ragged, pitch_for
from jaxcnn.kernels.stream.lookahead import Lookahead
from jaxcnn.kernels.stream.prologue import Prologue
from jaxcnn.kernels.window import Window

_MOST_SAMPLES = 16

#: By name, a row of values for each of a task's samples.
Matrices = dict[str, Rows]


@dataclass(frozen=True)
class Recurrence:
    """Its operands are `x`, the weights, and the parts of the first carry by the cell's names.

    `y` has every step's hidden state, and `y_memory` any last memory. Both are at least float32.
    """

    cell: Cell
    features: int
    reverse: bool = False
    differentiable = "x", "kernel", "bias", "recurrent_kernel", "recurrent_bias", "hidden", "memory"
    hints = ()
    treats_samples_apart = False  # Each has a carry of its own.

    def plain(self, operands: Arrays) -> Arrays:
        return self._scan(operands, saving=False)

    def plain_saved(self, operands: Arrays) -> Arrays:
        return self._scan(operands, saving=True)

    def _scan(self, operands: Arrays, saving: bool) -> Arrays:
        dtype = operands["x"].dtype

        def project(values: Array, prefix: str) -> Array:
            factors = values.astype(dtype), operands[f"{prefix}kernel"].astype(dtype)
            product = jnp.matmul(*factors, preferred_element_type=wide_dtype(dtype))
            bias = operands.get(f"{prefix}bias")
            return product if bias is None else product + lax.broadcast_to_rank(bias, product.ndim)

        def advance(given: Array, recalled: Array, carry: list[Array]) -> list[Array]:
            split = functools.partial(jnp.split, indices_or_sections=self.cell.gates, axis=-1)
            return self.cell.step(split(given), split(recalled), carry)

        def step(past: list[Array], given: Array) -> tuple[list[Array], Arrays]:
            recalled = project(past[0], "recurrent_")
            # The gates are cheaper to work out again than to store for every step.
            carry = jax.checkpoint(advance, prevent_cse=False)(given, recalled, past)
            saved = dict(zip(self._saved, (given, recalled, *past), strict=True)) if saving else {}
            return carry, {"y": carry[0], **saved}

        start = [operands[name] for name in self.cell.carried]
        given = project(operands["x"].swapaxes(0, 1), "")
        end, steps = lax.scan(step, start, given, reverse=self.reverse)
        sequences = {name: values.swapaxes(0, 1) for name, values in steps.items()}
        return sequences | ({"y_memory": end[1]} if "memory" in self.cell.carried else {})

    def shapes(self, x: Any, saving: bool) -> Shapes:
        batch, length, _ = x.shape
        shapes: dict[str, tuple[int, ...]] = {"y": (batch, length, self.features)}
        if "memory" in self.cell.carried:
            shapes["y_memory"] = batch, self.features
        if saving:
            shapes |= dict.fromkeys(("given", "recalled"), (batch, length, self._width))
            shapes |= {f"past_{name}": shapes["y"] for name in self.cell.carried}
        return {name: jax.ShapeDtypeStruct(s, wide_dtype(x.dtype)) for name, s in shapes.items()}

    def forward(self, operands: Arrays, saving: bool) -> Arrays:
        block, inputs = _pointwise(operands["x"], operands, "")
        given = block.forward(inputs, saving=False)["y"]
        read = {"given": given, "weights": _pitched(operands["recurrent_kernel"])}
        read |= {n: a for n, a in operands.items() if n in (*self.cell.carried, "recurrent_bias")}
        results = self.shapes(operands["x"], saving)
        results.pop("given", None)

        def body(buffers: Buffers) -> None:
            walk = _Walk(buffers, read | results, self.features, self._width)
            carry = {name: walk.new_rows(self.features) for name in self.cell.carried}
            sums = walk.new_rows(self._width)
            for _ in walk.tasks():
                for name, rows in carry.items():
                    walk.copy(rows, walk.rows(name), self.features)
                for sequences in walk.steps(self.reverse):
                    walk.multiply(sums, carry["hidden"], adds=False)
                    matrices = sequences | carry | {"sums": sums}
                    if "recurrent_bias" in buffers:
                        matrices["bias"] = Rows(buffers["recurrent_bias"], 0)
                    _advance(matrices, walk.count, self.features, **self._fixed)
                if "memory" in carry:
                    walk.copy(walk.rows("y_memory"), carry["memory"], self.features)

        return launch("recurrence", body, read, results) | {"given": given}

    def backward(self, operands: Arrays, wanted: Collection[str]) -> Arrays:
        found = self._back_through_time(operands)
        gradients = {name: found[f"d_{name}"] for name in self.cell.carried}
        sides = {
            "": (operands["x"], found["d_given"]),
            "recurrent_": (operands["past_hidden"], found.get("d_recalled", found["d_given"])),
        }
        for prefix, (x, d_y) in sides.items():
            block, inputs = _pointwise(x, operands, prefix)
            names = [name for name in inputs if prefix + name in wanted]
            for name, gradient in block.backward(inputs | {"d_y": d_y}, names).items():
                like = operands[prefix + name]
                gradients[prefix + name] = gradient.reshape(like.shape).astype(like.dtype)
        return {name: gradients[name] for name in wanted}

    def _back_through_time(self, operands: Arrays) -> Arrays:
        """The gradients of the gates' inputs at every step, and of the first carry."""
        read = {name: operands[name] for name in (*self._saved, "d_y")}
        read["weights"] = _pitched(operands["recurrent_kernel"].T)
        inputs = ("given",) if self.cell.adds_inputs else ("given", "recalled")
        results = {f"d_{name}": operands[name] for name in (*inputs, *self.cell.carried)}

        def body(buffers: Buffers) -> None:
            walk = _Walk(buffers, read | results, self._width, self.features)
            pulls = {name: walk.new_rows(self.features) for name in self.cell.carried}
            sums = walk.new_rows(self._width)
            for _ in walk.tasks():
                for rows in pulls.values():
                    fill(_as_image(rows), (walk.count,), self.features, ragged=False)
                for sequences in walk.steps(not self.reverse):
                    matrices = sequences | pulls | {"sums": sums}
                    _retreat(matrices, walk.count, self.features, **self._fixed)
                    walk.multiply(pulls["hidden"], sums, adds=True)
                for name, rows in pulls.items():
                    walk.copy(walk.rows(f"d_{name}"), rows, self.features)

        return launch("recurrence_gradient", body, read, results)

    @property
    def _saved(self) -> tuple[str, ...]:
        return "given", "recalled", *(f"past_{name}" for name in self.cell.carried)

    @property
    def _width(self) -> int:
        return self.cell.gates * self.features

    @property
    def _fixed(self) -> dict[str, Any]:
        return {"cell": self.cell, "ragged": is_ragged(self.features)}


def _pointwise(x: Array, operands: Arrays, prefix: str) -> tuple[Block, Arrays]:
    """`x @ kernel + bias` as a block, with its operands."""
    kernel = operands[f"{prefix}kernel"]
    window = Window((x.shape[1],), (1,), (1,), (1,), ((0, 0),))
    inputs = {"x": widen(x), "kernel": kernel[None]}
    if f"{prefix}bias" in operands:
        inputs["bias"] = operands[f"{prefix}bias"]
    return Block(Prologue(), Convolution(window, len(kernel), kernel.shape[1])), inputs


def _pitched(weights: Array) -> Array:
    """With rows that a product can read in whole vectors."""
    width = weights.shape[1]
    return jnp.pad(weights, ((0, 0), (0, pitch_for(width) - width)))


class _Walk:
    """Takes blocks of samples through time. Its `weights` buffer is `inputs` by `outputs`."""

    #: The first of the current task's samples, and how many it has.
    first: Index
    count: Index

    def __init__(self, buffers: Buffers, arrays: dict[str, Any], inputs: int, outputs: int) -> None:
        self.buffers, self.inputs, self.outputs = buffers, inputs, outputs
        self.shapes = {name: array.shape for name, array in arrays.items()}
        self.batch, self.length, width = self.shapes["given"]
        # Even a small batch makes two tasks, and the widest layer's rows fit in scratch memory.
        most = min(_MOST_SAMPLES, ceil_div(self.batch, 2), 2**17 // width)
        self.product = Product(even_part(self.batch, most), outputs, False, Lookahead())
        self.starts, self.offsets = new_table(self.product.rows), new_table(inputs)

    def new_rows(self, width: int) -> Rows:
        return Rows(scratch(self.product.padded_rows * pitch_for(width)), pitch_for(width))

    def tasks(self) -> Iterator[None]:
        for task in tasks(ceil_div(self.batch, self.product.rows)):
            self.first = task * self.product.rows
            self.count = minimum(self.product.rows, self.batch - self.first)
            list_offsets(self.starts, (self.count,), (pitch_for(self.inputs),))
            list_offsets(self.offsets, (self.inputs,), (1,))
            yield

    def steps(self, backwards: bool) -> Iterator[Matrices]:
        """A loop over time, which gives that step of every buffer that is a sequence."""
        for step in loop(self.length):
            time = self.length - 1 - step if backwards else step
            yield {n: self.rows(n, time) for n, shape in self.shapes.items() if len(shape) == 3}

    def rows(self, name: str, time: Size = 0) -> Rows:
        shape = self.shapes[name]
        pitch = math.prod(shape[1:])
        return Rows(self.buffers[name] + self.first * pitch + time * shape[-1], pitch)

    def multiply(self, sums: Rows, factors: Rows, *, adds: bool) -> None:
        weights = Rows(self.buffers["weights"], pitch_for(self.outputs))
        tables = (self.starts, self.count), (self.offsets, self.inputs)
        self.product(sums, factors.data, *tables, weights, int(adds))

    def copy(self, target: Rows, source: Rows, width: int) -> None:
        copy(_as_image(target), _as_image(source), (self.count,), width, ragged=is_ragged(width))


def _as_image(rows: Rows) -> Image:
    return Image(rows.data, (rows.pitch,))


class _Units:
    """A vector of one sample's units, in each matrix. Gates lie side by side, `features` apart."""

    def __init__(self, at: dict[str, Pointer], mask: Mask | None, features: Index) -> None:
        self.at, self.mask, self.features = at, mask, features

    @classmethod
    def of(
        cls, matrices: Matrices, samples: Index, features: Index, ragged: bool
    ) -> Iterator["_Units"]:
        for sample in loop(samples):
            starts = {name: rows.data + sample * rows.pitch for name, rows in matrices.items()}
            for unit, mask in vectors_in(features, ragged):
                yield cls({name: start + unit for name, start in starts.items()}, mask, features)

    def load(self, name: str, gate: int = 0) -> Vector:
        return (self.at[name] + gate * self.features).load(self.mask)

    def store(self, name: str, *gates: Vector) -> None:
        """Store the values, if the kernel has such a matrix."""
        for gate, values in enumerate(gates if name in self.at else ()):
            (self.at[name] + gate * self.features).store(values, self.mask)


@routine
def _advance(
    matrices: Matrices, samples: Index, features: Index, *, cell: Cell, ragged: bool
) -> None:
    gates = range(cell.gates)
    for units in _Units.of(matrices, samples, features, ragged):
        given, recalled = ([units.load(name, g) for g in gates] for name in ("given", "sums"))
        if "bias" in matrices:
            recalled = [recalled[gate] + units.load("bias", gate) for gate in gates]
        past = [units.load(name) for name in cell.carried]
        carry = cell.step(given, recalled, past)
        units.store("y", carry[0])
        units.store("recalled", *recalled)
        for name, old, new in zip(cell.carried, past, carry, strict=True):
            units.store(f"past_{name}", old)
            units.store(name, new)


@routine
def _retreat(
    matrices: Matrices, samples: Index, features: Index, *, cell: Cell, ragged: bool
) -> None:
    """Here the carry's matrices hold its gradients."""
    gates = range(cell.gates)
    for units in _Units.of(matrices, samples, features, ragged):
        given, recalled = ([units.load(name, g) for g in gates] for name in ("given", "recalled"))
        past = [units.load(f"past_{name}") for name in cell.carried]
        pulls = [units.load(name) for name in cell.carried]
        pulls[0] += units.load("d_y")
        gradients = cell.backward(given, recalled, past, pulls)
        units.store("d_given", *gradients.given)
        units.store("d_recalled", *gradients.recalled)
        units.store("sums", *gradients.recalled)
        for name, gradient in zip(cell.carried, gradients.carry, strict=True):
            units.store(name, gradient)
