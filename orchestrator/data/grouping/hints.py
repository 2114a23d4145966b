"""What the file names say about groups: those that were joined, and patterns that would join more."""

from dataclasses import dataclass
from pathlib import PurePosixPath

from orchestrator.data.grouping.names import PATTERNS, Namesakes, namesakes
from orchestrator.data.survey import Survey


@dataclass(frozen=True)
class Hint:
    group_pattern: str
    shared: str
    groups: int
    images: int
    example: list[str]


def group_hints(found: Survey) -> list[Hint]:
    """The patterns that would join images which nothing joins yet, the one that joins most first."""
    groups = found.groups.tolist()
    every = [namesakes(found.entries, groups, shared) for shared in PATTERNS]
    hints = [_hint(found, alike, groups) for alike in every if alike.sets]
    return sorted(hints, key=lambda hint: -hint.images)


def variant_notes(found: Survey) -> list[str]:
    return [
        f"{hint.images:,} images share {hint.shared}, such as "
        f"{' and '.join(PurePosixPath(path).name for path in hint.example)}, and are kept together. "
        "If they show different leaves, set group_pattern: none."
        for hint in (_hint(found, alike, found.families.tolist()) for alike in found.variants)
    ]


def _hint(found: Survey, alike: Namesakes, apart: list[int]) -> Hint:
    example = {apart[row]: found.entries[row].path for row in alike.sets[0]}
    images = sum(map(len, alike.sets))
    return Hint(PATTERNS[alike.shared], alike.shared, len(alike.sets), images, list(example.values())[:2])
