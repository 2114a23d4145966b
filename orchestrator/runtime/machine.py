"""What a machine offers, and what one trial takes of it. Importing this needs no Ray."""

import ctypes
import math
import os
import platform
import re
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path
from typing import Any

import psutil

from orchestrator.errors import UserError
from orchestrator.terminal import say

LIBRARIES = (
    "orchestrate",
    "torch",
    "torchvision",
    "timm",
    "ray",
    "optuna",
    "mlflow",
    "numpy",
    "pillow",
    "opencv-python-headless",
)
CGROUP = Path("/sys/fs/cgroup")
NVIDIA_DEVICE, NVIDIA_DRIVER = Path("/dev/nvidiactl"), "libcuda.so.1"
GPU_REMEDY = "Install a build of torch that suits the GPU and its driver, or train on CPUs with --set resources.gpus=0."


@dataclass(frozen=True)
class Machine:
    cpus: int
    memory: int
    gpus: tuple[tuple[str, int], ...] = ()
    """The name and the memory of each."""

    @property
    def size(self) -> tuple[int, int]:
        return self.cpus, len(self.gpus)


@dataclass(frozen=True)
class TrialResources:
    """A trial has `workers` workers, each with `cpus` cores and `gpus` GPUs."""

    cpus: int
    gpus: float
    workers: int = 1

    @property
    def ranks_per_worker(self) -> int:
        """Each GPU of a worker is a rank of its own."""
        return max(1, int(self.gpus))

    @property
    def ranks(self) -> int:
        return self.workers * self.ranks_per_worker

    @property
    def bundles(self) -> list[dict[str, float]]:
        """As Ray's placement groups take them."""
        return [{"CPU": self.cpus} | ({"GPU": self.gpus} if self.gpus else {})] * self.workers

    def slots(self, nodes: Iterable[tuple[int, int]]) -> int:
        """How many trials fit at once on nodes with these numbers of cores and GPUs."""
        return sum(self.workers_on(*node) for node in nodes) // self.workers

    def workers_on(self, cpus: int, gpus: int) -> int:
        by_cores = cpus // self.cpus
        return min(by_cores, self.workers_on_gpus(gpus)) if self.gpus else by_cores

    def workers_on_gpus(self, gpus: int) -> int:
        return gpus // int(self.gpus) if self.gpus >= 1 else gpus * math.floor(1 / self.gpus + 1e-9)


def this_machine() -> Machine:
    """What this process may use, within a container's limits and a batch system's CPU set."""
    quota = _cgroup_numbers("cpu.max") or _cgroup_numbers("cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us")
    cpus = min(os.process_cpu_count() or 1, quota[0] // quota[1] if quota else math.inf)
    limit = _cgroup_numbers("memory.max") or _cgroup_numbers("memory/memory.limit_in_bytes")
    return Machine(max(1, int(cpus)), min([psutil.virtual_memory().total, *limit]), _gpus())


def environment(machines: list[Machine]) -> dict[str, Any]:
    """The software and hardware that a study records."""
    return {
        "python": platform.python_version(),
        "libraries": {name: version(name) for name in LIBRARIES},
        "system": f"{platform.system()} {platform.machine()}",
        "nodes": len(machines),
        "cpus": sum(machine.cpus for machine in machines),
        "memory_gb": round(sum(machine.memory for machine in machines) / 1e9, 1),
        "gpus": [name for machine in machines for name, _ in machine.gpus],
    }


def gpu_problem() -> str | None:
    """Why torch cannot start CUDA, or None if it can."""
    import torch

    try:
        torch.cuda.init()
    except (RuntimeError, AssertionError) as error:  # The second is from a build without CUDA.
        return f"torch {torch.__version__} says: {str(error).strip().splitlines()[0]}"
    return None


def _cgroup_numbers(*files: str) -> list[int]:
    """The numbers in these files, or none if they set no limit, which they spell `max` or -1."""
    with suppress(OSError):
        words = [word for file in files for word in (CGROUP / file).read_text().split()]
        if all(word.isdigit() for word in words):
            return list(map(int, words))
    return []


def _may_have_gpus() -> bool:
    """Whether NVIDIA's device or driver is here. Containers often have both, and no nvidia-smi."""
    with suppress(OSError):
        return NVIDIA_DEVICE.exists() or bool(ctypes.CDLL(NVIDIA_DRIVER))
    return False


def _gpus() -> tuple[tuple[str, int], ...]:
    # Importing torch takes seconds, which a machine without GPUs is spared.
    if os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1") or not _may_have_gpus():
        return ()
    if problem := gpu_problem():
        say(f"This machine has NVIDIA's driver, but no GPU can be used. {problem}", style="red")
        return ()
    import torch

    gpus = list(map(torch.cuda.get_device_properties, range(torch.cuda.device_count())))
    oldest = min(map(int, re.findall(r"sm_(\d+)", " ".join(torch.cuda.get_arch_list()))), default=0)
    for gpu in gpus:
        if 10 * gpu.major + gpu.minor < oldest:
            raise UserError(
                f"The {gpu.name} is too old for this build of torch ({torch.__version__}). Install a build for "
                "an older CUDA, or hide the GPU with CUDA_VISIBLE_DEVICES."
            )
    return tuple((gpu.name, gpu.total_memory) for gpu in gpus)
