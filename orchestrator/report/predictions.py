"""`predictions/`: what each tested trial said of each test image, as CSV, and every class's logit beside it.

A large study has over ten million rows, which is too many for `write_csv`. Here a row is joined from strings
that are each formatted once.
"""

import re
from functools import cache
from pathlib import Path

import numpy as np

from orchestrator.files import remove, replacing
from orchestrator.ledger.store import Ledger
from orchestrator.report.evidence import Evidence
from orchestrator.report.spreadsheet import inert

HEADER = "path,label,group,predicted,confidence,loss\n"


def write_predictions(ledger: Ledger, evidence: Evidence, keep: bool) -> list[Path]:
    """Write each tested trial's files. A complete trial never changes, so with `keep` those that exist stay."""
    folder, images = evidence.study.folder / "predictions", evidence.images
    wanted = {
        folder / f"trial-{trial.id}.csv": trial for arm in evidence.arms for trial in arm.trials if trial.test
    }
    ours = {folder / f"trial-{trial.id}.csv" for trial in evidence.study.trials if trial.test}
    for file in ours - (set(wanted) if keep else set()):
        remove(file)
        remove(file.with_suffix(".npz"))
    classes = np.array([_field(name) for name in images.classes], dtype=object)
    known = zip(images.paths, images.labels, images.groups, strict=True)
    starts = np.array(
        [f"{_field(path)}{classes[label]}{group}," for path, label, group in known], dtype=object
    )
    for file, trial in wanted.items():
        if not file.exists():
            said = ledger.predictions(trial)
            if said.logits is not None:
                with replacing(file.with_suffix(".npz")) as scratch, scratch.open("wb") as stream:
                    np.savez(stream, classes=images.classes, logits=said.logits)
            numbers = [*_six_decimals(said.confidence, ","), *_six_decimals(said.loss, "\n")]
            fields = np.stack([starts[said.rows], classes[said.predicted], *numbers], 1).ravel().tolist()
            fields.insert(0, HEADER)
            with replacing(file) as scratch:
                scratch.write_bytes("".join(fields).encode(errors="backslashreplace"))
    return list(wanted)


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
