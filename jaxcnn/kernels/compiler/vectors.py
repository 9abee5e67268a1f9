"""Vectors as wide as the processor's registers: of floats, of truth values and of words."""

from collections.abc import Callable, Iterable, Sequence

import numpy as np

from jaxcnn.kernels.compiler.function import compute
from jaxcnn.kernels.compiler.processor import target
from jaxcnn.kernels.compiler.scalars import Condition, Index, Size, Value, index


class _Lanes(Value):
    element: str

    @property
    def type(self) -> str:  # type: ignore[override]
        return vector_of(self.element)


class Mask(_Lanes):
    element = "i1"

    def __and__(self, other: "Mask") -> "Mask":
        return Mask(compute(f"and {self}, {other.name}"))

    def __or__(self, other: "Mask") -> "Mask":
        return Mask(compute(f"or {self}, {other.name}"))

    def __invert__(self) -> "Mask":
        return Mask(compute(f"xor {self}, splat (i1 true)"))

    def any(self) -> Condition:
        return Condition(compute(f"call i1 @llvm.vector.reduce.or.{suffix('i1')}({self})"))


class Tail(Mask):
    """The first `count` lanes, where that is fewer than all."""

    def __init__(self, count: Index) -> None:
        super().__init__(first_lanes(count).name)
        self.count = count


class Vector(_Lanes):
    """Float32 values. A product and the sum that follows it may round once. NaN compares false."""

    element = "float"

    def _with(self, operation: str, other: "Floats") -> str:
        return compute(f"{operation} {self}, {vector(other).name}")

    def __add__(self, other: "Floats") -> "Vector":
        return Vector(self._with("fadd contract", other))

    def __sub__(self, other: "Floats") -> "Vector":
        return Vector(self._with("fsub contract", other))

    def __rsub__(self, other: float) -> "Vector":
        return vector(other) - self

    def __mul__(self, other: "Floats") -> "Vector":
        return Vector(self._with("fmul contract", other))

    def __truediv__(self, other: "Floats") -> "Vector":
        return Vector(self._with("fdiv", other))

    def __rtruediv__(self, other: float) -> "Vector":
        return vector(other) / self

    def __neg__(self) -> "Vector":
        return Vector(compute(f"fneg {self}"))

    def __abs__(self) -> "Vector":
        return self._intrinsic("fabs")

    def __lt__(self, other: "Floats") -> Mask:
        return Mask(self._with("fcmp olt", other))

    def __gt__(self, other: "Floats") -> Mask:
        return Mask(self._with("fcmp ogt", other))

    def equals(self, other: "Floats") -> Mask:
        return Mask(self._with("fcmp oeq", other))

    def is_nan(self) -> Mask:
        return Mask(self._with("fcmp uno", self))

    __radd__, __rmul__ = __add__, __mul__

    def sqrt(self) -> "Vector":
        return self._intrinsic("sqrt")

    def at_least(self, low: "Floats") -> "Vector":
        """The larger of the two. It is NaN where this vector is."""
        return where(self < low, low, self)

    def at_most(self, high: "Floats") -> "Vector":
        return where(self > high, high, self)

    def bits(self) -> "Words":
        return Words(compute(f"bitcast {self} to {vector_of('i32')}"))

    def to_bfloat16(self) -> "Words":
        """The nearest bfloat16, with ties to even, in the high half of each word."""
        # A NaN's own bits could carry into its sign.
        bits = where(self.is_nan(), float("nan"), self).bits()
        return (bits + (((bits >> 16) & 1) + 0x7FFF)) & 0xFFFF0000

    def paired_with(self, other: "Vector") -> "Vector":
        """Both as bfloat16, side by side in each lane. Only `plus_pair_products` can read that."""
        return (self.to_bfloat16() ^ (other.to_bfloat16() >> 16)).as_floats()

    def plus_pair_products(self, a: "Vector", b: "Vector") -> "Vector":
        halves = f"<{2 * lanes()} x bfloat>"
        first, second = (f"{halves} {compute(f'bitcast {v} to {halves}')}" for v in (a, b))
        return Vector(
            compute(f"call {self.type} @{target().pair_product}({self}, {first}, {second})")
        )

    def shuffle(self, lanes: Iterable[int], other: "Vector | None" = None) -> "Vector":
        """Pick lanes by number. Those of `other` follow this vector's."""
        second = self if other is None else other
        return Vector(compute(f"shufflevector {self}, {second}, {_words(lanes)}"))

    def sum(self) -> "Vector":
        """The sum of the lanes, in every lane."""
        return self._across_lanes(Vector.__add__)

    def max(self) -> "Vector":
        return self._across_lanes(Vector.at_least)

    def _across_lanes(self, combine: Callable[["Vector", "Vector"], "Vector"]) -> "Vector":
        result = self
        for bit in range(lanes().bit_length() - 1):
            result = combine(result, result.shuffle(lane ^ (1 << bit) for lane in range(lanes())))
        return result

    def _intrinsic(self, name: str) -> "Vector":
        return Vector(compute(f"call {self.type} @llvm.{name}.{suffix('f32')}({self})"))


