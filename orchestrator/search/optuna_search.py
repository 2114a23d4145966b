"""One arm's search. Optuna samples and prunes, in a study that is rebuilt in memory from the ledger."""

import logging
import random
import sys
from collections.abc import Iterator

import optuna
from optuna.distributions import BaseDistribution, CategoricalDistribution, FloatDistribution, IntDistribution
from optuna.trial import TrialState, create_trial

from orchestrator.hashing import seed_of
from orchestrator.ledger.records import Trial
from orchestrator.search.jobs import recipe_key
from orchestrator.study import space
from orchestrator.study.arms import MAX_GRID, Arm
from orchestrator.study.schema import Study
from orchestrator.study.space import Dimension, Point
from orchestrator.training.job import Epoch
from orchestrator.training.model_spec import ModelSpec, spec_at

log = logging.getLogger(__name__)
STATES = {"complete": TrialState.COMPLETE, "pruned": TrialState.PRUNED, "failed": TrialState.FAIL}
# Optuna's own figures (10 and 5) would leave an arm of ten trials wholly random and hardly pruned.
RANDOM_TRIALS = 4
MEDIAN_NEEDS = 2
DRAWS = 5
"""How often the sampler may propose a recipe that was tried, before any other is taken."""
# In replays of real curves, keeping a third saves a tenth more epochs than keeping half, and loses twice as much.
REDUCTION = 2


class _KnownSpaceTPE(optuna.samplers.TPESampler):
    """Is told the space. Optuna would work it out from all earlier trials, for each new one."""

    def __init__(self, space: dict[str, BaseDistribution], seed: int) -> None:
        super().__init__(seed=seed, n_startup_trials=RANDOM_TRIALS)
        self.space = {name: span for name, span in sorted(space.items()) if not span.single()}

    def infer_relative_search_space(self, *_: object, **__: object) -> dict[str, BaseDistribution]:
        return self.space


