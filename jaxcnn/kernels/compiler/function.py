"""The function that is being traced, as lines of LLVM's language."""

import contextlib
import contextvars
import hashlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from jaxcnn.kernels.compiler.processor import Processor, target


@dataclass(frozen=True)
class Module:
    """A traced function, named by its content, with the functions that it calls."""

    name: str
    text: str = field(compare=False, repr=False)
    processor: Processor = field(compare=False, repr=False)
    callees: tuple["Module", ...] = field(compare=False, repr=False)
    optimised: bool = field(compare=False, repr=False)


class Function:
    """Collects instructions. Integers from Python are constants in the code."""

    def __init__(self, *, optimised: bool) -> None:
        #: Code that only directs the work is not worth optimising, which takes ten times as long.
        self.optimised = optimised
        self.processor = target()
        #: Runs once, before the body.
        self.entry: list[str] = []
        self.body: list[str] = []
        self.declarations: dict[str, None] = {}
        self.callees: dict[str, Module] = {}
        self._names = 0

    def new_name(self) -> str:
        self._names += 1
        return f"v{self._names}"

    def compute(self, instruction: str, *, at_entry: bool = False) -> str:
        """Add an instruction that has a result, and give that result's name."""
        name = f"%{self.new_name()}"
        (self.entry if at_entry else self.body).append(f"{name} = {instruction}")
        return name

    def integer(self, value: int) -> str:
        return str(value)

    def refer_to(self, callee: Module) -> str:
        """The address of another function."""
        self.callees[callee.name] = callee
        # With opaque pointers, each call states the signature itself.
        self.declarations[f"declare void @{callee.name}()"] = None
        return f"@{callee.name}"

    def finish(self, label: str, parameters: Sequence[str], result: str | None = None) -> Module:
        """The finished function. It returns nothing, or the pointer named `result`."""
        bits = 32 * self.processor.lanes
        attributes = f'nounwind "min-legal-vector-width"="{bits}" "prefer-vector-width"="{bits}"'
        lines = [
            f"({', '.join(parameters)}) {attributes} {{",
            *self.entry,
            *self.body,
            f"ret ptr {result}" if result else "ret void",
            "}",
            *self.declarations,
        ]
        definition = "\n".join(lines)
        digest = hashlib.sha256(f"{self.processor}{definition}".encode()).hexdigest()
        name = f"jaxcnn_{label.strip('_')}_{digest[:20]}"
        text = f"define {'ptr' if result else 'void'} @{name}{definition}"
        return Module(name, text, self.processor, tuple(self.callees.values()), self.optimised)


_current: contextvars.ContextVar[Function] = contextvars.ContextVar("function")


def current() -> Function:
    return _current.get()


@contextlib.contextmanager
def tracing(function: Function) -> Iterator[None]:
    token = _current.set(function)
    try:
        yield
    finally:
        _current.reset(token)


def compute(instruction: str) -> str:
    return _current.get().compute(instruction)


def perform(*instructions: str) -> None:
    """Add instructions that have no result."""
    _current.get().body.extend(instructions)
