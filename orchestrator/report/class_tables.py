"""The tables that take an arm's test predictions apart by class."""

from typing import Any, NamedTuple

import numpy as np

from orchestrator.ledger.standings import Standing
from orchestrator.metrics import Predictions, class_scores, confusion
from orchestrator.report.evidence import Evidence
from orchestrator.report.table import COUNT, PERCENT, Column, Table
from orchestrator.terminal import counted

SCORES = ("precision", "recall", "F1", "sensitivity", "specificity")
MISTAKES_SHOWN = 12
MATRIX_CLASSES = 60


class Mistake(NamedTuple):
    row: int
    label: str
    predicted: str
    confidence: float


def class_table(evidence: Evidence, arm: Standing, place: int) -> Table:
    classes, matrices = evidence.images.classes, _matrices(evidence, arm)
    scores = np.mean([_scores(matrix) for matrix in matrices], 0)
    support, errors = matrices[0].sum(1), sum(matrices) * (1 - np.eye(len(classes), dtype=int))
    rows: list[list[Any]] = [
        [
            name,
            *(scores[:, label] if support[label] else [None] * len(SCORES)),
            support[label],
            classes[wrong.argmax()] if wrong.any() else None,
        ]
        for label, (name, wrong) in enumerate(zip(classes, errors, strict=True))
    ]
    rows.append(["macro average", *scores[:, support > 0].mean(1), support.sum(), None])
    rows.append(["weighted average", *np.average(scores, 1, support), support.sum(), None])
    return Table(
        f"{evidence.file_name('classes', arm.arm.cohort)}-rank{place}",
        f"Test scores by class, {arm.arm.name}",
        f"Means over {counted(len(matrices), 'repeat')}. Support counts test images, "
        "and a class without any is in no average. "
        "Sensitivity is recall, and specificity is the share of other classes' images that are not given this one.",
        [
            Column("class"),
            *(Column(name, PERCENT) for name in SCORES),
            *(Column("support", COUNT), Column("most often taken for")),
        ],
        rows,
        folded=arm is not evidence.best,
    )


def _scores(matrix: np.ndarray) -> list[np.ndarray]:
    precision, recall, f1, support = class_scores(matrix)
    false_alarms = (matrix.sum(0) - matrix.diagonal()) / np.maximum(support.sum() - support, 1)
    return [precision, recall, f1, recall, 1 - false_alarms]


def pooled_confusion(evidence: Evidence, arm: Standing) -> tuple[list[str], np.ndarray, str]:
    """Names, counts over all repeats, and a note. Of very many classes, those most often confused."""
    classes, matrix = evidence.images.classes, np.sum(_matrices(evidence, arm), 0)
    note = f"Test images, summed over {counted(len(arm.complete), 'repeat')}. Rows are true classes."
    if len(classes) > MATRIX_CLASSES:
        note += f" Only the {MATRIX_CLASSES} most confused of {len(classes):,} classes are shown."
    confused = matrix.sum(0) + matrix.sum(1) - 2 * matrix.diagonal()
    kept = np.sort(np.argsort(-confused, kind="stable")[:MATRIX_CLASSES])
    return [classes[label] for label in kept], matrix[np.ix_(kept, kept)], note


def confusion_table(evidence: Evidence, arm: Standing) -> Table:
    names, matrix, note = pooled_confusion(evidence, arm)
    columns = [Column(str(number), COUNT, "predicted") for number in range(1, len(names) + 1)]
    return Table(
        evidence.file_name("confusion", arm.arm.cohort),
        f"Confusion matrix in numbers, {arm.arm.name}",
        note,
        [Column("number", COUNT), Column("class"), *columns],
        [[index + 1, name, *matrix[index].tolist()] for index, name in enumerate(names)],
        folded=True,
    )


def confident_mistakes(evidence: Evidence, said: Predictions) -> list[Mistake]:
    """The surest wrong answers, at most one for each group, so that one leaf cannot fill the sheet."""
    images = evidence.images
    truth, groups = np.array(images.labels)[said.rows], np.array(images.groups)[said.rows]
    wrong = np.flatnonzero(said.predicted != truth)
    wrong = wrong[np.argsort(-said.confidence[wrong], kind="stable")]
    firsts = np.sort(np.unique(groups[wrong], return_index=True)[1])
    return [
        Mistake(
            int(said.rows[index]),
            images.classes[truth[index]],
            images.classes[said.predicted[index]],
            float(said.confidence[index]),
        )
        for index in wrong[firsts[:MISTAKES_SHOWN]]
    ]


def mistake_table(evidence: Evidence, mistakes: list[Mistake]) -> Table:
    columns = [Column("path"), Column("label"), Column("predicted"), Column("confidence", PERCENT)]
    rows = [[evidence.images.paths[mistake.row], *mistake[1:]] for mistake in mistakes]
    return Table("mistakes", "The files of the most confident mistakes", "", columns, rows, folded=True)


def _matrices(evidence: Evidence, arm: Standing) -> list[np.ndarray]:
    tested = evidence.tested[arm.arm.id]
    return [
        confusion(tested.truth, predicted, len(evidence.images.classes)) for predicted in tested.predicted
    ]
