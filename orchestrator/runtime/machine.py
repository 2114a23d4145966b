"""What this machine offers."""

import os
import platform
import re
import shutil
from dataclasses import dataclass
from importlib.metadata import version
from typing import Any

from orchestrator.errors import UserError
from orchestrator.runtime.local_ray import usable_cpus_and_memory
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


@dataclass(frozen=True)
class Machine:
    cpus: int
    memory: int
    cards: tuple[tuple[str, int], ...] = ()
    """The name and the memory of each GPU."""

    @property
    def size(self) -> tuple[int, int]:
        return self.cpus, len(self.cards)


def this_machine() -> Machine:
    return Machine(*usable_cpus_and_memory(), _cards())


def environment(machines: list[Machine]) -> dict[str, Any]:
    return {
        "python": platform.python_version(),
        "libraries": {name: version(name) for name in LIBRARIES},
        "system": f"{platform.system()} {platform.machine()}",
        "nodes": len(machines),
        "cpus": sum(machine.cpus for machine in machines),
        "memory_gb": round(sum(machine.memory for machine in machines) / 1e9, 1),
        "gpus": [name for machine in machines for name, _ in machine.cards],
    }


def _cards() -> tuple[tuple[str, int], ...]:
    if not shutil.which("nvidia-smi"):  # Spares the seconds that importing torch takes.
        return ()
    import torch

    count = torch.cuda.device_count() if torch.cuda.is_available() else 0
    if not count and "CUDA_VISIBLE_DEVICES" not in os.environ:
        say(
            f"torch {torch.__version__} finds no GPU here. If there is one, install a build that suits its driver."
        )
    cards = list(map(torch.cuda.get_device_properties, range(count)))
    oldest = min(map(int, re.findall(r"sm_(\d+)", " ".join(torch.cuda.get_arch_list()))), default=0)
    for card in cards:
        if 10 * card.major + card.minor < oldest:
            raise UserError(
                f"The {card.name} is too old for this build of torch ({torch.__version__}). Install a build for "
                "an older CUDA, or hide the card with CUDA_VISIBLE_DEVICES."
            )
    return tuple((card.name, card.total_memory) for card in cards)
