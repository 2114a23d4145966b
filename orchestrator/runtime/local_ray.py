"""A private Ray instance that listens on loopback only and contacts nobody."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import ray

from orchestrator.errors import UserError
from orchestrator.patching import environment_variables
from orchestrator.runtime import ray_internals
from orchestrator.runtime.process_group import process_group

PRELOAD = "RAY_preload_python_modules"
SWITCHES = {
    # Each log would otherwise grow to 3 GB, fed by pages of statistics every minute.
    "RAY_ROTATION_MAX_BYTES": str(2 * 2**20),
    "RAY_ROTATION_BACKUP_COUNT": "1",
    "RAY_event_stats_print_interval_ms": "86400000",  # At -1, which means never, the GCS takes a whole core.
    "RAY_process_group_cleanup_enabled": "0",  # Workers stay in our process group.
}


@contextmanager
def local_ray(cpus: int, gpus: int, workers: int = 0) -> Iterator[Path]:
    """Run Ray for the length of the block. Yields a scratch folder that is removed afterwards.

    `workers` processes start importing torch at once, while the caller prepares their trials.
    """
    require_no_ray()
    modules = filter(None, ["orchestrator.runtime.preload", os.environ.get(PRELOAD)])
    # Ray keeps only as many idle workers as it has free cores, and Tune reserves the cores before it asks for them.
    preload = {PRELOAD: ",".join(modules), "RAY_num_workers_soft_limit": str(workers)} if workers else {}
    with (
        process_group() as (scratch, group),
        environment_variables(SWITCHES | preload),
        ray_internals.own_token(),
    ):
        try:
            ray_internals.start_on_loopback(cpus, gpus, workers or cpus, scratch, group)
            yield scratch
        finally:
            ray.shutdown()


def require_no_ray() -> None:
    if ray.is_initialized():
        raise UserError("Ray is already running in this process. Call ray.shutdown() before the sweep.")


def require_alive() -> None:
    """Raise if one of a local Ray's processes has ended, since every trial would then wait for ever."""
    for name in ray_internals.dead_processes():
        raise UserError(
            f"Ray's {name} has ended, perhaps for lack of memory. No finished trial is lost: run the same command."
        )
