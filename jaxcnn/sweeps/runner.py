"""Running a cohort's trials in groups."""

from collections.abc import Collection, Iterator

from jaxcnn.core.settings import require_int
from jaxcnn.sweeps.groups import Cohort, most_at_once
from jaxcnn.training.batches import Feed
from jaxcnn.training.checkpoint import Fingerprint, fingerprint
from jaxcnn.training.devices import Devices
from jaxcnn.training.loop import Loop, prepare, score_names
from jaxcnn.training.programs import Programs
from jaxcnn.training.run import Run


class Runner:
    """Making one checks every trial of the cohort, before anything trains."""

    def __init__(
        self,
        cohort: Cohort,
        train: Feed,
        validation: Feed | None,
        devices: Devices,
        group_size: int | None,
    ) -> None:
        self.cohort, self.devices = cohort, devices
        with cohort.explaining(train.example):
            # Settings can be checked only while they are concrete.
            for trial in reversed(cohort.trials):
                recipe, batch_size = cohort.builder(trial.config)
            self.train = train.rebatched(batch_size)
            self.validation = validation and validation.rebatched(batch_size)
            self.example, self.shapes = prepare(recipe, self.train, self.validation, None)
        self.names = score_names(recipe, validation)
        if group_size is None:
            group_size = most_at_once(
                recipe, self.example, self.shapes, devices, len(cohort.trials)
            )
        self.most = require_int("group_size", group_size) * devices.count
        self._loops: dict[int, Loop] = {}

    def fingerprint(self, trial: Run) -> Fingerprint:
        return fingerprint(self.cohort.builder(trial.config)[0], self.train, self.validation, trial)

    def start(self) -> None:
        """Initialise the trials that no checkpoint restored."""
        with self.cohort.explaining(self.train.example):
            loop = self._loop(len(self.cohort.trials))
            for group in _groups([t for t in self.cohort.trials if t.latest is None], loop):
                loop.start(group)

    def epoch(self, epoch: int, dropped: Collection[Run]) -> Iterator[list[Run]]:
        """Train the trials that are at `epoch`, and yield each group as it finishes."""
        trials = [trial for trial in self.cohort.trials if trial not in dropped]
        due = [trial for trial in trials if trial.status == "running" and trial.epochs == epoch]
        # The width ignores how many are due, so that a resumed sweep runs the same programs.
        loop = self._loop(max(1, len(trials)))
        for group in _groups(due, loop):
            with self.cohort.explaining(self.train.example):
                loop.epoch(group, lambda steps, samples, loss: None)
            yield group
        loop.release()

    def _loop(self, trials: int) -> Loop:
        """The loop whose width divides `trials` into the fewest groups, as evenly as it can."""
        groups, devices = -(-trials // self.most), self.devices.count
        width = -(-trials // (groups * devices)) * devices
        if width not in self._loops:
            programs = Programs(self.cohort.trainer, self.example, self.devices, width)
            self._loops[width] = Loop(
                programs, self.train, self.validation, self.names, self.cohort.traced
            )
        return self._loops[width]


def _groups(trials: list[Run], loop: Loop) -> list[list[Run]]:
    width = loop.programs.width or 1
    return [trials[start : start + width] for start in range(0, len(trials), width)]
