"""Writes that a crash or a full disk cannot leave half done."""

import errno
import glob
import itertools
import os
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from orchestrator.terminal import say

DISK_FULL = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
# Python acts on Ctrl-C only between calls, so no single call may wait for gigabytes to reach a slow disk.
SYNC_BYTES = 128 * 2**20


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yields a scratch path for a file or a folder, which takes the place of `path` if the block succeeds."""
    path.parent.mkdir(parents=True, exist_ok=True)
    _remove_dead(path.parent.glob(f".part-*-{glob.escape(path.name)}"))
    scratch, old = (path.with_name(f".part-{os.getpid()}-{role}{path.name}") for role in ("", "old-"))
    remove(scratch)
    try:
        yield scratch
        if scratch.is_dir() and os.path.lexists(path):
            remove(old)
            path.rename(old)  # Removing it in place could be cut short, and leave half a folder.
        scratch.replace(path)
    finally:
        remove(scratch)
        remove(old)


def write_durably(path: Path, *chunks: bytes) -> None:
    """For what cannot be rebuilt: the bytes are on the disk before the file has its name."""
    with replacing(path) as scratch, scratch.open("wb") as file:
        for chunk in chunks:
            for start in range(0, len(chunk), SYNC_BYTES):
                if start:
                    os.fsync(file.fileno())
                file.write(memoryview(chunk)[start : start + SYNC_BYTES])
        file.flush()
        os.fsync(file.fileno())
    for folder in path.parents[:2]:  # The folder may be new too.
        sync_names(folder)


def sync_names(folder: Path) -> None:
    """Make the folder's renames outlast a power cut, on the file systems that offer it."""
    with suppress(OSError):
        handle = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(handle)
        finally:
            os.close(handle)


def remove(path: Path) -> None:
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


def set_aside(path: Path) -> None:
    """Rename a user's file that has the name of one that is to be written, as in `notes.yours-1.txt`."""
    names = (path.with_name(f"{path.stem}.yours-{number}{path.suffix}") for number in itertools.count(1))
    path.rename(free := next(name for name in names if not os.path.lexists(name)))
    say(f"{path} is needed for a result, so your file of that name is now {free.name}.")


def without_home(text: str) -> str:
    """`text` with the home folder written as `~`, for whatever may be passed on to others."""
    return text if Path.home().parent == Path.home() else text.replace(f"{Path.home()}{os.sep}", f"~{os.sep}")


def remove_leftovers(folder: Path) -> None:
    """Remove the scratch files under `folder` of writes whose process was killed."""
    _remove_dead(folder.rglob(".part-*-*"))


def _remove_dead(scratches: Iterable[Path]) -> None:
    import psutil

    for scratch in list(scratches):
        pid = scratch.name.split("-")[1]
        if pid.isdigit() and not psutil.pid_exists(int(pid)):
            remove(scratch)
