"""Taking charge of an output folder."""

import shutil
import sqlite3
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from orchestrator.data.catalogue import Catalogue
from orchestrator.driver.plan import Plan
from orchestrator.errors import UserError
from orchestrator.files import DISK_FULL, remove_leftovers
from orchestrator.ledger.records import ArmRecord
from orchestrator.ledger.store import FILE, Ledger, open_ledger
from orchestrator.runtime.process_group import scratch_parent

LOCK = ".lock"
NEARLY_FULL_BYTES = 2**20


@contextmanager
def claimed(out: Path, source: Path) -> Iterator[Ledger]:
    """The folder's ledger, for this process alone. The system frees the lock if the process dies."""
    if source.is_absolute() and source.is_dir() and out.is_relative_to(source):
        raise UserError(
            f"The output folder {out} lies inside the data, which is never written to. Pass --out."
        )
    try:
        out.mkdir(parents=True, exist_ok=True)
        if not (out / FILE).exists() and any(not file.name.startswith(".") for file in out.iterdir()):
            raise UserError(
                f"{out} holds files that are not a study's. Pass an empty or a new folder as --out."
            )
        lock = FileLock(out / LOCK).acquire(blocking=False)
    except Timeout:
        raise UserError(f"Another sweep is running in {out}. Wait for it, or pass another --out.") from None
    except OSError as error:
        if error.errno in DISK_FULL:
            raise _full(out) from None
        raise UserError(f"Cannot write to {out}: {error.strerror}. Pass another --out.") from None
    with lock, _disk_errors_explained(out), open_ledger(out, create=True) as ledger:
        remove_leftovers(out)
        yield ledger


def refuse_another_study(plan: Plan, images: Catalogue, arms: list[ArmRecord], ledger: Ledger) -> None:
    """Keep a study from taking over the default folder of another that merely has the same name."""
    only_adds = {arm.id for arm in ledger.current_arms()} <= {arm.id for arm in arms}
    if plan.out_was_given or only_adds or not (before := ledger.description()):
        return
    file, theirs = plan.written.file, Path(before.origin or plan.out / FILE)
    other_file = (
        file
        and plan.out not in (file.resolve().parent, theirs.parent)
        and theirs.exists()
        and not theirs.samefile(file)
    )
    same_source = Path(before.settings.data.source).expanduser() == Path(plan.study.data.source)
    other_images = not same_source and set(ledger.images(before.data.fingerprint).digests).isdisjoint(
        images.digests
    )
    if other_file or other_images:
        which = f"from {theirs}" if other_file else f"on {before.data.name}"
        raise UserError(
            f"{plan.out} holds another study of the same name, {which}. Give this one a `name` or an --out of "
            f"its own. To go on there all the same, pass --out {plan.out}."
        )


@contextmanager
def _disk_errors_explained(out: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno in DISK_FULL:
            raise _full(_full_folder(out) or out) from error
        raise
    except sqlite3.OperationalError as error:
        # SQLite also reports a full disk as an I/O error, or as a journal that it cannot open.
        if error.sqlite_errorcode == sqlite3.SQLITE_FULL or _full_folder(out) == out:
            raise _full(out) from error
        raise UserError(
            f"Cannot write to {out / FILE} ({error}). No finished trial is lost: "
            "check the disk and its quota, then run the same command."
        ) from error


def _full_folder(out: Path) -> Path | None:
    """A failed write names no file, and a sweep writes to the temporary folders too."""
    for folder in (out, scratch_parent(), Path(tempfile.tempdir or "/tmp")):
        with suppress(OSError):
            if shutil.disk_usage(folder).free < NEARLY_FULL_BYTES:
                return folder
    return None


def _full(folder: Path) -> UserError:
    return UserError(
        f"The disk under {folder} is full. No finished trial is lost: make room, then run the same command."
    )
