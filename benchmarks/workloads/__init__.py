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
#: The libraries that run each workload.
WORKLOADS = {
    "fashion": ["jaxcnn", "torch"],
    "sweep-small": ["jaxcnn", "flax", "torch"],
    "sweep-tiny": ["jaxcnn", "torch"],
    **{name: ["jaxcnn"] for name in ("sweep-100", "sweep-1000", "sweep-full", "sweep-halved")},
    "loader": ["jaxcnn", "torch"],
    "stream-memory": ["jaxcnn"],
    "augment": ["jaxcnn"],
    "loops": ["jaxcnn"],
}
LOADER_SIZE, LOADER_BATCH, LOADER_WORKERS = 224, 64, 2
