"""The study as MLflow holds it: an experiment, a parent run for each arm, and a child run for each trial."""

import math
import os
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from itertools import batched
from typing import Any

from mlflow import MlflowClient
from mlflow.entities import Metric, Param, Run, RunTag

from orchestrator.files import without_home
from orchestrator.hashing import key_of
from orchestrator.ledger.records import ArmRecord, StudyRecord, Trial
from orchestrator.ledger.standings import Standing, in_order, ranking
from orchestrator.report.rows import arm_figures, cell, epoch_scores, final_scores
from orchestrator.tracking.names import arm_names, marked, metric_names, trial_name
from orchestrator.tracking.store import ARTIFACTS, STORE, create_store, tracking_uri, uses_own_store

RUN_STATUS = {
    "running": "RUNNING",
    "complete": "FINISHED",
    "pruned": "FINISHED",  # KILLED has the red icon of FAILED.
    "superseded": "FINISHED",
    "failed": "FAILED",
    "interrupted": "SCHEDULED",
}
METRICS_PER_CALL = 800
ARM_TAG = "orchestrate.arm"
STATUS_TAG, CURVE_TAG, FIGURES_TAG = "orchestrate.status", "orchestrate.curve", "orchestrate.figures"


@dataclass
class StoredRun:
    """What MLflow is known to hold of a run."""

    id: str
    tags: dict[str, str]
    params: dict[str, str] = field(default_factory=dict)
    metrics: set[str] = field(default_factory=set)
    curve_end: tuple[int, int] = (0, 0)
    """Its last epoch, and when that ended. After a write that was cut short, this is ahead of the tags."""


