"""Which trials count, which recipe each arm chose, and how the arms rank."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from statistics import fmean
from typing import Any

from orchestrator.ledger.records import ArmRecord, PooledRepeat, StudyRecord, Trial
from orchestrator.ledger.stages import REPEAT, SEARCH, STAGES, Stage
from orchestrator.metrics import selection_key
from orchestrator.study.recipe import Recipe
from orchestrator.study.schema import Study

type Ranking = dict[str, list[Standing]]
"""By cohort, in the order listed, with the best arm first."""


@dataclass(frozen=True)
class Standing:
    arm: ArmRecord
    wanted: dict[Stage, int]
    """How many trials the arm is to have in each stage."""
    stages: dict[Stage, list[Trial]]
    """The trials that count, finished or not, in order of their number."""
    leader: Trial | None
    """The best exploring trial so far."""
    chosen: Trial | None
    """The exploring trial whose recipe the later stages train."""
    models: list[Trial]
    """The trials whose models are kept. The one for users to take comes first."""
    scored: list[Trial]
    """What the arm is ranked by: its complete repeats or, without any, its best complete exploring trial."""
    complete: list[Trial]
    """The complete repeats. Under cross-validation each stands for all of its folds."""
    folds: tuple[Standing, ...] = ()
    """Under cross-validation. `leader`, `chosen` and `models` are then those of the first."""

    @property
    def trials(self) -> list[Trial]:
        return [trial for trials in self.stages.values() for trial in trials]

    @property
    def searches(self) -> list[Trial]:
        return self.stages[SEARCH]

    @property
    def repeats(self) -> list[Trial]:
        return self.stages[REPEAT]

    @property
    def failed(self) -> int:
        return sum(trial.status == "failed" for trial in self.repeats)

    def left(self, stage: Stage) -> int:
        """How many of the stage's trials have yet to end."""
        return self.wanted[stage] - sum(trial.status != "running" for trial in self.stages[stage])

    @property
    def explored(self) -> bool:
        return not any(self.left(stage) for stage in self.stages if stage.explores)

    @property
    def finished(self) -> bool:
        """Whether all that the arm is ranked by has ended."""
        return not any(self.left(stage) for stage in self.stages if not stage.winner_only)

    @property
    def model(self) -> Trial | None:
        return self.model_for("model")

    def model_for(self, folder: str) -> Trial | None:
        return next((trial for trial in self.models if trial.stage.folder == folder), None)

    @property
    def recipe(self) -> Recipe:
        source = self.repeats[0] if self.repeats else self.chosen
        return source.recipe if source else self.arm.recipe

    @property
    def tuned(self) -> dict[str, Any]:
        """The value that each searched setting got, once one is chosen."""
        return {name: self.recipe.plain(name) for name in self.arm.search} if self.chosen else {}

    @property
    def first_error(self) -> str:
        return next((trial.error for trial in self.repeats + self.trials if trial.error), "")

    def validation(self, metric: str) -> float:
        """The mean of the best epochs of the trials that the arm is ranked by."""
        return fmean(trial.validation[metric] for trial in self.scored)


def standing(arm: ArmRecord, trials: list[Trial], study: Study) -> Standing:
    """`trials` are all that the arm ever ran."""
    folds = range(arm.recipe.cohort.folds)
    return combined(
        [fold_standing(arm, [t for t in trials if t.fold == fold], study, fold) for fold in folds]
    )


def combined(folds: list[Standing]) -> Standing:
    """An arm's standing, from those of its folds."""
    first, *others = folds
    if not others:
        return first
    complete: list[Trial] = [
        PooledRepeat(**vars(replace(trials[0], scores=scores)), folds=trials)
        for trials in repeats_by_fold(folds)
        if (scores := trials[0].pooled.get(PooledRepeat.key(trials)))
    ]
    # Until a repeat has all its folds, the searches speak for the arm.
    explored = [
        fold.chosen for fold in folds if fold.scored and fold.chosen and fold.chosen.status == "complete"
    ]
    return replace(
        first,
        wanted={stage: sum(fold.wanted[stage] for fold in folds) for stage in first.wanted},
        stages={stage: [trial for fold in folds for trial in fold.stages[stage]] for stage in first.stages},
        scored=complete or (explored if len(explored) == len(folds) else []),
        complete=complete,
        folds=tuple(folds),
    )


def repeats_by_fold(folds: Sequence[Standing]) -> list[list[Trial]]:
    """For each repeat that is complete in every fold, its trial in each."""
    numbered = [{trial.number: trial for trial in fold.complete} for fold in folds]
    return [[each[n] for each in numbered] for n in numbered[0] if all(n in each for each in numbered)]


