"""Entering a planned study in the ledger, beside whatever it already holds."""

import json
from collections import defaultdict
from pathlib import Path

from orchestrator.data.splits import SplitKey
from orchestrator.driver.dataset import Dataset
from orchestrator.driver.identity import differences, identity, identity_keys, shared_recipe
from orchestrator.driver.plan import Plan
from orchestrator.files import set_aside, without_home, write_durably
from orchestrator.hashing import key_of
from orchestrator.ledger.records import ArmRecord, Description, ExternalRecord, Trial
from orchestrator.ledger.stages import SEARCH, STAGES
from orchestrator.ledger.store import Ledger
from orchestrator.runtime.machine import environment
from orchestrator.search.jobs import RegisteredArm, recipe_key
from orchestrator.study import space
from orchestrator.study.arms import refuse_twins
from orchestrator.study.code import Code, CodeRef
from orchestrator.study.schema import Study
from orchestrator.study.writer import as_mapping, as_yaml, spelt_out, with_texts
from orchestrator.terminal import say

STUDY_FILE, SECOND_STUDY_FILE = "study.yaml", "study.resolved.yaml"


def split_keys(plan: Plan) -> list[SplitKey]:
    """Every split that the plan's trials can need."""
    draws = sorted(
        {stage.draw(number) for stage in STAGES.values() for number in range(plan.study.repeats)} | {0}
    )
    cohorts = dict.fromkeys(arm.recipe.cohort for arm, _ in plan.arms)
    return [
        SplitKey(cohort, draw, fold) for cohort in cohorts for draw in draws for fold in range(cohort.folds)
    ]


def match_arms(
    plan: Plan, data: Dataset, ledger: Ledger, past: dict[str, list[Trial]]
) -> list[RegisteredArm]:
    """The plan's arms, each under the id of the stored arm that it is, or a new one."""
    stored = ledger.arms().values()
    known = dict(zip(identity_keys((arm.identity for arm in stored), plan.defaults), stored, strict=True))
    identities = [identity(plan.study, arm, specs, data.fingerprint) for arm, specs in plan.arms]
    if plan.smoke:  # Cut down to one size, arms that differ in the real study may not here.
        identities = [each | {"place": place} for place, each in enumerate(identities)]
    given = data.catalogue.given is not None and "validation" in data.catalogue.given
    effects = [
        each | {"validation": 0} if given and each["split"] == "given" else each for each in identities
    ]
    # Any batch that holds all the images is the same batch.
    effects = [
        each | {"batch_size": min(each["batch_size"], len(data.catalogue))}
        if isinstance(each["batch_size"], int) and not plan.smoke
        else each
        for each in effects
    ]
    refuse_twins([arm for arm, _ in plan.arms], list(map(key_of, effects)), plan.written)
    arms = []
    for (arm, specs), traits, key in zip(
        plan.arms, identities, identity_keys(identities, plan.defaults), strict=True
    ):
        before = known.get(key)
        searched = [trial for trial in past.get(before.id, []) if trial.stage is SEARCH] if before else []
        # Format 1 could try a recipe twice. Such trials still count.
        twice = len(searched) - len({(trial.fold, recipe_key(arm, specs, trial.point)) for trial in searched})
        record = ArmRecord(
            id=before.id if before else key,
            name=arm.name,
            compared=arm.compared,
            recipe=shared_recipe(arm, specs),
            search={name: space.plain(dimension) for name, dimension in arm.search.items()},
            trials=min(arm.most_trials, arm.trials + twice),
            cohort=arm.recipe.cohort.label,
            # Batch norm sees one micro-batch at a time, so an arm keeps their size on any machine.
            micro_batch=before.micro_batch if before else plan.capacity.micro_batch(specs),
            identity=traits,
        )
        training_images = len(data.splits[SplitKey(arm.recipe.cohort)].train)
        arms.append(RegisteredArm(arm, record, specs, training_images, plan.capacity.resources.ranks))
    return arms


def register(
    plan: Plan, data: Dataset, external: dict[str, ExternalRecord], arms: list[RegisteredArm], ledger: Ledger
) -> dict[str, str]:
    """Make the plan the folder's current study. Returns where the folder keeps each of the user's functions."""
    _explain_fresh_starts(plan, arms, ledger)
    _explain_micro_batches(arms)
    code = {str(each.ref): _kept(each, plan.out) for spec in plan.specs for each in spec.code.values()}
    resolved = as_mapping(spelt_out(plan.study, plan.defaults.for_data(plan.has_parts)))
    content = with_texts(resolved, lambda text: str(code.get(text, without_home(text))))
    origin, machine = (
        str(plan.written.file.resolve()) if plan.written.file else None,
        environment(plan.machines),
    )
    study = Description(
        Study.model_validate(content),
        as_yaml(content),
        origin,
        plan.smoke,
        machine,
        data.record,
        external=external,
    )
    _write_study_file(plan.out, study, ledger.description())
    records = [arm.record for arm in arms]
    ledger.describe(study, plan.defaults, records, data.images, data.splits, data.catalogue.signatures)
    write_durably(plan.out / "environment.json", json.dumps(machine, indent=2).encode())
    return {name: str(kept.at(plan.out / kept.file)) for name, kept in code.items()}


def _write_study_file(out: Path, study: Description, before: Description | None) -> None:
    """Write `study.yaml`, unless that is this run's input or the user has edited it."""
    file = out / STUDY_FILE
    held = file.read_bytes() if file.exists() else None
    if held == study.text.encode():
        return
    if held is not None and (str(file) == study.origin or not before or held != before.text.encode()):
        say(f"{file} is left as it is. The study as it is run now is in {SECOND_STUDY_FILE}.")
        file = out / SECOND_STUDY_FILE
    if str(file) != study.origin:
        if file.exists() and file.read_bytes() not in (study.text.encode(), before and before.text.encode()):
            set_aside(file)
        write_durably(file, study.text.encode())


def _kept(code: Code, out: Path) -> CodeRef:
    folder = Path("code", code.digest[:12])
    for name, source in code.files.items():
        if not (file := out / folder / name).exists() or file.read_bytes() != source:
            write_durably(file, source)
    return code.ref.at(folder / code.ref.file.name)


def _explain_fresh_starts(plan: Plan, arms: list[RegisteredArm], ledger: Ledger) -> None:
    known, before = ledger.arms(), {arm.name: arm for arm in ledger.current_arms()}
    reasons = defaultdict(list)
    for new in (arm.record for arm in arms):
        if new.id not in known and new.name in before:
            changed = differences(before[new.name].identity, new.identity, plan.defaults)
            reasons[", ".join(changed)].append(new.name)
    for reason, names in reasons.items():
        who = f"The arm '{names[0]}' starts" if len(names) == 1 else f"{len(names)} arms start"
        say(f"{who} afresh, because of a change in {reason}. The earlier results stay stored.")


def _explain_micro_batches(arms: list[RegisteredArm]) -> None:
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
