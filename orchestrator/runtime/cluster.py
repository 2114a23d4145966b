"""A Ray cluster that is already running: connecting to it, and what its nodes offer."""

import socket
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

from orchestrator.runtime.local_ray import require_no_ray  # isort: skip

import ray

from orchestrator.errors import UserError
from orchestrator.runtime.autoscaler import summon
from orchestrator.runtime.file_server import answer, on_node
from orchestrator.runtime.machine import Machine, this_machine
from orchestrator.runtime.resources import TrialResources
from orchestrator.study.schema import Resources
from orchestrator.terminal import say

CONNECT_SECONDS = 5
# What a dry run plans with, since it starts no node to find out.
UNSEEN_NODE = Machine(8, 32 * 10**9, (("GPU that is not started yet", 16 * 10**9),))


@contextmanager
def connected_ray(address: str) -> Iterator[Path]:
    """Yields a scratch folder. The workers run the driver's copy of this package, whichever they have installed."""
    require_no_ray()
    head = _reachable(address)
    code = {"py_modules": [str(Path(__file__).parents[1])], "excludes": ["__pycache__"]}
    try:
        try:
            ray.init(head, runtime_env=code, log_to_driver=False, configure_logging=False)
        except Exception as error:  # A wrong token, another version of Ray, and more: each has its own type.
            raise UserError(f"Cannot join the Ray cluster at {head}: {error.__cause__ or error}") from None
        with tempfile.TemporaryDirectory(prefix="orchestrate") as scratch:
            yield Path(scratch)
    finally:
        ray.shutdown()


def live_nodes() -> dict[str, tuple[int, int]]:
    """The cores and cards of each node, by its id."""
    return {node["NodeID"]: _size(node) for node in ray.nodes() if node["Alive"]}


def survey(address: str, asked: Resources, start_nodes: bool) -> list[Machine]:
    """The nodes that offer cores. A cluster that can scale is first made to start one that suits the study."""
    with connected_ray(address):
        for gpus in (1, 0) if asked.gpus is None else (asked.gpus,):
            shape = TrialResources(asked.cpus or 1, gpus, asked.workers)

            def fits(shape: TrialResources = shape) -> bool:
                return shape.slots(live_nodes().values()) > 0

            if fits() or (start_nodes and summon(shape, fits)):
                break
        machines = _machines()
    if not machines and start_nodes:
        raise UserError(
            f"No node of the cluster at {address} offers a CPU core, and none is starting. Add one."
        )
    return machines or [UNSEEN_NODE]


def _reachable(address: str) -> str:
    """Ray itself would keep trying for minutes."""
    services, form = ray._private.services, "Give `auto`, or the HOST:PORT that `ray start --head` printed."
    if "://" in address or address == "local":
        raise UserError(f"--address {address} does not name the head of a Ray cluster. {form}")
    try:
        head = services.canonicalize_bootstrap_address(address)
        host, _, port = head.rpartition(":")
        socket.create_connection((host.strip("[]"), int(port)), CONNECT_SECONDS).close()
    except OSError, ValueError, OverflowError:
        raise UserError(f"No Ray cluster answers at {address}. {form}") from None
    if not services.find_node_ids():
        raise UserError(
            f"This machine is not a node of the cluster at {head}. Run the sweep on the head, or join first with "
            f"`ray start --address={head} --num-cpus=0 --num-gpus=0`."
        )
    return str(head)


def _size(node: dict[str, Any]) -> tuple[int, int]:
    return int(node["Resources"].get("CPU", 0)), int(node["Resources"].get("GPU", 0))


def _machines() -> list[Machine]:
    nodes = [node for node in ray.nodes() if node["Alive"] and _size(node)[0]]
    looks = [_look_around.options(**on_node(node["NodeID"])).remote() for node in nodes]
    machines = []
    for node, look in zip(nodes, looks, strict=True):
        try:
            machines.append(_as_offered(answer(look), node))
        except ImportError as error:
            raise UserError(
                f"The node {node['NodeManagerAddress']} lacks a library ({error}). Install orchestrate there."
            ) from None
        except ray.exceptions.RayError:
            if node["NodeID"] in live_nodes():
                raise
    return machines


def _as_offered(found: Machine, node: dict[str, Any]) -> Machine:
    cpus, count = _size(node)
    cards = found.cards[:count]
    if count and not cards:
        say(
            f"Ray lists GPUs on {node['NodeManagerAddress']}, but torch finds none. It trains on its CPU.",
            style="red",
        )
        cards = (("GPU without CUDA", found.memory // count // 2),)
    return replace(found, cpus=cpus, cards=(cards * count)[:count])


@ray.remote(max_calls=1)
def _look_around() -> Machine:
    import os

    if not os.environ.get("CUDA_VISIBLE_DEVICES"):  # Ray hides the cards from a task that holds none.
        os.environ.pop("CUDA_VISIBLE_DEVICES", None)
    return this_machine()
