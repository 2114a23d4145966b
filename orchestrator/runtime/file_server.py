"""Files for nodes that share no disk with the driver. Each reaches a node's cache once, through Ray."""

import os
import threading
import time
from collections import deque
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from orchestrator.cache import Build, cache_dir, cached, is_cached
from orchestrator.hashing import stored_digest
from orchestrator.runtime.ray_internals import actor_is_dead
from orchestrator.training.job import Job, Weights

# Two chunks are in flight at a time, which fits the smallest object store that Ray allows.
CHUNK_BYTES, IN_FLIGHT = 16 * 2**20, 2
POLL_SECONDS = 0.5


def this_node() -> str:
    return str(ray.get_runtime_context().get_node_id())


def on_node(node: str) -> dict[str, Any]:
    """Options for light work that must run on one node, however busy it is."""
    return {"num_cpus": 0, "scheduling_strategy": NodeAffinitySchedulingStrategy(node, soft=False)}


@dataclass(frozen=True)
class RemoteFile:
    """A file on one node, and the cache entry that it becomes on the others."""

    kind: str
    name: str
    node: str
    file: Path
    size: int

    @classmethod
    def of(cls, kind: str, name: str, file: Path) -> RemoteFile:
        return cls(kind, name, this_node(), file, file.stat().st_size)

    def copy_to(self, target: Path) -> None:
        read, coming = _read_chunk.options(**on_node(self.node)), deque[Any]()
        with target.open("wb") as file:
            for start in range(0, self.size, CHUNK_BYTES):
                coming.append(read.remote(self.file, start))
                if len(coming) == IN_FLIGHT:
                    file.write(result_of(coming.popleft()))
            file.writelines(map(result_of, coming))


@ray.remote
def _read_chunk(path: Path, start: int) -> bytes:
    with path.open("rb") as file:
        file.seek(start)
        return file.read(CHUNK_BYTES)


def result_of(reference: Any) -> Any:
    """A remote call's result, or its own error in place of Ray's wrapping."""
    try:
        return ray.get(reference)
    except ray.exceptions.RayTaskError as error:
        raise error.cause from None


class _DriverCache:
    """The file server's actor, on the driver's node. It also says which worker computes what no node has yet."""

    def __init__(self, cache: Path) -> None:
        os.environ["ORCHESTRATE_CACHE"] = str(cache)
        self.claims: dict[str, str] = {}
        self.lock = threading.Lock()

    def inputs(self, pixels: Path, weights: Weights) -> list[RemoteFile]:
        files = [RemoteFile.of("pixels", pixels.name, pixels)]
        for file in weights:
            name = stored_digest(file)[:16] + Path(file).suffix
            files.append(RemoteFile.of("weights", name, Path(file)))
        return files

    def claim(self, kind: str, name: str, actor: str) -> RemoteFile | bool:
        """The finished entry, or else whether it is for this actor to compute."""
        with self.lock:
            if is_cached(kind, name):
                return RemoteFile.of(kind, name, cached(kind, name, Path.touch))
            holder = self.claims.get(name)
            if not holder or actor_is_dead(holder):
                self.claims[name] = actor
            return self.claims[name] == actor

    def store(self, remote: RemoteFile) -> None:
        cached(remote.kind, remote.name, remote.copy_to, remote.size)

    def release(self, name: str) -> None:
        with self.lock:
            self.claims.pop(name, None)


@dataclass(frozen=True)
class FileServer:
    """How workers reach the driver's cache."""

    actor: Any
    node: str
    cache: Path


def start_file_server() -> FileServer:
    """Start a file server, which lasts for as long as the driver is connected."""
    actor = ray.remote(_DriverCache).options(**on_node(this_node()), max_concurrency=16)
    return FileServer(actor.remote(cache_dir()), this_node(), cache_dir())


class FileClient:
    """A worker's end of the file server. It writes what it fetches into `notes`."""

    def __init__(self, file_server: FileServer, notes: list[str]) -> None:
        self.server, self.notes = file_server.actor, notes
        self.on_driver_node = file_server.node == this_node()
        if self.on_driver_node:
            os.environ["ORCHESTRATE_CACHE"] = str(file_server.cache)

    def localised(self, job: Job) -> Job:
        """The job with its pixels and weights in this node's cache."""
        if self.on_driver_node:
            return job
        pixels, *weights = map(self._fetched, result_of(self.server.inputs.remote(job.pixels, job.weights)))
        return replace(job, pixels=pixels, weights=tuple(map(str, weights)))

    def cached(self, kind: str, name: str, build: Build, size: int, wait: bool) -> Path | None:
        """As `cache.cached`, but built once for the whole cluster, and kept by the driver for later studies."""
        actor = ray.get_runtime_context().get_actor_id()
        while not is_cached(kind, name):
            claim = result_of(self.server.claim.remote(kind, name, actor))
            if isinstance(claim, RemoteFile):
                return self._fetched(claim)
            if claim:
                return self._built(kind, name, build, size)
            if not wait:
                return None
            time.sleep(POLL_SECONDS)
        return cached(kind, name, build, size)

    def _built(self, kind: str, name: str, build: Build, size: int) -> Path:
        try:
            file = cached(kind, name, build, size)
            result_of(self.server.store.remote(RemoteFile.of(kind, name, file)))
            self._note("computed", kind, name, file)
            return file
        finally:
            self.server.release.remote(name)

    def _fetched(self, remote: RemoteFile) -> Path:
        return cached(remote.kind, remote.name, partial(self._receive, remote), remote.size)

    def _receive(self, remote: RemoteFile, target: Path) -> None:
        remote.copy_to(target)
        self._note("received", remote.kind, remote.name, target)

    def _note(self, action: str, kind: str, name: str, file: Path) -> None:
        address = ray.util.get_node_ip_address()
        self.notes.append(f"Node {address} {action} {kind}/{name} ({file.stat().st_size} bytes)")
