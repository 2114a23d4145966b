"""`orchestrate audit --labels`: the images whose label is probably wrong.

Each image is judged by a linear classifier on a frozen backbone's features that has seen no photo of its leaf.
"""

import base64
import html
import io
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image
from sklearn.decomposition import PCA
from sklearn.exceptions import ConvergenceWarning
from sklearn.linear_model import LogisticRegression
from sklearn.preprocessing import StandardScaler

from orchestrator.cache import cached
from orchestrator.data.catalogue import Catalogue
from orchestrator.data.pixels import pixels
from orchestrator.errors import UserError
from orchestrator.hashing import key_of
from orchestrator.study.backbones import BACKBONES, IMAGE_SIZE, probe_of
from orchestrator.study.defaults import Defaults
from orchestrator.study.recipe import Recipe
from orchestrator.terminal import counted, printable, say
from orchestrator.training.features import features
from orchestrator.training.model import build
from orchestrator.training.model_spec import model_spec
from orchestrator.training.pretrained import fetch

PROBE = probe_of(Recipe(model=BACKBONES[0].name, image_size=IMAGE_SIZE))
"""What `model: auto` tries first, so that an audit and a sweep share their features."""
FOLDS, COMPONENTS = 10, 512
LENGTH = 7
"""Of a typical image's features. Beside the classifier's fixed penalty, it sets how closely that fits."""
CAUGHT = 0.9
"""The list is made just long enough to hold this share of labels that were swapped at random."""
ALWAYS_LISTED, NOT_LEARNT_FROM = 0.05, 0.2
"""A label's probability, as a share of the likeliest class's."""
MOST_SHOWN, MOST_PRINTED = 500, 5
STYLE = """body { font: 15px system-ui, sans-serif; margin: 2em } p { max-width: 50em }
figure { display: inline-block; vertical-align: top; width: 224px; margin: 0 1em 1.5em 0; overflow-wrap: anywhere }"""


class Suspect(NamedTuple):
    row: int
    suggested: int
    probabilities: np.ndarray


def audit_labels(images: Catalogue) -> dict[str, Any]:
    """The findings, ready for JSON. The page is written to the cache, so that no file of the user's changes."""
    found = suspects(probe_features(images), images.labels, images.groups)
    listed = [
        {
            "path": images.paths[row],
            "label": images.classes[images.labels[row]],
            "suggested": images.classes[suggested],
            "label_probability": float(f"{probabilities[images.labels[row]]:.3g}"),
            "suggested_probability": float(f"{probabilities[suggested]:.3g}"),
        }
        for row, suggested, probabilities in found
    ]
    page = str(_page(images, [each.row for each in found], listed)) if found else None
    return {"suspect_labels": listed, "suspect_labels_page": page}


def describe(findings: dict[str, Any]) -> str:
    if not (listed := findings["suspect_labels"]):
        return "No label looks wrong."
    lines = [
        f"{counted(len(listed), 'label')} to check, the likeliest to be wrong first:",
        *(
            f"  {each['path']}: {each['label']}, but looks like {each['suggested']}"
            for each in listed[:MOST_PRINTED]
        ),
        *[f"  and {len(listed) - MOST_PRINTED:,} more"] * (len(listed) > MOST_PRINTED),
        f"To see the pictures, open {findings['suspect_labels_page']}",
        "Hard photos with right labels are listed too. Nothing was changed, and a sweep leaves none of them out.",
    ]
    return printable("\n".join(lines))


def probe_features(images: Catalogue) -> np.ndarray:
    spec = model_spec(PROBE)
    try:
        weights = PROBE.weights or fetch(PROBE.model, spec.info)
    except Exception as error:  # Each HTTP client on the way has errors of its own.
        raise UserError(
            f"--labels needs the pretrained weights of {PROBE.model} ({error}). Connect to the internet once."
        ) from None
    recipe = Defaults().resolve(spec.recipe, spec.info.batch_norm, micro_batch=2)
    decoded = pixels(images, recipe.image_size, recipe.preprocess)
    say(f"Checking the labels of {counted(len(images), 'image')} ...")
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    return features(
        build(recipe, 2, (weights,)).backbone.parts, recipe, decoded, spec.weights_key, device, cached
    ).plain[:]


