"""`orchestrate init`: a first study file, suited to the data and the machine."""

import json
import os
import re
from contextlib import suppress
from pathlib import Path

import numpy as np

from orchestrator.data.audit import IMBALANCED_FROM
from orchestrator.data.catalogue import catalogue, catalogue_of, count_images
from orchestrator.data.grouping.names import Hint
from orchestrator.data.sources import plantvillage
from orchestrator.data.splits import split
from orchestrator.data.survey import survey
from orchestrator.errors import UserError
from orchestrator.metrics import FOR_IMBALANCE
from orchestrator.study.cohort import Cohort
from orchestrator.study.source import NAMED_SETS, DataSpec
from orchestrator.terminal import counted, printable

# Training images that one trial may see, per core and per card.
SEEN_PER_CPU = 10_000
SEEN_PER_GPU = 250_000
MIN_EPOCHS, MAX_EPOCHS = 4, 20
COMMENT_COLUMN = 46

Line = tuple[str, str]
BLANK: Line = ("", "")


def starter_study(spec: DataSpec, target: Path, gpus: int, cpus: int) -> str:
    """The text of a study file that is to be saved as `target`."""
    counts, side, given, hint = _measure(spec)
    images, imbalance = int(counts.sum()), counts.max() / counts.min()
    size = min(224 if gpus else 128, max(64, side // 32 * 32))
    budget = SEEN_PER_GPU * gpus if gpus else SEEN_PER_CPU * cpus
    frozen = not gpus and images * MIN_EPOCHS > 2 * budget
    lines = [("name: " + _scalar(_name(spec)), ""), *_data(spec, target.absolute().parent, hint)]
    if imbalance >= IMBALANCED_FROM:
        lines.append((f"metric: {FOR_IMBALANCE}", f"the largest class is {imbalance:.1f} times the smallest"))
    lines += [
        BLANK,
        ("train:", "the same for every arm"),
        ("  split: given", "the data's own parts") if given else ("  split: 80/20", "train/test"),
        (f"  image_size: {size}", "" if gpus else "small, for a CPU; 224 shows finer lesions"),
        (f"  epochs: {int(np.clip(budget // images, MIN_EPOCHS, MAX_EPOCHS))}", ""),
        *[("  class_weights: balanced", "")] * bool(imbalance >= IMBALANCED_FROM),
        *[("  freeze: true", "train only the head: too many images for a CPU")] * frozen,
        *[("  views: 2", "augmented copies per image")] * frozen,
        BLANK,
        ("compare:", "each combination is an arm"),
        ("  model: [efficientnet_b0, mobilenetv2_100]", "any timm names"),
        *[("  # init: [transfer, scratch]", "")] * (not frozen),
        BLANK,
        ("search:", "tuned in each arm, on validation images"),
        (
            "  lr: {low: 1e-3, high: 3e-2, log: true}"
            if frozen
            else "  lr: {low: 1e-4, high: 3e-3, log: true}",
            "",
        ),
        *[("  dropout: {low: 0.0, high: 0.5}", "")] * bool(gpus),
        BLANK,
        (f"trials: {10 if gpus else 4}", "search trials per arm"),
        (f"repeats: {5 if gpus else 3}", "fresh seeds for each arm's best recipe"),
    ]
    machine = counted(gpus, "GPU") if gpus else counted(cpus, "CPU core")
    kind = "synthetic image" if spec.source == "demo" else "image"
    heading = [
        f"# A first study of {counted(images, kind)} in {len(counts)} classes, sized for {machine}.",
        "# `orchestrate sweep` runs this file; with --dry-run it only shows the plan.",
    ]
    body = [f"{text:<{COMMENT_COLUMN - 1}} # {comment}" if comment else text for text, comment in lines]
    return "\n".join(heading + body) + "\n"


def _measure(spec: DataSpec) -> tuple[np.ndarray, int, bool, Hint | None]:
    """Images per class, their usual side, whether parts are given, and a pattern that finds groups."""
    if spec.source == "plantvillage" and not plantvillage.is_downloaded():
        images, classes, given = count_images(spec)
        return np.bincount(np.arange(images) % classes), 256, given, None
    found = survey(spec)
    usable = catalogue_of(found)
    cohort = Cohort("given") if found.has_parts else Cohort()
    split(usable, cohort, seed=0, draw=0)
    side = int(np.median(np.maximum(found.column("width"), found.column("height"))))
    for hint in [] if spec.group_pattern else found.hints():
        with suppress(UserError):
            grouped = catalogue(spec.model_copy(update={"group_pattern": hint.group_pattern}))
            split(grouped, cohort, seed=0, draw=0)
            # Names that restart in each given part would look like leaves that straddle, and cost images.
            if len(grouped) == len(usable):
                return np.bincount(usable.labels), side, found.has_parts, hint
    return np.bincount(usable.labels), side, found.has_parts, None


def _data(spec: DataSpec, folder: Path, hint: Hint | None) -> list[Line]:
    values = spec.model_dump(exclude_none=True)
    for key in ("source", "images"):
        if key in values and values[key] not in NAMED_SETS:
            path = Path(os.path.relpath(values[key], folder.resolve())).as_posix()
            values[key] = f"./{path}" if path in NAMED_SETS or path.startswith("~") else path
    if len(values) == 1 and not hint:
        return [(f"data: {_scalar(values['source'])}", "")]
    lines = [("data:", ""), *((f"  {key}: {_scalar(value)}", "") for key, value in values.items())]
    if hint:
        example = printable(" and ".join(Path(path).name for path in hint.example)).replace("\n", " ")
        lines += [
            (f"  # Keeps photos such as {example} in one part.", ""),
            ("  # Remove it if they show different leaves.", ""),
            (f"  group_pattern: {_scalar(hint.group_pattern)}", ""),
        ]
    return lines


def _name(spec: DataSpec) -> str:
    path = Path(spec.source)
    name = path.stem if path.suffix.lower() == ".zip" else path.parent.name if path.is_file() else path.name
    return re.sub(r"[^A-Za-z0-9]+", "-", name).strip("-").lower()[:60] or "leaves"


def _scalar(value: object) -> str:
    """`value` as YAML, in quotes only where it could be read as anything but itself."""
    if not isinstance(value, str) or not value.isprintable():
        return json.dumps(value, ensure_ascii=False)
    plain = re.fullmatch(r"(\.\.?/)*[A-Za-z][\w./-]*", value) and value.lower() not in (
        "true",
        "false",
        "null",
    )
    return value if plain else "'" + value.replace("'", "''") + "'"
