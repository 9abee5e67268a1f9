"""A run in a file: written in format version 2, and read from version 2 or 1."""

import ast
import dataclasses
import json
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jax
import numpy as np

from jaxcnn.core.mode import is_key
from jaxcnn.core.paths import flatten_paths
from jaxcnn.core.printing import format_value
from jaxcnn.io import files
from jaxcnn.training.digests import stable_text, without_addresses
from jaxcnn.training.identity import A_FUNCTION, Identity
from jaxcnn.training.run import History, Run, Snapshot, StepLog
from jaxcnn.training.step import TrainState

_LOG = "log/"
_VERSION_1_WRAPPERS = ("frozen", "remat", "shared")
_LONGEST_VERSION_1_SETTING = 2000


@dataclass(frozen=True)
class Header:
    """All that a checkpoint's file holds, besides arrays."""

    version: int
    identity: Identity
    history: History
    best_epoch: int | None
    diverged_at: int | None
    stopped_by_callback: bool
    #: A trial's settings, as JSON holds them. `None` for a `fit`.
    config: dict[str, Any] | None
    patience: int | None
    #: What early stopping watches unless told, where an older release chose another score.
    default_monitor: str | None
    #: Whether more is better, for the scores that know.
    directions: dict[str, bool]

    @property
    def epochs(self) -> int:
        return len(self.history.get("loss", ()))


def config_as_json(config: dict[str, Any]) -> dict[str, Any]:
    """Settings for people to read. A version 1 sweep is also matched by them."""
    text = json.dumps(config, default=format_value, skipkeys=True)
    return json.loads(without_addresses(text))


def write(path: Path, header: Header, run: Run) -> None:
    assert run.latest is not None
    arrays = _arrays(run.latest)
    if run.best:
        arrays |= {f"best/{name}": array for name, array in _arrays(run.best).items()}
    arrays |= {_LOG + name: np.array(values) for name, values in run.steps.items()}
    details = {f.name: getattr(header, f.name) for f in dataclasses.fields(header)}
    del details["version"]
    files.write(path, "checkpoint", arrays, **details | {"history": list(header.history.items())})


def read(path: Path) -> tuple[Header, dict[str, np.ndarray]]:
    arrays, details = files.read(path)
    try:
        return _header(_from_version_1(details) if details["version"] == 1 else details), arrays
    except (KeyError, TypeError, ValueError, AttributeError, OverflowError, SyntaxError) as error:
        raise ValueError(f"{path} is damaged, or is not a checkpoint.") from error


def step_log(arrays: dict[str, np.ndarray]) -> StepLog:
    """`run.steps`, with its columns in their order."""
    log = {n.removeprefix(_LOG): arrays[n].tolist() for n in sorted(arrays) if n.startswith(_LOG)}
    return {name: log[name] for name in ("step", "loss") if name in log} | log


def snapshots(
    path: Path, header: Header, arrays: dict[str, np.ndarray], like: TrainState
) -> tuple[Snapshot, Snapshot | None]:
    """The latest epoch and the best, which must have the arrays of `like`, and no others."""
    unused = {name for name in arrays if not name.startswith(_LOG)}

    def take(name: str, expected: Any) -> Any:
        unused.discard(name)
        found: Any = arrays.get(name)
        if found is None and header.version == 1 and "loss_scale/" in name:
            return expected
        if found is not None and is_key(expected):
            found = jax.random.wrap_key_data(found, impl=jax.random.key_impl(expected))
        if found is not None and header.version == 1 and found.dtype.kind in "iub":
            # Version 1 left state that started as an integer in that type.
            found = np.broadcast_to(found.astype(expected.dtype), found.shape or expected.shape)
        if found is None or (found.shape, found.dtype) != (expected.shape, expected.dtype):
            got = "nothing" if found is None else f"{found.dtype} {found.shape}"
            raise ValueError(
                f"Cannot resume from {path}, which has another model or optimizer: {name} must be "
                f"{expected.dtype} {expected.shape}, but it holds {got}."
            )
        return found

    def tree(prefix: str, expected: Any) -> Any:
        leaves = [take(prefix + name, leaf) for name, leaf in flatten_paths(expected).items()]
        return jax.tree.unflatten(jax.tree.structure(expected), leaves)

    def snapshot(epoch: int, prefix: str) -> Snapshot:
        training = tree(prefix, like)
        result = training.params, training.state
        if like.has_other_result and header.version > 1:
            last = tree(f"{prefix}last/", {"params": like.params, "state": like.state})
            training = training._replace(**last)
        return Snapshot(epoch, *result, training)

    latest = snapshot(header.epochs, "")
    best = None if header.best_epoch is None else snapshot(header.best_epoch, "best/")
    if unused:
        raise ValueError(
            f"Cannot resume from {path}, which has another model or optimizer: this run has no "
            f"{min(unused)}."
        )
    return latest, best


