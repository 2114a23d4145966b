"""Ray Tune places the controller's jobs on workers. All arms and both stages share one run."""

import logging
import os
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from unittest import mock

from ray import exceptions, tune
from ray.air.execution._internal.actor_manager import RayActorManager
from ray.tune.progress_reporter import TrialProgressCallback
from ray.tune.schedulers import FIFOScheduler
from ray.tune.search import Searcher

from orchestrator.errors import UserError
from orchestrator.ledger.records import Trial
from orchestrator.runtime.autoscaler import Demand
from orchestrator.runtime.capacity import Capacity
from orchestrator.runtime.cluster import live_nodes
from orchestrator.runtime.file_server import start_file_server
from orchestrator.runtime.local_ray import require_alive
from orchestrator.runtime.resources import TrialResources
from orchestrator.runtime.worker import Envelope, Worker
from orchestrator.search.controller import TrialController

log = logging.getLogger(__name__)
TUNE_SWITCHES = {
    "RAY_AIR_NEW_OUTPUT": "0",
    "TUNE_DISABLE_AUTO_CALLBACK_LOGGERS": "1",
    "TUNE_DISABLE_SIGINT_HANDLER": "1",
    "TUNE_GLOBAL_CHECKPOINT_S": "1000000000",  # The ledger is what a study resumes from.
    "TUNE_MAX_PENDING_TRIALS_PG": "1000000",  # The dispatcher offers no more trials than there are slots.
}
CENSUS_SECONDS = 2
STRANDED_SECONDS = 20


class _Leave(BaseException):
    """Leaves Tune at once. It would wrap an error, and it ends a run by storing and re-reading every trial."""


@contextmanager
def _leaving_on_error() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        raise _Leave from error


def _losses_as_deaths() -> AbstractContextManager[object]:
    """Tune would end the whole run when Ray kills a worker for memory, or a result is lost with its node."""
    failed = RayActorManager._actor_task_failed

    def as_death(manager: Any, tracked_actor_task: Any, exception: Exception) -> None:
        if not isinstance(exception, exceptions.RayActorError | exceptions.RayTaskError):
            exception = exceptions.RayActorError(error_msg=str(exception))
        failed(manager, tracked_actor_task, exception)

    return mock.patch.object(RayActorManager, "_actor_task_failed", as_death)


@dataclass
class _Place:
    trial: Trial | None
    """None keeps a worker warm for repeats that must wait for a search. Tune would end it."""
    offered: float = field(default_factory=time.monotonic)
    has_worker: bool = False
    nodes: list[str] = field(default_factory=list)
    """Known from the first report on."""


class _Dispatcher(Searcher):
    def __init__(self, controller: TrialController, site: Envelope) -> None:
        super().__init__()
        self.controller, self.queue, self.site = controller, controller.queue, site
        self.places: dict[str, _Place] = {}

    @property
    def stranded(self) -> bool:
        """Whether a trial is waiting for a slot that has gone, or that another job holds."""
        overdue = time.monotonic() - STRANDED_SECONDS
        return any(p.trial and not p.has_worker and p.offered < overdue for p in self.places.values())

    @property
    def idle_workers_wanted(self) -> bool:
        return self.queue.more_to_come and not self.queue.has_work and not self.stranded

    def suggest(self, trial_id: str) -> dict[str, Any] | None:
        # With no slot at all, Tune's own request is what brings a node up.
        if len(self.places) >= max(self.queue.slots, 1):
            return None
        with _leaving_on_error():
            trial, job = self.controller.start() or (None, None)
        idle = sum(not place.trial for place in self.places.values())
        if not trial and not (self.idle_workers_wanted and idle < self.queue.repeats_to_come):
            return None
        self.places[trial_id] = _Place(trial)
        return {"job": Envelope(job), "site": self.site}

    def on_trial_complete(self, trial_id: str, result: Any = None, error: bool = False) -> None:
        self.places.pop(trial_id, None)

    def save(self, checkpoint_path: str) -> None:
        """The ledger holds all the state."""
        Path(checkpoint_path).touch()


