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
from orchestrator.study.backbones import IMAGE_SIZE, PROBE
from orchestrator.study.cohort import Cohort
from orchestrator.study.source import NAMED_SETS, DataSpec
from orchestrator.terminal import counted, printable

COMMENT_COLUMN = 46

Line = tuple[str, str]
BLANK: Line = ("", "")


def starter_study(spec: DataSpec, target: Path, gpus: int, cpus: int) -> str:
    """The text of a study file that is to be saved as `target`."""
    counts, given, hint = _measure(spec)
    images, imbalance = int(counts.sum()), counts.max() / counts.min()
    lines = [("name: " + _scalar(study_name(spec)), ""), *_data(spec, target.absolute().parent, hint)]
    if imbalance >= IMBALANCED_FROM:
        lines.append((f"metric: {FOR_IMBALANCE}", f"the largest class is {imbalance:.1f} times the smallest"))
    probe = {name: value for name, value in PROBE.items() if name != "freeze"}
    lines += [
        BLANK,
        ("train:", "the same for every arm"),
        ("  split: given", "the data's own parts") if given else ("  split: 80/20", "train/test"),
        ("  model: auto", "a few pretrained backbones, alone and joined; or any timm name"),
        (f"  image_size: {IMAGE_SIZE}", ""),
        *[("  class_weights: balanced", "")] * bool(imbalance >= IMBALANCED_FROM),
    ]
    if gpus:
        lines += [
            BLANK,
            ("compare:", "each combination is an arm"),
            ("  freeze: [false, true]", "fine-tune the backbone, or train a head on its features"),
            BLANK,
            ("overrides:", ""),
            ("  - when: {freeze: true}", ""),
            (f"    train: {{{', '.join(f'{name}: {_scalar(value)}' for name, value in probe.items())}}}", ""),
            ("  - when: {freeze: false}", ""),
            ("    search: {lr: {low: 2e-5, high: 3e-3, log: true}}", ""),
        ]
    else:
        lines += [
            ("  freeze: true", "run the backbone once, and train a head on its features"),
            *((f"  {name}: {_scalar(value)}", "") for name, value in probe.items()),
        ]
    lines += [
        BLANK,
        *[("trials: 8", "search trials for the arm that fine-tunes")] * bool(gpus),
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


def _measure(spec: DataSpec) -> tuple[np.ndarray, bool, Hint | None]:
    """Images per class, whether parts are given, and a pattern that finds groups."""
    if spec.source == "plantvillage" and not plantvillage.is_downloaded():
        images, classes, given = count_images(spec)
        return np.bincount(np.arange(images) % classes), given, None
    found = survey(spec)
    usable = catalogue_of(found)
    cohort = Cohort("given") if found.has_parts else Cohort()
    split(usable, cohort, seed=0, draw=0)
    for hint in [] if spec.group_pattern else found.hints():
        with suppress(UserError):
            grouped = catalogue(spec.model_copy(update={"group_pattern": hint.group_pattern}))
            split(grouped, cohort, seed=0, draw=0)
            # Names that restart in each given part would look like leaves that straddle, and cost images.
            if len(grouped) == len(usable):
                return np.bincount(usable.labels), found.has_parts, hint
    return np.bincount(usable.labels), found.has_parts, None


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


def study_name(spec: DataSpec) -> str:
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
