"""Calls of compiled programs that leave the caller free to read more data.

JAX's own calls do not always return before they finish: a program with a loop may not on a GPU,
nor one of our kernels on a CPU. So a thread makes them. Data is still read, and programs are still
traced, in the caller's thread and under its settings.
"""

from collections.abc import Callable
from concurrent import futures
from typing import Any

from jaxcnn.training import compiled


class Background:
    """A thread that lasts while this is entered. With `inline`, the caller makes the calls."""

    def __init__(self, *, inline: bool = False) -> None:
        self._inline = inline or compiled.is_debugging()
        self._thread = futures.ThreadPoolExecutor(1, "jaxcnn")

    def __enter__(self) -> "Background":
        return self

    def __exit__(self, *error: object) -> None:
        self._thread.shutdown()

    def start(self, call: Callable[[], Any]) -> futures.Future:
        """Make a call from `compiled.Function.bind`."""
        if not self._inline:
            return self._thread.submit(call)
        result: futures.Future = futures.Future()
        result.set_result(call())
        return result
