"""Whole jobs, timed from start to finish with compilation included."""

from dataclasses import dataclass, field

import numpy as np

from benchmarks import networks


@dataclass(frozen=True)
class Search:
    """A sweep with Adam over the learning rate and dropout."""

    network: object
    data: str
    samples: int
    held_out: int
    epochs: int
    rates: int
    drops: int
    options: dict = field(default_factory=dict)

    @property
    def space(self) -> list[dict[str, float]]:
        lrs, drops = np.geomspace(1e-4, 3e-2, self.rates), np.linspace(0.1, 0.6, self.drops)
        return [{"lr": float(lr), "rate": float(rate)} for lr in lrs for rate in drops]

    @property
    def batch_size(self) -> int:
        return self.network(0).shape[0]

    def split(self, arrays) -> tuple[tuple[np.ndarray, np.ndarray], ...]:
        parts = ("train", self.samples), ("test", self.held_out)
        return tuple((arrays[f"{part}_x"][:n], arrays[f"{part}_y"][:n]) for part, n in parts)


SEARCHES = {
    "sweep-small": Search(networks.small, "fashion", 5120, 512, 1, 4, 2),
    "sweep-tiny": Search(networks.tiny, "digits", 1438, 359, 3, 16, 16),
    "sweep-100": Search(networks.tiny, "digits", 1438, 359, 2, 10, 10),
    "sweep-1000": Search(networks.tiny, "digits", 1438, 359, 2, 40, 25),
    "sweep-full": Search(networks.light, "fashion", 10240, 5000, 9, 6, 3),
    "sweep-halved": Search(networks.light, "fashion", 10240, 5000, 9, 6, 3, {"halving": 3}),
}
SEARCHES["sweep-small-vmap"] = SEARCHES["sweep-small"]


@dataclass(frozen=True)
class Recipe:
    """AdamW on one cycle of the learning rate, until the test accuracy first reaches `goal`."""

    epochs: int = 3
    batch_size: int = 128
    peak_rate: float = 5e-3
    weight_decay: float = 0.05
    #: A quarter of an epoch.
    steps_between_tests: int = 117
    goal: float = 0.92

    def steps(self, samples: int) -> int:
        return self.epochs * (samples // self.batch_size)

    def outcome(self, accuracies: list[float]) -> dict:
        if accuracies[-1] < self.goal:
            return {"skipped": f"reached only {max(accuracies):.1%}"}
        return {"accuracy": accuracies[-1], "steps": len(accuracies) * self.steps_between_tests}


FASHION = Recipe()
#: The first epoch of a `fit` on two batches, which is nearly all start-up.
STARTS = ("start-small", "start-mixup", "start-mobilenet", "start-residual")
#: The libraries that run each workload.
WORKLOADS = {
    "fashion": ["jaxcnn", "torch"],
    "speedrun": ["jaxcnn", "torch"],
    "sweep-small": ["jaxcnn", "torch"],
    "sweep-small-vmap": ["jaxcnn", "flax"],
    "sweep-tiny": ["jaxcnn", "torch"],
    **{name: ["jaxcnn"] for name in ("sweep-100", "sweep-1000", "sweep-full", "sweep-halved")},
    "loader": ["jaxcnn", "torch"],
    "stream-memory": ["jaxcnn"],
    **{name: ["jaxcnn"] for name in STARTS},
}
LOADER_SIZE, LOADER_BATCH, LOADER_WORKERS = 224, 64, 2
