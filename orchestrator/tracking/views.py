"""Saved views of MLflow's run table, which by itself shows no score and lists the newest 100 runs."""

import json
from typing import Any

from orchestrator.ledger.records import StudyRecord
from orchestrator.metrics import METRICS

ARMS_PAGE = "runs?viewStateShareKey=arms&workflowType=machine_learning"
_PINNED = ("0", "attributes.`Run Name`", "runDateAndNestInfo")  # The tick box, the name and the date.
_CURRENT = "tags.superseded = 'false'"


def save_views(client: Any, experiment: Any, study: StudyRecord) -> None:
    """They are tags of the experiment, in the form that the UI's own Views menu saves."""
    metric = f"val_{study.metric}"
    tuned = dict.fromkeys(name for arm in study.arms for name in arm.search)
    arms = _columns(
        "metrics", "rank", f"{metric}_mean", "test_accuracy_mean", "test_accuracy_sd", "n", "failed"
    )
    trials = _columns("metrics", f"best_{metric}", "test_accuracy") + _columns("params", *tuned)
    views = {
        "arms": ("tags.cohort LIKE '%'", arms + _columns("tags", "cohort"), True),
        "trials": (
            "tags.stage LIKE '%'",
            trials + _columns("tags", "arm", "status"),
            METRICS[study.metric].lower_is_better,
        ),
    }
    name_width = min(100 + 7 * max(len(arm.name) for arm in study.arms), 560)
    tags = {"mlflow.experimentKind": "custom_model_development"}
    for name, (query, columns, ascending) in views.items():
        state = {
            "searchFilter": f"{query} and {_CURRENT}",
            "selectedColumns": columns,
            "columnOrder": [*_PINNED, *columns],
            "columnWidths": {column: max(7 * len(column) - 20, 90) for column in columns}
            | {_PINNED[1]: name_width},
            "orderByKey": columns[0],
            "orderByAsc": ascending,
        }
        view = {"name": name.capitalize(), "createdAt": experiment.creation_time, "state": json.dumps(state)}
        tags[f"mlflow.sharedViewState.{name}"] = json.dumps(view)
    for key, value in tags.items():
        if experiment.tags.get(key) != value:
            client.set_experiment_tag(experiment.experiment_id, key, value)


def _columns(kind: str, *names: str) -> list[str]:
    return [f"{kind}.`{name}`" for name in names]
