"""The winner as an MLflow model. It is put together from files, without torch and without being loaded."""

import json
import platform
import shutil
import tempfile
import zipfile
from importlib.metadata import version
from pathlib import Path
from typing import Any

from mlflow import pyfunc
from mlflow.entities import LoggedModelOutput, LoggedModelStatus
from mlflow.models import Model, ModelSignature
from mlflow.store.artifact.artifact_repository_registry import get_artifact_repository
from mlflow.types import ColSpec, Schema

from orchestrator.errors import UserError
from orchestrator.hashing import file_digest
from orchestrator.ledger.models import CARD, CODE, WEIGHTS, read_card
from orchestrator.ledger.records import StudyRecord, Trial
from orchestrator.tracking.names import marked, model_name
from orchestrator.tracking.store import STORE, rename_model, uses_own_store
from orchestrator.tracking.tracker import Tracker, final_metrics
from orchestrator.tracking.views import description

PACKAGE = Path(__file__).parents[1]
SCRIPT = Path(__file__).with_name("pyfunc_model.py")
REQUIREMENTS = (
    *("mlflow", "numpy", "opencv-python-headless", "pandas", "pillow", "pillow-heif", "pydantic"),
    *("psutil", "safetensors", "timm", "torch", "torchvision"),
)
"""What loading and predicting import. Orchestrate itself is on no index, and travels inside the model."""
SIGNATURE = ModelSignature(
    Schema([ColSpec("binary", "image")]),
    Schema(
        [
            ColSpec("string", "label"),
            ColSpec("double", "confidence"),
            ColSpec("string", "error"),
            ColSpec("boolean", "familiar", required=False),
        ]
    ),
)
USAGE = """{standing} To load it{where}:

```python
from pathlib import Path
import mlflow, pandas as pd
{connect}
model = mlflow.pyfunc.load_model("models:/{model_id}")
model.predict(pd.DataFrame({{"image": [Path("photo.jpg").read_bytes()]}}))
```
"""


def log_winner(tracker: Tracker, study: StudyRecord, best: Trial | None) -> str | None:
    """Log the model of the trial `best`, mark all others as superseded, and return its id.

    A model counts once it is READY, which comes last, so one that was cut short is finished next time.
    """
    folder, trials = study.folder / "model", {str(trial.id): trial for trial in study.trials}
    logged = {model.tags["orchestrate.key"]: model for model in logged_models(tracker)}
    if best and _trial_saved_in(folder) == best.id:
        if (key := file_digest(folder / CARD)) not in logged:
            logged[key] = _create(tracker, best, key)
        if (current := logged[key]).status != LoggedModelStatus.READY:
            _fill(tracker, current, folder)
    else:
        current = next((m for m in logged.values() if best and m.tags["trial"] == str(best.id)), None)
    for model in logged.values():
        if model.name == "winner":
            _remove_users_files(tracker, model)
        _label(tracker, model, trials.get(model.tags["trial"]), superseded=model is not current)
    return current.model_id if current else None


def logged_models(tracker: Tracker) -> list[Any]:
    query = f"tags.`orchestrate.study` = '{tracker.study.id}'"
    page = tracker.client.search_logged_models([tracker.experiment], query)
    models = list(page)
    while page.token:
        page = tracker.client.search_logged_models([tracker.experiment], query, page_token=page.token)
        models += page
    return models


def _trial_saved_in(folder: Path) -> int | None:
    try:
        return read_card(folder).trial
    except UserError:
        return None


def _remove_users_files(tracker: Tracker, model: Any) -> None:
    """Remove the copies of users' own files from a model of the first release, which logged all of `model/`."""
    store = get_artifact_repository(model.artifact_location, tracker.client.tracking_uri)
    for item in store.list_artifacts("model"):
        if item.path.removeprefix("model/") not in (CARD, WEIGHTS, CODE):
            store.delete_artifacts(item.path)