def suspects(described: np.ndarray, labels: np.ndarray, groups: np.ndarray) -> list[Suspect]:
    """The images whose label a classifier doubts, most doubted first."""
    rows = np.arange(len(labels))
    standard = StandardScaler().fit_transform(described) * (LENGTH / described.shape[1] ** 0.5)
    reduced = PCA(min(COMPONENTS, *standard.shape), random_state=0).fit_transform(standard)
    trusted = np.ones(len(labels), bool)
    for _ in range(2):  # The second round does not learn from what the first doubted.
        probabilities = _out_of_fold(reduced, labels, groups, trusted)
        relative = probabilities / np.fmax.reduce(probabilities, 1, keepdims=True)
        support = relative[rows, labels]
        trusted = ~(support < NOT_LEARNT_FROM)
    # What every other label would score shows how deep a swapped one can hide in this data.
    swapped = relative[
        (np.arange(relative.shape[1]) != labels[:, None]) & trusted[:, None] & ~np.isnan(relative)
    ]
    limit = max(np.quantile(swapped, CAUGHT) if len(swapped) else 0, ALWAYS_LISTED)
    order = np.argsort(support, kind="stable")
    return [
        Suspect(row, int(np.nanargmax(probabilities[row])), probabilities[row])
        for row in order[support[order] < limit].tolist()
    ]


def _out_of_fold(
    inputs: np.ndarray, labels: np.ndarray, groups: np.ndarray, trusted: np.ndarray
) -> np.ndarray:
    """Each image's probability of each class. NaN for a class of which the other folds hold no image."""
    _, first, numbers = np.unique(groups, return_index=True, return_inverse=True)
    folds = np.argsort(np.argsort(labels[first], kind="stable"))[numbers] % FOLDS
    probabilities = np.full((len(labels), labels.max() + 1), np.nan)
    for fold in np.unique(folds):
        held = folds == fold
        learnt = ~held & (trusted | ~np.isin(labels, labels[trusted & ~held]))
        if len(known := np.unique(labels[learnt])) > 1:
            with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
                classifier = LogisticRegression(tol=1e-3).fit(inputs[learnt], labels[learnt])
            probabilities[np.ix_(held, known)] = classifier.predict_proba(inputs[held])
    return probabilities


def _page(images: Catalogue, rows: list[int], listed: list[dict[str, Any]]) -> Path:
    def lines() -> Iterator[str]:
        decoded = np.load(pixels(images, PROBE.image_size or IMAGE_SIZE, "color"), mmap_mode="r")
        yield f'<!doctype html><html lang="en"><meta charset="utf-8"><style>{STYLE}</style>'
        yield "<title>Labels to check</title>"
        yield f"<h1>{counted(len(listed), 'label')} to check in {_text(images.name)}</h1>"
        yield "<p>The likeliest to be wrong come first. The suggestions are a model's, and it fails on hard photos too."
        if len(listed) > MOST_SHOWN:
            yield f"The first {MOST_SHOWN} are shown; --json lists them all."
        yield "</p>"
        for row, each in zip(rows[:MOST_SHOWN], listed, strict=False):
            Image.fromarray(decoded[row]).save(picture := io.BytesIO(), "JPEG", quality=88)
            yield (
                f'<figure><img alt="" src="data:image/jpeg;base64,{base64.b64encode(picture.getvalue()).decode()}">'
                f"<figcaption>Labelled <b>{_text(each['label'])}</b><br>Looks like <b>{_text(each['suggested'])}</b> "
                f"({each['suggested_probability']:.0%})<br><small>{_text(each['path'])}</small></figcaption></figure>"
            )

    name = key_of(images.content_key, images.name, listed) + ".html"
    return cached("suspect-labels", name, lambda path: path.write_text("\n".join(lines()), encoding="utf-8"))


def _text(text: str) -> str:
    return html.escape(printable(text))
