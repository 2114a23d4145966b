"""Which trials count, which recipe each arm chose, and how the arms rank."""

from collections import defaultdict
from dataclasses import dataclass
from statistics import fmean
from typing import Any

from orchestrator.ledger.records import ArmRecord, StudyRecord, Trial
from orchestrator.training.metrics import selection_key


@dataclass(frozen=True)
class Standing:
    arm: ArmRecord
    searches: list[Trial]
    """Those that the study asks for, finished or not."""
    leader: Trial | None
    """The best search trial so far."""
    chosen: Trial | None
    """The search trial whose recipe is repeated."""
    repeats: list[Trial]
    """Of the chosen recipe, finished or not, in order of their number."""
    searched: bool
    finished: bool
    model: Trial | None
    """The first complete repeat or, until there is one, the best trial so far."""
    scored: list[Trial]
    """What the arm is ranked by: its complete repeats or, without any, its best complete search trial."""

    @property
    def complete(self) -> list[Trial]:
        return [trial for trial in self.repeats if trial.status == "complete"]

    @property
    def failed(self) -> int:
        return sum(trial.status == "failed" for trial in self.repeats)

    @property
    def recipe(self) -> dict[str, Any]:
        source = self.repeats[0] if self.repeats else self.chosen
        return source.recipe if source else self.arm.fixed

    @property
    def first_error(self) -> str:
        return next((trial.error for trial in self.repeats + self.searches if trial.error), "")

    def mean(self, column: str) -> float:
        """Of a column of the best epochs, such as `val_accuracy`."""
        return fmean(getattr(trial.best, column) for trial in self.scored)


def standing(arm: ArmRecord, trials: list[Trial], metric: str, repeats: int) -> Standing:
    """`trials` are all that the arm ever ran."""
    searches = [trial for trial in trials if trial.stage == "search" and trial.number < arm.trials]
    searched = sum(trial.status != "running" for trial in searches) == arm.trials
    every_repeat = [trial for trial in trials if trial.stage == "repeat" and trial.number < repeats]
    ranked = _best_first(searches, metric)
    chosen = leader = ranked[0] if ranked else None
    if not searched:
        # A time limit has the best recipe so far repeated. That stands until the search is over.
        repeated = [trial.point for trial in every_repeat if trial.status != "failed"]
        chosen = next((trial for trial in ranked if trial.point in repeated), chosen)
    point = chosen.point if chosen else {}
    current = sorted(
        (trial for trial in every_repeat if trial.point == point), key=lambda trial: trial.number
    )
    complete = [trial for trial in current if trial.status == "complete"]
    ended = sum(trial.status != "running" for trial in current)
    # Where every repeat failed, the search's lucky run is no result.
    refuted = bool(ended) and not complete
    best_search = [trial for trial in ranked[:1] if trial.status == "complete" and not refuted]
    stand_ins = [] if refuted else [*ranked, *current, *searches]
    return Standing(
        arm=arm,
        searches=searches,
        leader=leader,
        chosen=chosen,
        repeats=current,
        searched=searched,
        finished=searched and (ended == repeats or (bool(arm.trials) and not chosen)),
        model=next((trial for trial in complete + stand_ins if trial.has_model), None),
        scored=complete or best_search,
    )


def _best_first(searches: list[Trial], metric: str) -> list[Trial]:
    """A pruned trial's recipe is chosen only if all that outlasted it went on to fail."""
    usable = [trial for trial in searches if trial.status in ("complete", "pruned")]
    return sorted(
        usable, key=lambda trial: (trial.status == "complete", trial.best.selection_key(metric)), reverse=True
    )


def rank(standings: list[Standing], metric: str) -> dict[str, list[Standing]]:
    """Cohort by cohort in the order listed, best first, by validation scores alone."""

    def strength(arm: Standing) -> tuple[Any, ...]:
        if not arm.scored:
            return (False, False, False, (0, 0), bool(arm.model))
        means = (arm.mean("val_accuracy"), arm.mean("val_macro_f1"), arm.mean("val_loss"))
        return (True, bool(arm.complete), not arm.failed, selection_key(metric, *means))

    cohorts = defaultdict(list)
    for arm in standings:
        cohorts[arm.arm.cohort].append(arm)
    return {cohort: sorted(arms, key=strength, reverse=True) for cohort, arms in cohorts.items()}


def trials_by_arm(trials: list[Trial]) -> dict[str, list[Trial]]:
    arms = defaultdict(list)
    for trial in trials:
        arms[trial.arm].append(trial)
    return arms


def ranking(study: StudyRecord) -> dict[str, list[Standing]]:
    trials = trials_by_arm(study.trials)
    return rank(
        [standing(arm, trials[arm.id], study.metric, study.repeats) for arm in study.arms], study.metric
    )


def in_order(cohorts: dict[str, list[Standing]]) -> list[Standing]:
    return [arm for arms in cohorts.values() for arm in arms]


def winner(cohorts: dict[str, list[Standing]]) -> Standing | None:
    """The leader of the first cohort that has anything to show."""
    return next((arms[0] for arms in cohorts.values() if arms[0].scored or arms[0].model), None)