def fold_standing(arm: ArmRecord, trials: list[Trial], study: Study, fold: int = 0) -> Standing:
    """From one fold's own trials, so that nothing that other folds saw has a say in its recipe."""
    wanted = {
        stage: 0 if fold and stage.winner_only else stage.count(arm, study) for stage in STAGES.values()
    }
    asked = sorted((trial for trial in trials if trial.number < wanted[trial.stage]), key=lambda t: t.number)
    exploring = [trial for trial in asked if trial.stage.explores]
    ranked = best_first(exploring, study)
    chosen = leader = ranked[0] if ranked else None
    ended = sum(trial.status != "running" for trial in exploring)
    if not chosen and ended and ended >= next(count for count in wanted.values() if count):
        # All of the first stage failed, which leaves the later ones nothing to go on.
        wanted = {stage: sum(trial.stage is stage for trial in exploring) for stage in wanted}
    elif ended < sum(count for stage, count in wanted.items() if stage.explores):
        # A time limit has the best recipe so far repeated. That stands until the search is over.
        repeated = [trial.point for trial in asked if trial.stage is REPEAT and trial.status != "failed"]
        chosen = next((trial for trial in ranked if trial.point in repeated), chosen)
    point = chosen.point if chosen else {}
    stages = {
        stage: [trial for trial in asked if trial.stage is stage and (stage.explores or trial.point == point)]
        for stage in wanted
    }
    complete = [trial for trial in stages[REPEAT] if trial.status == "complete"]
    # Where every repeat failed, the search's lucky run is no result.
    refuted = not complete and any(trial.status == "failed" for trial in stages[REPEAT])
    best_explored = [trial for trial in ranked[:1] if trial.status == "complete" and not refuted]
    # The last resort is a trial that no longer counts, as after `repeats` is lowered to 0.
    earlier = [trial for trial in reversed(trials) if trial.status == "complete"]
    stand_ins = [] if refuted else [*ranked, *stages[REPEAT], *exploring, *earlier]
    return Standing(
        arm, wanted, stages, leader, chosen, _models(stages, stand_ins), complete or best_explored, complete
    )


def best_first(explored: list[Trial], study: Study) -> list[Trial]:
    """Later stages first. A pruned trial's recipe is chosen only if all that outlasted it went on to fail."""
    order = list(STAGES.values())

    def strength(trial: Trial) -> tuple[Any, ...]:
        score, tie_break = trial.best.selection_key(study.metric)
        return (
            order.index(trial.stage),
            trial.status == "complete",
            score + trial.preferred * trial.best.margin,
            trial.preferred,
            tie_break,
        )

    return sorted(
        (trial for trial in explored if trial.status in ("complete", "pruned")), key=strength, reverse=True
    )


def _models(stages: dict[Stage, list[Trial]], stand_ins: list[Trial]) -> list[Trial]:
    """The first complete trial of each stage that trains the chosen recipe or, until there is one, a stand-in."""
    saved = [
        [trial for trial in trials if trial.status == "complete" and trial.has_model]
        for stage, trials in reversed(stages.items())
        if not stage.explores
    ]
    stand_in = next((trial for trial in stand_ins if trial.has_model and trial.stage.folder == "model"), None)
    return [trials[0] for trials in saved if trials] or ([stand_in] if stand_in else [])


def rank(standings: list[Standing], metric: str) -> Ranking:
    """Order each cohort's arms by validation scores alone, on the repeats that they have in common.

    Each repeat has validation images of its own, some easier than others, so means over unlike repeats cannot be
    compared. The standings that are returned have only the common repeats in `scored`.
    """

    def strength(arm: Standing) -> tuple[Any, ...]:
        if not arm.scored:
            return (False, False, False, (0, 0), bool(arm.model))
        means = {name: arm.validation(name) for name in (metric, "loss")}
        return (True, bool(arm.complete), not arm.failed, selection_key(metric, means))

    rivals, cohorts = defaultdict(list), defaultdict(list)
    for arm in standings:
        if arm.complete:
            rivals[arm.arm.cohort, bool(arm.failed)].append({trial.number for trial in arm.complete})
    shared = {key: set.intersection(*numbers) for key, numbers in rivals.items()}
    for arm in standings:
        common = [trial for trial in arm.complete if trial.number in shared[arm.arm.cohort, bool(arm.failed)]]
        cohorts[arm.arm.cohort].append(replace(arm, scored=common) if common else arm)
    return {cohort: sorted(arms, key=strength, reverse=True) for cohort, arms in cohorts.items()}


def trials_by_arm(trials: list[Trial]) -> dict[str, list[Trial]]:
    arms = defaultdict(list)
    for trial in trials:
        arms[trial.arm].append(trial)
    return arms


def ranking(study: StudyRecord) -> Ranking:
    trials = trials_by_arm(study.trials)
    return rank([standing(arm, trials[arm.id], study.settings) for arm in study.arms], study.metric)


def in_order(cohorts: Ranking) -> list[Standing]:
    return [arm for arms in cohorts.values() for arm in arms]


def winner(cohorts: Ranking) -> Standing | None:
    """The leader of the first cohort that has anything to show."""
    return next((arms[0] for arms in cohorts.values() if arms[0].scored or arms[0].model), None)
