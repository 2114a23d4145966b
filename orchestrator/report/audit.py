"""The data audit, from what the ledger recorded of the images."""

from collections import defaultdict
from collections.abc import Iterator

import numpy as np

from orchestrator.data.sources.listing import PARTS
from orchestrator.report.evidence import Evidence
from orchestrator.report.rows import EXTERNAL
from orchestrator.report.table import COUNT, Column, Table
from orchestrator.terminal import counted, some


def audit_lines(evidence: Evidence) -> Iterator[str]:
    data, images = evidence.study.data, evidence.images
    sizes, groups = np.bincount(images.labels), np.unique(images.groups, return_counts=True)[1]
    span = " to ".join(dict.fromkeys(f"{size:,}" for size in (sizes.min(), sizes.max())))
    yield (
        f"{evidence.data_name}: {counted(data.images, 'image')} in {counted(len(data.classes), 'class')} of "
        f"{span} images each."
    )
    yield data.credit
    if data.synthetic:
        yield "These images are synthetic. Scores on them say nothing about real leaves."
    yield data.grouping or (
        f"The images form {counted(len(groups), 'group')}, the largest of {counted(int(groups.max()), 'image')}. "
        f"A group is one leaf, with any copies of its photos. The leaf is known for {data.known_leaf_share:.0%} of "
        "the images"
        + ("." if data.known_leaf_share == 1 else "; the rest are grouped with their copies and variants.")
    )
    for cohort in evidence.folds:
        if (leaks := evidence.leaks(cohort)).any():
            yield (
                f"In {cohort}, {leaks.sum():,} of {len(leaks):,} test images share a group with a training or "
                "validation image, which can flatter the scores."
            )
    yield from data.notes
    if not images.excluded:
        yield "No image was left out."
    for name, external in evidence.study.external.items():
        yield f"The external set “{name.removeprefix(EXTERNAL)}” is {external}"


def data_table(evidence: Evidence) -> Table:
    images = evidence.images
    labels, classes = np.array(images.labels), len(images.classes)
    columns = [Column("class"), Column("images", COUNT), Column("groups", COUNT)]
    counted_labels = [labels, np.unique(np.array(images.groups) * classes + labels) % classes]
    for cohort, folds in evidence.folds.items():
        chosen = {f"fold {number}": fold.test for number, fold in enumerate(folds, 1)}
        if len(folds) == 1:
            chosen = {part: np.array(folds[0].names()) == part for part in PARTS}
        columns += [Column(name, COUNT, cohort) for name in chosen]
        counted_labels += [labels[rows] for rows in chosen.values()]
    counts = np.array([np.bincount(each, minlength=classes) for each in counted_labels]).T
    rows = [[name, *row] for name, row in zip(images.classes, counts.tolist(), strict=True)]
    rows.append(["all", len(labels), len(set(images.groups)), *counts.sum(0)[2:].tolist()])
    note = "Where a split names no validation part, each repeat draws its own; this is the search's draw."
    return Table("data", "Images by class and part", note, columns, rows, folded=classes > 12)


def excluded_table(evidence: Evidence) -> Table:
    paths = defaultdict(list)
    for path, _, reason in evidence.images.excluded:
        paths[reason.partition(":")[0]].append(path)
    rows = [[reason, len(files), some(files)] for reason, files in paths.items()]
    columns = [Column("reason"), Column("images", COUNT), Column("files")]
    return Table("excluded", "Images left out", "images.csv names every one.", columns, rows)
