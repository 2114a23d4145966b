"""What the saved test predictions say about each arm, and about pairs of arms."""

from collections import defaultdict
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from orchestrator.errors import UserError
from orchestrator.hashing import key_of
from orchestrator.ledger.records import ImageRecords, StudyRecord
from orchestrator.ledger.standings import Standing, in_order, ranking, winner
from orchestrator.ledger.store import Ledger
from orchestrator.metrics import Predictions
from orchestrator.report.statistics import Interval, accuracy_interval, difference_interval
from orchestrator.study.recipe import COHORT_SETTINGS, shown


@dataclass(frozen=True)
class Tested:
    """An arm's complete repeats: a row for each, and a column for each test image."""

    numbers: list[int]
    rows: np.ndarray
    truth: np.ndarray
    groups: np.ndarray
    predicted: np.ndarray
    first: Predictions

    @cached_property
    def hits(self) -> np.ndarray:
        return self.predicted == self.truth

    @cached_property
    def interval(self) -> Interval:
        return accuracy_interval(self.hits, self.groups)


class Comparison(NamedTuple):
    first: Standing
    second: Standing
    pairs: int
    difference: Interval


@dataclass(frozen=True)
class Evidence:
    study: StudyRecord
    images: ImageRecords
    parts: dict[str, list[str]]
    """For each cohort, every image's part, as the search trials saw it."""
    cohorts: dict[str, list[Standing]]
    tested: dict[str, Tested]
    """By arm id, for the arms that have a complete repeat."""

    @cached_property
    def arms(self) -> list[Standing]:
        return in_order(self.cohorts)

    @property
    def provisional(self) -> bool:
        return not all(arm.finished for arm in self.arms)

    @property
    def best(self) -> Standing | None:
        best = winner(self.cohorts)
        return best if best and best.scored else None

    @property
    def data_name(self) -> str:
        data = self.study.data
        return data.name + (" (synthetic)" if data.synthetic and "synthetic" not in data.name else "")

    @property
    def provenance(self) -> str:
        """Goes on every table and figure, since they travel without the report."""
        return f"Data: {self.data_name}." + (" Provisional: the study is unfinished." * self.provisional)

    @cached_property
    def against_leader(self) -> dict[str, list[Comparison]]:
        """In each cohort, every other arm less the one that validation put first."""
        return {
            cohort: self._compare([(arm, arms[0]) for arm in arms[1:]])
            for cohort, arms in self.cohorts.items()
        }

    @cached_property
    def transfer_gains(self) -> list[Comparison]:
        twins: dict[str, dict[str, Standing]] = defaultdict(dict)
        for arm in self.as_listed:
            if "init" in arm.arm.compared:
                twins[key_of(arm.arm.cohort, arm.arm.compared | {"init": None})][arm.arm.compared["init"]] = (
                    arm
                )
        return self._compare(
            [(twin["transfer"], twin["scratch"]) for twin in twins.values() if len(twin) == 2]
        )

    @cached_property
    def as_listed(self) -> list[Standing]:
        standings = {arm.arm.id: arm for arm in self.arms}
        return [standings[arm.id] for arm in self.study.arms]

    def file_name(self, stem: str, cohort: str) -> str:
        """Users' text never becomes part of a path."""
        return stem if len(self.cohorts) == 1 else f"{stem}-cohort{list(self.cohorts).index(cohort) + 1}"

    def _compare(self, pairs: list[tuple[Standing, Standing]]) -> list[Comparison]:
        """One family of comparisons, corrected together. Only repeats that both arms completed are used."""
        common = [sorted({t.number for t in a.complete} & {t.number for t in b.complete}) for a, b in pairs]
        family, comparisons = sum(map(bool, common)), []
        for pair, numbers in zip(pairs, common, strict=True):
            if numbers:
                tests = [self.tested[arm.arm.id] for arm in pair]
                first, second = (test.hits[np.isin(test.numbers, numbers)] for test in tests)
                difference = difference_interval(first, second, tests[0].groups, family)
                comparisons.append(Comparison(*pair, len(numbers), difference))
        return comparisons


def gather(ledger: Ledger, study: StudyRecord, images: ImageRecords) -> Evidence:
    cohorts, labels, groups = ranking(study), np.array(images.labels), np.array(images.groups)
    tested, splits = {}, ledger.parts(study)
    for arm in in_order(cohorts):
        if repeats := [ledger.predictions(trial) for trial in arm.complete]:
            rows, numbers = splits[arm.arm.cohort].test, [trial.number for trial in arm.complete]
            if not all(np.array_equal(repeat.rows, rows) for repeat in repeats):
                raise UserError(
                    f"A repeat of '{arm.arm.name}' was not scored on the test set that the ledger holds."
                )
            predicted = np.array([repeat.predicted for repeat in repeats])
            tested[arm.arm.id] = Tested(numbers, rows, labels[rows], groups[rows], predicted, repeats[0])
    return Evidence(study, images, {name: split.names() for name, split in splits.items()}, cohorts, tested)


def short_name(arm: Standing, without: tuple[str, ...] = COHORT_SETTINGS) -> str:
    """For where room is short and the cohort is known. A word speaks for itself; a number needs its setting."""
    values = [
        shown(value) if isinstance(value, str) and value != "none" else f"{name}={shown(value)}"
        for name, value in arm.arm.compared.items()
        if name not in without
    ]
    return ", ".join(values) or arm.arm.name
