"""The images that a study may use, after the checks that every sweep runs."""

from collections import Counter, defaultdict
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path

import numpy as np

from orchestrator.data.inspection import SIGNATURE_BYTES
from orchestrator.data.sources import plantvillage
from orchestrator.data.sources.listing import NO_LABEL, NOT_FOUND, PARTS, Excluded
from orchestrator.data.sources.reader import list_source
from orchestrator.data.sources.selection import matching_classes
from orchestrator.data.survey import Survey, survey
from orchestrator.errors import UserError
from orchestrator.files import without_home
from orchestrator.hashing import key_of
from orchestrator.study.source import DataSpec
from orchestrator.terminal import counted, some

MAX_UNREADABLE_SHARE = 0.05
TWO_LABELS = "found under two labels"
STRADDLES = "its group is also in a more held-out part"


@dataclass(frozen=True, eq=False)
class Catalogue:
    """Usable images, ordered by class and then by content, so that names and places do not matter."""

    name: str
    synthetic: bool
    credit: str
    classes: tuple[str, ...]
    paths: list[str]
    files: list[str]
    digests: list[str]
    labels: np.ndarray
    groups: np.ndarray
    given: np.ndarray | None
    known_leaf_share: float
    excluded: list[Excluded]
    notes: list[str]
    reduced: dict[str, Path] = field(default_factory=dict)
    """Large photos that were kept at a small scale when they were checked, by digest."""
    signatures: np.ndarray = field(default_factory=lambda: np.empty((0, SIGNATURE_BYTES), np.uint8))
    """A row of bytes per image, by which its copies are known even after the file has gone."""
    grouping: str = ""
    """How the groups were found, as a sentence or two for the report."""
    certain_groups: np.ndarray | None = None
    """`groups` without the joins that were guessed from the pictures. Only these never straddle given parts."""

    def __len__(self) -> int:
        return len(self.paths)

    @cached_property
    def content_key(self) -> str:
        """Identifies the images and their order, which is all that decoded pixels depend on."""
        return key_of(self.digests)

    @cached_property
    def fingerprint(self) -> str:
        """Identifies the data. Guesses are left out, so that better ones restart no study."""
        given = None if self.given is None else self.given.tolist()
        groups = self.groups if self.certain_groups is None else self.certain_groups
        return key_of(self.content_key, self.classes, self.labels.tolist(), groups.tolist(), given)

    def sample(self, per_class: int) -> "Catalogue":
        """A few images of each class and given part, from as many groups as can be, so that splits work."""
        parts = ["train"] * len(self) if self.given is None else self.given.tolist()
        seen: Counter[tuple[int, int]] = Counter()
        piles = defaultdict(list)
        for row, (label, group) in enumerate(zip(self.labels.tolist(), self.groups.tolist(), strict=True)):
            piles[label, parts[row]].append((seen[label, group], group, row))
            seen[label, group] += 1
        wanted = {
            part: max(per_class, len(PARTS)) if part == "train" else per_class // 4 + 1 for part in PARTS
        }
        rows = sorted(row for (_, part), pile in piles.items() for *_, row in sorted(pile)[: wanted[part]])
        return replace(
            self,
            paths=[self.paths[row] for row in rows],
            files=[self.files[row] for row in rows],
            digests=[self.digests[row] for row in rows],
            labels=self.labels[rows],
            groups=_numbered(self.groups[rows]),
            given=None if self.given is None else self.given[rows],
            signatures=self.signatures[rows] if len(self.signatures) else self.signatures,
            certain_groups=None if self.certain_groups is None else _numbered(self.certain_groups[rows]),
        )


def catalogue(spec: DataSpec, pooled: bool = False) -> Catalogue:
    return catalogue_of(survey(spec, pooled))


def catalogue_of(found: Survey) -> Catalogue:
    if reasons := refusals(found):
        raise UserError(reasons[0])
    digests = found.column("digest")
    order = np.lexsort((found.parts, digests, found.labels))
    order = order[found.usable[order]]
    rows = order.tolist()
    return Catalogue(
        name=found.listing.name,
        synthetic=found.listing.synthetic,
        credit=found.listing.credit,
        classes=tuple(found.classes),
        paths=[shared_path(found.entries[row].path) for row in rows],
        files=[found.files[row] for row in rows],
        digests=[digest.decode() for digest in digests[order].tolist()],
        labels=found.labels[order],
        groups=_numbered(found.groups[order]),
        given=np.array(PARTS)[found.parts[order]] if found.has_parts else None,
        known_leaf_share=float(found.known_leaf[order].mean()),
        excluded=[item._replace(path=shared_path(item.path)) for item in exclusions(found)],
        notes=list(map(without_home, _notes(found))),
        reduced=found.reduced,
        signatures=found.records["signature"][found.rows[order]],
        grouping=how_grouped(found),
        certain_groups=_numbered(found.certain_groups[order]),
    )


def count_images(spec: DataSpec) -> tuple[int, int, bool]:
    """Images, classes and whether parts are given, from names alone. Nothing is decoded or downloaded."""
    if spec.source == "plantvillage" and not plantvillage.is_downloaded():
        classes = len(
            matching_classes(plantvillage.CLASSES, ("*",) if spec.classes is None else spec.classes)
        )
        images = plantvillage.IMAGES * classes // len(plantvillage.CLASSES)
        return min(images, classes * (spec.per_class or images)), classes, False
    entries = list_source(spec, unpack=False).entries
    return len(entries), len({entry.label for entry in entries}), bool(entries[0].part)