class Search:
    def __init__(self, study: Study, arm: Arm, specs: list[ModelSpec], past: list[Trial]) -> None:
        self.settings, self.arm, self.specs = study, arm, specs
        self.key = lambda point: recipe_key(arm, specs, self._tuned(point))
        self.space = {name: _distribution(dimension) for name, dimension in arm.tuning.items()}
        # Hyperband derives a trial's bracket from the study's name, so it must not be a random one.
        self.optuna = optuna.create_study(study_name="arm", direction="maximize", pruner=self._pruner())
        self.open: dict[int, optuna.Trial] = {}
        self.reported: dict[int, int] = {}
        self.tried: set[str] = set()
        self.ended = 0
        self.chosen: Point = {}
        """What screening has settled."""
        self.untried = (point for point in self._shuffled_grid() if self.key(point) not in self.tried)
        for trial in past:
            self._open(trial.number, trial.point)
            self.should_prune(trial)
            if trial.status != "running":
                self.tell(trial)

    def ask(self, number: int) -> tuple[Point, str]:
        """A point whose recipe is neither tried nor running, for the trial of this number; and what chose it.

        The sampler is seeded by that number, so a resumed search goes on as it would have.
        """
        sampler, seed = self.settings.sampler, seed_of("sampler", self.settings.seed, number)
        usual = self._default_point() if not number and self.arm.defaults.first_trial else {}
        if len(usual) == len(self.space) and self.key(usual) not in self.tried:
            return self._open(number, usual), "default"
        if sampler == "grid":
            return self._open(number, next(self.untried)), "grid"
        if usual:
            self.optuna.enqueue_trial(usual)
        tpe = _KnownSpaceTPE(self.space, seed)
        self.optuna.sampler = tpe if sampler == "tpe" else optuna.samplers.RandomSampler(seed)
        unguided = sampler == "tpe" and self.ended < RANDOM_TRIALS
        for _ in range(DRAWS):
            asked = self.optuna.ask(self.space)
            point = {
                name: float(f"{value:.12g}") if isinstance(value, float) else value
                for name, value in asked.params.items()
            }
            if self.key(point) not in self.tried:
                return self._open(number, point, asked), "random" if unguided else sampler
            self.optuna.tell(asked, state=TrialState.FAIL)  # Samplers and pruners ignore those.
        return self._open(number, next(self.untried, point)), "random"

    def should_prune(self, trial: Trial) -> bool:
        """Report the trial's new epochs, and judge it on the last."""
        asked, epochs, prune = self.open[trial.number], trial.recipe.epochs, False
        for epoch in trial.epochs[self.reported.get(trial.number, 0) :]:
            # A trial is worth its best epoch, so one poor epoch does not end it. The median pruner knows that itself.
            counted = [epoch] if self.settings.pruner == "median" else trial.epochs[: epoch.epoch]
            asked.report(max(map(self._value, counted)), epoch.epoch)
            self.reported[trial.number] = epoch.epoch
            prune = (
                self.arm.defaults.first_judged_epoch(epochs) <= epoch.epoch < epochs and asked.should_prune()
            )
        return prune

    def tell(self, trial: Trial) -> None:
        value = self._value(trial.best) if trial.status == "complete" else None
        told = self.optuna.tell(self.open.pop(trial.number), value, STATES[trial.status])
        self.reported.pop(trial.number, None)
        self.ended += 1
        log.info("Optuna holds trial %s as %s", trial.id, told.state.name)
        if trial.status == "failed":
            # TPE skips a failure, and would keep going back to the rates that diverge as if they were untried.
            self.optuna.add_trial(
                create_trial(state=TrialState.PRUNED, params=told.params, distributions=self.space)
            )

    def _open(self, number: int, point: Point, asked: optuna.Trial | None = None) -> Point:
        if not asked:
            self.optuna.enqueue_trial(self._tuned(point))
        self.open[number] = asked or self.optuna.ask(self.space)
        self.tried.add(self.key(point))
        return point

    def _tuned(self, point: Point) -> Point:
        """Without the backbone that screening chose, which is the same for the whole search."""
        return {name: point[name] for name in self.space}

    def _default_point(self) -> Point:
        """Where the space holds the default of each setting, as far as it does."""
        usual = self.arm.defaults.recipe
        point = space.point_of(self.arm.tuning, usual.model_dump(mode="json"))
        # Rates that are left open follow from the network, so they come second.
        return (
            space.point_of(
                self.arm.tuning,
                spec_at(self.arm, self.specs, self.chosen | point).recipe.model_dump(mode="json"),
            )
            | point
        )

    def _value(self, epoch: Epoch) -> float:
        """Optuna takes one number, so the loss that breaks ties goes far behind the decimal point."""
        score, tie_break = epoch.selection_key(self.settings.metric)
        return score + 1e-7 * tie_break / (1 - tie_break)

    def _pruner(self) -> optuna.pruners.BasePruner:
        # By the longest trial. First asked at a later epoch, it would enter that score in the earlier rungs.
        epochs = max(self.arm.extremes("epochs"))
        first, pruners = self.arm.defaults.first_judged_epoch(epochs), optuna.pruners
        return {
            "halving": pruners.SuccessiveHalvingPruner(first, REDUCTION),
            "median": pruners.MedianPruner(n_startup_trials=MEDIAN_NEEDS),
            "hyperband": pruners.HyperbandPruner(first, epochs),
            "none": pruners.NopPruner(),
        }[self.settings.pruner]

    def _shuffled_grid(self) -> Iterator[Point]:
        """Shuffled, so that a grid cut short is spread over the space and the pruner meets no steady trend."""
        if (points := space.grid_size(self.arm.tuning)) <= sys.maxsize:
            for position in random.Random(self.settings.seed).sample(
                range(int(points)), int(min(points, MAX_GRID))
            ):
                yield space.grid_point(self.arm.tuning, position)


def _distribution(dimension: Dimension) -> BaseDistribution:
    if isinstance(dimension, list):
        return CategoricalDistribution(range(len(dimension)))
    if dimension.whole:
        return IntDistribution(
            int(dimension.low), int(dimension.high), dimension.log, int(dimension.step or 1)
        )
    return FloatDistribution(dimension.low, dimension.high, dimension.log, dimension.step)
