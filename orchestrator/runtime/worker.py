"""The processes that train: Tune's actor, and the one rank or the group of ranks that it steps."""

import errno
import gc
import os
import socket
import time
import traceback
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from datetime import timedelta
from typing import TYPE_CHECKING, Any

import psutil
import ray
from ray import tune
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from orchestrator.cache import cached
from orchestrator.errors import UserError
from orchestrator.runtime.file_server import FileClient, FileServer, result_of, this_node
from orchestrator.runtime.machine import GPU_REMEDY, TrialResources, gpu_problem
from orchestrator.training.allocator import keep_freed_pages
from orchestrator.training.job import Job, Update

if TYPE_CHECKING:
    import torch

IDLE_SECONDS = 0.1
CUDA_CONTEXT_BYTES = 0.6e9
"""What a process holds on a GPU outside torch's allocator."""
COLLECTIVE_TIMEOUT = timedelta(minutes=10)
# A live rank may spend hours on its files and features before it meets the others. Ray notices a dead one.
PREPARATION_TIMEOUT = timedelta(days=7)
# A rank also fails when a peer's machine is lost. That is no failure of the trial, and Ray takes time to see it.
FAILURE_PATIENCE_SECONDS = 60


class WorkerFault(Exception):
    """The machine failed, not the recipe. Tune ends the worker, and the trial goes on with a fresh one."""


@dataclass
class Report:
    """The result of one step of a worker."""

    update: Update | UserError
    """An error is one that would meet every trial alike, such as a full disk, and stops the sweep."""
    nodes: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    """Lines for the driver's log."""

    @property
    def failed(self) -> bool:
        if isinstance(self.update, UserError):
            return True
        return self.update.outcome is not None and self.update.outcome.status == "failed"


class Payload:
    """A value that Tune cannot copy or hold on to, as it does with every config and result. `take` empties it."""

    def __init__(self, content: Any) -> None:
        self.content = content

    def take(self) -> Any:
        content, self.content = self.content, None
        return content

    def __deepcopy__(self, memo: object) -> Payload:
        return self


class Worker(tune.Trainable):
    """The actor that Tune places. It stays warm and runs one job after another."""

    def setup(self, config: dict[str, Any]) -> None:
        resources, files = config["setup"].content
        self.trainer: Rank | RankGroup
        if resources.ranks > 1:
            self.trainer = RankGroup(resources, files)
        else:
            self.trainer = Rank(resources.cpus, resources.gpus, files)
        self.reset_config(config)

    def reset_config(self, config: dict[str, Any]) -> bool:
        job = config["job"].take()
        self.idle, self.error = job is None, None
        try:
            self.trainer.begin(job)
        except UserError as error:  # Raised from here, it would count as a death and be tried again.
            self.error = Report(error)
        return True

    def step(self) -> dict[str, Any]:
        if self.idle:
            time.sleep(IDLE_SECONDS)
        return {"report": Payload(None if self.idle else self.error or self.trainer.step())}


def load_training() -> None:
    """Import torch, timm and the training loop, in a process that is ours alone."""
    keep_freed_pages()
    # The libraries' objects live for ever. Collecting among them would slow the import and each trial's end.
    gc.disable()
    import orchestrator.training.trial  # noqa: F401

    gc.freeze()
    gc.enable()


def open_gpu(index: int, share: float) -> torch.device:
    """Make a GPU this process's own, and cap its memory if it has only a share of it."""
    import torch

    device = torch.device("cuda", index)
    if not (problem := gpu_problem()):
        try:
            torch.cuda.set_device(device)
            torch.ones(1, device=device).sum().item()  # A build may know a GPU and have no code for it.
        except RuntimeError as error:
            problem = f"torch {torch.__version__} says: {str(error).strip().splitlines()[0]}"
    if problem:
        address = ray.util.get_node_ip_address()
        raise UserError(f"The worker on {address} cannot use its GPU. {problem}\n{GPU_REMEDY}")
    if share < 1:  # Or one trial's cache of freed memory would starve its neighbours.
        context = CUDA_CONTEXT_BYTES / torch.cuda.get_device_properties(device).total_memory
        torch.cuda.set_per_process_memory_fraction(max(share - context, share / 2), device)
    return device


