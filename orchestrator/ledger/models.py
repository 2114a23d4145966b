"""Saved models on disk: `models/<trial>/` for each arm, and `model/` for the winner."""

import filecmp
import json
import shutil
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from orchestrator.errors import UserError
from orchestrator.files import remove, replacing, sync_names, write_durably
from orchestrator.ledger.records import Trial

FORMAT_VERSION = 1
CARD = "model.json"
WEIGHTS = "model.safetensors"
CODE = "preprocess.py"


@dataclass(frozen=True)
class ModelCard:
    classes: list[str]
    recipe: dict[str, Any]
    """A user's preprocessing is `preprocess.py:function`, a file in the model's folder."""
    temperature: float
    arm: str
    trial: int
    stage: str
    data: str
    format_version: int = FORMAT_VERSION


def model_folder(study_folder: Path, trial: Trial) -> Path:
    return study_folder / "models" / str(trial.id)


def write_model(folder: Path, card: ModelCard, weights: bytes) -> None:
    """`card.recipe` names the user's preprocessing file where it now is; the model gets its own copy."""
    content = asdict(card)
    code, _, function = card.recipe["preprocess"].rpartition(":")
    if card.recipe["weights"]:
        content["recipe"]["weights"] = Path(card.recipe["weights"]).name
    with replacing(folder) as scratch:
        write_durably(scratch / WEIGHTS, weights)
        if code:
            write_durably(scratch / CODE, Path(code).read_bytes())
            content["recipe"]["preprocess"] = f"{CODE}:{function}"
        write_durably(scratch / CARD, json.dumps(content, indent=2).encode())
    sync_names(folder.parent)


def drop_stray_models(study_folder: Path, trials: list[Trial]) -> None:
    """Those that the ledger does not list, which a crash between the two writes leaves."""
    listed = {model_folder(study_folder, trial) for trial in trials if trial.has_model}
    for folder in set(study_folder.glob("models/*")) - listed:
        if folder.name.isdigit():
            remove(folder)


def read_card(folder: Path) -> ModelCard:
    try:
        content = json.loads((folder / CARD).read_bytes())
        if content["format_version"] > FORMAT_VERSION:
            raise UserError(
                f"The model in {folder} has format version {content['format_version']}, and this release "
                f"reads up to {FORMAT_VERSION}. Upgrade orchestrate to open it."
            )
        return ModelCard(**content)
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise UserError(f"{folder / CARD} is not a readable model description ({error}).") from None


def copy_model(source: Path, target: Path) -> None:
    """A real copy, so that nothing done to the winner's folder can harm the arm's own."""
    names = [file.name for file in source.iterdir() if file.is_file()]
    filecmp.clear_cache()
    if filecmp.cmpfiles(source, target, names, shallow=False)[0] == names:
        return
    with replacing(target) as scratch:
        scratch.mkdir()
        for name in names:  # `copytree` would hide a full disk inside an error of its own.
            shutil.copy2(source / name, scratch / name)
