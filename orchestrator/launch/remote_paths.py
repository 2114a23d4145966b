"""Where things are kept on a cluster's machines, from the home folder. No name here needs quoting."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from orchestrator.hashing import key_of
from orchestrator.study.recipe import CODE_SETTINGS

ROOT = ".orchestrate"
VENV = f"{ROOT}/venv"
PACKAGE = f"{ROOT}/package"
INSTALLED = f"{ROOT}/installed"
"""Identifies the package in the environment."""
STARTED = f"{ROOT}/started"
"""Identifies the package and the cluster file that Ray was last started with."""
STUDIES = f"{ROOT}/studies"
KNOWN_HOSTS = f"{ROOT}/known_hosts"

# Within a study's folder.
INPUTS, OUT, PROGRESS = "inputs", "out", "progress.txt"
JOB_FILE = "job.json"
"""A study has this from its submission until its results are safely back."""
# Within its inputs. FILES mirrors the user's own paths, so that relative ones in a table keep their meaning.
STUDY, FILES = "study.yaml", "files"
HOME_NAME = "_home"
PATH_KEYS = ("source", "images", "weights", *CODE_SETTINGS)
SYNC_RECORD = ".launch.json"
"""In the user's output folder, and never sent."""

MARK = "orchestrate-reply "
"""Starts each line that `head` replies with."""


@dataclass(frozen=True)
class RemoteFolder:
    """A study's folder on the head."""

    key: str

    @classmethod
    def of(cls, name: str, out: Path, origin: str) -> RemoteFolder:
        """The folder for one local output folder. It stays the same when the study is edited."""
        return cls(f"{re.sub('[^a-z0-9]+', '_', name.lower())[:40]}-{key_of(name, out.name, origin)[:8]}")

    def __truediv__(self, name: str) -> str:
        return f"{STUDIES}/{self.key}/{name}"


def anonymous(path: str | Path) -> str:
    """The path with the home folder's name replaced, since reports made on the head may show it."""
    home, path = Path.home(), Path(path)
    return str(home.parent / HOME_NAME / path.relative_to(home) if path.is_relative_to(home) else path)


def local_path(path: str, remote: RemoteFolder) -> str:
    """The user's own file, given the head's copy of it. Any other path stays as it is."""
    local, home = path.rpartition(f"/{remote / INPUTS}/{FILES}")[2], anonymous(Path.home())
    return str(Path.home() / Path(local).relative_to(home)) if Path(local).is_relative_to(home) else local


def with_paths(value: Any, change: Callable[[str, str], str], key: str = "") -> Any:
    """A study's mapping, with `change(key, path)` for each of its absolute paths."""
    if isinstance(value, dict):
        return {name: with_paths(item, change, name) for name, item in value.items()}
    if isinstance(value, list):
        return [with_paths(item, change, key) for item in value]
    return change(key, value) if key in PATH_KEYS and str(value).startswith(("/", "~/")) else value
