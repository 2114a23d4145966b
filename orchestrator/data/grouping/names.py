"""File names that mark several images of one leaf, such as crops, which no comparison of pixels finds."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from itertools import chain

from orchestrator.data.sources.listing import Entry, part_named
from orchestrator.data.sources.selection import group_in

MIN_GROUPS = 4
MOST_ENDINGS = 20
ROBOFLOW, ENDING = "one photo in a Roboflow export", "a name but for its ending"
# Names under these two say that the images were made from one photo.
VARIANTS = {
    ROBOFLOW: r"(?i)(?:^|/)([^/]+)_(?:jpe?g|png)\.rf\.",
    ENDING: r"(?:^|/)([^/]*?\d{3})(?:[ _.-]+(?:\(?\d\d?\)?|\d*[A-Za-z][^\W_]*))*\.\w+$",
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
    """Rows of one class, which are not all joined already."""


def namesakes(entries: list[Entry], apart: list[int], shared: str) -> Namesakes:
    """For a pattern that is to hold in every class. Rows that are equal in `apart` are joined already."""
    classes = _by_class(entries, shared, lambda entry: entry.part)
    return _unjoined(shared, chain(*classes) if all(map(_tells_leaves, classes)) else (), apart)


def variants(entries: list[Entry], apart: list[int]) -> list[Namesakes]:
    """The namesakes that are joined without being asked for."""
    restarting = _restarting(entries)
    endings = _by_class(entries, ENDING, lambda entry: entry.part if entry.label in restarting else "")
    # Roboflow splits before it augments, so its namesakes in two parts are two photos.
    exports = _by_class(entries, ROBOFLOW, lambda entry: entry.part)
    few = (rows for rows in chain(*filter(_tells_leaves, endings)) if len(rows) <= MOST_ENDINGS)
    found = [_unjoined(ROBOFLOW, chain(*exports), apart), _unjoined(ENDING, few, apart)]
    return [each for each in found if each.sets]


def _by_class(entries: list[Entry], shared: str, scope: Callable[[Entry], str]) -> list[list[list[int]]]:
    """For each class, the sets of rows that share a name within a scope."""
    pattern = re.compile(PATTERNS[shared])
    named: dict[str, dict[object, list[int]]] = defaultdict(lambda: defaultdict(list))
    for row, entry in enumerate(entries):
        # Only the file's own name counts for variants, and searching the rest would double the time.
        text = _name(entry) if shared in VARIANTS else entry.path
        named[entry.label][scope(entry), group_in(text, pattern) or row].append(row)
    return [list(sets.values()) for sets in named.values()]


def _tells_leaves(sets: list[list[int]]) -> bool:
    """A pattern that leaves a class with a few large lumps has found its name or a date."""
    return len(sets) >= MIN_GROUPS


def _restarting(entries: list[Entry]) -> set[str]:
    """The classes whose numbering starts again in each given part: a name recurs, or says its part."""
    first: dict[tuple[str, str], str] = {}
    return {
        entry.label
        for entry in entries
        if entry.part
        and (
            first.setdefault((entry.label, _name(entry)), entry.part) != entry.part
            or part_named(_name(entry))
        )
    }


def _unjoined(shared: str, sets: Iterable[list[int]], apart: list[int]) -> Namesakes:
    return Namesakes(
        shared, [rows for rows in sets if len(rows) > 1 and len({apart[row] for row in rows}) > 1]
    )


def _name(entry: Entry) -> str:
    return entry.path.rpartition("/")[2]
