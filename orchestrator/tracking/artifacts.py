"""What a study attaches to its MLflow runs: the data set's identity, the report, and the winner's model."""

import json
import os
from pathlib import Path

from orchestrator.hashing import file_digest, key_of
from orchestrator.ledger.records import StudyRecord
from orchestrator.ledger.standings import ranking, winner
from orchestrator.tracking.logged_model import log_winner
from orchestrator.tracking.relocation import relocate
from orchestrator.tracking.tracker import Tracker
from orchestrator.tracking.views import save_views

# isort: split
# After `tracking`, which turns telemetry off.
from mlflow.entities import Dataset, DatasetInput, InputTag
from mlflow.store.artifact.artifact_repository_registry import get_artifact_repository

ATTACHED = ("report.html", "summary.csv", "trials.csv", "images.csv", "tables", "figures")
FILES_TAG, DATA_TAG = "orchestrate.files", "orchestrate.data"


def attach(tracker: Tracker, study: StudyRecord) -> None:
    """A tag written after each step says what a run holds, so only what is missing or stale is done again."""
    if not os.environ.get("MLFLOW_TRACKING_URI"):
        relocate(study.folder)  # Or a copy of a study would write into the original.
    best = winner(ranking(study))
    save_views(tracker.client, tracker.client.get_experiment(tracker.experiment), study)
    _attach_data(tracker, study)
    # Without a winner there is still a report, which says why.
    _attach_files(tracker, study.folder, tracker.arm_run(best.arm if best else study.arms[0]))
    log_winner(tracker, best)


def _attach_data(tracker: Tracker, study: StudyRecord) -> None:
    data, runs = study.data, {tracker.arm_run(arm) for arm in study.arms}
    profile = {"images": data.images, "classes": data.classes, "known_leaf_share": data.known_leaf_share}
    # MLflow needs a source, and `code` is the one that names no place to fetch from.
    dataset = Dataset(data.name[:500], data.fingerprint, "code", '{"tags": {}}', profile=json.dumps(profile))
    used = DatasetInput(dataset, [InputTag("mlflow.data.context", "training")])
    for run, tags in tracker.runs.values():
        if run in runs and tags.get(DATA_TAG) != data.fingerprint:
            tracker.client.log_inputs(run, [used])
            # Also because MLflow's compare view shows an error if only some of the runs have a file.
            tracker.client.log_dict(run, vars(data), "data.json")
            _mark(tracker, run, tags, DATA_TAG, data.fingerprint)


def _attach_files(tracker: Tracker, folder: Path, holder: str) -> None:
    """Only the `holder` run has them, so that nobody opens the report of an earlier standing."""
    places = [folder / name for name in ATTACHED if (folder / name).exists()]
    files = [file for place in places for file in (place, *sorted(place.rglob("*"))) if file.is_file()]
    key = key_of([(str(file.relative_to(folder)), file_digest(file)) for file in files])
    for run, tags in tracker.runs.values():
        wanted = key if run == holder else "none"
        if tags.get(FILES_TAG, "none") == wanted:
            continue
        _mark(tracker, run, tags, FILES_TAG, "changing")
        store = get_artifact_repository(
            tracker.client.get_run(run).info.artifact_uri, tracker.client.tracking_uri
        )
        for stale in {item.path for item in store.list_artifacts()}.intersection(ATTACHED):
            store.delete_artifacts(stale)
        for file in files if run == holder else []:
            store.log_artifact(
                str(file), None if file.parent == folder else file.parent.relative_to(folder).as_posix()
            )
            tracker.beat()
        _mark(tracker, run, tags, FILES_TAG, wanted)


def _mark(tracker: Tracker, run: str, tags: dict[str, str], name: str, value: str) -> None:
    tracker.client.set_tag(run, name, value)
    tags[name] = value
    tracker.beat()
