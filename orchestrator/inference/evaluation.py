"""A model's score on a labelled set whose classes need not be its own."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np

from orchestrator.data.catalogue import exclusions
from orchestrator.data.inspection import inspect
from orchestrator.data.overlap import known_images, match_classes, same_class
from orchestrator.data.sources.listing import Excluded
from orchestrator.data.survey import Survey, survey
from orchestrator.errors import UserError, did_you_mean
from orchestrator.inference.locate import SeenImages
from orchestrator.inference.model import Diagnosis, Model
from orchestrator.metrics import Predictions, class_scores, confusion, scores
from orchestrator.study.source import DataSpec
from orchestrator.terminal import counted, some, track


@dataclass(frozen=True)
class Evaluation:
    arm: str
    data: str
    images: int
    scores: dict[str, float]
    """Every metric that these images allow, as a sweep computes it."""
    mean_confidence: float
    per_class: list[dict[str, Any]]
    classes: list[str]
    confusion: list[list[int]]
    """Rows are true classes. Rows and columns follow `classes`, which are the model's."""
    matched: dict[str, str]
    only_in_data: dict[str, int]
    only_in_model: list[str]
    excluded: list[dict[str, str]]
    notes: list[str]
    seen: int
    """Images that the model was trained or validated on, their copies, and others with the same leaf id."""
    unseen_scores: dict[str, float] | None
    """Without those. None if there is no other image."""
    familiar_share: float | None
    """Of the scored images, those that are like the training images. None if the model cannot tell."""
    familiar_accuracy: float | None
    unfamiliar_accuracy: float | None
    """Each is None where there is no such image."""


def evaluate(
    model: Model,
    spec: DataSpec,
    part: str | None = None,
    pairs: Sequence[str] = (),
    seen: SeenImages | None = None,
) -> Evaluation:
    """Score the model on the data, and again without the images in `seen` and their copies.

    `pairs` are written `THEIRS=OURS`, for classes that the data and the model call by different names.
    """
    found = survey(spec, pooled=True)
    rows = _rows(found, part)
    counts = Counter(found.entries[row].label for row in rows)
    matched = pair_classes(sorted(counts), model.classes, pairs)
    rows = [row for row in rows if found.entries[row].label in matched]
    answers = track(model.diagnose([Path(found.files[row]) for row in rows]), "Scoring", len(rows))
    excluded = exclusions(found)
    trained, unchecked = _trained(found, seen)
    truth: list[int] = []
    scored, new = [], []
    for row, answer in zip(rows, answers, strict=True):
        entry = found.entries[row]
        if answer.error:
            excluded.append(Excluded(entry.path, entry.label, answer.error))
        else:
            if not trained[row]:
                new.append(len(truth))
            truth.append(model.classes.index(matched[entry.label]))
            scored.append(answer)
    if not scored:
        raise UserError(f"No image could be scored. {excluded[-1].path}: {excluded[-1].reason}")
    unseen = _figures(np.array(truth)[new], [scored[at] for at in new], model) if new else {}
    return Evaluation(
        arm=model.saved.card.arm,
        data=found.listing.name,
        **_figures(np.array(truth), scored, model),
        matched=matched,
        only_in_data={label: count for label, count in sorted(counts.items()) if label not in matched},
        only_in_model=[name for name in model.classes if name not in matched.values()],
        excluded=[item._asdict() for item in excluded],
        notes=_notes(found, part, model.saved.card.data if seen is None else None, unchecked),
        seen=len(truth) - len(new),
        unseen_scores=unseen.get("scores"),
        **_by_familiarity([model.classes[label] for label in truth], scored),
    )


def pair_classes(theirs: list[str], ours: list[str], pairs: Sequence[str] = ()) -> dict[str, str]:
    """The model's class for each of the data's. Case, spacing and punctuation are ignored where that is clear."""
    matched = match_classes(theirs, ours)
    asked: dict[str, str] = {}
    for pair in pairs:
        label, name = _pair(pair, theirs, ours)
        if label in asked:
            raise UserError(
                f"--match {asked[label]} and --match {pair} both pair the class '{label}'. Keep one."
            )
        asked[label], matched[label] = pair, name
    if not matched:
        raise UserError(
            f"None of the data's classes ({some(theirs, 10)}) is one of the model's ({some(ours, 10)}). "
            "Put the photos in a folder for each class, or pair the names with --match THEIRS=OURS."
        )
    return matched


