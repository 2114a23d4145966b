"""The tables that cross two compared settings, and the one that compares splits on the images they share."""

from collections.abc import Iterator
from functools import reduce
from itertools import combinations
from typing import Any

import numpy as np

from orchestrator.hashing import key_of
from orchestrator.ledger.standings import Standing
from orchestrator.report.evidence import Evidence
from orchestrator.report.rankings import INTERVAL
from orchestrator.report.statistics import accuracy_interval
from orchestrator.report.table import COUNT, PERCENT, Column, Table
from orchestrator.study.recipe import shown_apart
from orchestrator.terminal import counted

SPREAD = ("average", "minimum", "maximum")
OWN_TEST_SETS = "The cohorts share no test image, so each arm is scored on its own test set."


def shared_rows(evidence: Evidence) -> np.ndarray:
    """The images that every cohort tests on."""
    tests = [np.flatnonzero(np.array(parts) == "test") for parts in evidence.parts.values()]
    return reduce(np.intersect1d, tests)


def shared_table(evidence: Evidence, shared: np.ndarray) -> Table:
    rows = []
    for arm in evidence.as_listed if len(evidence.cohorts) > 1 and len(shared) else []:
        if tested := evidence.tested.get(arm.arm.id):
            chosen = np.isin(tested.rows, shared)
            interval = accuracy_interval(tested.hits[:, chosen], tested.groups[chosen])
            rows.append([arm.arm.name, len(tested.numbers), arm.failed, tested.interval.estimate, *interval])
    columns = [
        *(Column("arm"), Column("n", COUNT), Column("failed", COUNT)),
        *(Column(images, PERCENT, "test accuracy") for images in ("own images", "shared images")),
        *INTERVAL,
    ]
    note = (
        f"Cohorts have different test sets, so they are compared on the {counted(len(shared), 'test image')} "
        "that they share. The interval is for those images. Arms of different cohorts are not ranked or paired."
    )
    return Table("shared-images", "Cohorts on their shared test images", note, columns, rows, len(rows) > 12)


def grid_tables(evidence: Evidence, shared: np.ndarray) -> Iterator[Table]:
    """Every cell is one arm. Further compared settings become further rows, and are never averaged over."""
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
            + [cell for key in values[across] for cell in _cells(evidence, arms.get(key), shared)]
            for place, arms in sorted(lines.items())
        ]
        columns = [Column(name) for name in sides]
        for label in values[across].values():
            columns += [Column(name, PERCENT, f"{across}={label}") for name in SPREAD]
            columns += [Column(name, COUNT, f"{across}={label}") for name in _counts(evidence)]
        title = f"Test accuracy by {down} and {across}"
        yield Table(f"{down}-by-{across}", title, _note(evidence, shared), columns, rows, folded=number > 0)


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


def _cells(evidence: Evidence, arm: Standing | None, shared: np.ndarray) -> list[Any]:
    counts = [len(arm.complete), arm.failed] if arm else [None, None]
    spread = [None] * len(SPREAD)
    if arm and (tested := evidence.tested.get(arm.arm.id)):
        scores = (tested.hits[:, np.isin(tested.rows, shared)] if len(shared) else tested.hits).mean(1)
        spread = [scores.mean(), scores.min(), scores.max()]
    return [*spread, *counts[: len(_counts(evidence))]]


def _note(evidence: Evidence, shared: np.ndarray) -> str:
    note = "Over each arm's n complete repeats."
    if len(evidence.cohorts) == 1:
        return note
    common = f"Scored on the {counted(len(shared), 'test image')} that all cohorts share."
    return f"{note} {common if len(shared) else OWN_TEST_SETS}"
