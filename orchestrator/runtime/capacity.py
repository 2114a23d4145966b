"""How many trials run at once, and how many images each may hold in memory."""

import math
from dataclasses import dataclass, replace

from orchestrator.runtime.machine import Machine
from orchestrator.runtime.resources import TrialResources, workers_on_cards
from orchestrator.study.arms import Arm
from orchestrator.study.document import Document
from orchestrator.study.schema import Study
from orchestrator.training.model_spec import Arms, ModelSpec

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
CORES_PER_CARD = 4
# Two threads train about 1.7 times as fast as one.
THREAD_SCALING = 0.77


@dataclass(frozen=True)
class Capacity:
    slots: int
    shape: TrialResources
    memory: float
    """Bytes for one rank's network and activations: on its card, if it has one."""
    resident_bytes: float = 0

    def micro_batch(self, networks: list[ModelSpec]) -> int:
        """The most images that fit at once. A card holds activations in half precision, if that is allowed."""
        scale = 0.5 if self.shape.gpus and all(net.recipe.precision == "mixed" for net in networks) else 1
        fits = [(self.memory - _fixed_bytes(net)) / (_image_bytes(net) * scale) for net in networks]
        return max(2, int(min(fits)))

    def __str__(self) -> str:
        shape, count = self.shape, self.slots * self.shape.workers
        each = f"{shape.gpus:g} GPU" if shape.gpus else f"{shape.cpus} CPU core"
        each += "s" * ((shape.gpus or shape.cpus) > 1)
        text = f"1 worker with {each}" if count == 1 else f"{count} workers with {each} each"
        return text + (f", {shape.workers} to a trial" if shape.workers > 1 else "")


def fit(study: Study, written: Document, arms: Arms, machines: list[Machine], on_cluster: bool) -> Capacity:
    asked = study.resources
    gpus = asked.gpus if asked.gpus is not None else float(any(machine.cards for machine in machines))
    least = TrialResources(asked.cpus or 1, gpus, asked.workers)
    _refuse_what_cannot_run(least, written, machines, on_cluster)
    usable = [machine for machine in machines if least.workers_on(*machine.size)]
    stages = (sum(arm.trials for arm, _ in arms), study.repeats * len(arms))
    if gpus:
        return _on_cards(least, asked.cpus, usable, max(stages))
    need = max(_comfortable_bytes(arm, net) for arm, networks in arms for net in networks)
    widths = [asked.cpus] if asked.cpus else range(min(machine.cpus for machine in usable), 0, -1)
    shapes = [TrialResources(cpus, 0, asked.workers) for cpus in widths]
    # Ray fills a cluster's nodes by their cores alone. On one machine, some cores can be left free instead.
    options = [_on_cores(shape, usable, max(stages), None if on_cluster else need) for shape in shapes]
    options = [option for option in options if option.slots]
    roomy = [option for option in options if option.memory + WORKER_BYTES >= need] or options[:1]
    return min(roomy, key=lambda option: _duration(stages, option))


def _refuse_what_cannot_run(
    shape: TrialResources, written: Document, machines: list[Machine], on_cluster: bool
) -> None:
    where = "no node of the cluster has more than" if on_cluster else "this machine has"
    sizes = [machine.size for machine in machines]
    for name, has in zip(("cpus", "gpus"), map(max, zip(*sizes, strict=True)), strict=True):
        if getattr(shape, name) > has:
            problem = f"each worker is to have {getattr(shape, name):g} {name}, but {where} {has}"
            raise written.error(("resources", name), f"{problem}. Ask for fewer, or remove the setting.")
    if shape.workers > 1 and 0 < shape.gpus < 1:
        problem = "the workers of one trial cannot share a card. Use whole GPUs, or remove this setting."
        raise written.error(("resources", "workers"), problem)
    if not shape.slots(sizes):
        room = sum(shape.workers_on(*size) for size in sizes)
        problem = (
            f"a trial is to have {shape.workers} such workers, but there is room for {room}. Ask for less."
        )
        raise written.error(("resources", "workers" if shape.workers > 1 else "cpus"), problem)


def _on_cards(shape: TrialResources, cpus: int | None, machines: list[Machine], trials: int) -> Capacity:
    spare = min(machine.cpus // workers_on_cards(len(machine.cards), shape.gpus) for machine in machines)
    shape = replace(shape, cpus=cpus or max(1, min(CORES_PER_CARD * shape.ranks_per_worker, spare)))
    smallest = min(size for machine in machines for _, size in machine.cards)
    card = smallest * min(shape.gpus, 1) * 0.9 - WORKER_BYTES
    slots = min(shape.slots(machine.size for machine in machines), max(trials, 1))
    return Capacity(slots, shape, card * (1 - RESIDENT_SHARE), card * RESIDENT_SHARE)


def _on_cores(shape: TrialResources, machines: list[Machine], trials: int, need: float | None) -> Capacity:
    """With `need`, a machine runs no more workers than can have that many bytes each."""
    workers, memory = 0, math.inf
    for machine in machines:
        usable = machine.memory * USABLE_SHARE - DRIVER_BYTES
        count = min(shape.workers_on(*machine.size), max(trials, 1) * shape.workers)
        if need:
            count = min(count, max(shape.workers, int(usable // need)))
        workers, memory = workers + count, min(memory, usable / count)
    return Capacity(min(workers // shape.workers, max(trials, 1)), shape, memory - WORKER_BYTES)


def _duration(stages: tuple[int, int], capacity: Capacity) -> float:
    """Many narrow workers beat a few wide ones, unless the last round would leave most of them idle."""
    return sum(math.ceil(trials / capacity.slots) for trials in stages) / capacity.shape.cpus**THREAD_SCALING


def _comfortable_bytes(arm: Arm, net: ModelSpec) -> float:
    piece = max(COMFORTABLE_BATCH if piece == "auto" else piece for piece in arm.extremes("micro_batch"))
    return WORKER_BYTES + _fixed_bytes(net) + _image_bytes(net) * min(max(arm.extremes("batch_size")), piece)


def _fixed_bytes(net: ModelSpec) -> float:
    return 4 * (2 * net.info.parameters + COPIES_OF_TRAINED_WEIGHTS * net.info.trained_parameters)


def _image_bytes(net: ModelSpec) -> float:
    return PEAK_FACTOR * net.info.activation_bytes
