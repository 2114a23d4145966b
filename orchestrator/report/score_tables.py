"""The tables of test scores: the ranking, paired differences, compared settings crossed, and external sets."""

from collections.abc import Iterator
from itertools import combinations
from typing import Any

import numpy as np

from orchestrator.hashing import key_of
from orchestrator.ledger.standings import Standing
from orchestrator.metrics import METRICS, Metric
from orchestrator.report.evidence import Comparison, Evidence, short_name
from orchestrator.report.rows import EXTERNAL, arm_figures, external_sets
from orchestrator.report.table import COUNT, PERCENT, POINTS, SIGNED_POINTS, Column, Table
from orchestrator.study.recipe import shown_apart
from orchestrator.terminal import counted

SPREAD = ("average", "minimum", "maximum")
OWN_TEST_SETS = "The cohorts share no test image, so each arm is scored on its own test set."


def _interval_columns(style: str) -> list[Column]:
    return [Column(end, style, "95% interval") for end in ("low", "high")]


def _signed(metric: Metric) -> str:
    """The style of a difference in this metric."""
    return SIGNED_POINTS if metric.format == PERCENT else f"+z{metric.format}"


def ranking_table(evidence: Evidence, cohort: str) -> Table:
    metric, arms = evidence.metric, evidence.cohorts[cohort]
    columns = [
        *(Column("rank", COUNT), Column("arm"), Column("n", COUNT), Column("failed", COUNT)),
        Column(metric.label, metric.format, "validation"),
        *(
            Column(name, POINTS if name == "sd" else PERCENT, "test accuracy")
            for name in ("mean", "sd", "min", "max")
        ),
        *[Column("mean", metric.format, f"test {metric.label}")] * (evidence.study.metric != "accuracy"),
        *_interval_columns(metric.format),
    ]
    rows = [_ranking_row(evidence, place, arm) for place, arm in enumerate(arms, start=1)]
    if any(remarks := [_remark(arm) for arm in arms]):
        columns.append(Column("remark"))
        rows = [[*row, remark] for row, remark in zip(rows, remarks, strict=True)]
    note = "n counts complete repeats, and sd is in percentage points."
    if not evidence.study.smoke:
        note = f"Ranked by validation {metric.label}, which is optimistic; report the test scores. {note}"
    if tested := [evidence.tested[arm.arm.id] for arm in arms if arm.complete]:
        groups = counted(len(set(tested[0].sample.groups.tolist())), "group")
        largest, baseline = evidence.baseline(next(arm for arm in arms if arm.complete))
        note += (
            f" The interval is for {metric.label}, and takes in seeds and test images ({len(tested[0].rows):,} in "
            f"{groups}). Always answering “{largest}” has an accuracy of {baseline['accuracy']:.2%}."
        )
    if any(len(test.numbers) == 1 for test in tested):
        note += " Where n is 1 it takes in the test images only, and another seed may fall outside it."
    return Table(evidence.file_name("ranking", cohort), f"Ranking, {cohort}", note, columns, rows)


def _ranking_row(evidence: Evidence, place: int, arm: Standing) -> list[Any]:
    figures, tested = arm_figures(arm), evidence.tested.get(arm.arm.id)
    return [
        *(place if arm.scored and not evidence.study.smoke else None, arm.arm.name, figures["n"], arm.failed),
        arm.validation(evidence.study.metric) if arm.scored else None,
        *(figures[f"test_accuracy_{name}"] for name in ("mean", "sd", "min", "max")),
        *[figures[f"test_{evidence.study.metric}_mean"]] * (evidence.study.metric != "accuracy"),
        *(tested.sample.interval[1:] if tested else (None, None)),
    ]


def _remark(arm: Standing) -> str:
    remarks = {
        "unfinished": not arm.finished,
        "no result": arm.finished and not arm.scored,
        "best search trial": arm.scored and not arm.complete,
        f"ranked on {counted(len(arm.scored), 'shared repeat')}": len(arm.scored) < len(arm.complete),
    }
    return ", ".join(remark for remark, holds in remarks.items() if holds)


