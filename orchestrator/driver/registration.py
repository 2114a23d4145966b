"""Entering a planned study in the ledger, beside whatever it already holds."""

import json
from collections import defaultdict
from pathlib import Path
from typing import Any

import numpy as np

from orchestrator.data.catalogue import Catalogue
from orchestrator.data.splits import Parts, split
from orchestrator.driver.identity import differences, fixed_settings, identity
from orchestrator.driver.plan import Plan
from orchestrator.files import write_durably
from orchestrator.hashing import file_digest, key_of
from orchestrator.ledger.records import ArmRecord, DataRecord, ImageRecords
from orchestrator.ledger.store import Ledger
from orchestrator.runtime.machine import environment
from orchestrator.search.jobs import RegisteredArm
from orchestrator.study import space
from orchestrator.study.writer import as_mapping, as_yaml
from orchestrator.terminal import say


def draw_parts(plan: Plan, images: Catalogue) -> dict[str, Parts]:
    cohorts = dict.fromkeys(arm.recipe.cohort for arm, _ in plan.arms)
    return {cohort.label: split(images, cohort, plan.study.seed, draw=0) for cohort in cohorts}


def ready_arms(plan: Plan, images: Catalogue, parts: dict[str, Parts], ledger: Ledger) -> list[RegisteredArm]:
    known = ledger.arms()
    arms: dict[str, RegisteredArm] = {}
    for arm, networks in plan.arms:
        traits = identity(plan.study, arm, networks, images.fingerprint)
        # Cut down to one size, arms that differ in a real study may not in a smoke run.
        key = key_of(traits, arm.name) if plan.smoke else key_of(traits)
        if key in arms:
            problem = f"the arms '{arms[key].arm.name}' and '{arm.name}' come to the same settings. Keep one."
            raise plan.written.error(("compare",), problem)
        record = ArmRecord(
            id=key,
            name=arm.name,
            compared=arm.compared,
            fixed=fixed_settings(arm, networks),
            search={name: space.plain(dimension) for name, dimension in arm.search.items()},
            trials=arm.trials,
            cohort=arm.recipe.cohort.label,
            # Batch norm sees one piece at a time, so an arm keeps its piece size on any machine.
            micro_batch=known[key].micro_batch if key in known else plan.capacity.micro_batch(networks),
            identity=traits,
        )
        arms[key] = RegisteredArm(
            arm, record, networks, len(parts[record.cohort].train), plan.capacity.resources.ranks
        )
    return list(arms.values())


def register(
    plan: Plan, images: Catalogue, parts: dict[str, Parts], arms: list[RegisteredArm], ledger: Ledger
) -> dict[str, str]:
    """Returns where the folder keeps its own copy of each of the user's preprocessing functions."""
    _explain_fresh_starts(arms, ledger)
    _explain_pieces(arms)
    code = {
        net.recipe.preprocess: _kept(net.recipe.preprocess, plan.out)
        for net in plan.networks
        if net.recipe.code
    }
    settings, machine = (
        _replaced(as_mapping(plan.study, plan.default_split), code),
        environment(plan.machines),
    )
    classes = list(images.classes)
    data = DataRecord(
        images.name,
        images.synthetic,
        images.credit,
        classes,
        len(images),
        images.known_leaf_share,
        images.notes,
        images.fingerprint,
    )
    excluded = [[item.path, item.label, item.reason] for item in images.excluded]
    columns = {cohort: _column(drawn, len(images)) for cohort, drawn in parts.items()}
    labels, groups = images.labels.tolist(), images.groups.tolist()
    rows = ImageRecords(
        classes, images.paths, images.files, labels, groups, columns, excluded, images.digests
    )
    ledger.describe(settings, machine, data, rows, [arm.record for arm in arms])
    write_durably(plan.out / "study.yaml", as_yaml(settings).encode())
    write_durably(plan.out / "environment.json", json.dumps(machine, indent=2).encode())
    return {name: str(plan.out / kept) for name, kept in code.items()}


def _kept(preprocess: str, out: Path) -> str:
    file, _, function = preprocess.rpartition(":")
    kept = Path("code") / file_digest(Path(file))[:12] / Path(file).name
    write_durably(out / kept, Path(file).read_bytes())
    return f"{kept}:{function}"


def _replaced(value: Any, names: dict[str, str]) -> Any:
    if isinstance(value, dict):
        return {key: _replaced(item, names) for key, item in value.items()}
    return [_replaced(item, names) for item in value] if isinstance(value, list) else names.get(value, value)


def _column(parts: Parts, count: int) -> list[str]:
    column = np.full(count, "", dtype=object)
    for name, rows in vars(parts).items():
        column[rows] = name
    return list(column)


def _explain_fresh_starts(arms: list[RegisteredArm], ledger: Ledger) -> None:
    known, before = ledger.arms(), {arm.name: arm for arm in ledger.current_arms()}
    reasons = defaultdict(list)
    for new in (arm.record for arm in arms):
        if new.id not in known and new.name in before:
            reasons[", ".join(differences(before[new.name].identity, new.identity))].append(new.name)
    for changed, names in reasons.items():
        who = f"The arm '{names[0]}' starts" if len(names) == 1 else f"{len(names)} arms start"
        say(f"{who} afresh, because of a change in {changed}. The earlier results stay stored.")


def _explain_pieces(arms: list[RegisteredArm]) -> None:
    sizes = [
        arm.record.micro_batch
        for arm in arms
        if "auto" in arm.arm.extremes("micro_batch")
        and arm.record.micro_batch < min(max(arm.arm.extremes("batch_size")), arm.training_images)
    ]
    if sizes:
        span = f"{min(sizes)}" + (f" to {max(sizes)}" if max(sizes) > min(sizes) else "")
        say(
            f"In {len(sizes)} of {len(arms)} arms, batches too large for memory "
            f"train in pieces of at most {span} images."
        )
