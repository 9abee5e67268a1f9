"""An epoch's compiled calls, made so that the devices do not wait for the host.

A call is sent before the scores of the one before it are read, and runs while the caller reads
more data.
"""

import time
from collections.abc import Callable
from concurrent import futures
from typing import Any, NamedTuple, cast

import jax
import numpy as np

from jaxcnn.training.arrays import count_bytes
from jaxcnn.training.background import Background
from jaxcnn.training.programs import Programs, TrialArguments, Upload
from jaxcnn.training.step import TrainState
from jaxcnn.training.tally import Tally

#: Told `(steps, samples, mean loss)` after each compiled call.
OnSteps = Callable[[int, int, float], None]

# Long enough to hide a call's cost, and short enough for the progress bar and for Ctrl-C.
_SECONDS_PER_CALL = 1.0
_STEPS_ACROSS_PROCESSES = 32
#: Blocks stay on the devices, for a replay, until they hold this much.
REPLAY_BYTES = 2**26


class Pace:
    """The number of steps in a call, which changes no result."""

    def __init__(self, several_processes: bool) -> None:
        self._is_fixed = several_processes  # Their clocks would disagree.
        self.steps = _STEPS_ACROSS_PROCESSES if several_processes else 1

    def note(self, steps: int, seconds: float) -> None:
        if not self._is_fixed:
            self.steps = max(2, round(steps * _SECONDS_PER_CALL / seconds))


class _Call(NamedTuple):
    upload: Upload
    first: int
    stop: int


class _Replay:
    """The way back to the state before a call, which overwrites it: an earlier state, and calls."""

    def __init__(self, start: Callable[[], TrainState]) -> None:
        self.start, self.data_bytes = start, 0
        self.calls: list[_Call] = []


class _Sent(NamedTuple):
    call: _Call
    replay: _Replay | None
    results: futures.Future
    time: float


class Calls:
    """Trains on uploads, and counts their steps in `tally`.

    `start` gives the state before the first step, each time in buffers that may be overwritten.
    """

    def __init__(
        self,
        programs: Programs,
        arguments: TrialArguments,
        start: Callable[[], TrainState],
        tally: Tally,
        pace: Pace,
        on_steps: OnSteps,
        background: Background,
    ) -> None:
        self._programs, self._arguments, self._tally = programs, arguments, tally
        self._pace, self._on_steps, self._background = pace, on_steps, background
        self._first_carry = start()
        self._replay: _Replay | None = _Replay(start)
        self._last: _Sent | None = None
        self._counted_at = 0.0

    @property
    def carry(self) -> TrainState:
        """The state after the last call. The next call deletes it."""
        return self._last.results.result()[0] if self._last else self._first_carry

    def are_running(self) -> bool:
        if self._last is None:
            return False
        return not (self._last.results.done() and cast(Any, self.carry.step).is_ready())

    def wait(self) -> None:
        """Return once the devices have finished every call."""
        jax.block_until_ready(self.carry)

    def train_on(self, upload: Upload) -> None:
        """Send the steps of `upload`. The last call is still running when this returns."""
        first, most = 0, self._programs.most_steps(upload)
        while first < upload.steps and self._tally.sound:
            stop = min(upload.steps, first + min(most, self._pace.steps))
            self._send(_Call(upload, first, stop))
            first = stop

    def finish(self) -> TrainState:
        if self._last and self._tally.sound:
            self._count(self._last)
        return self.carry

    def _send(self, call: _Call) -> None:
        previous, carry = self._last, self.carry
        replay, run = self._keep_for_replay(call, carry), self._bind(carry, call)
        sent_at = time.perf_counter()
        self._last = _Sent(call, replay, self._background.start(run), sent_at)
        if previous:
            self._count(previous)

    def _bind(self, carry: TrainState, call: _Call) -> Callable[[], Any]:
        return self._programs.advance.bind(
            carry, *call.upload.arguments(self._arguments, call.first, call.stop)
        )

    def _count(self, sent: _Sent) -> None:
        (upload, first, stop), (_, *report) = sent.call, sent.results.result()
        steps, (table, ended_finite) = stop - first, self._read(report)
        began, self._counted_at = max(sent.time, self._counted_at), time.perf_counter()
        self._pace.note(steps, self._counted_at - began)
        table = jax.tree.map(lambda column: column[:, :steps], table)
        finite = np.ones((len(ended_finite), steps), bool)
        if steps > 1 and self._tally.has_unexplained(table, ended_finite):
            finite = self._finite_after_each_step(sent)
        finite[:, -1] &= ended_finite
        self._tally.add(table, finite, upload.batch_size)
        self._on_steps(steps, steps * upload.batch_size, self._tally.recent_loss)

    def _read(self, results: Any) -> Any:
        """`results` on the host, with a first axis of trials."""
        results = jax.device_get(results)
        return results if self._programs.width else jax.tree.map(lambda a: a[None], results)

    def _keep_for_replay(self, call: _Call, carry: TrainState) -> _Replay | None:
        if self._replay and self._replay.data_bytes > REPLAY_BYTES:
            self._replay = None
        if self._replay is None and call.stop - call.first > 1:
            copy = self._programs.devices.copy(carry)
            self._replay = _Replay(lambda: copy)
        if self._replay:
            self._replay.calls.append(call)
            if call.first == 0 and not self._programs.group.train.resident:
                self._replay.data_bytes += count_bytes((call.upload.pool, call.upload.order))
        return self._replay

    def _finite_after_each_step(self, sent: _Sent) -> np.ndarray:
        """Take a call's steps again one by one. A test after every step would slow all training."""
        self.wait()
        replay, (upload, first, stop) = sent.replay, sent.call
        assert replay is not None
        carry, finite = replay.start(), []
        while (earlier := replay.calls.pop(0)) is not sent.call:
            carry, _, _ = self._bind(carry, earlier)()
        for step in range(first, stop):
            carry, _, is_finite = self._bind(carry, _Call(upload, step, step + 1))()
            finite.append(self._read(is_finite))
        replay.start = lambda: carry
        return np.stack(finite, 1)