def leader_table(evidence: Evidence, cohort: str) -> Table:
    comparisons = evidence.against_leader[cohort]
    rows = [[each.first.arm.name, *difference_cells(each, "better", "worse")] for each in comparisons]
    note = (
        f"Each arm's test {evidence.metric.label} less that of {evidence.cohorts[cohort][0].arm.name}, "
        + how_paired(evidence, comparisons)
    )
    name, title = evidence.file_name("against-leader", cohort), f"Against the leader, {cohort}"
    return Table(
        name, title, note, [Column("arm"), *difference_columns(evidence.metric)], rows, folded=len(rows) > 12
    )


def transfer_table(evidence: Evidence) -> Table:
    metric = evidence.metric
    columns = [
        Column("arms"),
        *(Column(init, metric.format, f"test {metric.label}") for init in ("scratch", "transfer")),
    ]
    rows = [
        [
            short_name(each.first, without=("init",)) if len(each.first.arm.compared) > 1 else "both",
            *(evidence.tested[arm.arm.id].sample.scores.mean() for arm in (each.second, each.first)),
            *difference_cells(each, "transfer is better", "scratch is better"),
        ]
        for each in evidence.transfer_gains
    ]
    note = f"Transfer less scratch, {how_paired(evidence, evidence.transfer_gains)}"
    if len(evidence.cohorts) > 1:
        note += " Each pair is scored on its own cohort's test set."
    return Table("transfer", "Scratch against transfer", note, columns + difference_columns(metric), rows)


def difference_columns(metric: Metric) -> list[Column]:
    return [
        *(Column("paired repeats", COUNT), Column("difference", _signed(metric))),
        *(*_interval_columns(_signed(metric)), Column("verdict"), Column("to tell them apart")),
    ]


def difference_cells(comparison: Comparison, better: str, worse: str) -> list[Any]:
    numbers = [comparison.pairs, *comparison.difference]
    if not comparison.difference.excludes_zero:
        return [*numbers, "cannot be told apart", comparison.what_would_help]
    verdict = better if comparison.first_is_better else worse
    return [*numbers, verdict + ", with this one seed" * (comparison.pairs == 1), None]


def how_paired(evidence: Evidence, comparisons: list[Comparison], advises: bool = True) -> str:
    text = "in percentage points, " * (evidence.metric.format == PERCENT) + "paired by seed and test image."
    if len(comparisons) > 1:
        text += f" The intervals are widened by Holm's method for {len(comparisons)} comparisons."
    if advises and not all(comparison.difference.excludes_zero for comparison in comparisons):
        text += " The last column is the total at which a real gap of the observed size would show half of the time."
    if any(comparison.pairs == 1 for comparison in comparisons):
        text += " With one paired repeat, the interval leaves out the luck of the seed."
    return text


def shared_table(evidence: Evidence) -> Table:
    metric, rows = evidence.metric, []
    for arm in evidence.as_listed:
        if (tested := evidence.tested.get(arm.arm.id)) and tested.shared:
            own = tested.sample.scores.mean()
            rows.append([arm.arm.name, len(tested.numbers), arm.failed, own, *tested.shared.interval])
    columns = [
        *(Column("arm"), Column("n", COUNT), Column("failed", COUNT)),
        *(
            Column(images, metric.format, f"test {metric.label}")
            for images in ("own images", "shared images")
        ),
        *_interval_columns(metric.format),
    ]
    note = (
        "Cohorts have different test sets, so they are compared on the "
        f"{counted(len(evidence.shared_rows), 'test image')} that they share. The interval is for those images. "
        "Arms of different cohorts are not ranked or paired."
    )
    return Table("shared-images", "Cohorts on their shared test images", note, columns, rows, len(rows) > 12)


