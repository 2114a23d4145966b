"""What one trial takes of a machine or a cluster."""

import math
from collections.abc import Iterable
from dataclasses import dataclass


@dataclass(frozen=True)
class TrialResources:
    cpus: int
    gpus: float
    """Like `cpus`, for each worker."""
    workers: int = 1

    @property
    def ranks_per_worker(self) -> int:
        """Each card of a worker is a rank of its own."""
        return max(1, int(self.gpus))

    @property
    def ranks(self) -> int:
        return self.workers * self.ranks_per_worker

    @property
    def bundles(self) -> list[dict[str, float]]:
        return [{"CPU": self.cpus} | ({"GPU": self.gpus} if self.gpus else {})] * self.workers

    def slots(self, nodes: Iterable[tuple[int, int]]) -> int:
        """How many trials fit at once on nodes with these numbers of cores and cards."""
        return sum(self.workers_on(*node) for node in nodes) // self.workers

    def workers_on(self, cpus: int, cards: int) -> int:
        by_cores = cpus // self.cpus
        return min(by_cores, workers_on_cards(cards, self.gpus)) if self.gpus else by_cores


def workers_on_cards(cards: int, gpus: float) -> int:
    return cards // int(gpus) if gpus >= 1 else cards * math.floor(1 / gpus + 1e-9)
