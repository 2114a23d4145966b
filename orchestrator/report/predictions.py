"""`predictions/`: what each tested trial said of each test image, as CSV, and every class's logit beside it.

A large study has over ten million rows, which is too many for `write_csv`. Here a row is joined from strings
that are each formatted once.
"""

import itertools
import re
from collections.abc import Iterable
from functools import cache
from pathlib import Path

import numpy as np

from orchestrator.files import remove, replacing, set_aside
from orchestrator.ledger.store import Ledger
from orchestrator.metrics import Predictions
from orchestrator.report.evidence import Evidence
from orchestrator.report.spreadsheet import inert

HEADER = "path,label,group,predicted,confidence,loss\n"


def write_predictions(ledger: Ledger, evidence: Evidence, keep: bool) -> list[Path]:
    """Write each tested trial's files, with a subfolder for each external set. With `keep`, current ones stay."""
    study, images, folder = evidence.study, evidence.images, evidence.study.folder / "predictions"
    classes = np.array([_field(name) for name in images.classes], dtype=object)
    known: dict[str, Iterable[tuple[str, int, object]]] = {
        name: zip(each.paths, each.labels, itertools.repeat("")) for name, each in study.external.items()
    }
    known["test"] = zip(images.paths, images.labels, images.groups, strict=True)
    written = []
    for name, rows in known.items():
        place = folder if name == "test" else folder / name
        files = {trial.id: place / f"trial-{trial.id}.csv" for trial in study.trials if trial.test}
        wanted = [trial for arm in evidence.arms for trial in arm.trials if name in trial.scores]
        ends = {trial.id: trial.ended or 0 for trial in wanted if keep}
        for number, file in files.items():
            _discard(file, before=ends.get(number, np.inf))
        starts = np.array([f"{_field(path)}{classes[label]}{group}," for path, label, group in rows], object)
        for trial in wanted:
            written.append(file := files[trial.id])
            if not file.exists():
                said = ledger.predictions(trial, name)
                _write(file, said, starts[said.rows] if name == "test" else starts, classes, images.classes)
    return written


def _discard(file: Path, before: float) -> None:
    """Remove a trial's files if they are older than `before`, as when it has been run again."""
    if file.exists():
        with file.open("rb") as stream:
            is_ours = stream.read(len(HEADER)) == HEADER.encode()
        if not is_ours:
            set_aside(file)
        elif file.stat().st_mtime < before:
            remove(file)
            remove(file.with_suffix(".npz"))


def _write(file: Path, said: Predictions, starts: np.ndarray, fields: np.ndarray, classes: list[str]) -> None:
    """`starts` are the rows up to the predicted class, and `fields` the classes as the CSV has them."""
    if said.logits is not None:
        with replacing(file.with_suffix(".npz")) as scratch, scratch.open("wb") as stream:
            np.savez(stream, classes=classes, logits=said.logits)
    numbers = [*_six_decimals(said.confidence, ","), *_six_decimals(said.loss, "\n")]
    cells = np.stack([starts, fields[said.predicted], *numbers], 1).ravel().tolist()
    with replacing(file) as scratch:
        scratch.write_bytes("".join([HEADER, *cells]).encode(errors="backslashreplace"))


def _field(text: str) -> str:
    text = inert(text)
    return '"' + text.replace('"', '""') + '",' if re.search('[",\r\n]', text) else f"{text},"


def _six_decimals(values: np.ndarray, end: str) -> tuple[np.ndarray, np.ndarray]:
    """Each value up to its third decimal, and the rest. One that is not finite is left empty."""
    finite = np.isfinite(values)
    # A perfect loss is −0, which would lend its sign to every value under a thousandth.
    thousandths, rest = np.divmod(np.rint(np.where(finite, np.abs(values), 0).astype(float) * 1e6), 1000)
    distinct, which = np.unique(thousandths, return_inverse=True)
    heads = np.array([*(f"{value / 1000:.3f}" for value in distinct.tolist()), ""], dtype=object)
    return heads[np.where(finite, which, -1)], _tails(end)[np.where(finite, rest, -1).astype(int)]


@cache
def _tails(end: str) -> np.ndarray:
    return np.array([*(f"{digits:03}{end}" for digits in range(1000)), end], dtype=object)
