"""Ray Tune places the controller's jobs on workers. All arms and both stages share one run."""

import logging
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Protocol

from ray import tune
from ray.tune.progress_reporter import TrialProgressCallback
from ray.tune.schedulers import FIFOScheduler
from ray.tune.search import Searcher

from orchestrator.errors import UserError
from orchestrator.patching import environment_variables
from orchestrator.runtime.capacity import Capacity
from orchestrator.runtime.cluster import Demand, NodeWait, live_nodes
from orchestrator.runtime.file_server import start_file_server
from orchestrator.runtime.local_ray import require_alive
from orchestrator.runtime.machine import TrialResources
from orchestrator.runtime.ray_internals import (
    forget_ended_trials,
    lost_results_as_deaths,
    using_prestarted_workers,
)
from orchestrator.runtime.worker import Payload, Worker
from orchestrator.training.job import Job, Update

log = logging.getLogger(__name__)
TUNE_SWITCHES = {
    "RAY_AIR_NEW_OUTPUT": "0",
    "TUNE_DISABLE_AUTO_CALLBACK_LOGGERS": "1",
    "TUNE_DISABLE_SIGINT_HANDLER": "1",
    "TUNE_GLOBAL_CHECKPOINT_S": "1000000000",  # The ledger is what a study resumes from.
    "TUNE_MAX_PENDING_TRIALS_PG": "1000000",  # The searcher offers no more trials than there are slots.
}
NODE_CHECK_SECONDS = 2
STRANDED_SECONDS = 20


class Queue(Protocol):
    """What the runtime needs to know of the trials that are still to run."""

    slots: int
    """How many can run at once. The runtime sets it as a cluster grows and shrinks."""

    @property
    def done(self) -> bool: ...
    @property
    def has_work(self) -> bool: ...
    @property
    def out_of_time(self) -> bool: ...
    @property
    def blocked(self) -> int: ...
    @property
    def startable(self) -> int: ...


class Controller[Trial](Protocol):
    """Hands out jobs and decides what becomes of them. The runtime only passes its trials back to it."""

    @property
    def queue(self) -> Queue: ...
    def start(self) -> tuple[Trial, Job] | None: ...
    def hear(self, trial: Trial, update: Update) -> bool: ...
    def lost(self, trial: Trial, with_its_node: bool) -> None: ...


class _Leave(BaseException):
    """Leaves Tune at once. It would wrap an error, and it ends a run by storing and re-reading every trial."""


@contextmanager
def _leaving_on_error() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        raise _Leave from error


@dataclass
class _Slot:
    """One of Tune's trials, from when it is suggested until it ends."""

    trial: object | None
    """None keeps a worker warm for repeats that must wait for a search. Tune would end it."""
    offered: float = field(default_factory=time.monotonic)
    has_worker: bool = False
    nodes: list[str] = field(default_factory=list)
    """Known from the first report on."""


class _QueueSearcher(Searcher):
    """Suggests the controller's next job whenever a slot is free."""

    def __init__(self, controller: Controller[Any], setup: Payload) -> None:
        super().__init__()
        self.controller, self.queue, self.setup = controller, controller.queue, setup
        self.taken: dict[str, _Slot] = {}

    @property
    def stranded(self) -> bool:
        """Whether a trial is waiting for a slot that has gone, or that another job holds."""
        overdue = time.monotonic() - STRANDED_SECONDS
        return any(s.trial and not s.has_worker and s.offered < overdue for s in self.taken.values())

    @property
    def idle_workers_wanted(self) -> bool:
        return self.queue.blocked > 0 and not self.queue.has_work and not self.stranded

    def suggest(self, trial_id: str) -> dict[str, Any] | None:
        # With no slot at all, Tune's own request is what brings a node up.
        if len(self.taken) >= max(self.queue.slots, 1):
            return None
        with _leaving_on_error():
            trial, job = self.controller.start() or (None, None)
        idle = sum(not slot.trial for slot in self.taken.values())
        if not trial and not (self.idle_workers_wanted and idle < self.queue.blocked):
            return None
        self.taken[trial_id] = _Slot(trial)
        return {"job": Payload(job), "setup": self.setup}

    def on_trial_complete(self, trial_id: str, result: Any = None, error: bool = False) -> None:
        self.taken.pop(trial_id, None)

    def save(self, checkpoint_path: str) -> None:
        """The ledger holds all the state."""
        Path(checkpoint_path).touch()


