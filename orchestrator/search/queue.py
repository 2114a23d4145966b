"""Which trial runs next. Plain Python: it knows nothing of Ray."""

import time
from collections import deque
from dataclasses import dataclass
from statistics import fmean

from orchestrator.hashing import seed_of
from orchestrator.ledger.records import Stage, Trial
from orchestrator.ledger.standings import Standing, standing
from orchestrator.search.jobs import RegisteredArm
from orchestrator.search.optuna_search import Search
from orchestrator.study.schema import Study
from orchestrator.training.job import OUT_OF_MEMORY, WORKER_DIED

# Under a time limit, searching pauses when the missing first repeats would only just fit this many times.
HURRY_MARGIN = 1.5


@dataclass
class ArmState:
    """An arm while it runs."""

    ready: RegisteredArm
    trials: list[Trial]
    standing: Standing
    search: Search | None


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
        self.arms = {ready.record.id: self._arm_state(ready, past.get(ready.record.id, [])) for ready in arms}
        self.waiting = deque(trial for arm in self.standings for trial in _unfinished(arm))
        self.running: dict[int, Trial] = {}

    @property
    def standings(self) -> list[Standing]:
        return [state.standing for state in self.arms.values()]

    @property
    def out_of_time(self) -> bool:
        return self.deadline is not None and time.time() > self.deadline

    @property
    def done(self) -> bool:
        return not self.running and not self.has_work

    @property
    def has_work(self) -> bool:
        return not self.out_of_time and bool(self.waiting or self._next_turn())

    @property
    def more_to_come(self) -> bool:
        """Whether repeats are waiting for a search to end."""
        return not self.out_of_time and self.repeats_to_come > 0

    @property
    def repeats_to_come(self) -> int:
        return self.study.repeats * sum(not arm.searched for arm in self.standings)

    @property
    def startable(self) -> int:
        """How many more trials could run now, given the workers."""
        if self.out_of_time:
            return 0
        return len(self.waiting) + sum(
            self.study.repeats - len(arm.repeats) if arm.searched else arm.arm.trials - len(arm.searches)
            for arm in self.standings
            if not arm.finished
        )

    def next_trial(self) -> Trial | None:
        """An interrupted trial, or a new one that has no id yet."""
        if self.out_of_time:
            return None
        if self.waiting:
            return self.waiting.popleft()
        turn = self._next_turn()
        return self._new_trial(*turn) if turn else None

    def refresh(self, state: ArmState) -> None:
        state.standing = standing(state.ready.record, state.trials, self.study.metric, self.study.repeats)

    def _arm_state(self, ready: RegisteredArm, trials: list[Trial]) -> ArmState:
        for trial in trials:
            if trial.error.startswith((OUT_OF_MEMORY, WORKER_DIED)):
                trial.status, trial.error, trial.ended = "running", "", None
        now = standing(ready.record, trials, self.study.metric, self.study.repeats)
        return ArmState(
            ready, trials, now, None if now.searched else Search(self.study, ready.arm, now.searches)
        )

    def _next_turn(self) -> tuple[ArmState, Stage] | None:
        """First repeats go ahead of everything, so that standings come early. Otherwise arms take turns."""
        hurry = self._in_a_hurry()
        turns = [
            (state, stage)
            for state in self.arms.values()
            if (stage := self._next_stage(state.standing, hurry))
        ]

        def place(turn: tuple[ArmState, Stage]) -> tuple[bool, int]:
            arm = turn[0].standing
            return turn[1] == "search" or bool(arm.repeats), len(arm.searches) + len(arm.repeats)

        return min(turns, key=place, default=None)

    def _next_stage(self, arm: Standing, hurry: bool) -> Stage | None:
        due = arm.searched or (hurry and arm.chosen and not arm.repeats)
        if due and len(arm.repeats) < self.study.repeats and not arm.finished:
            return "repeat"
        return "search" if len(arm.searches) < arm.arm.trials else None

    def _in_a_hurry(self) -> bool:
        if self.deadline is None:
            return False
        needs = [arm.chosen.seconds for arm in self.standings if arm.chosen and not arm.repeats]
        if not needs:
            return False
        # A search trial started now would delay the repeats by its own length.
        return self.deadline - time.time() < HURRY_MARGIN * (
            max(max(needs), sum(needs) / max(self.slots, 1)) + fmean(needs)
        )

    def _new_trial(self, state: ArmState, stage: Stage) -> Trial:
        arm = state.standing
        if stage == "search":
            assert state.search
            number = len(arm.searches)
            point = state.search.ask(number)
        else:
            number = min(set(range(self.study.repeats)) - {trial.number for trial in arm.repeats})
            point = arm.chosen.point if arm.chosen else {}
        recipe = state.ready.spec_at(point).recipe.model_dump(mode="json")
        trial = Trial(
            arm.arm.id, stage, number, seed_of(stage, self.study.seed, number), point, recipe, time.time()
        )
        state.trials.append(trial)
        self.refresh(state)
        return trial


def _unfinished(arm: Standing) -> list[Trial]:
    return [trial for trial in arm.repeats + arm.searches if trial.status == "running"]
