"""File names that mark several images of one leaf: those that are joined, and patterns that would join more."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from itertools import chain
from pathlib import PurePosixPath

from orchestrator.data.sources.listing import PARTS, Entry, part_named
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


@dataclass(frozen=True)
class Hint:
    group_pattern: str
    shared: str
    groups: int
    images: int
    example: list[str]


def hints(entries: list[Entry], groups: list[int]) -> list[Hint]:
    """The patterns that would join images which are in different `groups`, the one that joins most first."""
    every = [_namesakes(entries, groups, shared) for shared in PATTERNS]
    return sorted(
        (_hint(entries, alike, groups) for alike in every if alike.sets), key=lambda hint: -hint.images
    )


def variant_note(entries: list[Entry], alike: Namesakes, apart: list[int]) -> str:
    hint = _hint(entries, alike, apart)
    return (
        f"{hint.images:,} images share {hint.shared}, such as "
        f"{' and '.join(PurePosixPath(path).name for path in hint.example)}, and are kept together. "
        "If they show different leaves, set group_pattern: none."
    )


def variants(entries: list[Entry], apart: list[int], pooled: bool) -> list[Namesakes]:
    """The namesakes that are joined without being asked for."""
    endings = _by_class(entries, ENDING, _numbering(entries))
    # Roboflow splits before it augments, so its namesakes in two parts are two photos.
    exports = _by_class(entries, ROBOFLOW, lambda entry: entry.part)
    few = (rows for rows in chain(*filter(_tells_leaves, endings)) if len(rows) <= MOST_ENDINGS)
    if not pooled:
        few = (each for rows in few for each in _within_parts(entries, rows))
    found = [_unjoined(ROBOFLOW, chain(*exports), apart), _unjoined(ENDING, few, apart)]
    return [each for each in found if each.sets]


def _within_parts(entries: list[Entry], rows: list[int]) -> list[list[int]]:
    """Namesakes by given part, unless one has the bare name.

    A join across parts costs images, and `20240401_01` and `20240401_02` may share nothing but a date.
    """
    names = [_name(entries[row]) for row in rows]
    if any(name.rpartition(".")[0] == re.sub(VARIANTS[ENDING], r"\1", name) for name in names):
        return [rows]
    return [[row for row in rows if entries[row].part == part] for part in ("", *PARTS)]


def _namesakes(entries: list[Entry], apart: list[int], shared: str) -> Namesakes:
    """The sets that a pattern finds, if it holds in every class. Rows equal in `apart` are joined already."""
    classes = _by_class(entries, shared, lambda entry: entry.part)
    return _unjoined(shared, chain(*classes) if all(map(_tells_leaves, classes)) else (), apart)


def _hint(entries: list[Entry], alike: Namesakes, apart: list[int]) -> Hint:
    example = {apart[row]: entries[row].path for row in alike.sets[0]}
    images = sum(map(len, alike.sets))
    return Hint(PATTERNS[alike.shared], alike.shared, len(alike.sets), images, list(example.values())[:2])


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
    """Whether a class has enough sets. A pattern that leaves a few large ones has found its name or a date."""
    return len(sets) >= MIN_GROUPS


def _numbering(entries: list[Entry]) -> Callable[[Entry], str]:
    """Gives the place within which an entry's number is its own: its class, its given part or its folder.

    A class's numbering starts again in each part, or each folder, if a name recurs there or says its part.
    """
    parts: dict[tuple[str, str], str] = {}
    folders: dict[tuple[str, str, str], str] = {}
    by_part, by_folder = set(), set()
    for entry in entries:
        folder, _, name = entry.path.rpartition("/")
        stem = name.rpartition(".")[0].casefold()
        if entry.part and (
            parts.setdefault((entry.label, stem), entry.part) != entry.part or part_named(name)
        ):
            by_part.add(entry.label)
        if folders.setdefault((entry.label, entry.part, stem), folder) != folder:
            by_folder.add(entry.label)

    def place(entry: Entry) -> str:
        folder = entry.path.rpartition("/")[0] if entry.label in by_folder else ""
        return f"{entry.part if entry.label in by_part else ''}/{folder}"

    return place


def _unjoined(shared: str, sets: Iterable[list[int]], apart: list[int]) -> Namesakes:
    return Namesakes(
        shared, [rows for rows in sets if len(rows) > 1 and len({apart[row] for row in rows}) > 1]
    )


def _name(entry: Entry) -> str:
    return entry.path.rpartition("/")[2]