def external_table(evidence: Evidence) -> Table:
    names = dict.fromkeys(["accuracy", evidence.study.metric])
    columns, rows = [Column("arm"), Column("external set"), Column("n", COUNT)], []
    for metric in (METRICS[name] for name in names):
        columns += [Column(where, metric.format, metric.label) for where in ("test", "external")]
        columns.append(Column("drop", _signed(metric).removeprefix("+"), metric.label))
    for arm in evidence.arms:
        figures = arm_figures(arm)
        for external in external_sets(arm.complete):
            rows.append(row := [arm.arm.name, external, figures["n"]])
            for name in names:
                test, there = (figures[f"{where}_{name}_mean"] for where in ("test", EXTERNAL + external))
                row += [test, there, None if test is None or there is None else test - there]
    note = (
        "Means over n repeats. The drop is test less external, in percentage points where the scores are "
        "percentages. External images chose nothing."
    )
    return Table("external", "From the test images to external ones", note, columns, rows)


def grid_tables(evidence: Evidence) -> Iterator[Table]:
    """Test accuracy for each pair of compared settings.

    Every cell is one arm. Further compared settings become further rows, and are never averaged over.
    """
    values = _labels(evidence)
    varied = [name for name in values if len(values[name]) > 1] if evidence.tested else []
    for number, pair in enumerate(combinations(varied, 2)):
        down, across = sorted(pair, key=lambda name: -len(values[name]))
        sides = [*(name for name in varied if name not in pair), down]
        lines: dict[tuple[int, ...], dict[str, Standing]] = {}
        for arm in evidence.as_listed:
            keys = {name: key_of(value) for name, value in arm.arm.compared.items()}
            place = tuple(list(values[name]).index(keys[name]) for name in sides)
            lines.setdefault(place, {})[keys[across]] = arm
        rows = [
            [list(values[name].values())[index] for name, index in zip(sides, place, strict=True)]
            + [cell for key in values[across] for cell in _cells(evidence, arms.get(key))]
            for place, arms in sorted(lines.items())
        ]
        columns = [Column(name) for name in sides]
        for label in values[across].values():
            columns += [Column(name, PERCENT, f"{across}={label}") for name in SPREAD]
            columns += [Column(name, COUNT, f"{across}={label}") for name in _counts(evidence)]
        title = f"Test accuracy by {down} and {across}"
        yield Table(f"{down}-by-{across}", title, _note(evidence), columns, rows, folded=number > 0)


def _labels(evidence: Evidence) -> dict[str, dict[str, str]]:
    """For each compared setting, its values in the order listed. A label is short unless two would be alike."""
    values: dict[str, dict[str, Any]] = {}
    for arm in evidence.study.arms:
        for name, value in arm.compared.items():
            values.setdefault(name, {})[key_of(value)] = value
    return {
        name: {key: shown_apart(value, each.values()) for key, value in each.items()}
        for name, each in values.items()
    }


def _counts(evidence: Evidence) -> tuple[str, ...]:
    return ("n", "failed") if any(arm.failed for arm in evidence.arms) else ("n",)


def _cells(evidence: Evidence, arm: Standing | None) -> list[Any]:
    counts = [len(arm.complete), arm.failed] if arm else [None, None]
    spread = [None] * len(SPREAD)
    if arm and (tested := evidence.tested.get(arm.arm.id)):
        hits, shared = tested.predicted == tested.truth, evidence.shared_rows
        scores = (hits[:, np.isin(tested.rows, shared)] if len(shared) else hits).mean(1)
        spread = [scores.mean(), scores.min(), scores.max()]
    return [*spread, *counts[: len(_counts(evidence))]]


def _note(evidence: Evidence) -> str:
    note, shared = "Over each arm's n complete repeats.", evidence.shared_rows
    if len(evidence.cohorts) == 1:
        return note
    common = f"Scored on the {counted(len(shared), 'test image')} that all cohorts share."
    return f"{note} {common if len(shared) else OWN_TEST_SETS}"
