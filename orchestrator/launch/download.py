"""Bringing an output folder back from the head, without losing anything that is only here."""

import itertools
import json
import os
from dataclasses import dataclass, field, replace
from pathlib import Path

from filelock import FileLock

from orchestrator.driver.folder import claimed
from orchestrator.driver.registration import SECOND_STUDY_FILE
from orchestrator.errors import UserError
from orchestrator.files import remove, without_home, write_durably
from orchestrator.hashing import file_digest, key_of
from orchestrator.launch.remote_paths import OUT, STUDY, SYNC_RECORD, RemoteFolder, local_path, with_paths
from orchestrator.launch.ssh import Connection
from orchestrator.ledger.records import Description, StudyRecord
from orchestrator.ledger.store import FILE, open_ledger
from orchestrator.study.schema import Study
from orchestrator.study.writer import as_mapping, as_yaml


@dataclass
class SyncRecord:
    """What an output folder and the head's copy last had in common, which tells who has changed a file since."""

    origin: str
    """Tells this folder from other projects' of the same name, and stays when the folder is moved."""
    digests: dict[str, str] = field(default_factory=dict)
    downloaded: list[str] = field(default_factory=list)
    """The files that a download created. No other is ever deleted."""
    study_file: str | None = None
    """The one that was last launched."""

    @classmethod
    def read(cls, out: Path) -> SyncRecord:
        file = out / SYNC_RECORD
        return cls(**json.loads(file.read_bytes())) if file.is_file() else cls(key_of(str(out)))

    def write(self, out: Path) -> None:
        write_durably(out / SYNC_RECORD, json.dumps(vars(self)).encode())


def digests(folder: Path) -> dict[str, str]:
    """The digest of each file under the folder, by its relative path."""
    files = [Path(root, name) for root, _, names in os.walk(folder, followlinks=True) for name in names]
    files = [file for file in files if file.is_file() and file.name != SYNC_RECORD]
    return {file.relative_to(folder).as_posix(): file_digest(file) for file in files}


def finished_trials(out: Path) -> set[str]:
    """A key for each finished trial, which copies of a folder share and other runs do not."""
    trials = study.trials if (study := _study_in(out)) else []
    return {
        key_of(t.id, t.arm, t.seed, t.started, t.ended) for t in trials if t.status in ("complete", "pruned")
    }


def download(head: Connection, remote: RemoteFolder, out: Path) -> Path:
    """Fetch the results and return where they are: in `out`, or beside it if they would replace something."""
    incoming = out.with_name(f".{out.name}.incoming")
    out.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(out.with_name(f".{out.name}.incoming.lock")):
        head.fetch(remote / OUT, incoming, like=out)
        use_local_paths(incoming, remote)
        return merge(incoming, out)


def use_local_paths(folder: Path, remote: RemoteFolder) -> None:
    """Name the user's own files in place of the head's copies, so that `report` and `sweep` work here."""
    if not (study := _study_in(folder)):
        return
    content = with_paths(as_mapping(study.settings), lambda _, path: without_home(local_path(path, remote)))
    with open_ledger(folder, create=True) as ledger:
        images = ledger.images(study.data.fingerprint)
        images = replace(images, files=[local_path(file, remote) for file in images.files])
        here = Description(
            Study(**content),
            as_yaml(content),
            None,
            study.smoke,
            study.environment,
            study.data,
            external=study.external,
        )
        ledger.describe(
            here, ledger.defaults(), study.arms, images, {}, ledger.signatures(study.data.fingerprint)
        )
    write_durably(folder / STUDY, here.text.encode())
    if (folder / SECOND_STUDY_FILE).exists():
        write_durably(folder / SECOND_STUDY_FILE, here.text.encode())


def merge(incoming: Path, out: Path) -> Path:
    """Move the fetched results into the first of `out`, `out-cluster`, `out-cluster2`... that loses nothing by it."""
    beside = (out.with_name(f"{out.name}-cluster{n if n > 1 else ''}") for n in itertools.count(1))
    folder = next(folder for folder in itertools.chain([out], beside) if _merged(incoming, folder))
    remove(incoming)
    return folder


def _merged(incoming: Path, folder: Path) -> bool:
    try:
        with claimed(folder, source=Path()):
            fetched, study = _study_in(incoming), _study_in(folder)
            if study and (not fetched or study.id != fetched.id):
                return False
            here, there = finished_trials(folder), finished_trials(incoming)
            return there < here or (here <= there and _update(folder, incoming, study))
    except UserError:  # It is in use, or not a study's.
        return False


def _update(folder: Path, incoming: Path, study: StudyRecord | None) -> bool:
    """Apply the head's changes, unless one of them meets a change that was made here."""
    record, here, there = SyncRecord.read(folder), digests(folder), digests(incoming)
    changed = {name for name in there if there[name] != here.get(name)}
    # A file that only this side has changed stays as it is.
    changed -= {name for name in here if there.get(name) == record.digests.get(name)} | {FILE, STUDY}
    untouched = {name for name in here if here[name] == record.digests.get(name)}
    if any(_is_taken(folder / name) for name in changed - untouched):
        return False
    if STUDY in there and (STUDY not in here or (study and _is_as_written(folder / STUDY, study))):
        changed.add(STUDY)
    for name in untouched.intersection(record.downloaded).difference(there):
        (folder / name).unlink()
    # The ledger goes last, so that it never tells of a model that is not there.
    for name in [*changed, FILE]:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (incoming / name).replace(folder / name)
    downloaded = [name for name in there if name not in here or name in record.downloaded]
    replace(record, digests=there, downloaded=downloaded).write(folder)
    return True


def _is_taken(path: Path) -> bool:
    return os.path.lexists(path) or (not path.parent.is_dir() and _is_taken(path.parent))


def _is_as_written(file: Path, study: StudyRecord) -> bool:
    return not file.is_symlink() and file.read_bytes() == study.text.encode()


def _study_in(folder: Path) -> StudyRecord | None:
    """The folder's study, once a sweep has described one."""
    if not (folder / FILE).exists():
        return None
    with open_ledger(folder) as ledger:
        return ledger.read() if ledger.current_arms() else None