class _Judge(FIFOScheduler):
    def __init__(self, dispatcher: _Dispatcher) -> None:
        super().__init__()
        self.dispatcher, self.controller = dispatcher, dispatcher.controller

    def on_trial_add(self, tune_controller: Any, trial: Any) -> None:
        """Tune keeps every trial that has ended, and walks through them all at each step."""
        controller = tune_controller._tune_controller
        ended = controller._stopped_trials | controller._failed_trials
        controller._trials[:] = [kept for kept in controller._trials if kept not in ended]
        for name in ("_stopped_trials", "_failed_trials", "_live_trials", "_trials_to_cache"):
            getattr(controller, name).difference_update(ended)

    def choose_trial_to_run(self, tune_controller: Any) -> Any:
        """The newest, which has no worker yet. Given a freed one, an older trial drops the one that it is starting."""
        pending = [trial for trial in tune_controller.get_trials() if trial.status == "PENDING"]
        return pending[0 if self.dispatcher.stranded else -1] if pending else None

    def on_trial_result(self, tune_controller: Any, trial: Any, result: dict[str, Any]) -> str:
        trial.config["job"].take()
        place, report = self.dispatcher.places[trial.trial_id], result["report"].take()
        if not place.trial:
            return str(self.CONTINUE if self.dispatcher.idle_workers_wanted else self.STOP)
        place.nodes = report.nodes
        for note in report.notes:
            log.info(note)
        with _leaving_on_error():
            if isinstance(report.update, UserError):
                raise report.update
            return str(self.CONTINUE if self.controller.hear(place.trial, report.update) else self.STOP)

    def on_trial_error(self, tune_controller: Any, trial: Any) -> None:
        trial.config["job"].take()
        place = self.dispatcher.places.get(trial.trial_id)
        if place and place.trial:
            with _leaving_on_error():
                self.controller.lost(place.trial, with_its_node=not set(place.nodes) <= set(live_nodes()))


class _Watch(tune.Callback):
    def __init__(self, dispatcher: _Dispatcher, tick: Callable[[], None]) -> None:
        self.places, self.queue, self.tick = dispatcher.places, dispatcher.queue, tick

    def on_trial_start(self, trial: Any, **_: Any) -> None:
        self.places[trial.trial_id].has_worker = True

    def on_step_begin(self, **_: Any) -> None:
        self.tick()
        with _leaving_on_error():
            require_alive()
        # Past the time limit, a trial that has yet to report has nothing to hand in.
        if self.queue.done or (self.queue.out_of_time and not any(p.nodes for p in self.places.values())):
            raise _Leave


class _NoProgress(TrialProgressCallback):
    """Takes the place of Tune's own, which holds on to every trial even when it prints nothing."""

    def on_trial_result(self, **_: Any) -> None:
        pass

    on_trial_error = on_trial_complete = on_trial_result


class _Census(tune.Callback):
    """Follows a cluster as it grows and shrinks, and shows its autoscaler the trials that could start."""

    def __init__(self, dispatcher: _Dispatcher, shape: TrialResources) -> None:
        self.places, self.queue = dispatcher.places, dispatcher.queue
        self.shape, self.demand, self.due = shape, Demand(shape), 0.0

    def on_step_end(self, **_: Any) -> None:
        if time.monotonic() < self.due:
            return
        self.due = time.monotonic() + CENSUS_SECONDS
        before, self.queue.slots = self.queue.slots, self.shape.slots(live_nodes().values())
        if self.queue.slots != before or self.demand.granted:
            self.demand.show(0)  # The room is for Tune to take.
        elif not self.queue.slots or all(place.has_worker for place in self.places.values()):
            self.demand.show(self.queue.startable)


def run_trials(
    controller: TrialController,
    capacity: Capacity,
    scratch: Path,
    tick: Callable[[], None],
    on_cluster: bool = False,
) -> None:
    """Returns when the queue has nothing left. Ray must be running, and is to be shut down afterwards."""
    shape = capacity.shape
    dispatcher = _Dispatcher(controller, Envelope((shape, start_file_server() if on_cluster else None)))
    callbacks = [
        _Watch(dispatcher, tick),
        _NoProgress(),
        *([_Census(dispatcher, shape)] if on_cluster else []),
    ]
    # A crew's ranks hold the resources, and the actor that steps them holds none.
    bundles = [{}, *shape.bundles] if shape.ranks > 1 else shape.bundles
    try:
        with mock.patch.dict(os.environ, TUNE_SWITCHES), _losses_as_deaths():
            tune.run(
                Worker,
                name="sweep",
                search_alg=dispatcher,
                scheduler=_Judge(dispatcher),
                callbacks=callbacks,
                resources_per_trial=tune.PlacementGroupFactory(bundles),
                num_samples=-1,
                reuse_actors=True,
                storage_path=str(scratch),
                trial_dirname_creator=lambda trial: trial.trial_id,
                verbose=0,
                progress_reporter=tune.CLIReporter(),  # The one for notebooks would wipe the cell's output.
            )
    except _Leave as leaving:
        if leaving.__cause__:
            raise leaving.__cause__ from None
