"""Errors that say where in a model they happened."""

import contextlib
from collections.abc import Iterator


class LayerError(ValueError):
    """A layer got something that it cannot use. `path` names it, as in `body/conv_1`."""

    def __init__(self, problem: str, layer: str = "", path: str = "") -> None:
        super().__init__(problem, layer, path)
        self.problem, self.layer, self.path = problem, layer, path

    def __str__(self) -> str:
        place = " ".join(filter(None, [self.layer, self.path and f"at {self.path!r}"]))
        return f"{place}: {self.problem}" if place else self.problem


_NOTE = "Raised in the layer at "


@contextlib.contextmanager
def inside(name: str) -> Iterator[None]:
    """Put the child `name` on the path of any error. Other errors keep their type, with a note."""
    try:
        yield
    except LayerError as error:
        error.path = f"{name}/{error.path}" if error.path else name
        raise
    except Exception as error:
        notes = getattr(error, "__notes__", [])
        if notes and notes[-1].startswith(_NOTE):
            notes[-1] = f"{_NOTE}{name}/{notes[-1].removeprefix(_NOTE)}"
        else:
            error.add_note(_NOTE + name)
        raise
