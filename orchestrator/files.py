"""Writes that a crash or a full disk cannot leave half done."""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yields a scratch path for a file or a folder, which takes the place of `path` if the block succeeds."""
    path.parent.mkdir(parents=True, exist_ok=True)
    for leftover in path.parent.glob(f".part-*-{path.name}"):
        if not _is_running(leftover.name.split("-")[1]):
            remove(leftover)
    scratch = path.with_name(f".part-{os.getpid()}-{path.name}")
    remove(scratch)
    try:
        yield scratch
        if scratch.is_dir():
            remove(path)
        scratch.replace(path)
    finally:
        remove(scratch)


def write_durably(path: Path, *chunks: bytes) -> None:
    """For what cannot be rebuilt: the bytes are on the disk before the file has its name."""
    with replacing(path) as scratch, scratch.open("wb") as file:
        file.writelines(chunks)
        file.flush()
        os.fsync(file.fileno())


def remove(path: Path) -> None:
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


def _is_running(pid: str) -> bool:
    import psutil

    return pid.isdigit() and psutil.pid_exists(int(pid))
