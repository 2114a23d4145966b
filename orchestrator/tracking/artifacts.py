"""What a study attaches to its MLflow runs: the data set's identity, the report, and the winner's model."""

import base64
import hashlib
import json
import re
import tempfile
from pathlib import Path
from typing import Any

from mlflow.entities import Dataset, DatasetInput, InputTag
from mlflow.store.artifact.artifact_repository_registry import get_artifact_repository

from orchestrator.files import without_home
from orchestrator.hashing import file_digest, key_of
from orchestrator.ledger.records import StudyRecord
from orchestrator.ledger.standings import ranking, winner
from orchestrator.report.writer import PAGE, STAMP
from orchestrator.tracking.logged_model import log_winner
from orchestrator.tracking.store import relocate, uses_own_store
from orchestrator.tracking.tracker import StoredRun, Tracker
from orchestrator.tracking.views import describe_study, save_views

TABLES = ("summary.csv", "trials.csv", "images.csv")
MANIFEST = "attached.json"
FILES_TAG, DATA_TAG = "orchestrate.files", "orchestrate.data"
_BEFORE_MANIFESTS = (PAGE, *TABLES, "tables", "figures")
_TEXT = (".html", ".csv", ".md", ".tex", ".bib")
_SCROLL = (
    "addEventListener('click', event => { const link = event.target.closest('a'); if (link) {"
    " event.preventDefault();"
    " document.getElementById(link.getAttribute('href').slice(1)).scrollIntoView(); } });"
)


def attach(tracker: Tracker, study: StudyRecord) -> None:
    """Attach whatever is missing or stale. A tag written after each step says what a run holds."""
    if uses_own_store():
        relocate(study.folder)  # Or a copy of a study would write into the original.
    best = winner(ranking(study))
    save_views(tracker.client, tracker.client.get_experiment(tracker.experiment), study)
    _attach_data(tracker, study)
    # Without a winner there is still a report, which says why.
    holder = tracker.arm_run(best.arm if best else study.arms[0])
    _attach_files(tracker, study.folder, holder)
    describe_study(tracker, study, holder, log_winner(tracker, study, best.model if best else None))


def _attach_data(tracker: Tracker, study: StudyRecord) -> None:
    data = json.loads(without_home(json.dumps(vars(study.data), ensure_ascii=False)))
    profile = json.dumps({name: data[name] for name in ("images", "classes", "known_leaf_share")})
    # MLflow needs a source, and `code` is the one that names no place to fetch from.
    dataset = Dataset(data["name"][:500], data["fingerprint"], "code", '{"tags": {}}', profile=profile)
    used = DatasetInput(dataset, [InputTag("mlflow.data.context", "training")])
    for run in map(tracker.arm_run, study.arms):
        if run.tags.get(DATA_TAG) != (key := key_of(data)):
            tracker.client.log_inputs(run.id, [used])
            # Also because MLflow's compare view shows an error if only some of the runs have a file.
            _log_json(_artifacts_of(tracker, run), "data.json", data)
            tracker.set_tags(run, {DATA_TAG: key})


def _attach_files(tracker: Tracker, folder: Path, holder: StoredRun) -> None:
    """Give the report and tables to the `holder` run alone, so that nobody opens those of an earlier ranking."""
    names = _own_files(folder)
    key = key_of({name: file_digest(folder / name) for name in names})
    for run in tracker.runs.values():
        wanted = key if run is holder else "none"
        if run.tags.get(FILES_TAG, "none") == wanted:
            continue
        tracker.set_tags(run, {FILES_TAG: "changing"})
        store = _artifacts_of(tracker, run)
        with tempfile.TemporaryDirectory(prefix="orchestrate-") as scratch:
            for stale in _attached_earlier(store, scratch):
                store.delete_artifacts(stale)
                tracker.heartbeat()
            if run is holder:
                _log_json(store, MANIFEST, names)
                for name in names:
                    copy = _copy_to_share(folder / name, Path(scratch))
                    store.log_artifact(str(copy), name.rpartition("/")[0] or None)
                    tracker.heartbeat()
        tracker.set_tags(run, {FILES_TAG: wanted})


def _artifacts_of(tracker: Tracker, run: StoredRun) -> Any:
    """The run's artifact repository. The client's own calls remember its place from before a folder was copied."""
    location = tracker.client.get_run(run.id).info.artifact_uri
    return get_artifact_repository(location, tracker.client.tracking_uri)


def _log_json(store: Any, name: str, content: object) -> None:
    with tempfile.TemporaryDirectory(prefix="orchestrate-") as scratch:
        (file := Path(scratch, name)).write_text(json.dumps(content, indent=2))
        store.log_artifact(str(file))


def _own_files(folder: Path) -> list[str]:
    """The tables and the report's files, without any that users keep among them, or the bulky predictions."""
    listed = json.loads((folder / STAMP).read_bytes())["files"] if (folder / STAMP).exists() else []
    return sorted(
        name
        for name in {PAGE, *TABLES, *listed}
        if not name.startswith("predictions/")
        and (folder / name).is_file()
        and (folder / name).resolve().is_relative_to(folder.resolve())
    )


def _attached_earlier(store: Any, scratch: str) -> list[str]:
    """The artifacts that `_attach_files` gave a run, the list of them last. Users may have logged others."""
    held = {item.path for item in store.list_artifacts()}
    if MANIFEST not in held:
        return list(held.intersection(_BEFORE_MANIFESTS))
    names = json.loads(Path(store.download_artifacts(MANIFEST, scratch)).read_bytes())
    stale = held.intersection(names)
    for folder in held.intersection(name.rpartition("/")[0] for name in names):
        inside = {item.path for item in store.list_artifacts(folder)}
        stale |= {folder} if inside.issubset(names) else inside.intersection(names)
    return [*stale, MANIFEST]


def _copy_to_share(file: Path, scratch: Path) -> Path:
    """The file as it is attached. Text loses the home folder, which an earlier release may have left in it."""
    if file.suffix not in _TEXT:
        return file
    text = without_home(file.read_bytes().decode(errors="surrogateescape"))
    copy = scratch / file.name
    copy.write_bytes((_for_frame(text) if file.name == PAGE else text).encode(errors="surrogateescape"))
    return copy


def _for_frame(page: str) -> str:
    """The report for MLflow's sandboxed frame, which follows no link but does run scripts.

    A link within the page scrolls by script. One to a file becomes its path in the list beside the frame.
    """
    page = re.sub(r'<a href="([^"#][^"]*)"[^>]*>.*?</a>', r"<code>\1</code>", page)
    digest = base64.b64encode(hashlib.sha256(_SCROLL.encode()).digest()).decode()
    page = page.replace("default-src 'none';", f"default-src 'none'; script-src 'sha256-{digest}';", 1)
    return page.replace("</head>", f"<script>{_SCROLL}</script>\n</head>", 1)
