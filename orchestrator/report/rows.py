"""The rows of `trials.csv`, `summary.csv` and `images.csv`. MLflow and the terminal show the same figures."""

from collections.abc import Iterable
from statistics import fmean, stdev
from typing import Any

import numpy as np

from orchestrator.data.splits import TEST as TEST_PART
from orchestrator.data.splits import Split
from orchestrator.ledger.records import ArmRecord, ImageRecords, Trial
from orchestrator.ledger.standings import Standing
from orchestrator.metrics import METRICS, SELECTING, Scores
from orchestrator.study.arms import NAMED
from orchestrator.study.recipe import Recipe, shown
from orchestrator.training.job import Epoch

VALIDATION = tuple(f"val_{name}" for name in SELECTING)
TEST = tuple(f"test_{name}" for name in METRICS)
EXTERNAL = "external_"


def external_sets(trials: Iterable[Trial]) -> list[str]:
    """The names of the external sets that any of the trials was scored on."""
    keys = dict.fromkeys(key for trial in trials for key in trial.scores)
    return [key.removeprefix(EXTERNAL) for key in keys if key.startswith(EXTERNAL)]


def _external_columns(trials: Iterable[Trial]) -> list[str]:
    return [f"{EXTERNAL}{name}_{metric}" for name in external_sets(trials) for metric in METRICS]


def trial_columns(arms: list[Standing]) -> list[str]:
    external = _external_columns(trial for arm in arms for trial in arm.trials)
    arguments = {name for arm in arms for trial in arm.trials for name in trial.recipe.model_extra or ()}
    return [
        *("trial", "arm", "stage", "number", "fold", "status", "seed", "epochs_run", "best_epoch", "seconds"),
        *(*VALIDATION, "val_accuracy_when_pruned", *TEST, *external, "error", *Recipe.model_fields),
        *sorted(arguments),
    ]


def cell(value: Any) -> Any:
    """A setting's value in a table. Numbers keep all their digits, and files lose their folders."""
    return shown(value) if isinstance(value, dict | str) else value


def epoch_scores(epoch: Epoch) -> Scores:
    """An epoch's scores under the names of their columns."""
    trained = {"train_loss": epoch.train_loss, "train_accuracy": epoch.train_accuracy}
    return trained | {f"val_{name}": value for name, value in epoch.validation.items()}


def final_scores(trial: Trial) -> Scores:
    """The scores of the trial's best epoch, under the names of their columns. Only a complete trial has any."""
    if trial.status != "complete":
        return {}
    sets = {"val": trial.validation} | {k: v for k, v in trial.scores.items() if k != "validation"}
    return {f"{prefix}_{name}": value for prefix, found in sets.items() for name, value in found.items()}


def fold_number(trial: Trial) -> int | None:
    """Counted from 1, as in `images.csv`. None without cross-validation."""
    return trial.fold + 1 if trial.recipe.cohort.folds > 1 else None


def trial_rows(arms: list[Standing]) -> list[dict[str, Any]]:
    rows = [
        {
            "trial": trial.id,
            "arm": arm.arm.name,
            "stage": trial.stage.name,
            "number": trial.number,
            "fold": fold_number(trial),
            "status": trial.status,
            "seed": trial.seed,
            "epochs_run": len(trial.epochs),
            "best_epoch": trial.best_epoch if trial.status == "complete" else None,
            "seconds": round(trial.seconds, 3),
            "val_accuracy_when_pruned": trial.epochs[-1].validation["accuracy"]
            if trial.status == "pruned"
            else None,
            "error": trial.error,
            **final_scores(trial),
            **{name: cell(value) for name, value in trial.recipe.model_dump(mode="json").items()},
        }
        for arm in arms
        for trial in arm.trials
        if trial.status != "running"
    ]
    return sorted(rows, key=lambda row: row["trial"])


def varied_settings(arms: list[ArmRecord]) -> list[str]:
    """The compared settings, and those in which named arms differ."""
    fixed = [arm.fixed for arm in arms if NAMED in arm.compared]
    names = [name for arm in arms for name in arm.compared if name != NAMED]
    names += [
        name for each in fixed for name in each if any(other.get(name) != each[name] for other in fixed)
    ]
    return list(dict.fromkeys(names))


def summary_rows(cohorts: dict[str, list[Standing]]) -> list[dict[str, Any]]:
    arms = [arm.arm for ranked in cohorts.values() for arm in ranked]
    settings = dict.fromkeys(varied_settings(arms) + [name for arm in arms for name in arm.search])
    return [
        {
            "arm": arm.arm.name,
            "cohort": cohort,
            "rank": place if arm.scored else None,
            **{name: cell((arm.arm.fixed | arm.tuned).get(name)) for name in settings},
            **arm_figures(arm),
            "provisional": not arm.finished,
        }
        for cohort, ranked in cohorts.items()
        for place, arm in enumerate(ranked, start=1)
    ]


def arm_figures(arm: Standing) -> dict[str, float | None]:
    """An arm's numbers in `summary.csv`. Means are over complete repeats; the search's best score stands apart."""
    repeats = [final_scores(trial) for trial in arm.complete]
    accuracies = [scores["test_accuracy"] for scores in repeats]
    timed = [epoch.seconds for trial in arm.scored for epoch in trial.epochs]

    def mean(name: str) -> float | None:
        return (
            fmean(scores[name] for scores in repeats)
            if repeats and all(name in scores for scores in repeats)
            else None
        )

    return {
        "n": len(repeats),
        "failed": arm.failed,
        **{f"{name}_mean": mean(name) for name in (*VALIDATION, "test_accuracy")},
        "test_accuracy_sd": stdev(accuracies) if len(repeats) > 1 else None,
        "test_accuracy_min": min(accuracies, default=None),
        "test_accuracy_max": max(accuracies, default=None),
        **{f"{name}_mean": mean(name) for name in (*TEST[1:], *_external_columns(arm.complete))},
        "parameters": arm.scored[0].parameters if arm.scored else None,
        "seconds_per_epoch": fmean(timed) if timed else None,
        "search_val_accuracy": final_scores(arm.chosen).get("val_accuracy") if arm.chosen else None,
        "search_pruned": sum(trial.status == "pruned" for trial in arm.searches),
        "search_failed": sum(trial.status == "failed" for trial in arm.searches),
    }


def _part_names(folds: list[Split]) -> list[Any]:
    """Each image's part or, under cross-validation, the fold that tests it."""
    return (
        folds[0].names()
        if len(folds) == 1
        else (np.argmax([fold.parts == TEST_PART for fold in folds], 0) + 1).tolist()
    )


def image_columns(images: ImageRecords, splits: dict[str, list[Split]]) -> dict[str, list[Any]]:
    paths, labels, reasons = ([item[column] for item in images.excluded] for column in range(3))
    blanks = [""] * len(paths)
    return {
        "path": images.paths + paths,
        "label": [images.classes[label] for label in images.labels] + labels,
        "group": [*images.groups, *blanks],
        "excluded": [""] * len(images.paths) + reasons,
        **{cohort: _part_names(folds) + blanks for cohort, folds in splits.items()},
    }
