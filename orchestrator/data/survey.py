"""What is in a source and what is wrong with it. A sweep and an audit both start here; nothing is refused."""

import os
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np

from orchestrator.data.grouping.copies import components, find_copies
from orchestrator.data.grouping.names import Hint, Namesakes, hints, variant_note, variants
from orchestrator.data.grouping.same_leaf import join_same_leaves
from orchestrator.data.inspection import Photos, inspect
from orchestrator.data.sources.listing import NOT_FOUND, PARTS, Entry, Excluded, Listing
from orchestrator.data.sources.reader import list_source
from orchestrator.study.source import DataSpec


@dataclass(frozen=True, eq=False)
class Survey:
    """`entries` are the readable images, and every array has one value for each of them."""

    listing: Listing
    unreadable: list[Excluded]
    entries: list[Entry]
    files: list[str]
    records: np.ndarray
    rows: np.ndarray
    reduced: dict[str, Path]
    reads_names: bool
    pooled: bool
    """Whether the given parts are to be ignored, so that no group can straddle them."""

    def column(self, name: str) -> np.ndarray:
        """One field of the inspection records."""
        return self.records[name][self.rows]

    @cached_property
    def classes(self) -> list[str]:
        return sorted({entry.label for entry in self.listing.entries})

    @cached_property
    def labels(self) -> np.ndarray:
        index = {label: at for at, label in enumerate(self.classes)}
        return np.array([index[entry.label] for entry in self.entries], np.int64)

    @cached_property
    def parts(self) -> np.ndarray:
        """Indices into `PARTS`; all 0 without given parts."""
        return np.array([PARTS.index(entry.part or "train") for entry in self.entries], np.int64)

    @property
    def has_parts(self) -> bool:
        return bool(self.listing.entries[0].part)

    @cached_property
    def known_leaf(self) -> np.ndarray:
        return np.array([bool(entry.leaves) for entry in self.entries], bool)

    @cached_property
    def photos(self) -> Photos:
        sizes = np.column_stack([self.column("width"), self.column("height")])
        return Photos(self.files, self.column("digest"), sizes, self.reduced)

    @cached_property
    def families(self) -> np.ndarray:
        """Equal for copies of one picture."""
        return find_copies(self.photos, self.records["thumbnail"], self.rows)

    @cached_property
    def variants(self) -> list[Namesakes]:
        return variants(self.entries, self.families.tolist(), self.pooled) if self.reads_names else []

    def variant_notes(self) -> list[str]:
        return [variant_note(self.entries, alike, self.families.tolist()) for alike in self.variants]

    def hints(self) -> list[Hint]:
        return hints(self.entries, self.certain_groups.tolist())

    @cached_property
    def certain_groups(self) -> np.ndarray:
        """Equal for images that a chain of copies, variants and leaf ids joins."""
        first: dict[object, int] = {}
        pairs = [
            (at, other)
            for at, (entry, family) in enumerate(zip(self.entries, self.families.tolist(), strict=True))
            for name in (family, *entry.leaves)
            if (other := first.setdefault(name, at)) != at
        ]
        pairs += [(row, rows[0]) for alike in self.variants for rows in alike.sets for row in rows[1:]]
        return components(len(self.entries), np.array(pairs, int).reshape(-1, 2))

    @cached_property
    def groups(self) -> np.ndarray:
        """`certain_groups`, joined further where the pictures seem to show one leaf."""
        groups, rows = self.certain_groups.copy(), np.flatnonzero(self.usable)
        if not self.listing.synthetic:  # The demo draws every leaf once.
            facts = (self.labels, groups, self.families, self.known_leaf, self.parts == 0)
            groups[rows] = join_same_leaves(self.photos[rows], *(column[rows] for column in facts))
        return groups

    @cached_property
    def guessed(self) -> np.ndarray:
        """Images whose group rests on a guess."""
        return self.usable & _mixed(self.certain_groups, self.groups)

    @cached_property
    def guessed_across_parts(self) -> np.ndarray:
        """Images whose group, by a guess, is in more than one given part."""
        groups = np.where(self.usable, self.groups, len(self.groups))
        return self.guessed & _mixed(self.parts, groups) & (not self.pooled)

    @cached_property
    def doubly_labelled(self) -> np.ndarray:
        return _mixed(self.labels, self.families)

    @cached_property
    def straddling(self) -> np.ndarray:
        """Images whose certain group is also in a more held-out part."""
        usable = ~self.doubly_labelled & (not self.pooled)
        return usable & (self.parts < _highest(np.where(usable, self.parts, 0), self.certain_groups))

    @property
    def usable(self) -> np.ndarray:
        return ~self.doubly_labelled & ~self.straddling

    def paths(self, chosen: np.ndarray) -> list[str]:
        return [self.entries[at].path for at in np.flatnonzero(chosen)]


def survey(spec: DataSpec, pooled: bool = False) -> Survey:
    listing = list_source(spec)
    root = os.path.join(listing.root, "")  # noqa: PTH118 - a prefix, to spare a Path per image
    files = [entry.path if entry.path.startswith("/") else root + entry.path for entry in listing.entries]
    records, reduced = inspect(files)
    failed = records["problem"] != b""
    unreadable = [item for item in listing.excluded if item.reason == NOT_FOUND]
    for row in np.flatnonzero(failed):
        path, label, *_ = listing.entries[row]
        unreadable.append(Excluded(path, label, f"unreadable: {records['problem'][row].decode()}"))
    rows = np.flatnonzero(~failed)
    entries = [listing.entries[row] for row in rows]
    readable = [files[row] for row in rows]
    reads_names = spec.group_pattern != "none"
    return Survey(listing, unreadable, entries, readable, records, rows, reduced, reads_names, pooled)


def _mixed(values: np.ndarray, sets: np.ndarray) -> np.ndarray:
    """For each item, whether its set holds more than one value."""
    return _highest(values, sets) != -_highest(-values, sets)


def _highest(values: np.ndarray, sets: np.ndarray) -> np.ndarray:
    """For each item, the highest value in its set."""
    highest = np.full(len(values) + 1, np.iinfo(np.int64).min)
    np.maximum.at(highest, sets, values)
    return highest[sets]
