"""Keeps MLflow in step with the ledger from a thread, so that a slow or dead server never holds up a trial."""

import logging
import threading
import time
from dataclasses import replace
from typing import TYPE_CHECKING

from orchestrator.ledger.records import StudyRecord, Trial
from orchestrator.ledger.store import read_study
from orchestrator.training.job import Update

if TYPE_CHECKING:
    from orchestrator.tracking.tracker import Tracker

log = logging.getLogger(__name__)
PAUSE_SECONDS = 2
RETRY_SECONDS = 10
SUMMARY_SECONDS = 60
STALL_SECONDS = 30
WARNING_SECONDS = 600


class _GivenUp(BaseException):
    """Ends a thread that nobody waits for any more, before a later sweep in this process starts another."""


class Mirror:
    """The sweep's side of the thread. Only `wait` blocks."""

    def __init__(self, study: StudyRecord) -> None:
        self.study = study
        self.error: str | None = "it did not answer in time"
        self._changed: dict[int, Trial] = {}
        self._closing, self._awaited = threading.Event(), threading.Event()
        self._attaching = self._given_up = False
        self._last_heartbeat = time.monotonic()
        self._thread = threading.Thread(target=self._work, name="mlflow", daemon=True)
        self._thread.start()

    def hear(self, trial: Trial, update: Update) -> None:
        """Queue the trial for MLflow, if it has begun, reached a checkpoint or ended."""
        if update.checkpoint or trial.status != "running" or not update.seconds:
            self._changed[trial.id] = replace(trial, epochs=list(trial.epochs))

    def finish(self) -> None:
        """Begin the last pass. Nothing more may be written to the ledger."""
        self._closing.set()

    def attach_files(self) -> None:
        """Have the last pass attach the report and the model, which are now written."""
        self._attaching = True

    def wait(self, most_seconds: float = float("inf")) -> bool:
        """Wait for as long as MLflow is making progress, and return whether it has caught up."""
        self._last_heartbeat = time.monotonic()
        self._awaited.set()
        give_up = time.monotonic() + most_seconds
        try:
            while self._thread.is_alive() and time.monotonic() < min(
                give_up, self._last_heartbeat + STALL_SECONDS
            ):
                self._thread.join(0.05)
        finally:
            self._given_up = True
        return self.error is None

    def _heartbeat(self) -> None:
        if self._given_up:
            raise _GivenUp
        self._last_heartbeat = time.monotonic()

    def _work(self) -> None:
        from orchestrator.tracking.tracker import Tracker

        warning_due = 0.0
        while True:
            last_try = self._closing.is_set()
            try:
                self._follow(Tracker(self.study, self._heartbeat))
                self.error = None
                return
            except _GivenUp:
                return
            except Exception as error:  # Whatever the cause, the ledger has everything for the next try.
                if last_try or time.monotonic() > warning_due:
                    log.warning("MLflow is behind: %s", error)
                    warning_due = time.monotonic() + WARNING_SECONDS
                self.error = type(error).__name__
                if last_try:
                    return
                self._closing.wait(RETRY_SECONDS)

    def _follow(self, tracker: Tracker) -> None:
        from orchestrator.tracking.artifacts import attach

        summary_due = 0.0
        while not self._closing.is_set():
            if time.monotonic() > summary_due:
                started = time.monotonic()
                tracker.sync_study(read_study(self.study.folder), live=True)
                summary_due = time.monotonic() + max(SUMMARY_SECONDS, 20 * (time.monotonic() - started))
            for key in list(self._changed):
                trial = self._changed.pop(key)
                if not tracker.has_ended(trial):
                    tracker.sync_trial(trial)
            self._closing.wait(PAUSE_SECONDS)
        study = read_study(self.study.folder)
        tracker.sync_study(study, live=False)
        if tracker.served:
            tracker.find_runs()
        self._awaited.wait()
        if self._attaching:
            attach(tracker, study)