def _arrays(snapshot: Snapshot) -> dict[str, Any]:
    """`params/` and `state/` are the weights to use, since `jc.load` reads those."""
    training = snapshot.training
    arrays = flatten_paths(training._replace(params=snapshot.params, state=snapshot.state))
    if training.has_other_result:
        arrays |= flatten_paths({"last": {"params": training.params, "state": training.state}})
    return arrays


def _header(details: dict[str, Any]) -> Header:
    details = {"directions": {}} | details
    fields = {field.name: details[field.name] for field in dataclasses.fields(Header)}
    history = {str(name): [float(value) for value in values] for name, values in fields["history"]}
    fields.update(history=history, identity=dict(fields["identity"]))
    header = Header(**fields)
    counts = header.best_epoch, header.diverged_at, header.patience
    is_sound = (
        all(count is None or (isinstance(count, int) and count > 0) for count in counts)
        and all(len(values) == header.epochs for values in history.values())
        and (header.epochs or header.diverged_at)
        and (header.best_epoch or 0) <= header.epochs
        and isinstance(header.config, dict | None)
    )
    if not is_sound:
        raise ValueError(counts)
    return header


def _from_version_1(details: dict[str, Any]) -> dict[str, Any]:
    """Version 1's details in today's terms. Whether patience ran out is worked out again."""
    facts = dict(details["fingerprint"])
    if not all(isinstance(text, str) for text in facts.values()):
        raise TypeError(facts)
    is_swept = facts.pop("search space") != "none"
    layers = ast.literal_eval(facts["layers"])
    identity = {name: text for name, text in facts.items() if not name.startswith("setting ")}
    identity["layers"] = str([path for path, _ in layers])
    identity["steps_per_epoch"] = "None"
    identity |= {
        f"layer {path!r}": kind for path, kind in layers if kind not in _VERSION_1_WRAPPERS
    }
    for name in (name for name in facts if name.startswith("setting ")):
        if (text := _version_1_setting(facts[name])) is not None:
            identity[name] = text
    # Its sweeps stopped trials early by the score that ranked them.
    ranks_by_accuracy = is_swept and facts["early stopping"] == "val_accuracy"
    return details | {
        "identity": identity,
        "stopped_by_callback": False,
        "config": config_as_json(details["config"]) if is_swept else None,
        "patience": None,
        "default_monitor": "val_accuracy" if ranks_by_accuracy else None,
    }


def _version_1_setting(text: str) -> str | None:
    """A layer's setting as it is written now, or `None` if that cannot be told."""
    if len(text) > _LONGEST_VERSION_1_SETTING:
        return None
    try:
        return stable_text(ast.literal_eval(text))
    except (ValueError, SyntaxError):
        if re.fullmatch(r"jax(\.\w+)+", text):
            return text
        is_function = re.fullmatch(r"\w+|<lambda>", text) and text not in ("inf", "nan")
        return A_FUNCTION if is_function else None
