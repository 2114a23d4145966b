"""The tables that rank the arms of a cohort, and set them against each other."""

from typing import Any

from orchestrator.ledger.standings import Standing
from orchestrator.metrics import METRICS
from orchestrator.report.evidence import Comparison, Evidence, short_name
from orchestrator.report.rows import arm_figures
from orchestrator.report.table import COUNT, PERCENT, POINTS, SIGNED_POINTS, Column, Table
from orchestrator.terminal import counted

INTERVAL = [Column("low", PERCENT, "95% interval"), Column("high", PERCENT, "95% interval")]
DIFFERENCE = [
    Column("paired repeats", COUNT),
    Column("difference", SIGNED_POINTS),
    Column("low", SIGNED_POINTS, "95% interval"),
    Column("high", SIGNED_POINTS, "95% interval"),
    Column("verdict"),
]


def validation_column(metric: str) -> Column:
    return Column(METRICS[metric].label, METRICS[metric].format, "validation")


def ranking_table(evidence: Evidence, cohort: str) -> Table:
    metric, arms = evidence.study.metric, evidence.cohorts[cohort]
    columns = [
        *(Column("rank", COUNT), Column("arm"), Column("n", COUNT), Column("failed", COUNT)),
        validation_column(metric),
        *(
            Column(name, POINTS if name == "sd" else PERCENT, "test accuracy")
            for name in ("mean", "sd", "min", "max")
        ),
        *INTERVAL,
    ]
    rows = [_ranking_row(evidence, place, arm) for place, arm in enumerate(arms, start=1)]
    if any(remarks := [_remark(arm) for arm in arms]):
        columns.append(Column("remark"))
        rows = [[*row, remark] for row, remark in zip(rows, remarks, strict=True)]
    note = (
        f"Ranked by validation {METRICS[metric].label}, which is optimistic; the test scores are the ones to "
        "report. n counts complete repeats, and sd is in percentage points."
    )
    if tested := [evidence.tested[arm.arm.id] for arm in arms if arm.complete]:
        groups = counted(len(set(tested[0].groups.tolist())), "group")
        note += f" The interval takes in seeds and test images ({len(tested[0].rows):,} in {groups})."
    if any(len(test.numbers) == 1 for test in tested):
        note += " Where n is 1 it takes in the test images only, and another seed may fall outside it."
    return Table(evidence.file_name("ranking", cohort), f"Ranking, {cohort}", note, columns, rows)


def _ranking_row(evidence: Evidence, place: int, arm: Standing) -> list[Any]:
    figures, tested = arm_figures(arm), evidence.tested.get(arm.arm.id)
    return [
        *(place if arm.scored else None, arm.arm.name, figures["n"], arm.failed),
        arm.validation(evidence.study.metric) if arm.scored else None,
        *(figures[f"test_accuracy_{name}"] for name in ("mean", "sd", "min", "max")),
        *(tested.interval[1:] if tested else (None, None)),
    ]


def _remark(arm: Standing) -> str:
    remarks = {
        "unfinished": not arm.finished,
        "no result": arm.finished and not arm.scored,
        "best search trial": arm.scored and not arm.complete,
    }
    return ", ".join(remark for remark, holds in remarks.items() if holds)


def leader_table(evidence: Evidence, cohort: str) -> Table:
    comparisons = evidence.against_leader[cohort]
    rows = [[each.first.arm.name, *_difference(each, "better", "worse")] for each in comparisons]
    note = (
        f"Each arm's test accuracy less that of {evidence.cohorts[cohort][0].arm.name}, {_how(comparisons)}"
    )
    name, title = evidence.file_name("against-leader", cohort), f"Against the leader, {cohort}"
    return Table(name, title, note, [Column("arm"), *DIFFERENCE], rows, folded=len(rows) > 12)


def transfer_table(evidence: Evidence) -> Table:
    columns = [Column("arms"), *(Column(init, PERCENT, "test accuracy") for init in ("scratch", "transfer"))]
    rows = [
        [
            short_name(each.first, without=("init",)) if len(each.first.arm.compared) > 1 else "both",
            *(evidence.tested[arm.arm.id].interval.estimate for arm in (each.second, each.first)),
            *_difference(each, "transfer is better", "scratch is better"),
        ]
        for each in evidence.transfer_gains
    ]
    note = f"Transfer less scratch, {_how(evidence.transfer_gains)}"
    if len(evidence.cohorts) > 1:
        note += " Each pair is scored on its own cohort's test set."
    return Table("transfer", "Scratch against transfer", note, columns + DIFFERENCE, rows)


def _difference(comparison: Comparison, above: str, below: str) -> list[Any]:
    difference = comparison.difference
    verdict = above if difference.low > 0 else below if difference.high < 0 else "cannot be told apart"
    if comparison.pairs == 1 and difference.excludes_zero:
        verdict += ", with this one seed"
    return [comparison.pairs, *difference, verdict]


def _how(comparisons: list[Comparison]) -> str:
    text = "in percentage points, paired by seed and test image."
    if len(comparisons) > 1:
        text += f" The intervals are widened so that all {len(comparisons)} hold at once (Bonferroni)."
    if any(comparison.pairs == 1 for comparison in comparisons):
        text += " With one paired repeat, the interval leaves out the luck of the seed."
    return text
