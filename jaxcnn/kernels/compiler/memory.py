"""Pointers into arrays, and variables. Floats of any width load as float32."""

from typing import Generic, TypeVar

from jaxcnn.kernels.compiler.function import compute, current, perform
from jaxcnn.kernels.compiler.processor import target
from jaxcnn.kernels.compiler.scalars import Condition, Index, Size, Value, index, when
from jaxcnn.kernels.compiler.vectors import (
    Mask,
    Tail,
    Vector,
    Words,
    lanes,
    splat,
    suffix,
    vector_of,
)

_ELEMENTS = {
    "float32": "float",
    "float16": "half",
    "bfloat16": "i16",
    "uint8": "i8",
    "int32": "i32",
    "uint32": "i32",
    "int64": "i64",
}
_SUFFIXES = {"float": "f32", "half": "f16"}

Held = TypeVar("Held", Index, Vector, Mask)


class Pointer(Value):
    """The address of an element. Lanes outside a mask are not touched, and load as zero."""

    __slots__ = ("dtype",)
    type = "ptr"

    def __init__(self, name: str, dtype: str = "uint8") -> None:
        super().__init__(name)
        self.dtype = dtype

    @property
    def _element(self) -> str:
        return _ELEMENTS[self.dtype]

    def __add__(self, offset: Size) -> "Pointer":
        name = compute(f"getelementptr {self._element}, {self}, {index(offset)}")
        return Pointer(name, self.dtype)

    def viewed_as(self, dtype: str) -> "Pointer":
        return Pointer(self.name, dtype)

    def address(self) -> Index:
        return Index(compute(f"ptrtoint {self} to i64"))

    def is_null(self) -> Condition:
        return Condition(compute(f"icmp eq {self}, null"))

    def load(self, mask: Mask | None = None) -> Vector:
        kind = vector_of(self._element)
        if mask is None:
            return self._widened(compute(f"load {kind}, {self}, align 1"))
        call = f"call {kind} {self._masked('load')}({self}, {mask}, {kind} zeroinitializer)"
        return self._widened(compute(call))

    def store(self, values: Vector, mask: Mask | None = None) -> None:
        stored = f"{vector_of(self._element)} {self._narrowed(values)}"
        if mask is None:
            perform(f"store {stored}, {self}, align 1")
        elif isinstance(mask, Tail) and not target().has_masked_stores:
            self._store_in_pieces(stored, mask.count)
        else:
            perform(f"call void {self._masked('store')}({stored}, {self}, {mask})")

    def rounded(self, values: Vector) -> Vector:
        """`values` as they would load again."""
        return self._widened(self._narrowed(values))

    def broadcast(self) -> Vector:
        """This one element in every lane."""
        return self._widened(splat(self._element, compute(f"load {self._element}, {self}")))

    def prefetch(self) -> None:
        """Start to bring this address into the nearest cache. It need not be inside a buffer."""
        perform(f"call void @llvm.prefetch.p0({self}, i32 0, i32 3, i32 1)")

    def read(self) -> Index:
        """This one integer."""
        name = compute(f"load {self._element}, {self}")
        return Index(name if self.dtype == "int64" else compute(f"sext i32 {name} to i64"))

    def write(self, value: Size) -> None:
        name = index(value).name
        if self.dtype != "int64":
            name = compute(f"trunc i64 {name} to i32")
        perform(f"store {self._element} {name}, {self}")

    def read_pointer(self, dtype: str = "uint8") -> "Pointer":
        return Pointer(compute(f"load ptr, {self}"), dtype)

    def write_pointer(self, value: "Pointer") -> None:
        perform(f"store {value}, {self}")

    def read_atomically(self) -> Index:
        return Index(compute(f"load atomic i64, {self} acquire, align 8"))

    def add_atomically(self, amount: Size) -> Index:
        """Add to a counter that threads share, and give its value from before."""
        return Index(compute(f"atomicrmw add {self}, {index(amount)} acq_rel"))

    def _store_in_pieces(self, stored: str, count: Index) -> None:
        """Store the first `count` lanes, in one piece for each bit of that number."""
        whole = local(lanes(), self.dtype)
        perform(f"store {stored}, {whole}")
        for bit in range(lanes().bit_length() - 1):
            size, rest = 2**bit, count % 2 ** (bit + 1)
            with when(rest > size - 1):
                kind = f"<{size} x {self._element}>"
                piece = compute(f"load {kind}, {whole + (count - rest)}, align 1")
                perform(f"store {kind} {piece}, {self + (count - rest)}, align 1")

    def _masked(self, access: str) -> str:
        return f"@llvm.masked.{access}.{suffix(_SUFFIXES.get(self._element, self._element))}.p0"

    def _widened(self, name: str) -> Vector:
        stored = f"{vector_of(self._element)} {name}"
        if self.dtype == "float32":
            return Vector(name)
        if self.dtype == "bfloat16":
            return (Words(compute(f"zext {stored} to {vector_of('i32')}")) << 16).as_floats()
        conversion = "fpext" if self.dtype == "float16" else "uitofp"
        return Vector(compute(f"{conversion} {stored} to {vector_of('float')}"))

    def _narrowed(self, values: Vector) -> str:
        kind = vector_of(self._element)
        if self.dtype == "float32":
            return values.name
        if self.dtype == "bfloat16":
            return compute(f"trunc {values.to_bfloat16() >> 16} to {kind}")
        conversion = "fptrunc" if self.dtype == "float16" else "fptoui"
        return compute(f"{conversion} {values} to {kind}")


class Variable(Generic[Held]):
    """A value that loops and conditions can change. It lives in a register where one is free."""

    def __init__(self, start: Held) -> None:
        self._kind: type[Held] = type(start)
        self._type = start.type
        self._slot = current().compute(f"alloca {self._type}", at_entry=True)
        self.value = start

    @property
    def value(self) -> Held:
        return self._kind(compute(f"load {self._type}, ptr {self._slot}"))

    @value.setter
    def value(self, new: Held) -> None:
        perform(f"store {new}, ptr {self._slot}")


def local(count: int, dtype: str = "float32") -> Pointer:
    """A small array on the stack."""
    instruction = f"alloca [{count} x {_ELEMENTS[dtype]}], align {4 * lanes()}"
    return Pointer(current().compute(instruction, at_entry=True), dtype)
