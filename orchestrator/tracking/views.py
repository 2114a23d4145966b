"""The saved views and descriptions that lead a reader through MLflow's UI.

By itself, its run table shows no score and lists the newest 100 runs, current or not.
"""

import json
from collections.abc import Mapping
from typing import Any

from orchestrator.hashing import key_of
from orchestrator.ledger.records import ArmRecord, StudyRecord
from orchestrator.metrics import METRICS
from orchestrator.tracking.names import arm_names
from orchestrator.tracking.tracker import ARM_TAG, StoredRun, Tracker

MAX_ARM_VIEWS = 100
_MODE = "workflowType=machine_learning"  # Or the UI shows its pages for language models.
_VIEW_TAG = "mlflow.sharedViewState."
_NOTE_TAG, _NOTE_KEY_TAG = "mlflow.note.content", "orchestrate.note"
_PINNED = ("0", "attributes.`Run Name`", "runDateAndNestInfo")  # The tick box, the name and the date.


def view_address(experiment_id: str, view: str = "arms") -> str:
    """The address of a saved view, from the `#` on."""
    return f"#/experiments/{experiment_id}/runs?viewStateShareKey={view}&{_MODE}"


def save_views(client: Any, experiment: Any, study: StudyRecord) -> None:
    """Save the views as tags of the experiment, in the form that the UI's own Views menu does."""
    names = arm_names(study)
    longest = max(len(names[arm.id]) for arm in study.arms)
    views = {
        "arms": ("Arms", _arms_view(study, longest)),
        "trials": ("Trials", _trials_view(study, study.arms, longest)),
    }
    for arm in study.arms[:MAX_ARM_VIEWS]:
        views[_arm_view(study, arm)] = (f"Trials of {names[arm.id]}", _trials_view(study, [arm], longest))
    tags = {"mlflow.experimentKind": "custom_model_development"}
    for place, (key, (name, state)) in enumerate(views.items()):
        # The menu lists the newest first.
        view = {"name": name, "createdAt": experiment.creation_time - place, "state": json.dumps(state)}
        tags[_VIEW_TAG + key] = json.dumps(view)
    _tag_experiment(client, experiment, tags)
    for key in experiment.tags.keys() - tags.keys():
        if key.startswith(f"{_VIEW_TAG}{study.id}-"):
            client.delete_experiment_tag(experiment.experiment_id, key)


def describe_study(tracker: Tracker, study: StudyRecord, holder: StoredRun, model_id: str | None) -> None:
    """Link the experiment and each arm to the report, which the `holder` run has, and to the winner's model."""
    root = f"#/experiments/{tracker.experiment}"
    links = [f"[The study's report]({root}/runs/{holder.id}/artifacts/report.html?{_MODE})"]
    links += [f"[The winner's model]({root}/models/{model_id}?{_MODE})"] if model_id else []
    links += [f"[All arms, ranked]({view_address(tracker.experiment)})"]
    experiment = tracker.client.get_experiment(tracker.experiment)
    _tag_experiment(tracker.client, experiment, description(experiment.tags, " · ".join(links)))
    for place, arm in enumerate(study.arms):
        charts = view_address(tracker.experiment, _arm_view(study, arm)) + "&compareRunsMode=CHART"
        own = [f"[This arm's curves and parallel coordinates]({charts})"] * (place < MAX_ARM_VIEWS)
        run = tracker.arm_run(arm)
        tracker.set_tags(run, description(run.tags, " · ".join(own + links)))
    for arm in study.superseded_arms:
        if old := tracker.runs.get(f"arm {arm.id}"):
            text = f"**Superseded.** The study was last run without this arm. {links[-1]}"
            tracker.set_tags(old, description(old.tags, text))


def description(tags: Mapping[str, str], markdown: str) -> dict[str, str]:
    """The tags that give a description to whatever has these `tags`. None, if a user has written their own."""
    if tags.get(_NOTE_TAG, markdown) != markdown and key_of(tags[_NOTE_TAG]) != tags.get(_NOTE_KEY_TAG):
        return {}
    return {_NOTE_TAG: markdown, _NOTE_KEY_TAG: key_of(markdown)}


def _tag_experiment(client: Any, experiment: Any, tags: dict[str, str]) -> None:
    for key, value in tags.items():
        if experiment.tags.get(key) != value:
            client.set_experiment_tag(experiment.experiment_id, key, value)


def _arm_view(study: StudyRecord, arm: ArmRecord) -> str:
    return f"{study.id}-{arm.id}"


def _arms_view(study: StudyRecord, longest_name: int) -> dict[str, Any]:
    scores = [f"val_{study.metric}_mean", f"test_{study.metric}_mean", "test_accuracy_mean"]
    columns = _columns("metrics", "rank", *scores, "test_accuracy_sd", "n", "failed")
    columns += [*_columns("tags", "cohort"), *_columns("attributes", "Models")]
    charts = [{"type": "BAR", "metricKey": name} for name in dict.fromkeys(scores)]
    return _view("tags.cohort LIKE '%'", columns, True, longest_name, charts)


def _trials_view(study: StudyRecord, arms: list[ArmRecord], longest_name: int) -> dict[str, Any]:
    metric, searched = f"val_{study.metric}", list(dict.fromkeys(name for arm in arms for name in arm.search))
    columns = _columns("metrics", f"best_{metric}", f"test_{study.metric}") + _columns("tags", "status")
    columns += _columns("params", *searched) + _columns("tags", "error")
    charts: list[dict[str, Any]] = [
        {"type": "LINE", "metricKey": name, "xAxisKey": "step"}
        for name in dict.fromkeys([metric, "val_loss", "train_loss"])
    ]
    # The last epoch's score, which pruned trials have too.
    parallel = {"type": "PARALLEL", "selectedParams": searched, "selectedMetrics": [metric]}
    charts[1:1] = [parallel] if searched else []
    query = "tags.stage LIKE '%'" + f" and tags.`{ARM_TAG}` = '{arms[0].id}'" * (len(arms) == 1)
    return _view(query, columns, METRICS[study.metric].lower_is_better, longest_name + 22, charts)


def _view(
    query: str, columns: list[str], ascending: bool, longest_name: int, charts: list[dict[str, Any]]
) -> dict[str, Any]:
    """A view of the current runs that match `query`, sorted by its first column."""
    widths = {column: max(7 * len(column) - 20, 90) for column in columns}
    widths |= {column: 300 for column in ("tags.`error`", "attributes.`Models`") if column in columns}
    return {
        "searchFilter": f"{query} and tags.superseded = 'false'",
        "selectedColumns": columns,
        "columnOrder": [*_PINNED, *columns],
        "columnWidths": widths | {_PINNED[1]: min(120 + 7 * longest_name, 560)},
        "orderByKey": columns[0],
        "orderByAsc": ascending,
        "runsHiddenMode": "SHOW_ALL",
        "compareRunCharts": [
            chart | {"uuid": f"chart-{place}", "metricSectionId": "main"}
            for place, chart in enumerate(charts)
        ],
        "compareRunSections": [
            {"uuid": "main", "name": "Overview", "display": True, "isReordered": True, "columns": 2},
            {"uuid": "rest", "name": "Model metrics", "display": False, "isReordered": False},
        ],
        "isAccordionReordered": True,
    }


def _columns(kind: str, *names: str) -> list[str]:
    return [f"{kind}.`{name}`" for name in dict.fromkeys(names)]
