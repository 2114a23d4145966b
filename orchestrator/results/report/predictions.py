"""`predictions/`: what each complete repeat said of each test image."""

import re
from pathlib import Path

import numpy as np

from orchestrator.files import remove, replacing
from orchestrator.ledger.store import Ledger
from orchestrator.results.report.evidence import Evidence
from orchestrator.results.spreadsheet import inert

HEADER = b"path,label,group,predicted,confidence,loss\n"


def write_predictions(ledger: Ledger, evidence: Evidence, keep: bool) -> list[Path]:
    """A complete trial never changes, so with `keep` the files that exist stay as they are."""
    folder, images = evidence.study.folder / "predictions", evidence.images
    wanted = {folder / f"trial-{trial.id}.csv": trial for arm in evidence.arms for trial in arm.complete}
    for file in set(folder.glob("trial-*.csv")) - (set(wanted) if keep else set()):
        remove(file)
    # A large study has over ten million rows, which is too many for `write_csv`. Here each name is quoted once.
    classes = np.array([_field(name) for name in images.classes], dtype=object)
    known = zip(images.paths, images.labels, images.groups, strict=True)
    starts = np.array(
        [b"%s%s%d," % (_field(path), classes[label], g) for path, label, g in known], dtype=object
    )
    for file, trial in wanted.items():
        if not file.exists():
            said = ledger.predictions(trial)
            cells = np.stack([starts[said.rows], classes[said.predicted], said.confidence, said.loss], 1)
            with replacing(file) as scratch:
                scratch.write_bytes(HEADER + b"%s%s%.6f,%.6f\n" * len(cells) % tuple(cells.ravel()))
    return list(wanted)


def _field(text: str) -> bytes:
    text = inert(text)
    quoted = '"' + text.replace('"', '""') + '"' if re.search('[",\r\n]', text) else text
    return f"{quoted},".encode(errors="backslashreplace")
