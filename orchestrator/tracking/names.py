"""What runs, models and metrics are called in MLflow. Its columns are narrow, so what differs comes first."""

import re
from collections.abc import Iterable

from orchestrator.ledger.records import ArmRecord, StudyRecord, Trial
from orchestrator.study.arms import NAMED
from orchestrator.study.recipe import shown_apart

LONGEST = 240
_SELF_EXPLANATORY = (NAMED, "model", "init", "preprocess", "optimizer", "schedule")


def arm_names(study: StudyRecord) -> dict[str, str]:
    """Each arm's short name by its id: `resnet18, grayscale` for `model=resnet18, preprocess=grayscale`."""
    return _short_names(study.arms + study.superseded_arms) | _short_names(study.arms)


def trial_name(trial: Trial, arm_name: str) -> str:
    """As in `#12 search pruned · resnet18`. The number is the one in `trials.csv`."""
    ending = f" {trial.status}" if trial.status in ("pruned", "failed") else ""
    fold = f" fold {trial.fold + 1}" * (trial.recipe.cohort.folds > 1)
    return f"#{trial.id} {trial.stage.name}{fold}{ending} · {arm_name}"


def model_name(trial: Trial, arm_name: str) -> str:
    return re.sub(r"""[/:.%"']""", "_", f"#{trial.id} · {arm_name}")


def marked(name: str, superseded: bool) -> str:
    """The name as it is shown, which says so if its owner is superseded."""
    return ("(old) " * superseded + name)[:LONGEST]


def metric_names(names: Iterable[str]) -> dict[str, str]:
    """A different name that MLflow accepts for each of these, which may hold a user's words."""
    accepted = {name: re.sub(r"[^\w.\- ]", "_", name)[:LONGEST] for name in names}
    taken = {name for name, safe in accepted.items() if name == safe}
    for name in sorted(accepted.keys() - taken):
        while accepted[name] in taken:
            accepted[name] += "_"
        taken.add(accepted[name])
    return accepted


def _short_names(arms: list[ArmRecord]) -> dict[str, str]:
    values: dict[str, dict[str, object]] = {}
    for arm in arms:
        for setting, value in arm.compared.items():
            values.setdefault(setting, {})[repr(value)] = value

    def name(arm: ArmRecord) -> str:
        varied = [
            setting for setting in arm.compared if len(values[setting]) > 1 or setting == NAMED
        ] or arm.compared
        return ", ".join(
            ("" if setting in _SELF_EXPLANATORY else f"{setting}=")
            + shown_apart(arm.compared[setting], values[setting].values())
            for setting in varied
        )

    return {arm.id: name(arm) or arm.name for arm in arms}