class Tracker:
    """Writes a study's runs. Every method brings MLflow up to date, so any of them can be called again."""

    def __init__(self, study: StudyRecord, heartbeat: Callable[[], None] = lambda: None) -> None:
        """`heartbeat` is called after each write that got through."""
        self.study, self.heartbeat = study, heartbeat
        self.arms = {arm.id: arm for arm in study.arms + study.superseded_arms}
        self.names = arm_names(study)
        if uses_own_store() and not (study.folder / STORE).exists():
            create_store(study.folder)
        self.client = MlflowClient(tracking_uri(study.folder))
        # A server keeps artifacts itself. With a bare database they would land in the working folder.
        self.served = tracking_uri(study.folder).startswith(("http", "databricks"))
        self.experiment = self._experiment(None if self.served else (study.folder / ARTIFACTS).as_uri())
        self.runs: dict[str, StoredRun] = {}
        self.find_runs()

    def sync_study(self, study: StudyRecord, live: bool) -> None:
        """Write every arm and trial. `live` says whether a sweep is still at work on the unfinished ones."""
        cohorts = ranking(study)
        current = {trial.id for arm in in_order(cohorts) for trial in arm.trials}
        for trial in study.trials:
            if not (live and trial.status == "running" and trial.id in current):
                self.sync_trial(trial, live=False, superseded=trial.id not in current)
        for old in study.superseded_arms:
            if run := self.runs.get(f"arm {old.id}"):
                self._sync_arm(old, "superseded", {"rank": math.nan} if "rank" in run.metrics else {}, {})
        for ranked in cohorts.values():
            for place, arm in enumerate(ranked, start=1):
                self._sync_standing(arm, place, live)

    def sync_trial(self, trial: Trial, live: bool = True, superseded: bool = False) -> None:
        """Write a trial's run. MLflow cannot take a point back, so an epoch waits until a checkpoint holds it."""
        key, arm = f"trial {trial.id}", self.arms[trial.arm]
        params = _texts(
            {name: cell(value) for name, value in trial.recipe.model_dump(mode="json").items()}
            | {"seed": trial.seed}
        )
        if key in self.runs and _contradicts(self.runs[key], trial, params):
            self.client.delete_run(self.runs.pop(key).id)
        safe = trial.epochs[: trial.safe_epochs]
        status = "interrupted" if trial.status == "running" and not live else trial.status
        tags = self._arm_tags(arm, status, superseded) | {
            "mlflow.parentRunId": self.arm_run(arm).id,
            "mlflow.runName": marked(trial_name(trial, self.names[arm.id]), superseded),
            "trial": trial.id,
            "stage": trial.stage.name,
            "error": trial.error or None,
            CURVE_TAG: f"{len(safe)} {safe[-1].ended if safe else 0}",
        }
        run = self._run(key, tags, trial.started)
        curves = [
            Metric(name, value, _ms(epoch.ended), epoch.epoch)
            for epoch in safe[int(run.tags.get(CURVE_TAG, "0").split()[0]) :]
            for name, value in (epoch_scores(epoch) | {"lr": epoch.lr, "seconds": epoch.seconds}).items()
        ]
        self._write(run, tags, curves + final_metrics(trial), params, trial.ended)
        run.curve_end = max(run.curve_end, _curve_end(curves))

    def find_runs(self) -> None:
        """Read the study's runs, and delete the twins that a request makes when it is sent again."""
        found: dict[str, Run] = {}
        for run in sorted(self._stored_runs(), key=lambda run: len(run.data.tags), reverse=True):
            if found.setdefault(run.data.tags["orchestrate.key"], run) is not run:
                self.client.set_terminated(run.info.run_id, "KILLED")
                self.client.delete_run(run.info.run_id)
        self.runs = {}
        for key, run in found.items():
            tags = dict(run.data.tags)
            if tags.get(STATUS_TAG, run.info.status) != run.info.status:
                tags[STATUS_TAG] = "cut short"
            held = dict(run.data.params), set(run.data.metrics), _curve_end(run.data.to_proto().metrics)
            self.runs[key] = StoredRun(run.info.run_id, tags, *held)

    def has_ended(self, trial: Trial) -> bool:
        """Whether MLflow holds the trial's final state. A failed trial may yet be run again."""
        run = self.runs.get(f"trial {trial.id}")
        return bool(run and run.tags.get(STATUS_TAG) == "FINISHED")

    def arm_run(self, arm: ArmRecord) -> StoredRun:
        return self._run(f"arm {arm.id}", {"mlflow.runName": marked(self.names[arm.id], False)}, time.time())

    def set_tags(self, run: StoredRun, tags: Mapping[str, str]) -> None:
        if changed := [RunTag(name, value) for name, value in tags.items() if run.tags.get(name) != value]:
            self.client.log_batch(run.id, tags=changed)
            run.tags |= tags
            self.heartbeat()

    def _sync_standing(self, arm: Standing, place: int, live: bool) -> None:
        status = "running" if live else "interrupted"
        if arm.finished:
            status = "complete" if arm.scored else "failed"
        # Params cannot change, and more trials may change these. Only metrics can be plotted.
        tuned = {f"tuned.{name}": cell(arm.tuned.get(name)) for name in arm.arm.search}
        figures = arm_figures(arm) | {"rank": place if arm.scored else None}
        figures |= {name: value for name, value in tuned.items() if type(value) in (int, float)}
        names, run = metric_names(figures), self.arm_run(arm.arm)
        # MLflow cannot remove a metric, so one that no longer has a value becomes NaN.
        metrics = {
            names[name]: math.nan if value is None else value
            for name, value in figures.items()
            if value is not None or names[name] in run.metrics
        }
        if self.study.settings.repeats:  # MLflow's compare page plots the metric that was logged first.
            metrics = {f"test_{self.study.metric}_mean": math.nan} | metrics
        gone = {name for name in run.metrics - metrics.keys() if name.startswith(("external_", "tuned."))}
        self._sync_arm(arm.arm, status, metrics | dict.fromkeys(gone, math.nan), tuned)

    def _sync_arm(
        self, arm: ArmRecord, status: str, figures: dict[str, float], tuned: dict[str, Any]
    ) -> None:
        superseded = status == "superseded"
        tags = self._arm_tags(arm, status, superseded) | {
            "mlflow.runName": marked(self.names[arm.id], superseded),
            "cohort": arm.cohort,
            "data": self.study.data.name,
            FIGURES_TAG: key_of(str(sorted(figures.items()))),
            **tuned,
        }
        now = _ms(time.time())
        metrics = [Metric(name, value, now, 0) for name, value in figures.items()]
        params = _texts({name: cell(value) for name, value in arm.fixed.items()})
        self._write(self.arm_run(arm), tags, metrics, params, None)

    def _arm_tags(self, arm: ArmRecord, status: str, superseded: bool) -> dict[str, Any]:
        """The tags that an arm's run and its trials' runs all have."""
        return {
            "arm": arm.name,
            ARM_TAG: arm.id,
            "status": status,
            "superseded": str(superseded).lower(),
            STATUS_TAG: RUN_STATUS[status],
        }

    def _run(self, key: str, tags: dict[str, Any], started: float) -> StoredRun:
        if key not in self.runs:
            first = {name: value for name, value in tags.items() if name not in (STATUS_TAG, CURVE_TAG)}
            first = _texts({name: value for name, value in first.items() if value is not None})
            first |= {"orchestrate.study": self.study.id, "orchestrate.key": key}
            created = self.client.create_run(self.experiment, _ms(started), first)
            self.runs[key] = StoredRun(created.info.run_id, first)
        return self.runs[key]

    def _write(
        self,
        run: StoredRun,
        tags: dict[str, Any],
        metrics: list[Metric],
        params: dict[str, str],
        ended: float | None,
    ) -> None:
        """Write what has changed. A tag of None is removed.

        The tags go last. They say what the run holds, so a write that was cut short is made again.
        """
        for name in [name for name, value in tags.items() if value is None and name in run.tags]:
            self.client.delete_tag(run.id, name)
            del run.tags[name]
        wanted = _texts({name: value for name, value in tags.items() if value is not None})
        changed = {name: value for name, value in wanted.items() if run.tags.get(name) != value}
        if not changed:
            return
        if (status := changed.get(STATUS_TAG)) and (status != "RUNNING" or STATUS_TAG in run.tags):
            self.client.set_terminated(run.id, status, _ms(ended) if ended else None)
        *earlier, last = list(batched(metrics, METRICS_PER_CALL, strict=False)) or [()]
        for batch in earlier:
            self.client.log_batch(run.id, list(batch))
        new = [Param(name, value) for name, value in params.items() if name not in run.params]
        self.client.log_batch(run.id, list(last), new, [RunTag(*tag) for tag in changed.items()])
        run.tags |= changed
        run.params = params | run.params
        run.metrics |= {metric.key for metric in metrics}
        self.heartbeat()

    def _experiment(self, artifacts: str | None) -> str:
        found = self.client.get_experiment_by_name(self.study.name)
        if found and found.lifecycle_stage == "deleted":
            self.client.restore_experiment(found.experiment_id)
        return str(
            found.experiment_id if found else self.client.create_experiment(self.study.name, artifacts)
        )

    def _stored_runs(self) -> Iterator[Run]:
        query, token = f"tags.`orchestrate.study` = '{self.study.id}'", None
        while True:
            yield from (page := self.client.search_runs([self.experiment], query, page_token=token))
            self.heartbeat()
            if not (token := page.token):
                return


