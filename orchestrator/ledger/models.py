"""Saved models on disk: `models/<trial>/` for each arm, and `model/` for the winner.

Users keep files of their own in these folders, so a model is written and removed file by file. Its description is
the first to go and the last to come, so a folder that has one is whole.
"""

import json
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Annotated

import numpy as np
import safetensors.numpy
from pydantic import BaseModel, ConfigDict, Field, ValidationError

from orchestrator.errors import UserError
from orchestrator.files import set_aside, without_home, write_durably
from orchestrator.ledger.card_text import card_text
from orchestrator.ledger.records import Trial
from orchestrator.metrics import Scores
from orchestrator.study.recipe import ResolvedRecipe
from orchestrator.training.familiarity import Familiarity

FORMAT_VERSION = 2
CARD = "model.json"
WEIGHTS = "model.safetensors"
CODE = "preprocess.py"
CodeFile = Annotated[str, Field(pattern=r"^(preprocess|code/(preprocess|model|loss)/(\w+/)*[^/\\]*)\.py$")]
FAMILIARITY = "familiarity.safetensors"
TEXT = "model-card.md"


class ModelCard(BaseModel):
    """The content of `model.json`. Format 1 lacks the fields that have defaults."""

    model_config = ConfigDict(frozen=True)

    classes: Annotated[list[str], Field(min_length=2)]
    recipe: ResolvedRecipe
    """It names the user's functions by their files in the model's folder."""
    temperature: Annotated[float, Field(gt=0, allow_inf_nan=False)]
    arm: str
    trial: int
    stage: str
    data: str
    test: Scores | None = None
    """This very model's scores on the test images. None if it is untested."""
    external: dict[str, Scores] = {}
    """The same on each external set, by its name."""
    images: int | None = None
    """How many it was trained on."""
    credit: str = ""
    synthetic: bool = False
    licence: str = ""
    """Of the pretrained weights, as timm gives it."""
    knows_familiar: bool = False
    """Whether the folder describes the features of the training images."""
    code: list[CodeFile] = []
    """The user's Python files. Format 1 had only `preprocess.py`, and did not list it."""
    smoke: bool = False
    format_version: int = FORMAT_VERSION

    @property
    def code_files(self) -> list[str]:
        return self.code or [CODE] * bool(self.recipe.code)

    @property
    def files(self) -> list[str]:
        """The other files of the model's folder that belong to the model."""
        held = {
            WEIGHTS: True,
            FAMILIARITY: self.knows_familiar,
            TEXT: self.format_version > 1,
        }
        return [name for name, there in held.items() if there] + self.code_files


def model_folder(study_folder: Path, trial: Trial) -> Path:
    return study_folder / "models" / str(trial.id)


def write_model(
    folder: Path, card: ModelCard, weights: bytes, familiarity: Familiarity[np.ndarray] | None = None
) -> None:
    """`card.recipe` names the user's files where they now are. The model gets its own copy of the code."""
    files, recipe = {WEIGHTS: weights}, card.recipe
    for setting, ref in card.recipe.code.items():
        sources = ref.read().files
        alone = setting == "preprocess" and len(sources) == 1
        places = {name: CODE if alone else f"code/{setting}/{name}" for name in sources}
        files |= {places[name]: source for name, source in sources.items()}
        recipe = recipe.replace(**{setting: str(ref.at(places[ref.file.name]))})
    card = card.model_copy(update={"code": sorted(files.keys() - {WEIGHTS})})
    if recipe.weights:
        recipe = recipe.replace(weights=Path(recipe.weights).name)
    if familiarity:
        files[FAMILIARITY] = safetensors.numpy.save(familiarity._asdict())
    shared = {"recipe": recipe, "knows_familiar": bool(familiarity), "arm": without_home(card.arm)}
    card = card.model_copy(update=shared)
    _write(folder, files | {TEXT: card_text(card).encode()}, card.model_dump_json(indent=2).encode())


def copy_model(source: Path, target: Path) -> None:
    """Make a real copy, so that nothing done to the winner's folder can harm the arm's own."""
    card = read_card(source)
    files = {name: (source / name).read_bytes() for name in (*card.files, CARD) if name != TEXT}
    same = all(
        (target / name).is_file() and (target / name).read_bytes() == new for name, new in files.items()
    )
    # The text is only derived, so its loss must not stop the copy. While the model is the same, an edit stays.
    if TEXT in card.files:
        same, files[TEXT] = same and (target / TEXT).exists(), card_text(card).encode()
    if not same:
        _write(target, files, files.pop(CARD))


def remove_model(folder: Path) -> None:
    """Remove the model's own files, and the folder if nothing else is in it."""
    names = [WEIGHTS]
    with suppress(UserError):
        card = read_card(folder)
        edited = (folder / TEXT).is_file() and (folder / TEXT).read_bytes() != card_text(card).encode()
        names = [name for name in card.files if not (edited and name == TEXT)]
    for name in (CARD, *names):
        (folder / name).unlink(missing_ok=True)
    for emptied in sorted({parent for name in names for parent in Path(name).parents}, reverse=True):
        with suppress(OSError):
            (folder / emptied).rmdir()


def read_card(folder: Path) -> ModelCard:
    try:
        content = json.loads((folder / CARD).read_bytes())
        if content["format_version"] > FORMAT_VERSION:
            raise UserError(
                f"The model in {folder} has format version {content['format_version']}, and this release "
                f"reads up to {FORMAT_VERSION}. Upgrade orchestrate to open it."
            )
        return ModelCard.model_validate(content)
    except ValidationError as error:
        first = error.errors()[0]
        raise unusable_card(folder, f"{'.'.join(map(str, first['loc']))}: {first['msg']}") from None
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise UserError(f"{folder / CARD} is not a readable model description ({error}).") from None


def unusable_card(folder: Path, reason: str) -> UserError:
    return UserError(f"{folder / CARD} is not a usable model description ({reason}).")


def _write(folder: Path, files: Mapping[str, bytes], card: bytes) -> None:
    remove_model(folder)
    for name, content in {**files, CARD: card}.items():
        if (folder / name).exists() and (folder / name).read_bytes() != content:
            set_aside(folder / name)
        write_durably(folder / name, content)