def refusals(found: Survey) -> list[str]:
    """Why no study can run on this data, whatever its split."""
    reasons = []
    total = len(found.entries) + len(found.unreadable)
    if len(found.unreadable) > MAX_UNREADABLE_SHARE * total:
        reasons.append(
            f"{len(found.unreadable):,} of {total:,} images in {found.listing.name} are unreadable, "
            f"which is more than {MAX_UNREADABLE_SHARE:.0%}: {_with_reasons(found.unreadable)}. "
            "Replace or remove them; `orchestrate audit --json` lists them all."
        )
    if len(found.classes) < 2:
        reasons.append(
            f"{found.listing.name} gives one class only, '{found.classes[0]}'. "
            "A classifier needs two or more: give the folder that holds a folder per class, "
            "or a CSV of labels, and check `classes`."
        )
    usable = np.bincount(found.labels[found.usable], minlength=len(found.classes))
    if empty := [label for label, count in zip(found.classes, usable, strict=True) if not count]:
        lost = [item for item in exclusions(found) if item.label == empty[0]]
        reasons.append(
            f"The class '{empty[0]}' has no usable image: {_with_reasons(lost)}. "
            "Mend its files, or leave it out with `classes`."
        )
    return reasons


def exclusions(found: Survey) -> list[Excluded]:
    excluded = found.unreadable + [item for item in found.listing.excluded if item.reason != NOT_FOUND]
    for chosen, reason in ((found.doubly_labelled, TWO_LABELS), (found.straddling, STRADDLES)):
        excluded += [Excluded(*found.entries[row][:2], reason) for row in np.flatnonzero(chosen)]
    return sorted(excluded)


def _notes(found: Survey) -> list[str]:
    notes = list(found.listing.notes)
    if found.unreadable:
        count = counted(len(found.unreadable), "unreadable file")
        notes.append(f"Left out {count}: {_with_reasons(found.unreadable, 10)}.")
    left_out = {
        "without a label": [item.path for item in found.listing.excluded if item.reason == NO_LABEL],
        TWO_LABELS: found.paths(found.doubly_labelled),
        "whose group is also in a more held-out given part": found.paths(found.straddling),
    }
    for why, paths in left_out.items():
        if paths:
            notes.append(f"Left out {counted(len(paths), 'image')} {why}: {some(paths, 4)}.")
    sizes = np.bincount(found.families[found.usable])
    if copied := int(np.sum(sizes > 1)):
        notes.append(
            f"{sizes[sizes > 1].sum():,} images are copies of {counted(copied, 'picture')}; "
            "a picture and its copies form one group."
        )
    return notes + guess_notes(found) + found.variant_notes()


def how_grouped(found: Survey) -> str:
    """How the groups were found, for a report."""
    usable = found.usable
    copied = np.bincount(found.families[usable], minlength=len(usable))[found.families] > 1
    named = np.isin(
        np.arange(len(usable)), [row for alike in found.variants for rows in alike.sets for row in rows]
    )
    ways = {
        "by their leaf ids": found.known_leaf,
        "as copies of one picture": copied,
        "by their file names": named,
        "as probable photos of one leaf, judged within each class by colour, outline, veins and SIFT keypoints": (
            found.guessed
        ),
    }
    used = [
        f"{counted(count, 'image')} {how}"
        for how, chosen in ways.items()
        if (count := int(chosen[usable].sum()))
    ]
    if not used:
        return "No two images were found to show the same leaf, so each is a group of its own."
    sizes = np.unique(found.groups[usable], return_counts=True)[1]
    return (
        f"The images form {counted(len(sizes), 'group')}, the largest of {counted(int(sizes.max()), 'image')}. "
        f"Grouped were {'; '.join(used)}."
    )


def guess_notes(found: Survey) -> list[str]:
    """What was guessed from the pictures, and what that means for given parts."""
    notes = []
    if found.guessed.any():
        notes.append(
            f"{found.guessed.sum():,} images seem to show the same leaf as another, and are kept together in "
            f"{counted(len(set(found.groups[found.guessed])), 'group')}. `orchestrate audit` draws a sheet of them."
        )
    if (across := found.guessed_across_parts).any():
        example = {
            found.parts[row]: found.entries[row].path
            for row in np.flatnonzero(found.groups == found.groups[across][0])
        }
        notes.append(
            f"{counted(len(set(found.groups[across])), 'group')} of probably one leaf "
            f"can be found in more than one given part, such as that of {' and '.join(example.values())}. "
            "Nothing is left out on a guess, so scores on the given parts may be too high. "
            "A split such as 80/20 keeps each group whole."
        )
    return notes


def shared_path(path: str) -> str:
    """As the results name an image. A table may give absolute paths."""
    return without_home(path) if path.startswith("/") else path


def _with_reasons(items: list[Excluded], limit: int = 3) -> str:
    return some([f"{item.path} ({item.reason.removeprefix('unreadable: ')})" for item in items], limit)


def _numbered(groups: np.ndarray) -> np.ndarray:
    """The same groups, numbered from 0 in order of appearance."""
    _, first, inverse = np.unique(groups, return_index=True, return_inverse=True)
    return np.argsort(np.argsort(first))[inverse]
