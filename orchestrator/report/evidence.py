"""What the saved test predictions say about each arm, and about pairs of arms."""

from collections import defaultdict
from dataclasses import dataclass
from functools import cached_property, reduce
from typing import NamedTuple

import numpy as np

from orchestrator.data.splits import Split
from orchestrator.errors import UserError
from orchestrator.hashing import key_of
from orchestrator.ledger.records import ImageRecords, StudyRecord
from orchestrator.ledger.standings import Standing, in_order, ranking, winner
from orchestrator.ledger.store import Ledger
from orchestrator.metrics import METRICS, Metric, Predictions, Scores, measurable, scores
from orchestrator.report.statistics import MORE_IMAGES, Interval, Sample, holm, needed
from orchestrator.study.recipe import COHORT_SETTINGS, shown
from orchestrator.terminal import listed

SMOKE = "Smoke run on a few images: its scores mean nothing."


@dataclass(frozen=True)
class Tested:
    """An arm's complete repeats on the test images."""

    numbers: list[int]
    rows: np.ndarray
    predicted: np.ndarray
    """A row for each repeat, and a column for each image."""
    sample: Sample
    """Of the study's metric."""
    shared: Sample | None
    """The same, on the images that all cohorts test on, if there are several cohorts and such images."""

    @property
    def truth(self) -> np.ndarray:
        return self.sample.truth


class Comparison(NamedTuple):
    first: Standing
    second: Standing
    sample: Sample
    difference: Interval
    """First less second."""
    alpha: float
    """The level of the interval, after Holm's correction."""

    @property
    def pairs(self) -> int:
        return self.sample.spread.repeats

    @property
    def first_is_better(self) -> bool:
        return (self.difference.estimate < 0) == self.sample.metric.lower_is_better

    @property
    def what_would_help(self) -> str:
        """What a gap of the observed size would need, to show."""
        if not (plan := needed(self.sample.spread, self.alpha)):
            return f"over {MORE_IMAGES[-1]} times the test images"
        repeats, times = plan
        images = float(f"{times * len(self.sample.truth):.2g}")
        wants = [f"{repeats} repeats"] * (repeats > self.pairs) + [f"{images:,.0f} test images"] * (times > 1)
        return f"about {listed(wants)}"


@dataclass(frozen=True)
class Evidence:
    study: StudyRecord
    images: ImageRecords
    folds: dict[str, list[Split]]
    """For each cohort, the split that the search trials saw: one for each fold, under cross-validation."""
    cohorts: dict[str, list[Standing]]
    tested: dict[str, Tested]
    """By arm id, for the arms that have a complete repeat."""
    shared_rows: np.ndarray
    """The images that every cohort tests on."""
    best_repeats: list[Predictions]
    """Only the winner's are kept whole, since a large study's would not fit in memory."""
    best_model: Predictions | None
    """Those of the trial that is `model/`, if it was tested."""

    @cached_property
    def arms(self) -> list[Standing]:
        return in_order(self.cohorts)

    @property
    def metric(self) -> Metric:
        return METRICS[self.study.metric]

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
        """The line that goes on every table and figure, since they travel without the report."""
        unfinished = " Provisional: the study is unfinished." * self.provisional
        return f"{SMOKE} " * self.study.smoke + f"Data: {self.data_name}.{unfinished}"

    def baseline(self, arm: Standing) -> tuple[str, Scores]:
        """The largest class of the arm's test images, and the scores of always answering it."""
        tested = self.tested[arm.arm.id]
        sizes = np.bincount(tested.truth)
        logits = np.tile(np.log(np.maximum(sizes, 1e-9)), (len(tested.rows), 1))
        said = Predictions.from_logits(tested.rows, tested.truth, logits)
        return self.images.classes[sizes.argmax()], scores(
            tested.truth, said, ["accuracy", self.study.metric]
        )

    @cached_property
    def against_leader(self) -> dict[str, list[Comparison]]:
        """In each cohort, every other arm less the one that validation put first."""
        return {
            cohort: self.compare([(arm, arms[0]) for arm in arms[1:]])
            for cohort, arms in self.cohorts.items()
        }

    @cached_property
    def transfer_gains(self) -> list[Comparison]:
        """Transfer less scratch, for the arms that differ in nothing else."""
        twins: dict[str, dict[str, Standing]] = defaultdict(dict)
        for arm in self.as_listed:
            if "init" in arm.arm.compared:
                twins[key_of(arm.arm.cohort, arm.arm.compared | {"init": None})][arm.arm.compared["init"]] = (
                    arm
                )
        return self.compare(
            [(twin["transfer"], twin["scratch"]) for twin in twins.values() if len(twin) == 2]
        )

    @cached_property
    def as_listed(self) -> list[Standing]:
        standings = {arm.arm.id: arm for arm in self.arms}
        return [standings[arm.id] for arm in self.study.arms]

    def leaks(self, cohort: str) -> np.ndarray:
        """For each test image, whether its group also has a training or validation image."""
        groups = np.array(self.images.groups)
        return np.concatenate(
            [np.isin(groups[fold.test], np.delete(groups, fold.test)) for fold in self.folds[cohort]]
        )

    def file_name(self, stem: str, cohort: str) -> str:
        """`stem`, with the cohort's number if there are several. Users' text never becomes part of a path."""
        return stem if len(self.cohorts) == 1 else f"{stem}-cohort{list(self.cohorts).index(cohort) + 1}"

    def compare(self, pairs: list[tuple[Standing, Standing]]) -> list[Comparison]:
        """One family of comparisons, corrected together. Only repeats that both arms completed are used."""
        differences = []
        for pair in pairs:
            first, second = (self.tested.get(arm.arm.id) for arm in pair)
            if first and second and (common := np.intersect1d(first.numbers, second.numbers)).size:
                one, other = (each.sample.take(np.isin(each.numbers, common)) for each in (first, second))
                differences.append((pair, one.less(other)))
        judged = holm([sample for _, sample in differences])
        return [
            Comparison(*pair, sample, *verdict)
            for (pair, sample), verdict in zip(differences, judged, strict=True)
        ]


