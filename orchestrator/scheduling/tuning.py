"""Ray Tune places the referee's jobs on workers. All arms and both stages share one run."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from unittest import mock

from ray import tune
from ray.tune.schedulers import FIFOScheduler
from ray.tune.search import Searcher

from orchestrator.errors import UserError
from orchestrator.ledger.records import Trial
from orchestrator.scheduling.capacity import Capacity
from orchestrator.scheduling.referee import Referee
from orchestrator.scheduling.worker import Envelope, Worker

TUNE_SWITCHES = {
    "RAY_AIR_NEW_OUTPUT": "0",
    "TUNE_DISABLE_AUTO_CALLBACK_LOGGERS": "1",
    "TUNE_DISABLE_SIGINT_HANDLER": "1",
    "TUNE_GLOBAL_CHECKPOINT_S": "1000000000",  # The ledger is what a study resumes from.
}


class _Leave(BaseException):
    """Leaves Tune at once. It would wrap an error, and it ends a run by storing and re-reading every trial."""


@contextmanager
def _leaving_on_error() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        raise _Leave from error


class _Dispatcher(Searcher):
    def __init__(self, referee: Referee, capacity: Capacity) -> None:
        super().__init__()
        self.referee, self.capacity = referee, capacity
        self.placed: dict[str, Trial | None] = {}

    def suggest(self, trial_id: str) -> dict[str, Any] | None:
        if len(self.placed) >= self.capacity.slots:
            return None
        trial, job = self.referee.start() or (None, None)
        # Tune would end a worker that has nothing to do. One that will be needed for repeats idles instead.
        if not trial and not self.referee.planner.more_to_come:
            return None
        self.placed[trial_id] = trial
        return {"job": Envelope(job), "cpus": self.capacity.cpus, "gpus": self.capacity.gpus}

    def on_trial_complete(self, trial_id: str, result: Any = None, error: bool = False) -> None:
        self.placed.pop(trial_id, None)

    def save(self, checkpoint_path: str) -> None:
        """The ledger holds all the state."""
        Path(checkpoint_path).touch()


class _Judge(FIFOScheduler):
    def __init__(self, dispatcher: _Dispatcher) -> None:
        super().__init__()
        self.placed, self.referee = dispatcher.placed, dispatcher.referee

    def on_trial_result(self, tune_controller: Any, trial: Any, result: dict[str, Any]) -> str:
        trial.config["job"].take()
        ours, update, planner = self.placed[trial.trial_id], result["update"].take(), self.referee.planner
        with _leaving_on_error():
            if isinstance(update, UserError):
                raise update
            go_on = self.referee.hear(ours, update) if ours else planner.more_to_come and not planner.has_work
        return str(self.CONTINUE if go_on else self.STOP)

    def on_trial_error(self, tune_controller: Any, trial: Any) -> None:
        trial.config["job"].take()
        if ours := self.placed.get(trial.trial_id):
            with _leaving_on_error():
                self.referee.lost(ours)


class _Watch(tune.Callback):
    def __init__(self, referee: Referee, tick: Callable[[], None]) -> None:
        self.referee, self.tick = referee, tick

    def on_step_begin(self, **_: Any) -> None:
        self.tick()
        if self.referee.planner.done:
            raise _Leave


def run_trials(referee: Referee, capacity: Capacity, scratch: Path, tick: Callable[[], None]) -> None:
    """Returns when the planner has nothing left. Ray must be running, and is to be shut down afterwards."""
    dispatcher = _Dispatcher(referee, capacity)
    try:
        with mock.patch.dict(os.environ, TUNE_SWITCHES | {"TUNE_MAX_PENDING_TRIALS_PG": str(capacity.slots)}):
            tune.run(
                Worker,
                name="sweep",
                search_alg=dispatcher,
                scheduler=_Judge(dispatcher),
                callbacks=[_Watch(referee, tick)],
                resources_per_trial={"cpu": capacity.cpus, "gpu": capacity.gpus},
                num_samples=-1,
                reuse_actors=True,
                storage_path=str(scratch),
                trial_dirname_creator=lambda trial: trial.trial_id,
                verbose=0,
            )
    except _Leave as leaving:
        if leaving.__cause__:
            raise leaving.__cause__ from None
