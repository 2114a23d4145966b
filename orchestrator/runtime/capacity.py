"""How many trials run at once, and how many images each may hold in memory."""

import math
from dataclasses import dataclass, replace

from orchestrator.runtime.machine import Machine, TrialResources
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
CORES_PER_GPU = 4
MOST_TRIALS_PER_GPU = 1
# Two threads that sleep while they wait train about 1.4 times as fast as one.
THREAD_SCALING = 0.5


@dataclass(frozen=True)
class Capacity:
    slots: int
    """How many trials run at once."""
    resources: TrialResources
    memory: float
    """Bytes for one rank's network and activations: on its GPU, if it has one."""
    resident_bytes: float = 0
    """Bytes of a GPU in which a rank may keep its images."""
    lone_threads: int | None = None
    """For a trial that runs when all others have ended, if it may take their cores."""

    @property
    def processes(self) -> int:
        """How many worker processes run at once. The ranks of a data-parallel trial have one more to step them."""
        return self.slots * (self.resources.ranks + (self.resources.ranks > 1))

    def micro_batch(self, networks: list[ModelSpec]) -> int:
        """The most images that fit at once. On a GPU it is a generous guess, which a trial halves if it must."""
        scale = 1.0
        if self.resources.gpus:
            scale = (0.5 if all(net.recipe.precision == "mixed" for net in networks) else 1) / PEAK_FACTOR
        fits = [(self.memory - _fixed_bytes(net)) / (_image_bytes(net) * scale) for net in networks]
        return max(2, int(min(fits)))

    def __str__(self) -> str:
        resources, count = self.resources, self.slots * self.resources.workers
        each = f"{resources.gpus:g} GPU" if resources.gpus else f"{resources.cpus} CPU core"
        each += "s" * ((resources.gpus or resources.cpus) > 1)
        text = f"1 worker with {each}" if count == 1 else f"{count} workers with {each} each"
        return text + (f", {resources.workers} to a trial" if resources.workers > 1 else "")


