"""A run's images and their splits, carried over from the folder's earlier runs."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from orchestrator.data.catalogue import Catalogue
from orchestrator.data.grouping.copies import components, originals
from orchestrator.data.splits import NEW, TEST, Split, SplitKey, coverage_notes, draw_splits
from orchestrator.hashing import key_of
from orchestrator.ledger.records import DataRecord, ImageRecords
from orchestrator.ledger.store import Ledger
from orchestrator.terminal import counted, some


@dataclass(frozen=True)
class Dataset:
    catalogue: Catalogue
    splits: dict[SplitKey, Split]
    fingerprint: str
    """Changes with the images, and whenever one of them changes its part."""
    notes: list[str]
    """On the splits."""

    @property
    def record(self) -> DataRecord:
        images = self.catalogue
        return DataRecord(
            name=images.name,
            synthetic=images.synthetic,
            credit=images.credit,
            classes=list(images.classes),
            images=len(images),
            known_leaf_share=images.known_leaf_share,
            notes=images.notes + self.notes,
            fingerprint=self.fingerprint,
            grouping=images.grouping,
        )

    @property
    def images(self) -> ImageRecords:
        images = self.catalogue
        return ImageRecords(
            classes=list(images.classes),
            paths=images.paths,
            files=images.files,
            labels=images.labels.tolist(),
            groups=images.groups.tolist(),
            excluded=[[item.path, item.label, item.reason] for item in images.excluded],
            digests=images.digests,
            content=images.fingerprint,
        )


def split_dataset(images: Catalogue, keys: list[SplitKey], seed: int, ledger: Ledger) -> Dataset:
    """Every image that the ledger knows keeps its part, and new ones are placed so that the shares stay right."""
    history = ledger.splits(seed)
    records = {name: ledger.images(name) for name in history}
    latest = next(reversed(history), None)
    if latest and records[latest].content == images.fingerprint:
        # Groups that were found by their looks may differ between releases. The recorded ones are what was split.
        if records[latest].groups != images.groups.tolist():
            how = described.data.grouping if (described := ledger.description()) else ""
            images = replace(images, groups=np.array(records[latest].groups), grouping=how)
        stored, recorded = history[latest], history[latest]
    else:
        stored, recorded = {}, {}
    if missing := [key for key in keys if key not in stored]:
        recorded = _carried_over(images, history, records, ledger) | stored
        images = images if stored else _without_late_guesses(images, recorded)
        stored = stored | draw_splits(images, missing, seed, recorded)
    splits = {key: stored[key] for key in keys}
    # Earlier images that have come back, each to its old part, bring back the arms that were trained on them.
    returned = [
        name
        for name, before in history.items()
        if records[name].content == images.fingerprint
        and all(
            np.array_equal(split.parts, before[key].parts) for key, split in splits.items() if key in before
        )
        and (name == latest or not before.keys().isdisjoint(splits))
    ]
    fresh = key_of(images.fingerprint, list(history)) if history else images.fingerprint
    first = {key: split for key, split in splits.items() if not key.draw}
    notes = [
        *coverage_notes(images, [split for key, split in first.items() if key.cohort.folds == 1]),
        *_moves(images, first, recorded),
    ]
    return Dataset(images, splits, returned[-1] if returned else fresh, notes)


def _carried_over(
    images: Catalogue,
    history: dict[str, dict[SplitKey, Split]],
    records: dict[str, ImageRecords],
    ledger: Ledger,
) -> dict[SplitKey, Split]:
    """The part that each of these images last had in each split."""
    carried: dict[SplitKey, Split] = {}
    for name, splits in history.items():
        rows = _earlier_rows(images, records[name], partial(ledger.signatures, name))
        for key, split in splits.items():
            before = carried[key].parts if key in carried else NEW
            carried[key] = Split(np.where(rows == NEW, before, split.parts[rows]))
    return carried


def _without_late_guesses(images: Catalogue, recorded: dict[SplitKey, Split]) -> Catalogue:
    """The images, with each guessed group that has no new photo cut along the parts that its images are in.

    Any change to a class can tip a guess about two old photos, and that is no reason to move either.
    """
    if not recorded or images.certain_groups is None:
        return images
    parts = np.stack([split.parts for split in recorded.values()], 1)
    parts[np.isin(images.groups, images.groups[(parts == NEW).all(1)])] = NEW
    rows, pairs = np.arange(len(images)), []
    for keys in (np.column_stack([images.groups, parts]), images.certain_groups):
        _, first, alike = np.unique(keys, axis=0, return_index=True, return_inverse=True)
        pairs.append(np.column_stack([rows, first[alike]]))
    return replace(images, groups=components(len(images), np.concatenate(pairs)))


def _earlier_rows(
    images: Catalogue, earlier: ImageRecords, load_signatures: Callable[[], np.ndarray | None]
) -> np.ndarray:
    """Each image's row in an earlier record, by its bytes.

    One that has taken the place of an image that is gone is known by its picture, as after it was converted, or
    else by its path, as after it was edited.
    """
    by_digest, present = {digest: row for row, digest in enumerate(earlier.digests)}, set(images.digests)
    rows = np.array([by_digest.get(digest, NEW) for digest in images.digests])
    gone = np.flatnonzero([digest not in present for digest in earlier.digests])
    new = np.flatnonzero(rows == NEW)
    if len(gone) and len(new) and (signatures := load_signatures()) is not None and len(signatures):
        found = originals(images.signatures[new], among=signatures[gone])
        rows[new[found >= 0]] = gone[found[found >= 0]]
    by_path = {earlier.paths[row].rsplit(".", 1)[0]: row for row in gone}
    for row in np.flatnonzero(rows == NEW):
        rows[row] = by_path.get(images.paths[row].rsplit(".", 1)[0], NEW)
    return rows


def _moves(images: Catalogue, splits: dict[SplitKey, Split], recorded: dict[SplitKey, Split]) -> list[str]:
    notes = []
    for key in filter(recorded.__contains__, splits):
        left = (recorded[key].parts == TEST) & (splits[key].parts != TEST)
        if key.cohort.split != "given" and (paths := [images.paths[row] for row in np.flatnonzero(left)]):
            place = f"fold {key.fold + 1}" if key.cohort.folds > 1 else "the test set"
            notes.append(
                f"{counted(len(paths), 'image')} left {place} of {key.cohort.label}, now that they are in a "
                f"group with images that were trained on: {some(paths, 10)}."
            )
    return notes