class Rank:
    """One process that trains: a whole worker, or one rank of a data-parallel trial."""

    def __init__(self, threads: int, gpu_share: float, file_server: FileServer | None) -> None:
        load_training()
        import torch

        from orchestrator.training.distributed import SINGLE_RANK

        self.threads = threads
        self.gpu_share, self.gpus = gpu_share, list(map(str, ray.get_gpu_ids()))
        self.device = None if gpu_share else torch.device("cpu")
        self.ranks, self.wait_for_peers = SINGLE_RANK, lambda: None
        self.node, self.address = this_node(), ray.util.get_node_ip_address()
        self.notes = [f"Worker {os.getpid()} is on node {self.address} with GPUs [{', '.join(self.gpus)}]"]
        self.file_client = FileClient(file_server, self.notes) if file_server else None
        self.updates: Iterator[Update] = iter(())

    def begin(self, job: Job | None) -> None:
        """Take a new job, and drop the one before whether or not it had ended."""
        import torch

        torch.set_num_threads((job and job.threads) or self.threads)
        self.device = self.device or open_gpu(0, self.gpu_share)
        self.updates = self._updates(job) if job else iter(())
        gc.collect()
        torch.cuda.empty_cache()  # For the workers that share the GPU.

    def step(self) -> Report:
        """Train until the next update."""
        try:
            update: Update | UserError = next(self.updates)
        except Exception as error:
            if not isinstance(error, UserError | OSError) or getattr(error, "errno", 0) == errno.ENOMEM:
                # As text, since the driver would have to import torch to unpickle one of its errors.
                raise WorkerFault(traceback.format_exc()) from None
            update = UserError(f"The worker on {self.address} cannot go on: {error}")
        notes, self.notes[:] = list(self.notes), []
        return Report(update, [self.node], notes)

    def placement(self) -> tuple[str, list[str]]:
        return self.node, self.gpus

    def see_gpus(self, gpus: list[str]) -> None:
        """See all of the trial's GPUs on this node, so that NCCL can link them, and train on this rank's own."""
        os.environ["CUDA_VISIBLE_DEVICES"] = ",".join(gpus)  # CUDA reads it once, when it starts.
        self.device = open_gpu(gpus.index(self.gpus[0]), self.gpu_share)
        self.notes.append(f"Worker {os.getpid()} sees GPUs {','.join(gpus)} and trains on {self.device}")

    def listen(self) -> tuple[str, int]:
        """Open the port where the other ranks find this one. Left to itself, torch would listen on every interface."""
        family = socket.AF_INET6 if ":" in self.address else socket.AF_INET
        self.listener = socket.create_server((self.address, 0), family=family)
        return self.address, self.listener.getsockname()[1]

    def join(self, rank: int, size: int, host: str, port: int) -> None:
        """Form torch's process group with the other ranks."""
        from torch import distributed, nn

        from orchestrator.training.distributed import DistributedContext

        # By default the backends go by the host's name, which often resolves to loopback.
        for name, addresses in psutil.net_if_addrs().items():
            if any(entry.address == self.address for entry in addresses):
                os.environ.setdefault("GLOO_SOCKET_IFNAME", name)
                os.environ.setdefault("NCCL_SOCKET_IFNAME", f"={name}")
        listening = self.listener.detach() if rank == 0 else None
        store = distributed.TCPStore(
            host, port, size, rank == 0, COLLECTIVE_TIMEOUT, master_listen_fd=listening
        )
        backend = "cpu:gloo,cuda:nccl" if self.device and self.device.type == "cuda" else "gloo"
        distributed.init_process_group(
            backend, store=store, rank=rank, world_size=size, timeout=COLLECTIVE_TIMEOUT
        )
        patient = distributed.new_group(backend="gloo", timeout=PREPARATION_TIMEOUT)
        self.wait_for_peers = wait_for_peers = lambda: distributed.barrier(patient)  # type: ignore[assignment,arg-type]

        class PatientContext(DistributedContext):
            def parallel(self, network: nn.Module) -> nn.Module:
                wait_for_peers()  # This is where the ranks first meet after computing features.
                return super().parallel(network)

        self.ranks = PatientContext(rank, size)

    def _updates(self, job: Job) -> Iterator[Update]:
        from orchestrator.training.trial import run_trial

        job = self.file_client.localised(job) if self.file_client else job
        self.wait_for_peers()
        store = self.file_client.cached if self.file_client else cached
        assert self.device
        yield from run_trial(job, self.device, ranks=self.ranks, store=store)


class RankGroup:
    """The ranks of a data-parallel trial, kept warm in its placement group and stepped together as one `Rank`.

    A rank that dies or raises makes `step` raise, and Tune then removes the placement group with all the others.
    """

    def __init__(self, resources: TrialResources, file_server: FileServer | None) -> None:
        self.resources, self.file_server = resources, file_server
        self.ranks: list[Any] = []

    def begin(self, job: Job | None) -> None:
        self.ranks = self.ranks or self._start_ranks()
        quiet = job and replace(job, send_model_above=None)
        ray.get([rank.begin.remote(quiet if number else job) for number, rank in enumerate(self.ranks)])

    def step(self) -> Report:
        steps = [rank.step.remote() for rank in self.ranks]
        pending, reports = steps, dict[Any, Report]()
        failure: Report | None = None
        while pending:
            done, pending = ray.wait(pending, timeout=FAILURE_PATIENCE_SECONDS if failure else None)
            if not done:
                break
            reports[done[0]] = report = ray.get(done[0])
            failure = failure or (report if report.failed else None)
        if failure:  # The others may be waiting for gradients that never come.
            while self.ranks:
                ray.kill(self.ranks.pop())
        return Report(
            (failure or reports[steps[0]]).update,
            [node for report in reports.values() for node in report.nodes],
            [note for report in reports.values() for note in report.notes],
        )

    def _start_ranks(self) -> list[Any]:
        resources, group = self.resources, ray.util.get_current_placement_group()
        cpus, gpus = resources.cpus // resources.ranks_per_worker, min(resources.gpus, 1)
        ranks = [
            ray.remote(Rank)
            .options(
                num_cpus=cpus,
                num_gpus=gpus,
                scheduling_strategy=PlacementGroupSchedulingStrategy(group, bundle),
            )
            .remote(max(cpus, 1), gpus, self.file_server)
            for bundle in range(resources.workers)
            for _ in range(resources.ranks_per_worker)
        ]
        # This also waits for every rank's imports, which the timeout of joining is not meant to cover.
        placements = ray.get([rank.placement.remote() for rank in ranks])
        if gpus:
            shared = [[gpu for at, own in placements if at == node for gpu in own] for node, _ in placements]
            result_of([rank.see_gpus.remote(sorted(ids)) for rank, ids in zip(ranks, shared, strict=True)])
        host, port = ray.get(ranks[0].listen.remote())
        ray.get([rank.join.remote(number, len(ranks), host, port) for number, rank in enumerate(ranks)])
        return ranks
