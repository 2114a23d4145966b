"""Taking charge of an output folder."""

import errno
import sqlite3
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

from orchestrator.errors import UserError
from orchestrator.ledger.store import FILE, Ledger, open_ledger

LOCK = ".lock"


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
        raise UserError(f"Cannot write to {out}: {error.strerror}. Pass another --out.") from None
    with lock, _full_disk_explained(out), open_ledger(out, create=True) as ledger:
        yield ledger


@contextmanager
def _full_disk_explained(out: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, sqlite3.OperationalError) as error:
        if is_full_disk(error):
            raise UserError(
                f"The disk under {out} is full. No finished trial is lost: make room, then run the same command."
            ) from error
        raise


def is_full_disk(error: BaseException) -> bool:
    if isinstance(error, sqlite3.OperationalError):
        return error.sqlite_errorcode & 0xFF in (
            sqlite3.SQLITE_FULL,
            sqlite3.SQLITE_IOERR,
            sqlite3.SQLITE_CANTOPEN,
        )
    return isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT)
