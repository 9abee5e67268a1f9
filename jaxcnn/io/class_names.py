"""The class names that a file carries beside its model."""

from collections.abc import Sized
from typing import Any

import numpy as np

from jaxcnn.core.settings import is_in_order


def as_class_names(classes: Any) -> list[Any]:
    """`classes` as a list that JSON can hold."""
    listed = classes if is_in_order(classes) else []
    names = [name.item() if isinstance(name, np.generic) else name for name in listed]
    if not names or not all(map(is_class_name, names)):
        raise TypeError(f"classes must list a name for each output, but got {classes!r:.80}.")
    return names


def is_class_name(name: Any) -> bool:
    return isinstance(name, str | int)


def require_one_for_each_output(names: Sized, outputs: int) -> None:
    is_binary = (outputs, len(names)) == (1, 2)  # One logit tells two classes apart.
    if len(names) != outputs and not is_binary:
        raise ValueError(f"classes has {len(names)} names, but the model has {outputs} outputs.")
