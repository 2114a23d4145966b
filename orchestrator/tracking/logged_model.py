"""The winner as an MLflow model. It is put together from files, without torch and without being loaded."""

import json
import platform
import shutil
import tempfile
import zipfile
from importlib.metadata import version
from pathlib import Path
from typing import Any

from orchestrator.hashing import file_digest
from orchestrator.ledger.models import CARD
from orchestrator.ledger.standings import Standing
from orchestrator.tracking.tracker import Tracker

# isort: split
# After `tracking`, which turns telemetry off.
from mlflow import pyfunc
from mlflow.entities import LoggedModelOutput, LoggedModelStatus
from mlflow.models import Model, ModelSignature
from mlflow.types import ColSpec, Schema

NAME = "winner"
PACKAGE = Path(__file__).parents[1]
SCRIPT = Path(__file__).with_name("pyfunc_model.py")
REQUIREMENTS = (
    *("mlflow", "numpy", "opencv-python-headless", "pandas", "pillow", "pillow-heif", "pydantic"),
    *("psutil", "safetensors", "timm", "torch", "torchvision"),
)
"""What loading and predicting import. Orchestrate itself is on no index, and travels inside the model."""
SIGNATURE = ModelSignature(
    Schema([ColSpec("binary", "image")]),
    Schema([ColSpec("string", "label"), ColSpec("double", "confidence"), ColSpec("string", "error")]),
)


def log_winner(tracker: Tracker, best: Standing | None) -> None:
    """A model counts once it is READY, which comes last, so one that was cut short is finished next time."""
    folder, client = tracker.study.folder / "model", tracker.client
    key = file_digest(folder / CARD) if (folder / CARD).is_file() else None
    logged = {model.tags["orchestrate.key"]: model for model in logged_models(tracker)}
    if key and best and best.model:
        if key not in logged:
            logged[key] = _created(tracker, best, key)
        if logged[key].status != LoggedModelStatus.READY:
            _fill(tracker, logged[key], folder)
    for held, model in logged.items():
        if model.tags["superseded"] != (superseded := str(held != key).lower()):
            client.set_logged_model_tags(model.model_id, {"superseded": superseded})


def logged_models(tracker: Tracker) -> list[Any]:
    query = f"tags.`orchestrate.study` = '{tracker.study.id}'"
    page = tracker.client.search_logged_models([tracker.experiment], query)
    models = list(page)
    while page.token:
        page = tracker.client.search_logged_models([tracker.experiment], query, page_token=page.token)
        models += page
    return models


def _created(tracker: Tracker, best: Standing, key: str) -> Any:
    assert best.model
    tags = {"arm": best.arm.name, "trial": str(best.model.id), "superseded": "false"}
    tags |= {"orchestrate.study": tracker.study.id, "orchestrate.key": key}
    return tracker.client.create_logged_model(tracker.experiment, NAME, tracker.arm_run(best.arm), tags)


def _fill(tracker: Tracker, model: Any, folder: Path) -> None:
    client, run = tracker.client, model.source_run_id
    with tempfile.TemporaryDirectory(prefix="orchestrate-") as scratch:
        _assemble(Path(scratch), folder, Model(run_id=run, model_id=model.model_id, signature=SIGNATURE))
        tracker.beat()
        client.log_model_artifacts(model.model_id, scratch)
    if model.model_id not in [output.model_id for output in client.get_run(run).outputs.model_outputs]:
        client.log_outputs(run, [LoggedModelOutput(model.model_id, step=0)])
    client.finalize_logged_model(model.model_id, "READY")
    tracker.beat()


def _assemble(target: Path, folder: Path, description: Model) -> None:
    """The layout of a model from code.

    `pyfunc.save_model` writes the same, but spends a second scanning every installed package, records this
    machine's paths, and copies the working folder's uv files, which may hold an index's password.
    """
    shutil.copytree(folder, target / "model")
    shutil.copyfile(SCRIPT, target / SCRIPT.name)
    # One file, since a tracking server takes a request for each.
    with zipfile.ZipFile(target / "orchestrator.zip", "w", strict_timestamps=False) as archive:
        for file in sorted(PACKAGE.rglob("*.py")):
            archive.write(file, file.relative_to(PACKAGE.parent))
    _write_environment(target)
    pyfunc.add_to_model(
        description,
        loader_module="mlflow.pyfunc.loaders.code_model",
        model_code_path=SCRIPT.name,
        artifacts={"model": {"path": "model"}, "package": {"path": "orchestrator.zip"}},
        conda_env="conda.yaml",
        python_env="python_env.yaml",
    )
    description.save(str(target / "MLmodel"))


def _write_environment(target: Path) -> None:
    # A local label such as +cpu names a build that the index does not have.
    pins = [f"{name}=={version(name).partition('+')[0]}" for name in REQUIREMENTS]
    python = platform.python_version()
    virtualenv = {"python": python, "build_dependencies": ["pip"], "dependencies": ["-r requirements.txt"]}
    conda = {"channels": ["conda-forge"], "dependencies": [f"python={python}", "pip", {"pip": pins}]}
    (target / "requirements.txt").write_text("\n".join(pins))
    (target / "python_env.yaml").write_text(json.dumps(virtualenv))  # JSON is YAML.
    (target / "conda.yaml").write_text(json.dumps(conda))
