"""A Ray cluster that is already running: connecting to it, what its nodes offer, and asking it for more."""

import os
import socket
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any, cast

import ray

from orchestrator.errors import UserError
from orchestrator.runtime import ray_internals
from orchestrator.runtime.file_server import on_node, result_of
from orchestrator.runtime.local_ray import require_no_ray
from orchestrator.runtime.machine import GPU_REMEDY, Machine, TrialResources, gpu_problem, this_machine
from orchestrator.runtime.process_group import process_group
from orchestrator.study.schema import Resources
from orchestrator.terminal import say

CONNECT_SECONDS = 5
# The autoscaler publishes no list of its node types. It looks at the demand every five seconds.
AUTOSCALER_RESPONSE_SECONDS = 12
NO_CAPACITY_MINUTES = 30
MOST_TRIALS_DEMANDED = 128
# What a dry run plans with, since it starts no node to find out.
ASSUMED_NODE = Machine(8, 32 * 10**9, (("GPU that is not started yet", 16 * 10**9),))


@contextmanager
def connected_ray(address: str) -> Iterator[Path]:
    """Join the cluster for the length of the block, and yield a scratch folder.

    The workers run the driver's copy of this package, whichever they have installed.
    """
    require_no_ray()
    head = _reachable_head(address)
    code = {"py_modules": [str(Path(__file__).parents[1])], "excludes": ["__pycache__"]}
    try:
        try:
            ray.init(head, runtime_env=code, log_to_driver=False, configure_logging=False)
        except Exception as error:  # A wrong token, another version of Ray, and more: each has its own type.
            raise UserError(f"Cannot join the Ray cluster at {head}: {error.__cause__ or error}") from None
        with process_group() as (scratch, _):
            yield scratch
    finally:
        ray.shutdown()


def on_a_worker[T](
    cpus: int, gpus: int, function: Callable[..., T], *arguments: object, **named: object
) -> T:
    """The result of one call, made wherever the cluster has these resources."""
    task = ray.remote(num_cpus=cpus, num_gpus=gpus, max_calls=1)(lambda: function(*arguments, **named))
    return cast(T, ray.get(task.remote()))


def live_nodes() -> dict[str, tuple[int, int]]:
    """The cores and GPUs of each node, by its id."""
    return {node["NodeID"]: _size(node) for node in ray.nodes() if node["Alive"]}


def survey(address: str, asked: Resources, start_nodes: bool) -> list[Machine]:
    """The nodes that offer cores. A cluster that can scale is first made to start one that suits the study."""
    with connected_ray(address):
        for gpus in (1, 0) if asked.gpus is None else (asked.gpus,):
            resources = TrialResources(asked.cpus or 1, gpus, asked.workers)
            if _has_room(resources) or (start_nodes and scale_up(resources)):
                break
        machines = _machines(gpus_wanted=asked.gpus != 0)
    if not machines and start_nodes:
        raise UserError(
            f"No node of the cluster at {address} offers a CPU core, and none is starting. Add one."
        )
    return machines or [ASSUMED_NODE]


class Demand:
    """Tells the autoscaler how many more trials could run.

    It does so with pending placement groups, which end with the driver. `request_resources` would outlive a killed
    one, and keep paid machines up.
    """

    def __init__(self, resources: TrialResources) -> None:
        self.resources = resources
        self.groups: list[Any] = []

    def set(self, trials: int) -> None:
        while len(self.groups) > trials:
            ray.util.remove_placement_group(self.groups.pop())
        while len(self.groups) < min(trials, MOST_TRIALS_DEMANDED):
            self.groups.append(ray.util.placement_group(self.resources.bundles))

    @property
    def granted(self) -> bool:
        return any(ray.util.placement_group_table(group)["state"] == "CREATED" for group in self.groups)


