"""The modules of a PyTorch `state_dict`, and the order in which they run."""

import collections
import itertools
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

Tensors = dict[str, np.ndarray]
#: `fits(module, index)` says whether the module's tensors suit the layer at `paths[index]`.
Fits = Callable[[str, int], bool]

#: As in `0`, `conv2`, `inception4b` and `l1_reverse`, but not `conv3x3`.
_NUMBERED = re.compile(r"(\D*)(\d+)([a-z]?|_reverse)")
_SHORTCUTS = ("downsample", "shortcut")


def keys_by_module(state_dict: Mapping[str, Any]) -> dict[str, dict[str, str]]:
    """The keys of the weights, by module and name. Each layer of a recurrent stack is a module."""
    if not isinstance(state_dict, Mapping):
        raise TypeError(f"Expected module.state_dict(), but got a {type(state_dict).__name__}.")
    found: dict[str, dict[str, str]] = {}
    for key, tensor in state_dict.items():
        module, _, name = str(key).rpartition(".")
        if recurrent := re.fullmatch(r"(\w+_[ih]h)_(l\d+(?:_reverse)?)", name):
            module, name = f"{module}.{recurrent[2]}".lstrip("."), recurrent[1]
        if not hasattr(tensor, "shape"):
            raise TypeError(
                f"A state_dict holds tensors, but {key!r} is a {type(tensor).__name__}."
            )
        if name != "num_batches_tracked":
            found.setdefault(module, {})[name] = key
    return found


def as_numpy(tensor: Any) -> np.ndarray:
    """A copy of one of PyTorch's tensors or of an array. Floats come as float32."""
    if hasattr(tensor, "detach"):
        tensor = tensor.detach().cpu()
        tensor = tensor.float() if tensor.is_floating_point() else tensor
    array = np.asarray(tensor)
    return array.astype(array.dtype if array.dtype.kind in "iub" else np.float32)


def keeps_its_order(state_dict: Mapping[str, Any]) -> bool:
    """Whether the keys are as PyTorch gave them. Files and `jax.tree.map` sort or shuffle them."""
    keys = [str(key) for key in state_dict]
    # A safetensors file sorts by dtype, and then by name.
    by_dtype = collections.defaultdict(list)
    for key, tensor in zip(keys, state_dict.values(), strict=True):
        by_dtype[str(tensor.dtype)].append(key)
    are_sorted = all(names == sorted(names) for names in by_dtype.values())
    modules = [module for module, _ in itertools.groupby(key.rpartition(".")[0] for key in keys)]
    bias_first = any(
        first.endswith("bias") and second == first.removesuffix("bias") + "weight"
        for first, second in itertools.pairwise(keys)
    )
    # PyTorch's own dicts may be in alphabetical order by chance.
    is_pytorchs = isinstance(state_dict, collections.OrderedDict) and bool(vars(state_dict))
    return len(set(modules)) == len(modules) and not bias_first and (is_pytorchs or not are_sorted)


def running_order(
    modules: Sequence[str], paths: Sequence[str], fits: Fits, *, in_order: bool
) -> list[str]:
    """`modules` in the order of the layers at `paths`. `in_order` says that their own order counts.

    A module's children run together, before its own tensors. Siblings go by the model's names if
    they share them, else by their own order, else by their numbers and by what fits next. A true
    tie is an error. If no order fits, the result fits for as long as it can.
    """
    families = _sibling_names(paths)

    def fitting(names: list[str], start: int) -> int:
        return sum(itertools.takewhile(bool, (fits(n, i) for i, n in enumerate(names, start))))

    def arrange(names: list[str], depth: int, start: int) -> list[str]:
        children, own = _by_child(names, depth)
        queues = _queues(list(children), families, in_order)
        done: list[str] = []
        while queues:
            at = start + len(done)
            options = {q[0]: arrange(children[q[0]], depth + 1, at) for q in queues}
            whole = [name for name, run in options.items() if fitting(run, at) == len(run)]
            if not whole:
                done += max(options.values(), key=lambda run: fitting(run, at))
                return done + [name for name in names if name not in done]
            aligned = [name for name in whole if _respects_blocks(paths, at, len(options[name]))]
            chosen = _break_tie(aligned or whole, options, paths[at : start + len(names)])
            done += options[chosen]
            queues = [rest for q in queues if (rest := q[1:] if q[0] == chosen else q)]
        return done + own

    return arrange(list(modules), 0, 0)


def _by_child(modules: list[str], depth: int) -> tuple[dict[str, list[str]], list[str]]:
    """The modules under each child of their common parent, and that parent if it is among them."""
    children, own = collections.defaultdict(list), []
    for module in modules:
        parts = module.split(".") if module else []
        if len(parts) > depth:
            children[parts[depth]].append(module)
        else:
            own.append(module)
    return children, own


def _sibling_names(paths: Sequence[str]) -> list[list[str]]:
    """The names of each container's children, in their order."""
    families: dict[tuple[str, ...], dict[str, None]] = collections.defaultdict(dict)
    for parts in (path.split("/") for path in paths):
        for depth, name in enumerate(parts):
            families[tuple(parts[:depth])][name] = None
    return [list(names) for names in families.values()]


def _queues(siblings: list[str], families: list[list[str]], in_order: bool) -> list[list[str]]:
    """The siblings as lists that each run in order. How the lists interleave is not known."""
    named = {
        tuple(name for name in family if name in siblings)
        for family in families
        if siblings and set(siblings) <= set(family)
    }
    if len(named) == 1:
        return [list(*named)]
    if in_order and not all(map(str.isdecimal, siblings)):
        return [siblings]
    series = collections.defaultdict(list)
    for name in siblings:
        numbered = _NUMBERED.fullmatch(name)
        stem, number = (numbered[1], int(numbered[2])) if numbered else (name + ".", 0)
        series[stem].append((number, name))
    return [[name for _, name in sorted(members)] for members in series.values()]


def _respects_blocks(paths: Sequence[str], start: int, count: int) -> bool:
    """Whether these layers are whole children of one container, as one module's should be."""

    def shared_depth(first: int, second: int) -> int:
        if first < 0 or second >= len(paths):
            return 0
        pairs = zip(paths[first].split("/"), paths[second].split("/"), strict=False)
        return sum(itertools.takewhile(bool, (a == b for a, b in pairs)))

    last = start + count - 1
    at_the_ends = max(shared_depth(start - 1, start), shared_depth(last, last + 1))
    return at_the_ends <= shared_depth(start, last)


def _break_tie(names: list[str], options: dict[str, list[str]], paths: Sequence[str]) -> str:
    """The sibling that comes next, of those that fit. `paths` are the layers left for them all."""
    if any("shortcut" in path.split("/") for path in paths):
        at_shortcut = "shortcut" in paths[0].split("/")
        names = [name for name in names if (name in _SHORTCUTS) == at_shortcut] or names
    if len(names) > 1:
        first, second = (options[name][0] for name in names[:2])
        raise ValueError(
            f"Both {first!r} and {second!r} fit the layer at {paths[0]!r}, and the state dict has "
            f"been sorted, as safetensors does, so its order says nothing. Name your layers as "
            f"the modules are named, or list the modules as they run in modules=[...]."
        )
    return names[0]
