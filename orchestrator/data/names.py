"""File names that mark several images of one leaf, such as crops, which no comparison of pixels finds."""

import re
from collections import Counter, defaultdict
from dataclasses import dataclass

from orchestrator.data.listing import Entry
from orchestrator.data.selection import group_in

MIN_GROUPS = 4
MOST_VARIANTS = 20
# Names under these two say that the images were made from one photo.
VARIANTS = {
    "one photo in a Roboflow export": r"(?i)(?:^|/)([^/]+)_(?:jpe?g|png)\.rf\.",
    "a name but for its ending": r"(?:^|/)([^/]*?\d{3})(?:[ _.-]+(?:\(?\d\d?\)?|\d*[A-Za-z][^\W_]*))*\.\w+$",
}
PATTERNS = {
    "a numbered plant or leaf": r"(?i)(?<![a-z])(?:plant|leaf|tree|plot|field)[ _-]?\d+",
    **VARIANTS,
    "a subfolder within a class": r"^(.+)/",
}


@dataclass(frozen=True)
class Namesakes:
    shared: str
    """A key of `PATTERNS`."""
    sets: list[list[int]]
    """Rows of one class and one given part. Names often start again in the next."""


def namesakes(entries: list[Entry], apart: list[int], shared: str) -> Namesakes:
    """Those that are not all equal in `apart` already."""
    pattern, named = re.compile(PATTERNS[shared]), defaultdict(list)
    for row, entry in enumerate(entries):
        # Only the file's own name counts for variants, and searching the rest would double the time.
        text = entry.path.rpartition("/")[2] if shared in VARIANTS else entry.path
        named[entry.label, entry.part, group_in(text, pattern) or row].append(row)
    # A pattern that leaves a class with a few large lumps has found its name or a date, not its leaves.
    if min(Counter(label for label, *_ in named).values(), default=0) < MIN_GROUPS:
        return Namesakes(shared, [])
    sets = [rows for rows in named.values() if len(rows) > 1 and len({apart[row] for row in rows}) > 1]
    return Namesakes(shared, sets)


def variants(entries: list[Entry], apart: list[int]) -> list[Namesakes]:
    """The namesakes that are joined without being asked for."""
    found = [namesakes(entries, apart, shared) for shared in VARIANTS]
    return [each for each in found if each.sets and max(map(len, each.sets)) <= MOST_VARIANTS]
