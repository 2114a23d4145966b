"""Applies `classes`, `per_class` and `group_pattern` to a listing, before any file is opened."""

import hashlib
import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Collection
from dataclasses import replace
from fnmatch import fnmatchcase

from orchestrator.data.sources.listing import PARTS, Entry, Listing, as_bytes, decoded, folded, is_legacy
from orchestrator.errors import UserError, did_you_mean
from orchestrator.study.source import DataSpec
from orchestrator.terminal import counted, some

USUAL_ENCODINGS = ("cp1252", "cp850", "cp1251", "cp866", "gbk", "shift_jis", "cp949")


def select(listing: Listing, spec: DataSpec) -> Listing:
    listing = _one_spelling(listing, spec.encoding)
    if spec.classes is not None:
        wanted = matching_classes({entry.label for entry in listing.entries}, spec.classes)
        listing = replace(
            listing,
            entries=[entry for entry in listing.entries if entry.label in wanted],
            excluded=[item for item in listing.excluded if item.label in wanted or not item.label],
        )
    if spec.group_pattern and spec.group_pattern != "none":
        listing = _with_pattern(listing, re.compile(spec.group_pattern))
    if spec.per_class:
        listing = replace(listing, entries=_at_most(listing.entries, spec.per_class))
    return _held_out_is_test(listing)


def matching_classes(labels: Collection[str], patterns: tuple[str, ...]) -> set[str]:
    """The labels that the patterns name. Each is tried as a name before a glob, since names hold brackets."""
    if not patterns:
        raise UserError("classes: the list is empty. Name two classes or more, or leave the key out.")
    wanted = set()
    for pattern in patterns:
        found = {label for label in labels if folded(label) == folded(pattern)}
        found = found or {label for label in labels if fnmatchcase(folded(label), folded(pattern))}
        if not found:
            advice = did_you_mean(pattern, sorted(labels))
            raise UserError(f"classes: '{pattern}' matches no class. {advice}".strip())
        wanted |= found
    return wanted


def _one_spelling(listing: Listing, encoding: str | None) -> Listing:
    """Joins classes such as `Rust` and `rust`, under the commoner spelling."""
    counts = Counter(entry.label for entry in listing.entries)
    chosen: dict[str, str] = {}
    names, notes = {}, []
    for label in sorted(counts, key=lambda label: (-counts[label], label)):
        tidy = unicodedata.normalize("NFC", _class_name(label, encoding)).strip()
        names[label] = chosen.setdefault(folded(label), tidy)
        if names[label] != tidy:
            notes.append(f"Read the class '{tidy}' as '{names[label]}'.")
    if all(label == name for label, name in names.items()):
        return listing
    entries = [entry._replace(label=names[entry.label]) for entry in listing.entries]
    return replace(listing, entries=entries, notes=listing.notes + notes)


def _class_name(label: str, encoding: str | None) -> str:
    """The label as text. Its bytes do not say which encoding they are in, so none is guessed."""
    if not is_legacy(label := decoded(label, encoding)):
        return label
    readings = {code: as_bytes(label).decode(code, "replace") for code in USUAL_ENCODINGS}
    shown = [f"'{text}' in {code}" for code, text in readings.items() if "\ufffd" not in text]
    raise UserError(
        f"The encoding of the class name '{as_bytes(label).decode(errors='backslashreplace')}' is not UTF-8. "
        f"It reads {', '.join(shown)}. Rename the folder, or choose with --set data.encoding=NAME."
    )


def group_in(path: str, pattern: re.Pattern[str]) -> str:
    """What the pattern captures in the path, or all that it matches if it has no brackets."""
    match = pattern.search(path)
    if match is None:
        return ""
    return "/".join(filter(None, match.groups())) if pattern.groups else match.group()


def _with_pattern(listing: Listing, pattern: re.Pattern[str]) -> Listing:
    entries, missed = [], []
    for entry in listing.entries:
        if group := group_in(entry.path, pattern):
            entry = entry._replace(leaves=(*entry.leaves, f"pattern {group}"))
        else:
            missed.append(entry.path)
        entries.append(entry)
    if len(missed) == len(entries):
        raise UserError(
            f"group_pattern: '{pattern.pattern}' matches no path. The paths look like {missed[0]}."
        )
    notes = (
        [f"group_pattern finds no group for {counted(len(missed), 'image')}: {some(missed)}."]
        if missed
        else []
    )
    return replace(listing, entries=entries, notes=listing.notes + notes)


def _at_most(entries: list[Entry], per_class: int) -> list[Entry]:
    """A fixed draw by file name, from each given part in proportion. A larger draw holds a smaller one."""
    piles = defaultdict(list)
    for entry in entries:
        piles[entry.label, entry.part].append(entry)
    ranked: dict[str, list[tuple[float, Entry]]] = defaultdict(list)
    for (label, _), pile in piles.items():
        pile.sort(key=lambda entry: hashlib.sha256(as_bytes(entry.path.rpartition("/")[2])).digest())
        ranked[label] += [(rank / len(pile), entry) for rank, entry in enumerate(pile)]
    return sorted(entry for pile in ranked.values() for _, entry in sorted(pile)[:per_class])


def _held_out_is_test(listing: Listing) -> Listing:
    """Makes the more held-out of two given parts the test set, whatever its name. One part is no split."""
    given = {entry.part for entry in listing.entries}
    present = [part for part in PARTS if part in given]
    if len(present) in (0, 3) or present == ["train", "test"]:
        return listing
    if len(present) == 1:
        return replace(listing, entries=[entry._replace(part="") for entry in listing.entries])
    roles = dict(zip(present, ("train", "test"), strict=True))
    note = f"Of the two given parts, {present[0]} is trained on and {present[1]} is the test set."
    entries = [entry._replace(part=roles[entry.part]) for entry in listing.entries]
    return replace(listing, entries=entries, notes=[*listing.notes, note])