def fit(study: Study, written: Document, arms: Arms, machines: list[Machine], on_cluster: bool) -> Capacity:
    """The division of the machines that should end the study soonest, within what its `resources` ask for."""
    asked = study.resources
    gpus = asked.gpus if asked.gpus is not None else float(any(machine.gpus for machine in machines))
    least = TrialResources(asked.cpus or 1, gpus, asked.workers)
    _refuse_what_cannot_run(least, written, machines, on_cluster)
    usable = [machine for machine in machines if least.workers_on(*machine.size)]
    stages = (sum(arm.trials for arm, _ in arms), study.repeats * len(arms))
    if gpus:
        if asked.gpus is None and asked.workers == 1:
            count = default_trials_per_gpu(arms, usable, max(stages), least.cpus)
            least = replace(least, gpus=100 // count / 100)
        return _on_gpus(least, asked.cpus, usable, max(stages))
    need = max(_comfortable_bytes(arm, net) for arm, networks in arms for net in networks)
    widths = [asked.cpus] if asked.cpus else range(min(machine.cpus for machine in usable), 0, -1)
    if not asked.cpus and not on_cluster and all(spec.recipe.freeze for _, specs in arms for spec in specs):
        # Heads train in moments. The time goes on features, and workers share those only view by view.
        jobs = sum(1 + specs[0].recipe.stored_views for _, specs in arms)
        widths = [cpus for cpus in widths if cpus >= usable[0].cpus // jobs // asked.workers]
    candidates = [TrialResources(cpus, 0, asked.workers) for cpus in widths]
    # Ray fills a cluster's nodes by their cores alone. On one machine, some cores can be left free instead.
    options = [
        _on_cores(resources, usable, max(stages), None if on_cluster else need) for resources in candidates
    ]
    options = [option for option in options if option.slots]
    roomy = [option for option in options if option.memory + WORKER_BYTES >= need] or options[:1]
    best = min(roomy, key=lambda option: _duration(stages, option))
    may_widen = not (asked.cpus or on_cluster or asked.workers > 1)
    return replace(best, lone_threads=best.slots * best.resources.cpus) if may_widen else best


def default_trials_per_gpu(arms: Arms, machines: list[Machine], trials: int, cpus: int) -> int:
    """How many trials share a GPU when the study does not say: no more than its memory and cores carry, or need it."""
    sizes = [size for machine in machines for _, size in machine.gpus]
    need = max(_comfortable_bytes(arm, net) for arm, networks in arms for net in networks)
    by_memory = int(min(sizes) * (1 - RESIDENT_SHARE) // need)
    by_cores = min(machine.cpus // cpus // len(machine.gpus) for machine in machines)
    return max(1, min(MOST_TRIALS_PER_GPU, by_memory, by_cores, math.ceil(trials / len(sizes))))


def _refuse_what_cannot_run(
    resources: TrialResources, written: Document, machines: list[Machine], on_cluster: bool
) -> None:
    where = "no node of the cluster has more than" if on_cluster else "this machine has"
    sizes = [machine.size for machine in machines]
    for name, has in zip(("cpus", "gpus"), map(max, zip(*sizes, strict=True)), strict=True):
        if getattr(resources, name) > has:
            problem = f"each worker is to have {getattr(resources, name):g} {name}, but {where} {has}"
            raise written.error(("resources", name), f"{problem}. Ask for fewer, or remove the setting.")
    if resources.workers > 1 and 0 < resources.gpus < 1:
        problem = "the workers of one trial cannot share a GPU. Use whole GPUs, or remove this setting."
        raise written.error(("resources", "workers"), problem)
    if not resources.slots(sizes):
        room = sum(resources.workers_on(*size) for size in sizes)
        problem = f"a trial is to have {resources.workers} such workers, but there is room for {room}. Ask for less."
        raise written.error(("resources", "workers" if resources.workers > 1 else "cpus"), problem)


def _on_gpus(resources: TrialResources, cpus: int | None, machines: list[Machine], trials: int) -> Capacity:
    spare = min(machine.cpus // resources.workers_on_gpus(len(machine.gpus)) for machine in machines)
    resources = replace(
        resources, cpus=cpus or max(1, min(CORES_PER_GPU * resources.ranks_per_worker, spare))
    )
    smallest = min(size for machine in machines for _, size in machine.gpus)
    memory = smallest * min(resources.gpus, 1) * 0.9 - WORKER_BYTES
    slots = min(resources.slots(machine.size for machine in machines), max(trials, 1))
    return Capacity(slots, resources, memory * (1 - RESIDENT_SHARE), memory * RESIDENT_SHARE)


def _on_cores(
    resources: TrialResources, machines: list[Machine], trials: int, need: float | None
) -> Capacity:
    """The capacity for workers on CPUs. With `need`, a machine runs only as many as can have that many bytes each."""
    workers, memory = 0, math.inf
    for machine in machines:
        usable = machine.memory * USABLE_SHARE - DRIVER_BYTES
        count = min(resources.workers_on(*machine.size), max(trials, 1) * resources.workers)
        if need:
            count = min(count, max(resources.workers, int(usable // need)))
        workers, memory = workers + count, min(memory, usable / count)
    return Capacity(min(workers // resources.workers, max(trials, 1)), resources, memory - WORKER_BYTES)


def _duration(stages: tuple[int, int], capacity: Capacity) -> float:
    """The study's relative length. Many narrow workers beat a few wide ones, unless the last round idles most."""
    return (
        sum(math.ceil(trials / capacity.slots) for trials in stages) / capacity.resources.cpus**THREAD_SCALING
    )


def _comfortable_bytes(arm: Arm, net: ModelSpec) -> float:
    images = max(COMFORTABLE_BATCH if size == "auto" else size for size in arm.extremes("micro_batch"))
    return WORKER_BYTES + _fixed_bytes(net) + _image_bytes(net) * min(max(arm.extremes("batch_size")), images)


def _fixed_bytes(net: ModelSpec) -> float:
    return 4 * (2 * net.info.parameters + COPIES_OF_TRAINED_WEIGHTS * net.info.trained_parameters)


def _image_bytes(net: ModelSpec) -> float:
    return PEAK_FACTOR * net.info.activation_bytes
