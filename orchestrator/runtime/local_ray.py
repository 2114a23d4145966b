"""A private Ray instance that listens on loopback only and contacts nobody."""

# ruff: noqa: E402 - Ray reads its switches when it is imported.

import logging
import os
import secrets
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from unittest import mock

os.environ.update(
    RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0",  # Despite its name, this is the switch for loopback-only.
    RAY_USAGE_STATS_ENABLED="0",
    RAY_ENABLE_UV_RUN_RUNTIME_ENV="0",
)
# In a notebook, importing Ray would ask twice for widgets that nothing here shows.
logging.getLogger("ray.widgets.util").setLevel(logging.WARNING)
warnings.filterwarnings("ignore", "IProgress not found")

import psutil
import ray

from orchestrator.errors import UserError
from orchestrator.runtime.process_group import janitor

SWITCHES = {
    # Each log would otherwise grow to 3 GB, fed by pages of statistics every minute.
    "RAY_ROTATION_MAX_BYTES": str(2 * 2**20),
    "RAY_ROTATION_BACKUP_COUNT": "1",
    "RAY_event_stats_print_interval_ms": "86400000",  # At -1, which means never, the GCS takes a whole core.
    "RAY_process_group_cleanup_enabled": "0",  # Workers stay in the janitor's group.
}


def usable_cpus_and_memory() -> tuple[int, int]:
    """Within a container's limits and a batch system's CPU set."""
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else psutil.cpu_count() or 1
    cpus = ray._private.utils.get_num_cpus(override_docker_cpu_warning=True)
    return max(1, min(int(cpus), allowed)), ray._common.utils.get_system_memory()


def scratch_parent() -> Path:
    """Not TMPDIR: Ray's sockets live here, and a socket's path may have 107 bytes at most."""
    return Path(os.environ.get("RAY_TMPDIR", "/tmp"))


def require_no_ray() -> None:
    if ray.is_initialized():
        raise UserError("Ray is already running in this process. Call ray.shutdown() before the sweep.")


@contextmanager
def local_ray(cpus: int, gpus: int) -> Iterator[Path]:
    """Run Ray for the length of the block. Yields a scratch folder that is removed afterwards."""
    require_no_ray()
    # In case Ray was imported first, and has read the switches already.
    ray._private.ray_constants.ENABLE_RAY_CLUSTER = False
    ray._private.ray_constants.RAY_ENABLE_UV_RUN_RUNTIME_ENV = False
    with janitor(scratch_parent()) as (scratch, group), _private_settings():
        try:
            _start(cpus, gpus, scratch, group)
            yield scratch
        finally:
            ray.shutdown()


def require_alive() -> None:
    """Without one of its processes, an embedded Ray would leave every trial waiting for ever."""
    for name, _ in ray._private.worker._global_node.dead_processes():
        raise UserError(
            f"Ray's {name} has ended, perhaps for lack of memory. No finished trial is lost: run the same command."
        )


@contextmanager
def _private_settings() -> Iterator[None]:
    """With a token for this instance alone. Left to itself, Ray would write one into the home folder, and say so."""
    tokens = ray._raylet.AuthenticationTokenLoader.instance()
    try:
        with mock.patch.dict(os.environ, SWITCHES, RAY_AUTH_TOKEN=secrets.token_hex(32)):
            tokens.reset_cache()
            yield
    finally:
        tokens.reset_cache()


def _start(cpus: int, gpus: int, scratch: Path, group: int) -> None:
    services = ray._private.services
    # The API server probes cloud metadata addresses even with the dashboard and usage statistics off.
    # The autoscaler and the log forwarder would only cost time.
    unwanted = dict.fromkeys(("start_api_server", "start_monitor", "start_log_monitor"), mock.DEFAULT)
    with (
        mock.patch.multiple("ray._private.node.Node", **unwanted),
        mock.patch.object(services, "ConsolePopen", partial(services.ConsolePopen, process_group=group)),
        mock.patch("ray._private.utils.set_sigterm_handler"),  # SIGTERM is the caller's to handle.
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