class Words(_Lanes):
    """Unsigned 32-bit integers, which wrap around."""

    element = "i32"

    def _with(self, operation: str, other: "Words | int") -> "Words":
        name = other.name if isinstance(other, Words) else f"splat (i32 {int(other)})"
        return Words(compute(f"{operation} {self}, {name}"))

    def __add__(self, other: "Words | int") -> "Words":
        return self._with("add", other)

    def __mul__(self, other: "Words | int") -> "Words":
        return self._with("mul", other)

    def __and__(self, other: "Words | int") -> "Words":
        return self._with("and", other)

    def __xor__(self, other: "Words | int") -> "Words":
        return self._with("xor", other)

    def __lshift__(self, count: int) -> "Words":
        return self._with("shl", count)

    def __rshift__(self, count: int) -> "Words":
        return self._with("lshr", count)

    def __ge__(self, other: "Words") -> Mask:
        return Mask(compute(f"icmp uge {self}, {other.name}"))

    def as_floats(self) -> Vector:
        """The floats that have these bits."""
        return Vector(compute(f"bitcast {self} to {vector_of('float')}"))


Floats = Vector | float


def lanes() -> int:
    return target().lanes


def vector_of(element: str) -> str:
    return f"<{lanes()} x {element}>"


def suffix(element: str) -> str:
    """How the name of an intrinsic spells a vector."""
    return f"v{lanes()}{element}"


def vector(value: Floats) -> Vector:
    if isinstance(value, Vector):
        return value
    return Vector(f"splat (float 0x{np.float64(np.float32(value)).view(np.uint64):016X})")


def splat(element: str, name: str) -> str:
    kind = vector_of(element)
    first = compute(f"insertelement {kind} poison, {element} {name}, i64 0")
    zeros = f"{vector_of('i32')} zeroinitializer"
    return compute(f"shufflevector {kind} {first}, {kind} poison, {zeros}")


def as_vector(count: Size) -> Vector:
    """An integer, as a float in every lane."""
    return Vector(splat("float", compute(f"sitofp {index(count)} to float")))


def as_words(value: Size) -> Words:
    return Words(splat("i32", compute(f"trunc {index(value)} to i32")))


def counting_from(start: Size) -> Words:
    return as_words(start) + _words(range(lanes()))


def first_lanes(count: Size) -> Mask:
    return Mask(compute(f"icmp slt {_words(range(lanes()))}, {as_words(count).name}"))


def where(mask: Mask | Condition, then: Floats, otherwise: Floats) -> Vector:
    return Vector(compute(f"select {mask}, {vector(then)}, {vector(otherwise)}"))


def transpose(rows: Sequence[Vector]) -> list[Vector]:
    """The columns of a square matrix."""
    count, half, rows = lanes(), lanes() // 2, list(rows)
    low = [lane // 2 + lane % 2 * count for lane in range(count)]
    high = [lane + half for lane in low]
    # Each round interleaves the top half of the rows with the bottom half.
    for _ in range(half.bit_length()):
        pairs = zip(rows[:half], rows[half:], strict=True)
        rows = [top.shuffle(picks, bottom) for top, bottom in pairs for picks in (low, high)]
    return rows


def sum_each(rows: Sequence[Vector]) -> Vector:
    """The vector whose lane `i` is the sum of `rows[i]`, for as many rows as there are lanes."""
    even, odd = range(0, 2 * lanes(), 2), range(1, 2 * lanes(), 2)
    while len(rows) > 1:
        pairs = zip(rows[::2], rows[1::2], strict=True)
        rows = [a.shuffle(even, b) + a.shuffle(odd, b) for a, b in pairs]
    return rows[0]


def _words(values: Iterable[int]) -> Words:
    return Words(f"<{', '.join(f'i32 {value}' for value in values)}>")
