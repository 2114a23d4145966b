"""Which trial runs next. Plain Python: it knows nothing of Ray."""

import time
from collections import Counter, deque
from dataclasses import dataclass
from statistics import fmean, median_high

from orchestrator.hashing import seed_of
from orchestrator.ledger.records import Trial
from orchestrator.ledger.stages import REPEAT, Stage
from orchestrator.ledger.standings import Standing, best_first, combined, fold_standing, rank, winner
from orchestrator.search.jobs import RegisteredArm
from orchestrator.search.optuna_search import Search
from orchestrator.study.schema import Study
from orchestrator.training.job import is_machine_fault

# Under a time limit, searching pauses when the missing first repeats would only just fit this many times.
HURRY_MARGIN = 1.5


@dataclass
class ArmState:
    """An arm while it runs or, under cross-validation, one of its folds."""

    registered: RegisteredArm
    fold: int
    trials: list[Trial]
    """All that it ever ran."""
    standing: Standing
    search: Search


class TrialQueue:
    def __init__(
        self,
        study: Study,
        arms: list[RegisteredArm],
        past: dict[str, list[Trial]],
        slots: int,
        deadline: float | None,
    ) -> None:
        self.study, self.slots, self.deadline = study, slots, deadline
        self.arms = {arm.record.id: arm for arm in arms}
        self.folds = {
            key: [
                self._arm_state(arm, fold, past.get(key, [])) for fold in range(arm.arm.recipe.cohort.folds)
            ]
            for key, arm in self.arms.items()
        }
        begun = [trial for arm in self.standings for trial in arm.trials if trial.status == "running"]
        self.waiting = deque(sorted(begun, key=lambda trial: trial.stage.explores))
        self.running: dict[int, Trial] = {}

    @property
    def standings(self) -> list[Standing]:
        return [combined([state.standing for state in folds]) for folds in self.folds.values()]

    @property
    def states(self) -> list[ArmState]:
        return [state for folds in self.folds.values() for state in folds]

    def state_of(self, trial: Trial) -> ArmState:
        return self.folds[trial.arm][trial.fold]

    @property
    def out_of_time(self) -> bool:
        return self.deadline is not None and time.time() > self.deadline

    @property
    def done(self) -> bool:
        return not self.running and not self.has_work

    @property
    def has_work(self) -> bool:
        return bool(self.startable)

    @property
    def startable(self) -> int:
        """How many more trials could run now, given the workers."""
        return (
            0
            if self.out_of_time
            else len(self.waiting) + sum(_unstarted(s.standing, at) for s, at in self._turns())
        )

    @property
    def blocked(self) -> int:
        """How many trials wait for an earlier stage to end."""
        return 0 if self.out_of_time else len(self.waiting) + self.unstarted().total() - self.startable

    def unstarted(self) -> Counter[tuple[str, Stage]]:
        """The trials that have yet to begin, by arm and stage. The arm that leads stands in for the winner."""
        arms = self.standings
        best = winner(rank(arms, self.study.metric)) or arms[0]
        return Counter(
            {
                (arm.arm.id, stage): _unstarted(arm, stage)
                for arm in arms
                for stage in arm.stages
                if not stage.winner_only or (arm.arm is best.arm and (arm.complete or not arm.finished))
            }
        )

    def next_trial(self) -> Trial | None:
        """An interrupted trial, or a new one that has no id yet.

        First repeats go ahead of everything, so that standings come early. Otherwise the workers are spread over
        the arms, since a sampler learns only from trials that have ended, and then the arms take turns.
        """
        if self.out_of_time:
            return None
        if self.waiting:
            return self.waiting.popleft()
        busy = Counter((trial.arm, trial.fold) for trial in self.running.values())

        def place(turn: tuple[ArmState, Stage]) -> tuple[bool, int, int]:
            arm, stage = turn[0].standing, turn[1]
            return stage.explores or bool(arm.repeats), busy[arm.arm.id, turn[0].fold], len(arm.trials)

        turn = min(self._turns(), key=place, default=None)
        return self._new_trial(*turn) if turn else None

    def refresh(self, state: ArmState) -> None:
        state.standing = fold_standing(state.registered.record, state.trials, self.study, state.fold)

    def _arm_state(self, arm: RegisteredArm, fold: int, past: list[Trial]) -> ArmState:
        trials = [trial for trial in past if trial.fold == fold]
        for trial in trials:
            if is_machine_fault(trial.error):
                trial.status, trial.error, trial.ended = "running", "", None
        now = fold_standing(arm.record, trials, self.study, fold)
        # An arm that has nothing left to search is spared the replay.
        return ArmState(
            arm,
            fold,
            trials,
            now,
            Search(self.study, arm.arm, arm.specs, [] if now.explored else now.searches),
        )

    def _turns(self) -> list[tuple[ArmState, Stage]]:
        """The arms that can start a trial now, each with its stage."""
        arms, hurry = self.standings, self._in_a_hurry()
        best = winner(rank(arms, self.study.metric)) if all(arm.finished for arm in arms) else None
        turns = []
        for state in self.states:
            arm = state.standing
            wins = bool(best and best.arm is arm.arm and best.complete)
            stage = next((at for at in arm.stages if arm.left(at) and (wins or not at.winner_only)), None)
            if hurry and arm.chosen and not arm.repeats and arm.wanted[REPEAT]:
                stage = REPEAT
            if stage and _unstarted(arm, stage):
                turns.append((state, stage))
        return turns

    def _in_a_hurry(self) -> bool:
        needs = [
            arm.chosen.seconds
            for arm in (state.standing for state in self.states)
            if arm.chosen and not arm.repeats
        ]
        if self.deadline is None or not needs:
            return False
        # A search trial started now would delay the repeats by its own length.
        repeating = max(max(needs), sum(needs) / max(self.slots, 1))
        return self.deadline - time.time() < HURRY_MARGIN * (repeating + fmean(needs))

    def _new_trial(self, state: ArmState, stage: Stage) -> Trial:
        arm = state.standing
        number = min(set(range(arm.wanted[stage])) - {trial.number for trial in arm.stages[stage]})
        point, sampler = arm.chosen.point if arm.chosen else {}, ""
        if stage.probes:
            point = {"model": number}
        elif stage.explores:
            screened = best_first([trial for trial in arm.trials if trial.stage.probes], self.study)
            state.search.chosen = screened[0].point if screened else {}
            point, sampler = state.search.ask(number)
            point |= state.search.chosen
        seed, recipe = seed_of(stage.name, self.study.seed, number), state.registered.recipe_at(point, stage)
        if not stage.validated and not recipe.settles:  # Nothing will pick its best epoch.
            recipe = recipe.replace(
                epochs=median_high(trial.best.epoch for trial in arm.complete), patience=None
            )
        state.trials.append(
            trial := Trial(arm.arm.id, stage, number, seed, point, recipe, time.time(), sampler, state.fold)
        )
        self.refresh(state)
        return trial


def _unstarted(arm: Standing, stage: Stage) -> int:
    return arm.wanted[stage] - len(arm.stages[stage])
