"""One arm's search. Optuna samples and prunes, in a study that is rebuilt in memory from the ledger."""

import logging
import math
import random
from typing import Any

import optuna
from optuna.distributions import BaseDistribution, CategoricalDistribution, FloatDistribution, IntDistribution
from optuna.trial import TrialState, create_trial

from orchestrator.hashing import seed_of
from orchestrator.ledger.records import Trial
from orchestrator.study import space
from orchestrator.study.arms import Arm
from orchestrator.study.schema import Study
from orchestrator.study.space import Dimension
from orchestrator.training.job import Epoch

log = logging.getLogger(__name__)
STATES = {"complete": TrialState.COMPLETE, "pruned": TrialState.PRUNED, "failed": TrialState.FAIL}
# Optuna's own figures (10 and 5) would leave an arm of ten trials wholly random and hardly pruned.
RANDOM_TRIALS = 4
MEDIAN_NEEDS = 2
# In replays of real curves, keeping a third saves a tenth more epochs than keeping half, and loses twice as much.
REDUCTION = 2


def first_judged_epoch(epochs: int) -> int:
    """High dropout, large batches and low rates all start slowly, so every trial gets a fifth of its epochs."""
    return math.ceil(epochs / 5)


class Search:
    def __init__(self, study: Study, arm: Arm, past: list[Trial]) -> None:
        self.settings, self.arm = study, arm
        self.space = {name: _distribution(dimension) for name, dimension in arm.search.items()}
        # Hyperband derives a trial's bracket from the study's name, so it must not be a random one.
        self.optuna = optuna.create_study(study_name="arm", direction="maximize", pruner=self._pruner())
        self.open: dict[int, optuna.Trial] = {}
        self.reported: dict[int, int] = {}
        self.grid = self._grid_order() if study.sampler == "grid" else []
        for trial in sorted(past, key=lambda trial: trial.number):
            self._replay(trial)

    def ask(self, number: int) -> dict[str, float]:
        """The point for search trial `number`. Seeded by that number, so a resumed search never repeats itself."""
        seed = seed_of("sampler", self.settings.seed, number)
        if self.settings.sampler == "tpe":
            self.optuna.sampler = optuna.samplers.TPESampler(seed=seed, n_startup_trials=RANDOM_TRIALS)
        else:
            self.optuna.sampler = optuna.samplers.RandomSampler(seed)
        if self.grid:
            self.optuna.enqueue_trial(self._grid_point(self.grid[number]))
        self.open[number] = self.optuna.ask(self.space)
        return {name: float(f"{value:.12g}") if isinstance(value, float) else value
                for name, value in self.open[number].params.items()}  # fmt: skip

    def should_prune(self, trial: Trial) -> bool:
        """Report the trial's new epochs, and judge it on the last."""
        asked, epochs, prune = self.open[trial.number], trial.recipe["epochs"], False
        for epoch in trial.epochs[self.reported.get(trial.number, 0) :]:
            # A trial is worth its best epoch, so one poor epoch does not end it. The median pruner knows that itself.
            counted = [epoch] if self.settings.pruner == "median" else trial.epochs[: epoch.epoch]
            asked.report(max(map(self._value, counted)), epoch.epoch)
            self.reported[trial.number] = epoch.epoch
            prune = first_judged_epoch(epochs) <= epoch.epoch < epochs and asked.should_prune()
        return prune

    def tell(self, trial: Trial) -> None:
        value = self._value(trial.best) if trial.status == "complete" else None
        told = self.optuna.tell(self.open.pop(trial.number), value, STATES[trial.status])
        self.reported.pop(trial.number, None)
        log.info("Optuna holds trial %s as %s", trial.id, told.state.name)
        if trial.status == "failed":
            # TPE skips a failure, and would keep going back to the rates that diverge as if they were untried.
            self.optuna.add_trial(
                create_trial(state=TrialState.PRUNED, params=told.params, distributions=self.space)
            )

    def _replay(self, trial: Trial) -> None:
        self.optuna.enqueue_trial(trial.point)
        self.open[trial.number] = self.optuna.ask(self.space)
        self.should_prune(trial)
        if trial.status != "running":
            self.tell(trial)

    def _value(self, epoch: Epoch) -> float:
        """Optuna takes one number, so the loss that breaks ties goes far behind the decimal point."""
        score, tie_break = epoch.selection_key(self.settings.metric)
        return score + 1e-7 * tie_break / (1 - tie_break)

    def _pruner(self) -> optuna.pruners.BasePruner:
        # By the longest trial. First asked at a later epoch, it would enter that score in the earlier rungs.
        epochs = max(self.arm.extremes("epochs"))
        first, pruners = first_judged_epoch(epochs), optuna.pruners
        return {
            "halving": pruners.SuccessiveHalvingPruner(first, REDUCTION),
            "median": pruners.MedianPruner(n_startup_trials=MEDIAN_NEEDS),
            "hyperband": pruners.HyperbandPruner(first, epochs),
            "none": pruners.NopPruner(),
        }[self.settings.pruner]

    def _grid_order(self) -> list[int]:
        """Shuffled, so that a grid cut short is spread over the space and the pruner meets no steady trend."""
        points = math.prod(int(space.size(dimension)) for dimension in self.arm.search.values())
        return random.Random(self.settings.seed).sample(range(points), points)

    def _grid_point(self, position: int) -> dict[str, Any]:
        point = {}
        for name, dimension in sorted(self.arm.search.items()):
            position, index = divmod(position, int(space.size(dimension)))
            point[name] = index if isinstance(dimension, list) else space.value_at(dimension, index)
        return point


def _distribution(dimension: Dimension) -> BaseDistribution:
    if isinstance(dimension, list):
        return CategoricalDistribution(range(len(dimension)))
    if dimension.whole:
        return IntDistribution(
            int(dimension.low), int(dimension.high), dimension.log, int(dimension.step or 1)
        )
    return FloatDistribution(dimension.low, dimension.high, dimension.log, dimension.step)
