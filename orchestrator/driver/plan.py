"""Everything that can be checked and worked out before any image is decoded."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from typing import Any

from orchestrator.data.catalogue import count_images
from orchestrator.driver.first_study import study_for
from orchestrator.driver.inputs import fetchable
from orchestrator.driver.smoke import shrink
from orchestrator.ledger.store import FILE, open_ledger
from orchestrator.runtime.capacity import Capacity, fit
from orchestrator.runtime.machine import Machine, this_machine
from orchestrator.search.jobs import recipe_key
from orchestrator.study import space
from orchestrator.study.arms import MAX_GRID, Arm, expand
from orchestrator.study.backbones import affordable
from orchestrator.study.defaults import Defaults
from orchestrator.study.document import Document
from orchestrator.study.overrides import refuse_unmatched
from orchestrator.study.reader import StudySource, open_study, read_study
from orchestrator.study.schema import Study
from orchestrator.training.model_spec import Arms, ModelSpec, checked_specs

Shortlist = Callable[[int], tuple[str, ...]]
"""The backbones to screen, for a number of images."""


@dataclass(frozen=True)
class CheckedStudy:
    study: Study
    written: Document
    defaults: Defaults
    """The output folder's own."""
    arms: Arms
    images: int
    classes: int
    has_parts: bool

    @property
    def specs(self) -> list[ModelSpec]:
        return [spec for _, specs in self.arms for spec in specs]


@dataclass(frozen=True)
class Plan(CheckedStudy):
    out: Path
    out_was_given: bool
    smoke: bool
    address: str | None
    machines: list[Machine]
    capacity: Capacity


def output_folder(study: Study, out: str | Path | None) -> Path:
    return Path(out or Path("runs") / study.name).expanduser().resolve()


def check_study(written: Document, out: Path, shortlist: Shortlist | None = None) -> CheckedStudy:
    """Read a study under the defaults of its output folder, and try each of its networks."""
    stored = None
    if (out / FILE).is_file():
        with open_ledger(out) as ledger:
            stored = ledger.defaults() if ledger.description() else None
    study = read_study(written, stored)
    drafts = expand(study, written, stored)  # Mistakes in the file come before a slow listing of the images.
    images, classes, has_parts = count_images(study.data)
    defaults = stored or Defaults.for_size(images)
    if shortlist and not defaults.backbones and any(arm.screened for arm in drafts):
        defaults = defaults.model_copy(update={"backbones": shortlist(images)})
    # Format 1 left the overrides that `--set` had made idle in the study file of an output folder.
    if not (written.file and written.file.with_name(FILE).exists()):
        refuse_unmatched(study, written, defaults.for_data(has_parts))
    arms = [
        (arm, checked_specs(arm, written, classes))
        for arm in expand(study, written, defaults.for_data(has_parts))
    ]
    arms = [(replace(arm, recipes=_count_recipes(arm, specs)), specs) for arm, specs in arms]
    return CheckedStudy(study, written, defaults, arms, images, classes, has_parts)


def _count_recipes(arm: Arm, specs: list[ModelSpec]) -> float:
    """The different recipes in the arm's search space, counted only as far as it has trials for them."""
    if not arm.tuning or (points := space.grid_size(arm.tuning)) > MAX_GRID:
        return math.inf
    found: set[str] = set()
    for position in range(int(points)):
        found.add(recipe_key(arm, specs, space.grid_point(arm.tuning, position)))
        if len(found) == arm.most_trials:
            break
    return len(found)


def make_plan(
    source: StudySource,
    data: Any = None,
    out: str | Path | None = None,
    sets: Sequence[str] = (),
    smoke: bool = False,
    address: str | None = None,
    dry_run: bool = False,
) -> Plan:
    written = open_study(study_for(source, data, sets, dry_run), data, sets)
    draft = read_study(written)
    folder = output_folder(draft, out)

    @cache
    def machines() -> list[Machine]:
        if not address:
            return [this_machine()]
        from orchestrator.runtime.cluster import survey

        return survey(address, draft.resources, start_nodes=not dry_run)

    def shortlist(images: int) -> tuple[str, ...]:
        gpus = sum(len(machine.gpus) for machine in machines()) * (draft.resources.gpus != 0)
        names = affordable(images, sum(machine.cpus for machine in machines()), gpus, draft.time_limit)
        return tuple(names if dry_run else fetchable(names))

    checked = check_study(written, folder, shortlist)
    study, arms = checked.study, checked.arms
    if smoke:
        study, arms = shrink(study, written, arms, checked.classes)
        folder = folder.with_name(folder.name + "-smoke")
    capacity = fit(study, written, arms, machines(), on_cluster=bool(address))
    return Plan(
        **vars(replace(checked, study=study, arms=arms)),
        out=folder,
        out_was_given=bool(out),
        smoke=smoke,
        address=address,
        machines=machines(),
        capacity=capacity,
    )
