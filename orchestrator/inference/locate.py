"""From the folder that a user names to one saved model."""

from pathlib import Path
from typing import NamedTuple

import numpy as np

from orchestrator.data.inspection import read_again
from orchestrator.data.parallel import in_parallel
from orchestrator.data.preprocess import Preprocessor
from orchestrator.data.splits import Split, SplitKey
from orchestrator.errors import UserError, did_you_mean
from orchestrator.ledger.models import CARD, ModelCard, model_folder, read_card
from orchestrator.ledger.records import ImageRecords, Trial
from orchestrator.ledger.standings import Standing, in_order, ranking, winner
from orchestrator.ledger.store import FILE, open_ledger, read_study
from orchestrator.training.familiarity import evenly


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


class Labelled(NamedTuple):
    pixels: np.ndarray
    """N × size × size × 3 bytes."""
    labels: np.ndarray


def seen_images(folder: Path, trial: int) -> SeenImages | None:
    """The images that a trial was trained or validated on. A model folder alone does not say."""
    if not (found := _trial_data(folder, trial)):
        return None
    record, split, images, signatures = found
    rows = split.rows("validation", *record.stage.trains_on)
    digests, files = {images.digests[row] for row in rows}, [images.files[row] for row in rows]
    return SeenImages(digests, files, None if signatures is None else signatures[rows])


def sample_images(folder: Path, card: ModelCard, part: str, most: int, preprocess: Preprocessor) -> Labelled:
    """At most `most` images of a part of the model's split."""
    if not (found := _trial_data(folder, card.trial)):
        raise UserError(
            f"--int8 needs the images that the model learnt from, and {folder} does not record them. "
            "Give the study's output folder."
        )
    _, split, images, _ = found
    rows, size = evenly(split.rows(part), most), card.recipe.image_size

    def pixels(row: int) -> np.ndarray:
        return read_again(images.files[row], images.digests[row], size, {}).square(size)

    try:
        resized = list(in_parallel(pixels, rows.tolist()))
    except UserError as error:
        raise UserError(
            f"--int8 needs the images that the model learnt from. {error}\n"
            "If they have moved, run the sweep again with --data and their new place."
        ) from None
    return Labelled(np.stack([preprocess(each) for each in resized]), np.array(images.labels)[rows])


def _trial_data(folder: Path, trial: int) -> tuple[Trial, Split, ImageRecords, np.ndarray | None] | None:
    """A trial of one of the study's present arms, with its split, images and their signatures."""
    if not (folder / FILE).is_file():
        return None
    with open_ledger(folder) as ledger:
        study = ledger.read()
        found = next((each for each in study.trials if each.id == trial), None)
        if not found or found.arm not in [arm.id for arm in study.arms]:
            return None
        key, cohort = study.data.fingerprint, found.recipe.cohort
        splits = ledger.splits(study.settings.seed)[key]
        split = splits.get(SplitKey(cohort, found.stage.draw(found.number)), splits[SplitKey(cohort)])
        return found, split, ledger.images(key), ledger.signatures(key)


def _in_study(folder: Path, arm: str | None) -> Path:
    cohorts = ranking(read_study(folder))
    chosen = winner(cohorts) if arm is None else _named(arm, in_order(cohorts))
    if not chosen or not chosen.model:
        owner = f"The study in {folder}" if arm is None else f"The arm '{arm}'"
        earlier = f" That of an earlier run is {folder / 'model'}." * (folder / "model" / CARD).is_file()
        raise UserError(f"{owner} has no model yet. `orchestrate status` shows how far it has got.{earlier}")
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