class _ControllerScheduler(FIFOScheduler):
    """Passes each report to the controller, and stops the trial if that says so."""

    def __init__(self, searcher: _QueueSearcher) -> None:
        super().__init__()
        self.searcher, self.controller = searcher, searcher.controller

    def on_trial_add(self, tune_controller: Any, trial: Any) -> None:
        forget_ended_trials(tune_controller)

    def choose_trial_to_run(self, tune_controller: Any) -> Any:
        """The newest, which has no worker yet. Given a freed one, an older trial drops the one that it is starting."""
        pending = [trial for trial in tune_controller.get_trials() if trial.status == "PENDING"]
        return pending[0 if self.searcher.stranded else -1] if pending else None

    def on_trial_result(self, tune_controller: Any, trial: Any, result: dict[str, Any]) -> str:
        trial.config["job"].take()
        slot, report = self.searcher.taken[trial.trial_id], result["report"].take()
        if not slot.trial:
            return str(self.CONTINUE if self.searcher.idle_workers_wanted else self.STOP)
        slot.nodes = report.nodes
        for note in report.notes:
            log.info(note)
        with _leaving_on_error():
            if isinstance(report.update, UserError):
                raise report.update
            return str(self.CONTINUE if self.controller.hear(slot.trial, report.update) else self.STOP)

    def on_trial_error(self, tune_controller: Any, trial: Any) -> None:
        trial.config["job"].take()
        slot = self.searcher.taken.get(trial.trial_id)
        if slot and slot.trial:
            with _leaving_on_error():
                self.controller.lost(slot.trial, with_its_node=not set(slot.nodes) <= set(live_nodes()))


class _RunMonitor(tune.Callback):
    """Calls `tick` at each of Tune's steps, and ends the run when the queue is done or Ray has died."""

    def __init__(self, searcher: _QueueSearcher, tick: Callable[[], None]) -> None:
        self.taken, self.queue, self.tick = searcher.taken, searcher.queue, tick

    def on_trial_start(self, trial: Any, **_: Any) -> None:
        self.taken[trial.trial_id].has_worker = True

    def on_step_begin(self, **_: Any) -> None:
        self.tick()
        with _leaving_on_error():
            require_alive()
        # Past the time limit, a trial that has yet to report has nothing to hand in.
        if self.queue.done or (self.queue.out_of_time and not any(s.nodes for s in self.taken.values())):
            raise _Leave


class _NoProgress(TrialProgressCallback):
    """Replaces Tune's own, which holds on to every trial even when it prints nothing."""

    def on_trial_result(self, **_: Any) -> None:
        pass

    on_trial_error = on_trial_complete = on_trial_result


class _ClusterMonitor(tune.Callback):
    """Follows a cluster as it grows and shrinks, and shows its autoscaler the trials that could start."""

    def __init__(self, searcher: _QueueSearcher, resources: TrialResources) -> None:
        self.taken, self.queue = searcher.taken, searcher.queue
        self.resources, self.demand, self.due = resources, Demand(resources), 0.0
        self.wait: NodeWait | None = None

    def on_step_end(self, **_: Any) -> None:
        if time.monotonic() < self.due:
            return
        self.due = time.monotonic() + NODE_CHECK_SECONDS
        before, self.queue.slots = self.queue.slots, self.resources.slots(live_nodes().values())
        if self.queue.slots != before or self.demand.granted:
            self.demand.set(0)  # The room is for Tune to take.
        elif not self.queue.slots or all(slot.has_worker for slot in self.taken.values()):
            self.demand.set(self.queue.startable)
        self.wait = None if self.queue.slots else self.wait or NodeWait()
        if self.wait:
            with _leaving_on_error():
                self.wait.poll()


def run_trials(
    controller: Controller[Any],
    capacity: Capacity,
    scratch: Path,
    tick: Callable[[], None],
    on_cluster: bool = False,
) -> None:
    """Run trials until the queue has none left. Ray must be running, and is to be shut down afterwards."""
    resources = capacity.resources
    searcher = _QueueSearcher(controller, Payload((resources, start_file_server() if on_cluster else None)))
    callbacks = [
        _RunMonitor(searcher, tick),
        _NoProgress(),
        *([_ClusterMonitor(searcher, resources)] if on_cluster else []),
    ]
    # A group's ranks hold the resources, and the actor that steps them holds none.
    bundles = [{}, *resources.bundles] if resources.ranks > 1 else resources.bundles
    try:
        with environment_variables(TUNE_SWITCHES), lost_results_as_deaths(), using_prestarted_workers():
            tune.run(
                Worker,
                name="sweep",
                search_alg=searcher,
                scheduler=_ControllerScheduler(searcher),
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
