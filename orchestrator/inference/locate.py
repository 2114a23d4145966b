"""From the folder that a user names to one saved model."""

from pathlib import Path
from typing import NamedTuple

import numpy as np

from orchestrator.errors import UserError, did_you_mean
from orchestrator.ledger.models import CARD, model_folder, read_card
from orchestrator.ledger.standings import Standing, in_order, ranking, winner
from orchestrator.ledger.store import FILE, open_ledger, read_study


def locate(folder: Path, arm: str | None) -> Path:
    """The ledger comes before `model/`, which a running or killed sweep has not yet brought up to date."""
    if (folder / FILE).is_file():
        return _in_study(folder, arm)
    found = next((place for place in (folder, folder / "model") if (place / CARD).is_file()), None)
    if found is None:
        problem = "holds no model" if folder.exists() else "does not exist"
        raise UserError(f"{folder} {problem}. Give the output folder of a sweep, or its model folder.")
    if arm is not None and _squeezed(arm) != _squeezed(held := read_card(found).arm):
        raise UserError(f"{folder} holds only the arm '{held}'. For another, give the study's folder.")
    return found


class SeenImages(NamedTuple):
    digests: set[str]
    files: list[str]
    signatures: np.ndarray | None
    """Format 1 did not store them."""


def seen_images(folder: Path, trial: int) -> SeenImages | None:
    """The images that a trial was trained or validated on. A model folder alone does not say."""
    if not (folder / FILE).is_file():
        return None
    with open_ledger(folder) as ledger:
        study = ledger.read()
        found = next((each for each in study.trials if each.id == trial), None)
        if not found or found.arm not in [arm.id for arm in study.arms]:
            return None
        rows = ledger.parts(study)[found.recipe.cohort.label].rows("validation", *found.stage.trains_on)
        images, signatures = ledger.images(study.data.fingerprint), ledger.signatures(study.data.fingerprint)
    digests, files = {images.digests[row] for row in rows}, [images.files[row] for row in rows]
    return SeenImages(digests, files, None if signatures is None else signatures[rows])


def _in_study(folder: Path, arm: str | None) -> Path:
    cohorts = ranking(read_study(folder))
    chosen = winner(cohorts) if arm is None else _named(arm, in_order(cohorts))
    if not chosen or not chosen.model:
        owner = f"The study in {folder}" if arm is None else f"The arm '{arm}'"
        raise UserError(f"{owner} has no model yet. `orchestrate status` shows how far it has got.")
    own = model_folder(folder, chosen.model)
    # Someone who needs only the winner may have left `models/` behind.
    return own if own.is_dir() or chosen is not winner(cohorts) else folder / "model"


def _named(name: str, arms: list[Standing]) -> Standing:
    """By its whole name, or by as many of its settings as tell it from the others."""
    found = [arm for arm in arms if _squeezed(arm.arm.name) == _squeezed(name)]
    found = found or [arm for arm in arms if _settings(name) <= _settings(arm.arm.name)]
    if len(found) == 1:
        return found[0]
    if found:
        names = "".join(f"\n  {arm.arm.name}" for arm in found[:10])
        raise UserError(f"'{name}' fits {len(found)} arms. Name one of them in full:{names}")
    advice = did_you_mean(name, [arm.arm.name for arm in arms]) or "summary.csv lists them."
    raise UserError(f"The study has no arm '{name}'. {advice}")


def _settings(name: str) -> set[str]:
    return set(name.replace(",", " ").split())


def _squeezed(name: str) -> str:
    return "".join(name.split())
