"""Bringing an output folder back, without losing a result that is only here."""

import itertools
from dataclasses import replace
from pathlib import Path

from filelock import FileLock

from orchestrator.driver.folder import claimed
from orchestrator.errors import UserError
from orchestrator.files import remove, write_durably
from orchestrator.launch.connection import Connection
from orchestrator.launch.lineage import finished_trials
from orchestrator.launch.remote_paths import FILES, INPUTS, OUT, Place
from orchestrator.launch.upload import with_paths
from orchestrator.ledger.store import FILE, open_ledger
from orchestrator.report.writer import FOLDERS, keep_users_files
from orchestrator.study.writer import as_yaml


def bring_back(head: Connection, place: Place, out: Path) -> Path:
    """Returns where the results now are: in `out`, or beside it if that holds other results."""
    incoming = out.with_name(f".{out.name}.incoming")
    out.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(out.with_name(f".{out.name}.incoming.lock")):
        head.fetch(place / OUT, incoming, like=out)
        point_home(incoming, place)
        return settle(incoming, out)


def local_path(path: str, place: Place) -> str:
    return path.rpartition(f"/{place / INPUTS}/{FILES}")[2]


def point_home(folder: Path, place: Place) -> None:
    """Name the user's own files in place of the head's copies, so that `report` and `sweep` work here."""
    with open_ledger(folder) as ledger:
        if not ledger.current_arms():
            return
        study = ledger.read()
        settings = with_paths(study.settings, lambda _, path: local_path(path, place))
        images = ledger.images(study.data.fingerprint)
        images = replace(images, files=[local_path(file, place) for file in images.files])
        ledger.describe(settings, study.environment, study.data, images, study.arms)
    write_durably(folder / "study.yaml", as_yaml(settings).encode())


def settle(incoming: Path, out: Path) -> Path:
    fetched = finished_trials(incoming)
    if fetched < finished_trials(out):  # The study has gone on here since.
        remove(incoming)
        return out
    beside = (out.with_name(f"{out.name}-cluster{n if n > 1 else ''}") for n in itertools.count(1))
    for folder in itertools.chain([out], beside):
        if _take_over(folder, incoming, fetched):
            break
    remove(incoming)
    return folder


def _take_over(folder: Path, incoming: Path, fetched: set[str]) -> bool:
    if not folder.exists():
        incoming.rename(folder)
        return True
    try:
        with claimed(folder, source=Path()):
            if not finished_trials(folder) <= fetched:
                return False
            for name in FOLDERS:
                if (incoming / name).is_dir():
                    keep_users_files(folder / name, incoming / name)
            # The ledger goes last, so that it never tells of a model that is not there. The user's files stay.
            for entry in sorted(incoming.iterdir(), key=lambda entry: entry.name == FILE):
                if entry.is_dir():
                    remove(folder / entry.name)
                entry.replace(folder / entry.name)
    except UserError:  # It is in use, or not a study's.
        return False
    return True
