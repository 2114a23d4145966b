"""What a source says about its images before any of them is opened."""

import re
import unicodedata
from dataclasses import dataclass, field
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

PARTS = ("train", "validation", "test")
PART_WORDS = {
    **dict.fromkeys(("train", "training", "trainset"), "train"),
    **dict.fromkeys(("val", "valid", "validate", "validation", "valset", "dev", "eval"), "validation"),
    **dict.fromkeys(("test", "tests", "testing", "testset", "holdout"), "test"),
}
NO_LABEL = "no label"
NO_ROW = "no row in the table"
NOT_FOUND = "unreadable: no such file"


class Entry(NamedTuple):
    path: str
    label: str
    part: str = ""
    leaves: tuple[str, ...] = ()
    """Names of the physical leaf, plant or field. Images that share one belong together."""


class Excluded(NamedTuple):
    path: str
    label: str
    reason: str


@dataclass(frozen=True)
class Listing:
    entries: list[Entry]
    excluded: list[Excluded] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    root: Path = Path()
    name: str = ""
    credit: str = ""
    synthetic: bool = False
    mapped: bool = False
    """Whether a leaf map was read."""


def folded(name: str) -> str:
    """Equal for spellings of a label, group or heading that differ in case, Unicode form or a full stop."""
    return unicodedata.normalize("NFKC", name).casefold().strip().rstrip(".\0")


@lru_cache(maxsize=1024)
def part_named(name: str) -> str:
    """The part that `Train`, `valid`, `TEST` or `test_set` stands for, or an empty string."""
    words = re.findall(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+", name)
    parts = {PART_WORDS[word] for word in map(str.lower, words) if word in PART_WORDS}
    return parts.pop() if len(parts) == 1 else ""
