"""`report.html`, and its tables, figures and predictions as files."""

import filecmp
import json
import os
import shutil
import tempfile
from pathlib import Path
from typing import Any

from filelock import FileLock

from orchestrator.files import set_aside, write_durably
from orchestrator.hashing import file_digest, key_of
from orchestrator.ledger.records import StudyRecord
from orchestrator.ledger.store import Ledger
from orchestrator.terminal import say

PAGE = "report.html"
FOLDERS = ("tables", "figures")
STAMP = ".report.json"
LOCK = ".report.lock"


def write_report(ledger: Ledger, study: StudyRecord, trust_code: bool = False) -> Path:
    """Write the report, unless its files already show this state of the study.

    The folder's copy of a user's preprocessing is run, to picture a leaf under it, only with `trust_code`.
    """
    out, images = study.folder, ledger.images(study.data.fingerprint)
    # Images that are renamed keep their fingerprint.
    naming = key_of(study.data.fingerprint, images.paths)
    state = key_of(_state(study), naming, vars(images), _program())
    with FileLock(out / LOCK):
        stamp = _stamp(out)
        intact = stamp.get("state") == state and all((out / file).exists() for file in stamp["files"])
        if intact and not stamp["lacks_pictures"]:
            return out / PAGE

        from orchestrator.report.chart import fonts_for
        from orchestrator.report.evidence import add_missing_scores, gather
        from orchestrator.report.page import write_page
        from orchestrator.report.pictures import PictureStore
        from orchestrator.report.predictions import write_predictions

        # A write that is cut short must not pass for the old one.
        write_durably(out / STAMP, json.dumps({"files": stamp.get("files", [])}).encode())
        add_missing_scores(ledger, study, images)
        evidence = gather(ledger, study, images)
        pictures = PictureStore(evidence, trust_code)
        files = write_predictions(ledger, evidence, keep=stamp.get("naming") == naming)
        fonts, boxes = fonts_for(str([vars(study.data), [arm.name for arm in study.arms], study.text]))
        if boxes:
            say(f"No installed font has '{min(boxes)}', so the figures show a box. Install one that has it.")
        with tempfile.TemporaryDirectory(prefix=f".part-{os.getpid()}-", dir=out) as scratch:
            write_page(evidence, pictures, fonts, Path(scratch, PAGE))
            names = [
                file.relative_to(scratch).as_posix() for file in Path(scratch).rglob("*") if file.is_file()
            ]
            _publish(Path(scratch), out, names, stamp.get("files", [PAGE]))
        pictures.discard_unused()
        names += [file.relative_to(out).as_posix() for file in files]
        stamp = {
            "state": state,
            "naming": naming,
            "files": names,
            "lacks_pictures": pictures.lacking or bool(boxes),
        }
        write_durably(out / STAMP, json.dumps(stamp).encode())
    return out / PAGE


def _publish(scratch: Path, out: Path, names: list[str], earlier: list[str]) -> None:
    """Move the new files into place one by one, and remove the stale ones. Users' own files are left."""
    for name in set(names).difference(earlier, [PAGE]):
        if os.path.lexists(out / name) and not filecmp.cmp(out / name, scratch / name, shallow=False):
            set_aside(out / name)
    # From here on, any of these files may be ours. The stamp has no state, so it cannot pass for a whole report.
    write_durably(out / STAMP, json.dumps({"files": sorted({*names, *earlier})}).encode())
    for name in names:
        (out / name).parent.mkdir(exist_ok=True)
        shutil.move(scratch / name, out / name)
    for name in set(earlier) - set(names):
        if Path(name).parent.name in FOLDERS:
            (out / Path(name).parent.name / Path(name).name).unlink(missing_ok=True)


def _stamp(out: Path) -> dict[str, Any]:
    return json.loads((out / STAMP).read_bytes()) if (out / STAMP).exists() else {}


def _state(study: StudyRecord) -> list[object]:
    trials = [(trial.id, trial.status, len(trial.epochs), trial.ended) for trial in study.trials]
    return [
        study.id,
        study.text,
        study.environment,
        vars(study.data),
        repr([study.arms, study.external]),
        trials,
    ]


def _program() -> list[str]:
    """Digests of the report's own code, since another release may write another report from the same ledger."""
    results = Path(__file__).parent
    return [file_digest(file) for file in sorted([*results.glob("*.py"), *results.glob("templates/*")])]
