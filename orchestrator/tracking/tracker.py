"""The study as MLflow holds it: an experiment, a parent run for each arm, and a child run for each trial."""

import os
import time
from collections.abc import Callable, Iterator
from itertools import islice
from pathlib import Path
from typing import Any
from urllib.parse import quote

os.environ["MLFLOW_DISABLE_TELEMETRY"] = "true"
os.environ.setdefault("MLFLOW_CONFIGURE_LOGGING", "false")
# A dead server would hold each call for minutes. The mirror does its own retrying.
os.environ.setdefault("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "1")
os.environ.setdefault("MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT", "true")

from mlflow import MlflowClient
from mlflow.entities import Metric, Param, Run, RunTag

from orchestrator.files import replacing
from orchestrator.hashing import key_of
from orchestrator.ledger.records import ArmRecord, StudyRecord, Trial
from orchestrator.ledger.standings import in_order, ranking
from orchestrator.report.rows import arm_figures, cell, epoch_scores, final_scores
from orchestrator.tracking.relocation import ARTIFACTS, STORE

RUN_STATUS = {
    "running": "RUNNING",
    "complete": "FINISHED",
    "pruned": "KILLED",
    "failed": "FAILED",
    "interrupted": "SCHEDULED",
}
METRICS_PER_CALL = 800
LONGEST_NAME = 250


def tracking_uri(folder: Path) -> str:
    return os.environ.get("MLFLOW_TRACKING_URI") or _sqlite_uri(folder / STORE)


def _sqlite_uri(file: Path) -> str:
    return f"sqlite:///{quote(str(file))}"


def _forget_stores(folder: Path) -> None:
    """MLflow keeps a store open for the life of the process, also after a notebook has deleted its folder."""
    from mlflow.store.tracking.sqlalchemy_store import SqlAlchemyStore
    from mlflow.tracking._tracking_service.utils import _tracking_store_registry

    _tracking_store_registry._get_store_with_resolved_uri.cache_clear()
    for uri in [uri for uri in SqlAlchemyStore._engine_map if uri.startswith(f"{_sqlite_uri(folder)}/")]:
        SqlAlchemyStore._engine_map.pop(uri).dispose()


class Tracker:
    """Every method brings MLflow up to date with what it is given, so any of them can be called again."""

    def __init__(self, study: StudyRecord, beat: Callable[[], None] = lambda: None) -> None:
        """`beat` is called after each piece of work that got through."""
        self.study, self.beat = study, beat
        self.arms = {arm.id: arm for arm in study.arms + study.superseded_arms}
        embedded = not os.environ.get("MLFLOW_TRACKING_URI")
        if embedded and not (study.folder / STORE).exists():
            _forget_stores(study.folder)
            # MLflow cannot open a store whose creation was cut short.
            with replacing(study.folder / STORE) as scratch:
                MlflowClient(_sqlite_uri(scratch)).search_experiments()
        self.client = MlflowClient(tracking_uri(study.folder))
        # A server keeps artifacts itself. With a bare database they would land in the working folder.
        self.served = tracking_uri(study.folder).startswith(("http", "databricks"))
        self.experiment = self._experiment(None if self.served else (study.folder / ARTIFACTS).as_uri())
        self.runs: dict[str, tuple[str, dict[str, str]]] = {}
        self.find_runs()

    def sync_study(self, study: StudyRecord, live: bool) -> None:
        """`live` says whether a sweep is still at work on the unfinished trials."""
        cohorts = ranking(study)
        current = {trial.id for arm in in_order(cohorts) for trial in arm.trials}
        for trial in study.trials:
            if not (live and trial.status == "running"):
                self.sync_trial(trial, live=False, superseded=trial.id not in current)
        for ranked in cohorts.values():
            for place, arm in enumerate(ranked, start=1):
                status = "running" if live else "interrupted"
                if arm.finished:
                    status = "complete" if arm.scored else "failed"
                # Params cannot change, and more trials may change these. Only metrics can be plotted.
                tuned = {f"tuned.{name}": cell(value) for name, value in arm.tuned.items()}
                figures = arm_figures(arm) | {"rank": place if arm.scored else None}
                figures |= {name: value for name, value in tuned.items() if type(value) in (int, float)}
                self._sync_arm(arm.arm, status, figures, tuned)
        for old in study.superseded_arms:
            if f"arm {old.id}" in self.runs:
                self._sync_arm(old, "superseded", {}, {})

    def sync_trial(self, trial: Trial, live: bool = True, superseded: bool = False) -> None:
        """MLflow cannot take a point back, so an epoch is logged once no crash can make it run again."""
        key, arm = f"trial {trial.id}", self.arms[trial.arm]
        safe = trial.epochs[: trial.safe_epochs]
        logged = self._epochs_logged(key, trial)
        status = "interrupted" if trial.status == "running" and not live else trial.status
        tags = {
            "mlflow.parentRunId": self.arm_run(arm),
            "mlflow.runName": f"{trial.stage} {trial.number} of {arm.name}"[:LONGEST_NAME],
            "trial": trial.id,
            "arm": arm.name,
            "stage": trial.stage,
            "status": status,
            "superseded": str(superseded).lower(),
            "orchestrate.curve": f"{len(safe)} {safe[-1].ended if safe else 0}",
            **({"error": trial.error} if trial.error else {}),
        }
        metrics = [
            Metric(name, value, _ms(epoch.ended), epoch.epoch)
            for epoch in safe[logged:]
            for name, value in (epoch_scores(epoch) | {"lr": epoch.lr, "seconds": epoch.seconds}).items()
        ]
        for name, value in final_scores(trial).items():
            metrics.append(Metric(name.replace("val_", "best_val_"), value, _ms(trial.ended or 0), 0))
        run = self._run(key, tags, trial.started)
        self._write(
            key,
            run,
            tags,
            metrics,
            trial.recipe.model_dump(mode="json") | {"seed": trial.seed},
            RUN_STATUS[status],
            trial.ended,
        )

    def find_runs(self) -> None:
        """A request to create a run that is sent again, its answer having been lost, makes a twin. That goes."""
        found: dict[str, Run] = {}
        for run in sorted(self._stored_runs(), key=lambda run: len(run.data.tags), reverse=True):
            if found.setdefault(run.data.tags["orchestrate.key"], run) is not run:
                self.client.set_terminated(run.info.run_id, "KILLED")
                self.client.delete_run(run.info.run_id)
        self.runs = {key: (run.info.run_id, dict(run.data.tags)) for key, run in found.items()}
        for key, run in found.items():
            if run.data.tags.get("orchestrate.status", run.info.status) != run.info.status:
                self.runs[key][1]["orchestrate.status"] = "cut short"

    def has_ended(self, trial: Trial) -> bool:
        _, tags = self.runs.get(f"trial {trial.id}", ("", {}))
        return tags.get("orchestrate.status") in ("FINISHED", "KILLED", "FAILED")

    def arm_run(self, arm: ArmRecord) -> str:
        return self._run(f"arm {arm.id}", {"mlflow.runName": arm.name[:LONGEST_NAME]}, time.time())

    def _sync_arm(self, arm: ArmRecord, status: str, figures: dict[str, Any], tuned: dict[str, Any]) -> None:
        tags = {
            "mlflow.runName": arm.name[:LONGEST_NAME],
            "arm": arm.name,
            "cohort": arm.cohort,
            "status": status,
            "superseded": str(status == "superseded").lower(),
            "data": self.study.data.name,
            "orchestrate.figures": key_of(figures),
            **tuned,
        }
        now = _ms(time.time())
        metrics = [Metric(name, value, now, 0) for name, value in figures.items() if value is not None]
        run_status = RUN_STATUS.get(status, "FINISHED")
        self._write(f"arm {arm.id}", self.arm_run(arm), tags, metrics, arm.fixed, run_status, None)

    def _epochs_logged(self, key: str, trial: Trial) -> int:
        """A run whose curve is not the ledger's, after a damaged checkpoint, makes way for a new one."""
        if key not in self.runs:
            return 0
        count, ended = self.runs[key][1].get("orchestrate.curve", "0 0").split()
        if int(count) and [str(epoch.ended) for epoch in trial.epochs[int(count) - 1 : int(count)]] != [
            ended
        ]:
            self.client.delete_run(self.runs.pop(key)[0])
            return 0
        return int(count)

    def _run(self, key: str, tags: dict[str, Any], started: float) -> str:
        if key not in self.runs:
            first = {name: str(value) for name, value in tags.items() if not name.startswith("orchestrate.")}
            first |= {"orchestrate.study": self.study.id, "orchestrate.key": key}
            self.runs[key] = (self.client.create_run(self.experiment, _ms(started), first).info.run_id, {})
        return self.runs[key][0]

    def _write(
        self,
        key: str,
        run: str,
        tags: dict[str, Any],
        metrics: list[Metric],
        params: dict[str, Any],
        status: str,
        ended: float | None,
    ) -> None:
        """The tags go last. They say what the run holds, so a write that was cut short is made again."""
        held = self.runs[key][1]
        changed = {name: str(value) for name, value in tags.items() if held.get(name) != str(value)}
        changed |= {} if held.get("orchestrate.status") == status else {"orchestrate.status": status}
        if not changed:
            return
        if "orchestrate.status" in changed and (status != "RUNNING" or held):
            self.client.set_terminated(run, status, _ms(ended) if ended else None)
        points = iter(metrics[METRICS_PER_CALL:])
        while batch := list(islice(points, METRICS_PER_CALL)):
            self.client.log_batch(run, batch)
        # Params cannot be changed, and a path among them may have moved.
        fresh = [] if "orchestrate.status" in held else [Param(k, str(cell(v))) for k, v in params.items()]
        self.client.log_batch(
            run, metrics[:METRICS_PER_CALL], fresh, [RunTag(*tag) for tag in changed.items()]
        )
        held |= changed
        self.beat()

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
            self.beat()
            if not (token := page.token):
                return


def _ms(seconds: float) -> int:
    return int(seconds * 1000)
