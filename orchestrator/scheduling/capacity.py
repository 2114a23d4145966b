"""How many trials run at once, and how many images each may hold in memory."""

import math
from dataclasses import dataclass

from orchestrator.scheduling.machine import Machine
from orchestrator.scheduling.networks import Network
from orchestrator.study.arms import Arm
from orchestrator.study.document import Document
from orchestrator.study.schema import Study

GB = 1e9
USABLE_SHARE = 0.7
DRIVER_BYTES = 1.5 * GB
WORKER_BYTES = 0.8 * GB
RESIDENT_SHARE = 0.3
# Gradients, two moments, the average, the best epoch, and a checkpoint of them all.
COPIES_OF_TRAINED_WEIGHTS = 10
# Activations that autograd keeps, times this, is the measured peak with an allocator that keeps its pages.
PEAK_FACTOR = 1.6
COMFORTABLE_BATCH = 32
# Two threads train about 1.7 times as fast as one.
THREAD_SCALING = 0.77


@dataclass(frozen=True)
class Capacity:
    slots: int
    cpus: int
    gpus: float
    memory: float
    """Bytes for one worker's network and activations: on its card, if it has one."""
    resident_bytes: float = 0

    def micro_batch(self, networks: list[Network]) -> int:
        """The most images that fit at once. A card holds activations in half precision."""
        scale = 0.5 if self.gpus else 1
        fits = [(self.memory - _fixed_bytes(net)) / (_image_bytes(net) * scale) for net in networks]
        return max(2, int(min(fits)))

    def __str__(self) -> str:
        each = f"{self.gpus:g} GPU" if self.gpus else f"{self.cpus} CPU core{'s' * (self.cpus > 1)}"
        return f"1 worker with {each}" if self.slots == 1 else f"{self.slots} workers with {each} each"


def fit(study: Study, written: Document, arms: list[tuple[Arm, list[Network]]], machine: Machine) -> Capacity:
    asked = study.resources
    for name, has in (("cpus", machine.cpus), ("gpus", len(machine.cards))):
        if (getattr(asked, name) or 0) > has:
            problem = f"each worker is to have {getattr(asked, name):g} {name}, but this machine has {has}"
            raise written.error(("resources", name), f"{problem}. Ask for fewer, or remove the setting.")
    if asked.workers > 1 or (asked.gpus or 0) > 1:
        place = ("resources", "workers" if asked.workers > 1 else "gpus")
        raise written.error(place, "a trial runs on one worker with at most one GPU. Remove this setting.")
    stages = (sum(arm.trials for arm, _ in arms), study.repeats * len(arms))
    gpus = asked.gpus if asked.gpus is not None else float(bool(machine.cards))
    if gpus:
        places = len(machine.cards) * math.floor(1 / gpus + 1e-9)
        cpus = asked.cpus or max(1, min(4, machine.cpus // places))
        card = min(size for _, size in machine.cards) * gpus * 0.9 - WORKER_BYTES
        slots = min(places, machine.cpus // cpus, max(stages))
        return Capacity(slots, cpus, gpus, card * (1 - RESIDENT_SHARE), card * RESIDENT_SHARE)
    usable = machine.memory * USABLE_SHARE - DRIVER_BYTES
    need = max(_comfortable_bytes(arm, net) for arm, networks in arms for net in networks)
    most = max(1, min(machine.cpus // (asked.cpus or 1), int(usable // need), max(stages)))
    slots = most if asked.cpus else min(range(1, most + 1), key=lambda n: _duration(stages, n, machine.cpus))
    return Capacity(slots, asked.cpus or machine.cpus // slots, 0, usable / slots - WORKER_BYTES)


def _duration(stages: tuple[int, int], slots: int, cpus: int) -> float:
    """Many narrow workers beat a few wide ones, unless the last round would leave most of them idle."""
    return sum(math.ceil(trials / slots) for trials in stages) / (cpus // slots) ** THREAD_SCALING


def _comfortable_bytes(arm: Arm, net: Network) -> float:
    piece = max(COMFORTABLE_BATCH if piece == "auto" else piece for piece in arm.extremes("micro_batch"))
    return WORKER_BYTES + _fixed_bytes(net) + _image_bytes(net) * min(max(arm.extremes("batch_size")), piece)


def _fixed_bytes(net: Network) -> float:
    return 4 * (2 * net.facts.parameters + COPIES_OF_TRAINED_WEIGHTS * net.facts.trained_parameters)


def _image_bytes(net: Network) -> float:
    return PEAK_FACTOR * net.facts.activation_bytes
