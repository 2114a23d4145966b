"""A scratch folder and a process group that end with this process, even if it is killed."""

import fcntl
import os
import shutil
import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from orchestrator.errors import UserError

MARK = "orchestrate.lock"
# It leads the group, and waits for a line or for the end of its input, which comes when its parent dies.
SCRIPT = 'trap "" HUP INT TERM; read -r line; rm -rf -- "$1"; kill -s KILL 0'


@contextmanager
def janitor(parent: Path) -> Iterator[tuple[Path, int]]:
    """Yields a new folder under `parent`, and the id of a process group for children to join."""
    with _scratch(parent) as folder:
        quiet = subprocess.DEVNULL
        arguments = ["/bin/sh", "-c", SCRIPT, "janitor", str(folder)]
        leader = subprocess.Popen(
            arguments, stdin=subprocess.PIPE, stdout=quiet, stderr=quiet, process_group=0
        )
        try:
            yield folder, leader.pid
        finally:
            leader.communicate(b"\n")


@contextmanager
def _scratch(parent: Path) -> Iterator[Path]:
    _remove_dead(parent)
    try:
        folder = Path(tempfile.mkdtemp(prefix="ray", dir=parent))
    except OSError as error:
        raise UserError(
            f"Cannot make a temporary folder in {parent}: {error.strerror}. Set RAY_TMPDIR to another place."
        ) from None
    try:
        with (folder / "new").open("w") as mark:
            fcntl.flock(mark, fcntl.LOCK_EX)
            (folder / "new").rename(folder / MARK)  # Only now, or another sweep could take it for dead.
            yield folder
    finally:
        shutil.rmtree(folder, ignore_errors=True)


def _remove_dead(parent: Path) -> None:
    """The folders of this user's sweeps whose janitor died with them, as in a power cut."""
    for folder in parent.glob("ray*"):
        with suppress(OSError):
            if folder.lstat().st_uid == os.getuid() and not folder.is_symlink():
                with (folder / MARK).open("r+") as mark:
                    fcntl.flock(mark, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    shutil.rmtree(folder)