class NodeWait:
    """A wait for the cluster to have room for one trial. It has an end, since the head is billed meanwhile."""

    def __init__(self) -> None:
        self.began, self.announced = time.monotonic(), False
        self.earlier_failures = ray_internals.launches().failures
        self.error = ""

    def poll(self) -> bool:
        """Show the autoscaler's news, raise when the time is up, and return whether it is trying to start a node."""
        launches = ray_internals.launches()
        errors = [failure[1] for failure in launches.failures if failure not in self.earlier_failures]
        trying = launches.pending or bool(errors or self.error)  # A cloud may have a spot machine later.
        if trying and not self.announced:
            self.announced = True
            say(
                f"Waiting up to {NO_CAPACITY_MINUTES} minutes for the cluster to start a node. "
                "`ray status` on its head shows the progress."
            )
        if errors:
            if not self.error:
                say(f"The cloud refused a node, and is asked again: {errors[-1]}", style="red")
            self.error = errors[-1]
        if time.monotonic() > self.began + 60 * NO_CAPACITY_MINUTES:
            cause = f" The cloud's last error was: {self.error.rstrip('.')}." if self.error else ""
            raise UserError(
                f"The cluster has had no node for a trial for {NO_CAPACITY_MINUTES} minutes.{cause} Check the "
                "quota, or choose another zone or kind of machine, then run the same command."
            )
        return trying


def scale_up(resources: TrialResources) -> bool:
    """Ask for room for one trial and wait for it. Returns False if the cluster does not try to make any."""
    demand, wait, last_tried = Demand(resources), NodeWait(), time.monotonic()
    demand.set(1)
    try:
        while not _has_room(resources):
            if wait.poll():
                last_tried = time.monotonic()
            elif time.monotonic() > last_tried + AUTOSCALER_RESPONSE_SECONDS:
                return False
            time.sleep(0.5)
        return True
    finally:
        demand.set(0)


def _has_room(resources: TrialResources) -> bool:
    return resources.slots(live_nodes().values()) > 0


def _reachable_head(address: str) -> str:
    """The head's HOST:PORT, checked here because Ray would keep trying a wrong one for minutes."""
    form = "Give `auto`, or the HOST:PORT that `ray start --head` printed."
    if "://" in address or address == "local":
        raise UserError(f"--address {address} does not name the head of a Ray cluster. {form}")
    try:
        head = ray_internals.head_address(address)
        host, _, port = head.rpartition(":")
        socket.create_connection((host.strip("[]"), int(port)), CONNECT_SECONDS).close()
    except OSError, ValueError, OverflowError:
        raise UserError(f"No Ray cluster answers at {address}. {form}") from None
    if not ray_internals.runs_a_node():
        raise UserError(
            f"This machine is not a node of the cluster at {head}. Run the sweep on the head, or join first with "
            f"`ray start --address={head} --num-cpus=0 --num-gpus=0`."
        )
    return head


def _size(node: dict[str, Any]) -> tuple[int, int]:
    return int(node["Resources"].get("CPU", 0)), int(node["Resources"].get("GPU", 0))


def _machines(gpus_wanted: bool) -> list[Machine]:
    nodes = [node for node in ray.nodes() if node["Alive"] and _size(node)[0]]
    pending = [_inspect.options(**on_node(node["NodeID"])).remote(node, gpus_wanted) for node in nodes]
    machines = []
    for node, machine in zip(nodes, pending, strict=True):
        try:
            machines.append(result_of(machine))
        except ImportError as error:
            raise UserError(
                f"The node {node['NodeManagerAddress']} lacks a library ({error}). Install orchestrate there."
            ) from None
        except ray.exceptions.RayError:
            if node["NodeID"] in live_nodes():
                raise
    return machines


@ray.remote(max_calls=1)
def _inspect(node: dict[str, Any], gpus_wanted: bool) -> Machine:
    """The node that this runs on, with as many cores and GPUs as it offers to Ray."""
    cpus, count = _size(node)
    if not os.environ.get("CUDA_VISIBLE_DEVICES"):  # Ray hides the GPUs from a task that holds none.
        os.environ.pop("CUDA_VISIBLE_DEVICES", None)
    found = this_machine()
    if count and gpus_wanted and not found.gpus:
        raise UserError(
            f"The GPUs of the node {node['NodeManagerAddress']} cannot be used. {gpu_problem()}\n{GPU_REMEDY}"
        )
    return replace(found, cpus=cpus, gpus=(found.gpus * count)[:count])