def _pair(pair: str, theirs: list[str], ours: list[str]) -> tuple[str, str]:
    """The two classes that `THEIRS=OURS` names. Either may hold an equals sign of its own."""
    for left, right in ((pair[:at], pair[at + 1 :]) for at, letter in enumerate(pair) if letter == "="):
        if (label := same_class(left, theirs)) and (name := same_class(right, ours)):
            return label, name
    left, _, right = pair.partition("=")
    word, owner, names = (right, "model", ours) if same_class(left, theirs) else (left, "data", theirs)
    raise UserError(
        f"--match {pair}: the {owner} has no class '{word}'. Write THEIRS=OURS. {did_you_mean(word, names)}"
    )


def _rows(found: Survey, part: str | None) -> list[int]:
    rows = np.flatnonzero(~found.doubly_labelled).tolist()
    if not rows:
        raise UserError(f"{found.listing.name} has no usable image. `orchestrate audit` says why.")
    if part and not (rows := [row for row in rows if found.entries[row].part == part]):
        raise UserError(f"{found.listing.name} has no {part} part. Leave --part out to score all of it.")
    return rows


def _trained(found: Survey, seen: SeenImages | None) -> tuple[np.ndarray, int]:
    """Which images the model has seen in some form, and for how many of `seen` no copy could be sought."""
    if seen is None:
        return np.zeros(len(found.entries), bool), 0
    signatures, unchecked = seen.signatures, 0
    if signatures is None:
        records, _ = inspect([file for file in seen.files if Path(file).is_file()])
        signatures = records["signature"][records["problem"] == b""]
        unchecked = len(seen.files) - len(signatures)
    return known_images(found, seen.digests, signatures), unchecked


def _figures(truth: np.ndarray, answers: list[Diagnosis], model: Model) -> dict[str, Any]:
    logits, classes = np.stack([answer.logits for answer in answers]), model.classes
    said = Predictions.from_logits(np.arange(len(truth)), truth, logits, model.saved.card.temperature)
    matrix = confusion(truth, logits.argmax(1), len(classes))
    columns = class_scores(matrix)._asdict()
    return {
        "images": len(truth),
        "scores": scores(truth, said),
        "mean_confidence": float(np.mean([answer.confidence for answer in answers])),
        "per_class": [
            {"class": classes[at]} | {name: column[at].item() for name, column in columns.items()}
            for at in np.flatnonzero(matrix.sum(0) + matrix.sum(1))
        ],
        "classes": classes,
        "confusion": matrix.tolist(),
    }


def _by_familiarity(truth: list[str], answers: list[Diagnosis]) -> dict[str, Any]:
    right: dict[bool | None, list[bool]] = {True: [], False: [], None: []}
    for label, answer in zip(truth, answers, strict=True):
        right[answer.familiar].append(answer.label == label)
    return {
        "familiar_share": None if right[None] else len(right[True]) / len(answers),
        "familiar_accuracy": fmean(right[True]) if right[True] else None,
        "unfamiliar_accuracy": fmean(right[False]) if right[False] else None,
    }


def _notes(found: Survey, part: str | None, trained_on: str | None, unchecked: int) -> list[str]:
    notes = list(found.listing.notes)
    if found.has_parts and not part:
        parts = counted(len(set(found.parts.tolist())), "part")
        notes.append(f"The data's {parts} were scored together. --part test scores only the held-out one.")
    if found.listing.name == trained_on:
        notes.append(
            f"The model was trained on data named {trained_on}. To tell its training images from the rest, "
            "give the study's folder in place of the model's."
        )
    if unchecked:
        notes.append(
            f"The study's folder keeps no signatures, and {counted(unchecked, 'training image')} could not be read "
            "at the recorded place. Those are recognised only byte for byte, so a resized copy counts as unseen."
        )
    return notes
