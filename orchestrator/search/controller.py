"""A trial's life from the driver's side. Its outcome is decided here, and nowhere else."""

import logging
import os
import time
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import suppress
from statistics import fmean, geometric_mean

from orchestrator.errors import UserError
from orchestrator.files import without_home
from orchestrator.ledger.checkpoints import Checkpoints
from orchestrator.ledger.models import ModelCard, model_folder, read_card, remove_model, write_model
from orchestrator.ledger.records import PooledRepeat, Trial
from orchestrator.ledger.standings import Standing, repeats_by_fold
from orchestrator.ledger.store import Ledger
from orchestrator.metrics import SelectionKey, scores
from orchestrator.search.jobs import PreparedInputs
from orchestrator.search.queue import ArmState, TrialQueue
from orchestrator.training.familiarity import fit_familiarity
from orchestrator.training.job import (
    ANY_SCORE,
    CHECKPOINT_SECONDS,
    WORKER_DIED,
    Job,
    Outcome,
    Update,
    best_epoch,
)

log = logging.getLogger(__name__)
MOST_DEATHS = 5
"""In a row without a checkpoint between them. Past that it is the trial that kills its workers."""

Listener = Callable[[Trial, Update], None]


class TrialController:
    def __init__(
        self, queue: TrialQueue, ledger: Ledger, inputs: PreparedInputs, listeners: Sequence[Listener] = ()
    ) -> None:
        self.queue, self.ledger, self.inputs, self.listeners = queue, ledger, inputs, listeners
        self.study, self.checkpoints = queue.study, Checkpoints(ledger.folder)
        self.deaths: Counter[int] = Counter()
        self.heard, self.checkpoint_seconds = False, _checkpoint_seconds()
        described = ledger.description()
        assert described
        self.smoke, self.external = described.smoke, described.external
        # A crash may have come between a trial's end and the tidying that follows it.
        for state in queue.states:
            self._drop_spare_models(state)
        for arm in queue.arms:
            self._pool_folds(arm)
        waiting = {trial.id for trial in queue.waiting}
        for trial in (trial for state in queue.states for trial in state.trials):
            if dropped := trial.externals.keys() - self.external.keys():
                for name in dropped:
                    del trial.externals[name]
                    for held in (trial.scores, *trial.pooled.values()):
                        held.pop(name, None)
                ledger.save(trial)
        for trial in ledger.trials():
            if trial.id not in waiting:
                self.checkpoints.discard(trial)
            if not trial.has_model:
                remove_model(model_folder(ledger.folder, trial))

    def start(self) -> tuple[Trial, Job] | None:
        """The next trial, entered in the ledger, and its job."""
        if not (trial := self.queue.next_trial()):
            return None
        state = self.queue.state_of(trial)
        trial.safe_epochs, checkpoint = self.checkpoints.load(trial)
        del trial.epochs[trial.safe_epochs :]
        self._mark_best(trial)
        self.ledger.save(trial)
        self.queue.running[trial.id] = trial
        self._announce(trial, Update())
        prunable = trial.stage.pruned and self.study.pruner != "none"
        judged_from = state.registered.arm.defaults.first_judged_epoch(trial.recipe.epochs)
        return trial, self.inputs.job(
            state.registered,
            trial,
            metric=self.study.metric,
            temperature=1.0 if trial.stage.validated else self._repeats_temperature(state.standing),
            checkpoint=checkpoint,
            checkpoint_seconds=self.checkpoint_seconds,
            send_model_above=self._model_bar(state, trial),
            judged_from=judged_from if prunable else None,
            deadline=self.queue.deadline,
        )

    def hear(self, trial: Trial, update: Update) -> bool:
        """Record a worker's update. Returns whether the trial is to go on."""
        state, self.heard = self.queue.state_of(trial), True
        trial.epochs += update.epochs
        trial.seconds += update.seconds
        self._mark_best(trial)
        prune = trial.stage.pruned and state.search.should_prune(trial)
        if update.outcome:
            self._conclude(state, trial, update.outcome)
        elif prune:
            trial.status, trial.has_model = "pruned", False
        if trial.status != "running":
            trial.ended, trial.safe_epochs = time.time(), len(trial.epochs)
        if update.epochs or update.outcome:
            self.ledger.save(
                trial, len(update.epochs), update.outcome.predictions if update.outcome else None
            )
        if update.checkpoint and trial.status == "running":
            # After the ledger, so that a checkpoint never holds an epoch that the ledger lacks.
            self.checkpoints.save(trial, update.checkpoint)
            trial.safe_epochs = len(trial.epochs)
            self.ledger.save(trial)
            self.deaths.pop(trial.id, None)
        if update.outcome or prune:
            self._release(state, trial)
        self._announce(trial, update)
        return trial.id in self.queue.running

    def lost(self, trial: Trial, with_its_node: bool = False) -> None:
        """Its worker died. That is no failure of the trial, which goes on from its last checkpoint."""
        log.warning("Trial %s lost its worker.", trial.id)
        self.deaths[trial.id] += not with_its_node
        if self.deaths[trial.id] < MOST_DEATHS:
            self.queue.waiting.appendleft(self.queue.running.pop(trial.id))
        elif not self.heard:
            raise UserError(f"Workers die before they can train. The log in {self.ledger.folder} says why.")
        else:
            error = (
                f"{WORKER_DIED} {MOST_DEATHS} times in a row; if memory ran out, set a smaller micro_batch"
            )
            self.hear(trial, Update(outcome=Outcome("failed", error, error)))

    def _conclude(self, state: ArmState, trial: Trial, outcome: Outcome) -> None:
        if outcome.status != "out of time":
            trial.status = outcome.status
        if outcome.status == "failed":
            log.warning("Trial %s failed: %s", trial.id, outcome.details)
        trial.error, trial.parameters = without_home(outcome.error), outcome.parameters
        trial.temperature, trial.has_model = outcome.temperature, bool(outcome.model)
        trial.recipe = trial.recipe.replace(micro_batch=outcome.micro_batch or trial.recipe.micro_batch)
        labels, catalogue = self.inputs.labels, self.inputs.catalogue
        trial.scores = {name: scores(labels[said.rows], said) for name, said in outcome.predictions.items()}
        trial.externals = {
            name: each.fingerprint for name, each in self.external.items() if name in trial.scores
        }
        if outcome.model:
            code = state.registered.recipe_at(trial.point, trial.stage).code
            origins = outcome.trained_on
            card = ModelCard(
                classes=list(catalogue.classes),
                recipe=trial.recipe.replace(
                    **{name: self.inputs.code[str(ref)] for name, ref in code.items()}
                ),
                temperature=outcome.temperature,
                arm=state.registered.arm.name,
                trial=trial.id,
                stage=trial.stage.name,
                data=catalogue.name,
                test=trial.test or None,
                external={
                    name.removeprefix("external_"): found
                    for name, found in trial.scores.items()
                    if name.startswith("external_")
                },
                images=origins.images if origins else None,
                credit=catalogue.credit,
                synthetic=catalogue.synthetic,
                licence=origins.licence if origins else "",
                smoke=self.smoke,
            )
            familiarity = (
                fit_familiarity(origins.descriptors, catalogue.groups[origins.rows]) if origins else None
            )
            write_model(model_folder(self.ledger.folder, trial), card, outcome.model, familiarity)

    def _release(self, state: ArmState, trial: Trial) -> None:
        del self.queue.running[trial.id]
        self.deaths.pop(trial.id, None)
        if not trial.has_model:  # An earlier, interrupted attempt may have left one.
            remove_model(model_folder(self.ledger.folder, trial))
        if trial.status != "running":
            self.checkpoints.discard(trial)
            if trial.stage.pruned:
                state.search.tell(trial)
        self.queue.refresh(state)
        self._drop_spare_models(state)
        self._pool_folds(trial.arm)

    def _pool_folds(self, arm: str) -> None:
        """Score each repeat that has all its folds on their test predictions together."""
        folds = [state.standing for state in self.queue.folds[arm]]
        for trials in repeats_by_fold(folds) if len(folds) > 1 else ():
            if (key := PooledRepeat.key(trials)) not in trials[0].pooled:
                said = self.ledger.predictions(PooledRepeat(**vars(trials[0]), folds=trials))
                # Every fold has scored the external sets whole.
                means = {
                    name: {metric: fmean(trial.scores[name][metric] for trial in trials) for metric in found}
                    for name, found in trials[0].scores.items()
                    if name in trials[0].externals
                }
                trials[0].pooled[key] = means | {"test": scores(self.inputs.labels[said.rows], said)}
                self.ledger.save(trials[0])

    def _drop_spare_models(self, state: ArmState) -> None:
        """An arm keeps the models that its standing names and, while it searches, that of the trial in the lead."""
        arm = state.standing
        challenger = [arm.leader] if not arm.explored and arm.leader is not arm.chosen else []
        for trial in arm.trials:
            if trial.has_model and not any(trial is kept for kept in (*arm.models, *challenger)):
                trial.has_model = False
                self.ledger.save(trial)
                remove_model(model_folder(self.ledger.folder, trial))

    def _model_bar(self, state: ArmState, trial: Trial) -> SelectionKey | None:
        """What the trial must beat for its weights to be worth sending back."""
        arm = state.standing
        if trial.fold:
            return None
        held = [kept for kept in arm.models if kept.status == "complete"]
        if not trial.stage.explores:
            earlier = arm.stages[trial.stage]
            return (
                None
                if any(t.has_model and t in held and t.number < trial.number for t in earlier)
                else ANY_SCORE
            )
        if trial.preferred:  # It may be chosen with a lower score.
            return ANY_SCORE
        if held and arm.leader and arm.leader.status == "complete" and arm.leader.stage is trial.stage:
            return arm.leader.best.selection_key(self.study.metric)
        return ANY_SCORE

    def _repeats_temperature(self, arm: Standing) -> float:
        """What calibrated the recipe's repeats. Format 1 recorded that only in the model that it kept."""
        if fitted := [trial.temperature for trial in arm.complete if trial.temperature]:
            return geometric_mean(fitted)
        return read_card(model_folder(self.ledger.folder, arm.models[-1])).temperature

    def _mark_best(self, trial: Trial) -> None:
        trial.best_epoch = best_epoch(trial.epochs, self.study.metric).epoch if trial.epochs else None

    def _announce(self, trial: Trial, update: Update) -> None:
        for listener in self.listeners:
            listener(trial, update)


def _checkpoint_seconds() -> float:
    value = os.environ.get("ORCHESTRATE_CHECKPOINT_SECONDS") or CHECKPOINT_SECONDS
    with suppress(ValueError):
        if float(value) >= 0:
            return float(value)
    raise UserError(f"ORCHESTRATE_CHECKPOINT_SECONDS is '{value}'. Set it to a number, such as 60.")
