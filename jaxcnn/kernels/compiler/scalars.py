"""Integers and truth values that are known only when a kernel runs."""

import contextlib
from collections.abc import Iterator
from typing import overload

from jaxcnn.kernels.compiler.function import compute, current, perform


class Value:
    """The result of an instruction."""

    __slots__ = ("name",)
    type: str
    # NumPy's numbers then leave their operators to ours.
    __array_ufunc__ = None

    def __init__(self, name: str) -> None:
        self.name = name

    def __str__(self) -> str:
        return f"{self.type} {self.name}"

    def __bool__(self) -> bool:
        raise TypeError("A traced value is not known yet. Use `when` or `where`.")


class Condition(Value):
    type = "i1"

    def __and__(self, other: "Condition") -> "Condition":
        return Condition(compute(f"and {self}, {other.name}"))

    def __invert__(self) -> "Condition":
        return Condition(compute(f"xor {self}, true"))

    def choose(self, then: "Size", otherwise: "Size") -> "Index":
        return Index(compute(f"select {self}, {index(then)}, {index(otherwise)}"))


@contextlib.contextmanager
def when(condition: Condition) -> Iterator[None]:
    inside, after = current().new_name(), current().new_name()
    perform(f"br {condition}, label %{inside}, label %{after}", f"{inside}:")
    yield
    perform(f"br label %{after}", f"{after}:")


class Index(Value):
    """A 64-bit integer. Division and remainder are for values that are not negative."""

    type = "i64"

    def _with(self, operation: str, other: "Size") -> str:
        return compute(f"{operation} {self}, {index(other).name}")

    def __add__(self, other: "Size") -> "Index":
        return Index(self._with("add nsw", other))

    def __sub__(self, other: "Size") -> "Index":
        return Index(self._with("sub nsw", other))

    def __rsub__(self, other: int) -> "Index":
        return index(other) - self

    def __mul__(self, other: "Size") -> "Index":
        return Index(self._with("mul nsw", other))

    def __floordiv__(self, other: "Size") -> "Index":
        return Index(self._with("udiv", other))

    def __mod__(self, other: "Size") -> "Index":
        return Index(self._with("urem", other))

    def __lt__(self, other: "Size") -> Condition:
        return Condition(self._with("icmp slt", other))

    def __gt__(self, other: "Size") -> Condition:
        return Condition(self._with("icmp sgt", other))

    def equals(self, other: "Size") -> Condition:
        return Condition(self._with("icmp eq", other))

    __radd__, __rmul__ = __add__, __mul__


Size = Index | int


def index(value: Size) -> Index:
    return value if isinstance(value, Index) else Index(current().integer(int(value)))


def minimum(a: Size, b: Size) -> Index:
    return Index(compute(f"call i64 @llvm.smin.i64({index(a)}, {index(b)})"))


def maximum(a: Size, b: Size) -> Index:
    return Index(compute(f"call i64 @llvm.smax.i64({index(a)}, {index(b)})"))


@overload
def ceil_div(a: int, b: int) -> int: ...
@overload
def ceil_div(a: Size, b: Size) -> Size: ...
def ceil_div(a: Size, b: Size) -> Size:
    return (a + (b - 1)) // b  # type: ignore[operator]


def round_up(n: int, multiple: int) -> int:
    return ceil_div(n, multiple) * multiple


def unravel(flat: Index, counts: tuple[Size, ...]) -> tuple[Index, ...]:
    """The position of the `flat`th entry of a grid, whose last axis runs fastest."""
    position = []
    for count in reversed(counts[1:]):
        position.append(flat % count)
        flat //= count
    return (flat, *reversed(position))