def _create(tracker: Tracker, trial: Trial, key: str) -> Any:
    arm = tracker.arms[trial.arm]
    tags = {"arm": arm.name, "trial": str(trial.id), "superseded": "false"}
    tags |= {"orchestrate.study": tracker.study.id, "orchestrate.key": key}
    name = marked(model_name(trial, tracker.names[arm.id]), superseded=False)
    return tracker.client.create_logged_model(tracker.experiment, name, tracker.arm_run(arm).id, tags)


def _label(tracker: Tracker, model: Any, trial: Trial | None, superseded: bool) -> None:
    """Bring the model's scores, name, tags and description up to date."""
    own = uses_own_store()
    if trial:
        run = tracker.runs.get(f"trial {trial.id}")
        if run and not model.metrics and (scores := final_metrics(trial, model.model_id)):
            tracker.client.log_batch(run.id, scores)
        if own and model.name != (name := marked(model_name(trial, tracker.names[trial.arm]), superseded)):
            rename_model(tracker.study.folder, model.model_id, name)
    usage = USAGE.format(
        standing="**Superseded:** this is no longer the winner's model."
        if superseded
        else "The winner's model.",
        where=", in the study's folder" if own else ", with `MLFLOW_TRACKING_URI` set as for the sweep",
        connect=f'\nmlflow.set_tracking_uri("sqlite:///{STORE}")' if own else "",
        model_id=model.model_id,
    )
    tags = {"superseded": str(superseded).lower()} | description(model.tags, usage)
    if not tags.items() <= model.tags.items():
        tracker.client.set_logged_model_tags(model.model_id, tags)
    tracker.heartbeat()


def _fill(tracker: Tracker, model: Any, folder: Path) -> None:
    client, run = tracker.client, model.source_run_id
    with tempfile.TemporaryDirectory(prefix="orchestrate-") as scratch:
        _assemble(Path(scratch), folder, Model(run_id=run, model_id=model.model_id, signature=SIGNATURE))
        tracker.heartbeat()
        client.log_model_artifacts(model.model_id, scratch)
    if model.model_id not in [output.model_id for output in client.get_run(run).outputs.model_outputs]:
        client.log_outputs(run, [LoggedModelOutput(model.model_id, step=0)])
    client.finalize_logged_model(model.model_id, "READY")
    tracker.heartbeat()


def _assemble(target: Path, folder: Path, mlmodel: Model) -> None:
    """Write the files of an MLflow model from code.

    `pyfunc.save_model` writes the same, but spends a second scanning every installed package, records this
    machine's paths, and copies the working folder's uv files, which may hold an index's password.
    """
    for name in (CARD, *read_card(folder).files):  # Users may keep other files there.
        (target / "model" / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(folder / name, target / "model" / name)
    shutil.copyfile(SCRIPT, target / SCRIPT.name)
    # One file, since a tracking server takes a request for each.
    with zipfile.ZipFile(target / "orchestrator.zip", "w", strict_timestamps=False) as archive:
        for file in sorted(PACKAGE.rglob("*.py")):
            archive.write(file, file.relative_to(PACKAGE.parent))
    _write_environment(target)
    pyfunc.add_to_model(
        mlmodel,
        loader_module="mlflow.pyfunc.loaders.code_model",
        model_code_path=SCRIPT.name,
        artifacts={"model": {"path": "model"}, "package": {"path": "orchestrator.zip"}},
        conda_env="conda.yaml",
        python_env="python_env.yaml",
    )
    mlmodel.save(str(target / "MLmodel"))


def _write_environment(target: Path) -> None:
    # A local label such as +cpu names a build that the index does not have.
    pins = [f"{name}=={version(name).partition('+')[0]}" for name in REQUIREMENTS]
    python = platform.python_version()
    virtualenv = {"python": python, "build_dependencies": ["pip"], "dependencies": ["-r requirements.txt"]}
    conda = {"channels": ["conda-forge"], "dependencies": [f"python={python}", "pip", {"pip": pins}]}
    (target / "requirements.txt").write_text("\n".join(pins))
    (target / "python_env.yaml").write_text(json.dumps(virtualenv))  # JSON is YAML.
    (target / "conda.yaml").write_text(json.dumps(conda))
