"""What a source says about its images before any of them is opened."""

import re
import unicodedata
from dataclasses import dataclass, field
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

from orchestrator.errors import UserError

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
    tables: tuple[str, ...] = ()
    """Those that the labels come from."""
    guessed: bool = False
    """Whether the labels come from a column only because it was the last one left."""


def folded(name: str) -> str:
    """Equal for spellings of a label, group or heading that differ in case, Unicode form or a full stop."""
    return unicodedata.normalize("NFKC", name).casefold().strip().rstrip(".\0")


def is_legacy(text: str | bytes) -> bool:
    """Whether it holds bytes that are not UTF-8. In a name, Python keeps those as surrogates."""
    if isinstance(text, bytes):
        text = text.decode(errors="surrogateescape")
    return not text.isascii() and bool(re.search("[\udc80-\udcff]", text))


def as_bytes(name: str) -> bytes:
    return name.encode(errors="surrogateescape")


def decoded(name: str, encoding: str | None) -> str:
    """The name as text, if it is not UTF-8 and the user has said what it is."""
    if not encoding or not is_legacy(name):
        return name
    try:
        return as_bytes(name).decode(encoding)
    except UnicodeDecodeError:
        raise UserError(f"encoding: the name {as_bytes(name)!r} is neither UTF-8 nor {encoding}.") from None


@lru_cache(maxsize=1024)
def part_named(name: str) -> str:
    """The part that `Train`, `valid`, `TEST` or `test_set` stands for, or an empty string."""
    words = re.findall(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+", unicodedata.normalize("NFKC", name))
    parts = {PART_WORDS[word] for word in map(str.lower, words) if word in PART_WORDS}
    return parts.pop() if len(parts) == 1 else ""
