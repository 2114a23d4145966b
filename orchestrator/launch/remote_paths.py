"""Where things are kept on a cluster's machines, from the home folder. No name here needs quoting."""

import re
from dataclasses import dataclass
from pathlib import Path

from orchestrator.hashing import key_of

ROOT = ".orchestrate"
VENV = f"{ROOT}/venv"
PACKAGE = f"{ROOT}/package"
INSTALLED = f"{ROOT}/installed"
"""Identifies the package in the environment."""
STARTED = f"{ROOT}/started"
"""Identifies the package and the cluster file that Ray was last started with."""
STUDIES = f"{ROOT}/studies"

# Within a study's folder.
INPUTS, OUT, PROGRESS = "inputs", "out", "progress.txt"
TICKET = "job.json"
"""A study has this from its submission until its results are safely back."""
# Within its inputs. FILES mirrors the user's own paths, so that relative ones in a table keep their meaning.
STUDY, FILES = "study.yaml", "files"

MARK = "orchestrate-reply "
"""Starts each line that `head` replies with."""


@dataclass(frozen=True)
class Place:
    """A study's folder on the head."""

    key: str

    @classmethod
    def of(cls, name: str, out: Path) -> Place:
        """The same after the study is edited, or the user's project is moved."""
        return cls(f"{re.sub('[^a-z0-9]+', '_', name.lower())[:40]}-{key_of(name, out.name)[:8]}")

    def __truediv__(self, name: str) -> str:
        return f"{STUDIES}/{self.key}/{name}"
