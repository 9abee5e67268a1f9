"""Trials whose state stays on the devices from one epoch to the next."""

import functools
from dataclasses import dataclass
from typing import Any, cast

from jaxcnn.core.layer import Params, State
from jaxcnn.training.programs import Programs, TrialArguments
from jaxcnn.training.run import Snapshot
from jaxcnn.training.step import TrainState
from jaxcnn.training.trial import Trial


@dataclass(eq=False)
class Stack:
    """Trials that run at once, as they stand after an epoch."""

    programs: Programs
    trials: list[Trial]
    epoch: int
    arguments: TrialArguments
    carry: TrainState
    #: The weights to use, if they are not those of `carry`.
    result: tuple[Params, State] | None

    def snapshot(self, index: int) -> Snapshot:
        """A trial's part. If nothing needs it now, it is fetched when it is first read."""
        options = self.trials[index].options
        is_needed = options.patience or options.callback or options.checkpoint is not None
        if is_needed or self.programs.width is None or self.programs.devices.several_processes:
            return self.snapshots[index]
        return cast(Snapshot, _OnDevices(self, index))

    @functools.cached_property
    def snapshots(self) -> list[Snapshot]:
        parts = self.programs.unstack((self.result, self.carry), len(self.trials))
        snapshots = []
        for result, training in parts:
            params, state = result or (training.params, training.state)
            snapshots.append(Snapshot(self.epoch, params, state, training))
        return snapshots


class _OnDevices:
    """Stands for a `Snapshot`, and keeps its whole stack on the devices."""

    def __init__(self, stack: Stack, index: int) -> None:
        self.stack, self.index, self.epoch = stack, index, stack.epoch

    def __getattr__(self, name: str) -> Any:
        return getattr(self.stack.snapshots[self.index], name)


def fetched(snapshot: Snapshot | None) -> Snapshot | None:
    """`snapshot`, in a form that holds on to no other trial's state."""
    held: object = snapshot
    return held.stack.snapshots[held.index] if isinstance(held, _OnDevices) else snapshot