def final_metrics(trial: Trial, model_id: str | None = None) -> list[Metric]:
    """A complete trial's scores. Its validation scores begin with `best_`, since the curves have their names."""
    scores = {"best_" * name.startswith("val_") + name: value for name, value in final_scores(trial).items()}
    return [
        Metric(safe, scores[name], _ms(trial.ended or 0), 0, model_id)
        for name, safe in metric_names(scores).items()
    ]


def _contradicts(run: StoredRun, trial: Trial, params: dict[str, str]) -> bool:
    """Whether the run holds a curve or a param that the ledger does not, as after a damaged checkpoint.

    MLflow can change neither, so such a run makes way for a new one.
    """
    count, ended = run.curve_end
    if count and [_ms(epoch.ended) for epoch in trial.epochs[count - 1 : count]] != [ended]:
        return True
    return any(run.params.get(name, value) != value for name, value in params.items())


def _curve_end(points: Iterable[Metric]) -> tuple[int, int]:
    return max(((point.step, point.timestamp) for point in points if point.key == "seconds"), default=(0, 0))


def _texts(values: dict[str, Any]) -> dict[str, str]:
    """The values as MLflow is to store them. Looking up the home folder is slow, and few hold a path."""
    texts = {name: str(value) for name, value in values.items()}
    return texts | {name: without_home(text) for name, text in texts.items() if os.sep in text}


def _ms(seconds: float) -> int:
    return int(seconds * 1000)
