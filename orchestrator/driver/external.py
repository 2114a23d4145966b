"""Test sets from elsewhere. Their images follow the study's own in one array of pixels, and are only ever scored."""

from collections import Counter
from dataclasses import dataclass, replace

import numpy as np

from orchestrator.data.catalogue import Catalogue, shared_path
from orchestrator.data.overlap import known_images, match_classes
from orchestrator.data.survey import survey
from orchestrator.errors import UserError
from orchestrator.hashing import key_of
from orchestrator.ledger.records import ExternalRecord
from orchestrator.study.source import DataSpec
from orchestrator.terminal import counted, some


@dataclass(frozen=True)
class ExternalSets:
    images: Catalogue
    """The study's images, then those of each set. Only their files and labels are filled in."""
    rows: dict[str, np.ndarray]
    records: dict[str, ExternalRecord]
    """Like `rows`, by the name that a trial's scores have: `external_<name>`."""


def external_sets(specs: dict[str, DataSpec], own: Catalogue, per_class: int | None = None) -> ExternalSets:
    """Each set's images of the study's classes, less those that are copies of the study's own images."""
    images, rows, records = own, {}, {}
    for name, spec in specs.items():
        found = survey(spec, pooled=True)
        labels = [entry.label for entry in found.entries]
        if not (matched := match_classes(sorted(set(labels)), list(own.classes))):
            raise UserError(
                f"external.{name}: none of its classes ({some(sorted(set(labels)), 10)}) is one of the study's "
                f"({some(own.classes, 10)}). Give its classes the study's names."
            )
        copies = known_images(found, set(own.digests), own.signatures)
        digests = [digest.decode() for digest in found.column("digest")]
        usable = np.flatnonzero(~found.doubly_labelled & ~copies & np.isin(labels, list(matched)))
        if not (kept := sorted(usable.tolist(), key=digests.__getitem__)):
            raise UserError(f"external.{name}: every usable image of it is a copy of one of the study's own.")
        kept = kept[: per_class and per_class * len(matched)]
        truth = [own.classes.index(matched[labels[row]]) for row in kept]
        unmatched = Counter(label for label in labels if label not in matched)
        left_out = {
            "as copies of the study's own images": int(copies.sum()),
            f"of classes that the study lacks ({some(list(unmatched))})": unmatched.total(),
            "as unreadable or found under two labels": len(found.unreadable)
            + int(found.doubly_labelled.sum()),
        }
        notes = [f"Left out {counted(count, 'image')} {why}." for why, count in left_out.items() if count]
        paths = [shared_path(found.entries[row].path) for row in kept]
        kept_digests = [digests[row] for row in kept]
        rows[f"external_{name}"] = len(images) + np.arange(len(kept))
        records[f"external_{name}"] = ExternalRecord(
            found.listing.name, key_of(kept_digests, truth), len(kept), len(set(truth)), notes, paths, truth
        )
        images = replace(
            images,
            paths=images.paths + paths,
            files=images.files + [found.files[row] for row in kept],
            digests=images.digests + kept_digests,
            labels=np.concatenate([images.labels, truth]),
            reduced=images.reduced | found.reduced,
        )
    return ExternalSets(images, rows, records)
