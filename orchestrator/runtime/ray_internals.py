"""All of the runtime's uses of Ray's private API. `tests/runtime/test_ray_internals.py` fails when Ray changes one."""

import json
import secrets
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import ray
from ray import exceptions
from ray._private import node, ray_constants, services, state, utils
from ray._raylet import AuthenticationTokenLoader  # type: ignore[attr-defined]
from ray.experimental.internal_kv import _internal_kv_get

from orchestrator.patching import environment_variables, replaced

# The API server probes cloud metadata addresses even with the dashboard and usage statistics off.
# The autoscaler and the log forwarder would only cost time.
UNWANTED_SERVICES = ("start_api_server", "start_monitor", "start_log_monitor")
PRESTART_OPTION = "--num_prestart_python_workers="
ENDED_TRIAL_SETS = ("_stopped_trials", "_failed_trials", "_live_trials", "_trials_to_cache")


@contextmanager
def own_token() -> Iterator[None]:
    """Authenticate with a new token. Left to itself, Ray would write one into the home folder, and say so."""
    tokens = AuthenticationTokenLoader.instance()
    try:
        with environment_variables({"RAY_AUTH_TOKEN": secrets.token_hex(32)}):
            tokens.reset_cache()
            yield
    finally:
        tokens.reset_cache()


@contextmanager
def without_unwanted_services() -> Iterator[None]:
    """Nodes that are started in this block run only the processes that trials need."""
    with ExitStack() as stack:
        for name in UNWANTED_SERVICES:
            stack.enter_context(replaced(node.Node, name, _do_nothing))
        yield


def start_on_loopback(cpus: int, gpus: int, workers: int, scratch: Path, process_group: int) -> None:
    """`ray.init`, with its files in `scratch`, its processes in the group, and `workers` workers started at once."""
    # In case Ray was imported first, and has read its switches already.
    ray_constants.ENABLE_RAY_CLUSTER = ray_constants.RAY_ENABLE_UV_RUN_RUNTIME_ENV = False
    popen = services.ConsolePopen

    def start_process(command: list[str], **options: Any) -> Any:
        command = [f"{PRESTART_OPTION}{workers}" if w.startswith(PRESTART_OPTION) else w for w in command]
        return popen(command, process_group=process_group, **options)

    with (
        without_unwanted_services(),
        replaced(services, "ConsolePopen", start_process),
        replaced(utils, "set_sigterm_handler", _do_nothing),  # SIGTERM is the caller's to handle.
    ):
        ray.init(
            address="local",
            num_cpus=cpus,
            num_gpus=gpus,
            include_dashboard=False,
            log_to_driver=False,
            configure_logging=False,
            _temp_dir=str(scratch),
        )


def dead_processes() -> list[str]:
    """The names of the processes that `ray.init` started and that have ended."""
    return [name for name, _ in ray._private.worker._global_node.dead_processes()]


def actor_is_dead(actor_id: str) -> bool:
    """The public state API would need the dashboard."""
    return bool(state.actors(actor_id)["State"] == "DEAD")


def head_address(address: str) -> str:
    """The HOST:PORT that `ray.init` would connect to."""
    return str(services.canonicalize_bootstrap_address(address))


def runs_a_node() -> bool:
    """Whether a Ray node is running on this machine."""
    return bool(services.find_node_ids())


@dataclass(frozen=True)
class Launches:
    """What the autoscaler is doing."""

    pending: bool
    failures: list[tuple[float, str]]
    """When each failed, and the cloud's error."""


def launches() -> Launches:
    """Asks both generations of autoscaler, since a cluster may run either."""
    from ray.autoscaler.v2.sdk import get_cluster_status

    new = get_cluster_status(ray.get_runtime_context().gcs_address)
    old = json.loads(_internal_kv_get(ray_constants.DEBUG_AUTOSCALING_STATUS) or "{}")
    old = old.get("autoscaler_report") or {}
    failures = [(f.failed_ts_s or 0, f"{f.ray_node_type_name}: {f.details}") for f in new.failed_launches]
    for attempt in (old.get("node_availability_summary") or {}).get("node_availabilities", {}).values():
        if why := attempt["unavailable_node_information"]:
            error = f"{attempt['node_type']}: {why['category']}: {why['description']}"
            failures.append((attempt["last_checked_timestamp"], error))
    pending = (new.pending_launches, new.pending_nodes, old.get("pending_nodes"), old.get("pending_launches"))
    return Launches(any(pending), sorted(failures))


@contextmanager
def lost_results_as_deaths() -> Iterator[None]:
    """Have Tune treat a worker that Ray killed for memory, or a result lost with its node, as a dead worker.

    It would otherwise end the whole run.
    """
    from ray.air.execution._internal.actor_manager import RayActorManager

    task_failed = RayActorManager._actor_task_failed

    def as_death(manager: Any, tracked_actor_task: Any, exception: Exception) -> None:
        if not isinstance(exception, exceptions.RayActorError | exceptions.RayTaskError):
            exception = exceptions.RayActorError(error_msg=str(exception))
        task_failed(manager, tracked_actor_task, exception)

    with replaced(RayActorManager, "_actor_task_failed", as_death):
        yield


@contextmanager
def using_prestarted_workers() -> Iterator[None]:
    """Have Tune make its actors without a runtime environment, which would rule out the workers that Ray has ready.

    That environment holds only variables for other libraries.
    """
    from ray.tune.execution.class_cache import _ActorClassCache

    actor_class = cache(ray.remote)
    with replaced(_ActorClassCache, "get", lambda _, trainable: actor_class(trainable)):
        yield


def forget_ended_trials(tune_controller: Any) -> None:
    """Drop the trials that have ended from Tune, which would keep them all and walk through them at each step."""
    controller = tune_controller._tune_controller
    ended = controller._stopped_trials | controller._failed_trials
    controller._trials[:] = [trial for trial in controller._trials if trial not in ended]
    for name in ENDED_TRIAL_SETS:
        getattr(controller, name).difference_update(ended)


def _do_nothing(*_: Any, **__: Any) -> None:
    pass
