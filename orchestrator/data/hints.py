"""File names that suggest several photos of one leaf, such as crops, which no comparison of pixels finds."""

import re
from collections import defaultdict
from dataclasses import dataclass

import numpy as np

from orchestrator.data.selection import group_in
from orchestrator.data.survey import Survey

MIN_GROUPS = 4
PATTERNS = {
    "a numbered plant or leaf": r"(?i)(?<![a-z])(?:plant|leaf|tree|plot|field)[ _-]?\d+",
    "one photo in a Roboflow export": r"(?i)(?:^|/)([^/]+)_(?:jpe?g|png)\.rf\.",
    "a name but for its ending": r"(?:^|/)([^/]*?\d{3})(?:[ _.-]+(?:\(?\d\d?\)?|\d*[A-Za-z][^\W_]*))*\.\w+$",
    "a subfolder within a class": r"^(.+)/",
}


@dataclass(frozen=True)
class Hint:
    group_pattern: str
    shared: str
    groups: int
    images: int
    example: list[str]


def group_hints(found: Survey) -> list[Hint]:
    """The patterns that would join images which nothing joins yet, the one that joins most first."""
    hints = [_hint(found, shared, pattern) for shared, pattern in PATTERNS.items()]
    return sorted(filter(None, hints), key=lambda hint: -hint.images)


def _hint(found: Survey, shared: str, pattern: str) -> Hint | None:
    compiled = re.compile(pattern)
    named = defaultdict(list)
    for row, entry in enumerate(found.entries):
        named[entry.label, entry.part, group_in(entry.path, compiled) or row].append(row)
    groups = found.groups.tolist()
    joined = [rows for rows in named.values() if len({groups[row] for row in rows}) > 1]
    # A pattern that leaves a class with a few large lumps has found its name or a date, not its leaves.
    lumps = np.bincount([found.labels[rows[0]] for rows in named.values()], minlength=1)
    if not joined or lumps.min() < MIN_GROUPS:
        return None
    example = {groups[row]: found.entries[row].path for row in joined[0]}
    return Hint(pattern, shared, len(joined), sum(map(len, joined)), list(example.values())[:2])