def gather(ledger: Ledger, study: StudyRecord, images: ImageRecords, winner_only: bool = False) -> Evidence:
    """Read the test predictions of every arm's complete repeats, or of the winner's alone."""
    cohorts, labels, groups = ranking(study), np.array(images.labels), np.array(images.groups)
    folds, best, metric = ledger.folds(study), winner(cohorts), METRICS[study.metric]
    tests = {name: np.sort(np.concatenate([fold.test for fold in each])) for name, each in folds.items()}
    shared_rows = reduce(np.intersect1d, tests.values())
    tested, best_repeats = {}, []
    for arm in in_order(cohorts):
        if not arm.complete or (winner_only and arm is not best):
            continue
        rows, repeats = tests[arm.arm.cohort], [ledger.predictions(trial) for trial in arm.complete]
        if not all(np.array_equal(repeat.rows, rows) for repeat in repeats):
            raise UserError(
                f"A repeat of '{arm.arm.name}' was not scored on the test set that the ledger holds."
            )
        shared = None
        if len(tests) > 1 and (chosen := np.isin(rows, shared_rows)).any():
            shared = Sample.of(
                metric, labels[rows[chosen]], groups[rows[chosen]], [r.take(chosen) for r in repeats]
            )
        tested[arm.arm.id] = Tested(
            [trial.number for trial in arm.complete],
            rows,
            np.array([repeat.predicted for repeat in repeats]),
            Sample.of(metric, labels[rows], groups[rows], repeats),
            shared,
        )
        if arm is best:
            best_repeats = repeats
    model = ledger.predictions(best.model) if best and best.model and best.model.test else None
    return Evidence(study, images, folds, cohorts, tested, shared_rows, best_repeats, model)


def add_missing_scores(ledger: Ledger, study: StudyRecord, images: ImageRecords) -> None:
    """Give trials that ran before a metric existed their test score by it, where their predictions allow."""
    labels, always = (
        np.array(images.labels),
        {name for name, m in METRICS.items() if not m.needs_probabilities},
    )
    for trial in (trial for arm in in_order(ranking(study)) for trial in arm.trials):
        if trial.test and not always <= set(trial.test):
            said = ledger.predictions(trial)
            truth = labels[said.rows]
            trial.scores["test"] = scores(truth, said, measurable(truth, said)) | trial.test


def short_name(arm: Standing, without: tuple[str, ...] = COHORT_SETTINGS) -> str:
    """The arm's compared values, for where room is short. Only numbers keep their setting's name."""
    values = [
        shown(value) if isinstance(value, str) and value != "none" else f"{name}={shown(value)}"
        for name, value in arm.arm.compared.items()
        if name not in without
    ]
    return ", ".join(values) or arm.arm.name
