"""Everything that can be checked and worked out before any image is decoded."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from orchestrator.data.catalogue import count_images
from orchestrator.driver.smoke import shrink
from orchestrator.runtime.capacity import Capacity, fit
from orchestrator.runtime.machine import Machine, this_machine
from orchestrator.study.arms import expand
from orchestrator.study.document import Document
from orchestrator.study.reader import StudySource, open_study, read_study
from orchestrator.study.schema import Study
from orchestrator.training.model_spec import Arms, ModelSpec, checked_arms


@dataclass(frozen=True)
class Plan:
    study: Study
    written: Document
    out: Path
    smoke: bool
    default_split: str
    arms: Arms
    address: str | None
    machines: list[Machine]
    capacity: Capacity
    images: int
    classes: int

    @property
    def networks(self) -> list[ModelSpec]:
        return [net for _, networks in self.arms for net in networks]


def make_plan(
    source: StudySource,
    data: Any = None,
    out: str | Path | None = None,
    sets: Sequence[str] = (),
    smoke: bool = False,
    address: str | None = None,
    dry_run: bool = False,
) -> Plan:
    written = open_study(source, data, sets)
    study = read_study(written)
    expand(study, written)  # Mistakes in the file come before a slow listing of the images.
    images, classes, has_parts = count_images(study.data)
    default_split, arms = checked_arms(study, written, has_parts)
    folder = Path(out or Path("runs") / study.name).expanduser().resolve()
    if smoke:
        study, arms = shrink(study, written, arms)
        folder = folder.with_name(folder.name + "-smoke")
    if address:
        from orchestrator.runtime.cluster import survey

        machines = survey(address, study.resources, start_nodes=not dry_run)
    else:
        machines = [this_machine()]
    capacity = fit(study, written, arms, machines, on_cluster=bool(address))
    return Plan(
        study, written, folder, smoke, default_split, arms, address, machines, capacity, images, classes
    )
