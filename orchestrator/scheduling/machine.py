"""What this machine offers."""

import platform
import shutil
from dataclasses import dataclass
from importlib.metadata import version
from typing import Any

from orchestrator.scheduling.embedded import usable_cpus_and_memory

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


def this_machine() -> Machine:
    return Machine(*usable_cpus_and_memory(), _cards())


def environment(machine: Machine) -> dict[str, Any]:
    return {
        "python": platform.python_version(),
        "libraries": {name: version(name) for name in LIBRARIES},
        "system": f"{platform.system()} {platform.machine()}",
        "cpus": machine.cpus,
        "memory_gb": round(machine.memory / 1e9, 1),
        "gpus": [name for name, _ in machine.cards],
    }


def _cards() -> tuple[tuple[str, int], ...]:
    if not shutil.which("nvidia-smi"):  # Spares the seconds that importing torch takes.
        return ()
    import torch

    count = torch.cuda.device_count() if torch.cuda.is_available() else 0
    return tuple(
        (card.name, card.total_memory) for card in map(torch.cuda.get_device_properties, range(count))
    )
