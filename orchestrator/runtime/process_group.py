"""A scratch folder and a process group that end with this process, even if it is killed.

Two shells do the work. One leads the group, and kills it when this process says so or dies. The other waits outside
the group for the leader's death, and removes the folder when nothing writes to it any more.
"""

import fcntl
import os
import signal
import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO

from orchestrator.errors import UserError

LOCK = "orchestrate.lock"
# `read` returns on a line or at the end of its input, which comes when the writer dies.
WAIT = 'trap "" HUP INT TERM; read -r line'
KILL_GROUP = "kill -s KILL 0"
# The lock goes last, so that a later sweep knows a half-removed folder for ours. A second try allows for a
# killed process whose last write was under way.
REMOVE_FOLDER = f"""
empty() {{ for file in "$1"/*; do [ "$file" = "$1/{LOCK}" ] || rm -rf -- "$file" || return; done; }}
{{ empty "$1" || {{ sleep 1; empty "$1"; }}; }} && rm -rf -- "$1"
"""


def scratch_parent() -> Path:
    """Where scratch folders go. Not TMPDIR: Ray's sockets live here, and their paths may have 107 bytes at most."""
    return Path(os.environ.get("RAY_TMPDIR", "/tmp"))


@contextmanager
def process_group() -> Iterator[tuple[Path, int]]:
    """Yields a new scratch folder, and the id of a process group for the children that write to it."""
    _remove_abandoned()
    folder = _new_folder()
    with (folder / "new").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        (folder / "new").rename(folder / LOCK)  # Only now, or another sweep could take it for abandoned.
        with (
            _shell(f"{WAIT}; {KILL_GROUP}", folder, subprocess.PIPE) as leader,
            _shell(f"{WAIT}; {REMOVE_FOLDER}", folder, leader.stdout),
        ):
            try:
                yield folder, leader.pid
            finally:
                leader.communicate(b"\n")
    if folder.exists():  # Its shell was killed.
        _remove_abandoned()


def _new_folder() -> Path:
    try:
        return Path(tempfile.mkdtemp(prefix="ray", dir=scratch_parent()))
    except OSError as error:
        raise UserError(
            f"Cannot make a temporary folder in {scratch_parent()}: {error.strerror}. "
            "Set RAY_TMPDIR to another place."
        ) from None


def _shell(script: str, folder: Path, stdin: IO[bytes] | int | None) -> subprocess.Popen[bytes]:
    """Start a script in a process group of its own. It inherits blocked signals, so none can beat its trap."""
    before = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGHUP, signal.SIGINT, signal.SIGTERM})
    try:
        arguments = ["/bin/sh", "-c", script, "orchestrate-cleanup", str(folder)]
        return subprocess.Popen(
            arguments, stdin=stdin, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, process_group=0
        )
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


def _remove_abandoned() -> None:
    """Remove the folders of this user's sweeps whose shells died with them, as in a power cut."""
    for folder in scratch_parent().glob("ray*"):
        with suppress(OSError):
            if folder.lstat().st_uid == os.getuid() and not folder.is_symlink():
                with (folder / LOCK).open("r+") as lock:
                    fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    _shell(REMOVE_FOLDER, folder, subprocess.DEVNULL).communicate()
