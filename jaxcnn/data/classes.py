"""Class numbers, and what they mean."""

import collections
import re
import unicodedata
from collections.abc import Callable, Collection, Iterable
from pathlib import Path
from typing import Any

import numpy as np

from jaxcnn.core.settings import is_in_order

_SPLIT = re.compile(
    r"(?<![a-z])(train(ing)?|val(id(ation)?)?|dev|test(ing)?|eval(uation)?|hold[_ -]?out)"
    r"([_ -]?(data)?(set)?(?![a-z])(?<![_ -]))"
)
#: Names for the one subfolder of a split that has no labels, as in `test/images`.
_NO_CLASS = re.compile(r"(\*[_ -]?)?(images?|imgs?|pictures|photos|all|data|unknown|unlabell?ed)?")


class Labels(np.ndarray):
    """Class numbers that carry their `classes`, so that `fit` can compare two numberings."""

    classes: tuple[str, ...] | None = None

    def __array_finalize__(self, source: Any) -> None:
        self.classes = getattr(source, "classes", None)

    def __array_wrap__(self, array: Any, context: Any = None, return_scalar: bool = False) -> Any:
        # What is computed from class numbers is something else.
        return np.asarray(array)[()] if return_scalar else np.asarray(array)


def named_labels(labels: np.ndarray, classes: tuple[str, ...]) -> Labels:
    named = labels.copy().view(Labels)
    named.classes = classes
    return named


def class_names(classes: Iterable[object]) -> tuple[str, ...]:
    """The user's list of classes, as names that compare equal to those of folders."""
    if is_in_order(classes):
        names = tuple(composed(str(name)) for name in classes)
        if len(set(names)) == len(names):
            return names
    raise ValueError(f"classes must list each name once, in order, but got {classes!r:.200}.")


def shared_classes(
    root: Path, own: Collection[str], classes_in: Callable[[Path], Collection[str]]
) -> tuple[str, ...]:
    """The sorted classes of `root` and of the other splits of its data set. All get this list."""
    # A split may be a link to a folder of any name, and a link of any name may lead to a split.
    others = _other_splits(root.absolute()) or _other_splits(root.resolve())
    splits = [set(own), *(set(classes_in(other)) for other in others)]
    labelled = [names for names in splits if not _is_unlabelled(names)]
    _require_one_spelling(root, labelled)
    shared = set().union(*labelled)
    return (*sorted(shared), *(name for name in own if name not in shared))


def are_splits(names: Collection[str]) -> bool:
    """Whether these folders differ only in the split: `seg_train` and `seg_test`."""
    families = set(map(_family, names))
    return len(names) > 1 and len(families) == 1 and "*" in min(families)


def composed(name: str) -> str:
    """macOS stores `é` as two characters, and other systems as one."""
    return unicodedata.normalize("NFC", name)


def _family(name: str) -> str:
    return _SPLIT.sub("*", name.lower())


def _is_unlabelled(names: set[str]) -> bool:
    return len(names) == 1 and bool(_NO_CLASS.fullmatch(_family(min(names))))


def _other_splits(root: Path) -> list[Path]:
    """The folders whose paths differ from `root` only in the split, at any level."""
    found = [Path(root.anchor)]
    for part in root.parts[1:]:
        found = [folder / name for folder in found for name in _names_like(part, folder)]
    return [folder for folder in found if folder != root and folder.is_dir()]


def _names_like(name: str, folder: Path) -> set[str]:
    family = _family(name)
    if family == name.lower():
        return {name}
    # Unlike `iterdir`, `glob` gives nothing for a parent that is missing or cannot be listed.
    return {name, *(path.name for path in folder.glob("*") if _family(path.name) == family)}


def _require_one_spelling(root: Path, splits: list[set[str]]) -> None:
    """`Cat` and `cat` are two classes only if some split has both."""
    spellings = collections.defaultdict(set)
    for name in set().union(*splits):
        spellings[name.casefold().strip()].add(name)
    for names in spellings.values():
        if len(names) > 1 and not any(len(names & split) > 1 for split in splits):
            raise ValueError(
                f"{root} and the splits beside it spell a class as {sorted(names)}. Give the "
                f"folders one name, or pass classes= if they are different classes."
            )
