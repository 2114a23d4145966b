"""One process that trains: a whole worker, or one rank of a data-parallel trial."""

import gc
import os
import socket
from collections.abc import Iterator
from dataclasses import dataclass, field
from datetime import timedelta

import psutil
import ray

from orchestrator.cache import cached
from orchestrator.errors import UserError
from orchestrator.runtime.file_server import FileClient, FileServer, this_node
from orchestrator.training.allocator import keep_freed_pages
from orchestrator.training.job import Job, Update

# Ray notices a dead rank. A live one may spend hours on features before it meets the others.
MEETING_TIMEOUT = timedelta(days=1)


@dataclass
class Report:
    update: Update | UserError
    """An error is one that would meet every trial alike, such as a full disk, and stops the sweep."""
    nodes: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    @property
    def failed(self) -> bool:
        if isinstance(self.update, UserError):
            return True
        return self.update.outcome is not None and self.update.outcome.status == "failed"


class Rank:
    def __init__(self, threads: int, file_server: FileServer | None) -> None:
        keep_freed_pages()
        gc.disable()
        import torch

        from orchestrator.training.distributed import SINGLE_RANK
        from orchestrator.training.trial import run_trial

        torch.set_num_threads(threads)
        self.device = torch.device("cuda" if ray.get_gpu_ids() and torch.cuda.is_available() else "cpu")
        self.run_trial, self.ranks, self.free_card = run_trial, SINGLE_RANK, torch.cuda.empty_cache
        self.node, self.address = this_node(), ray.util.get_node_ip_address()
        self.notes = [f"Worker {os.getpid()} is on node {self.address} with GPUs {ray.get_gpu_ids()}"]
        self.file_client = FileClient(file_server, self.notes) if file_server else None
        self.updates: Iterator[Update] = iter(())
        # The libraries' objects live for ever. Collecting among them would slow the import and each trial's end.
        gc.freeze()
        gc.enable()

    def begin(self, job: Job | None) -> None:
        """Drops the trial before, whether or not it had ended."""
        self.updates = self._updates(job) if job else iter(())
        gc.collect()
        self.free_card()  # For the workers that share it.

    def step(self) -> Report:
        try:
            update: Update | UserError = next(self.updates)
        except (UserError, OSError) as error:
            update = UserError(f"The worker on {self.address} cannot go on: {error}")
        notes, self.notes[:] = list(self.notes), []
        return Report(update, [self.node], notes)

    def host(self) -> tuple[str, int]:
        """Where the other ranks find this one. Left to itself, torch would listen on every interface."""
        family = socket.AF_INET6 if ":" in self.address else socket.AF_INET
        self.listener = socket.create_server((self.address, 0), family=family)
        return self.address, self.listener.getsockname()[1]

    def join(self, rank: int, size: int, host: str, port: int) -> None:
        from torch import distributed

        from orchestrator.training.distributed import DistributedContext

        # By default the backends go by the host's name, which often resolves to loopback.
        for name, addresses in psutil.net_if_addrs().items():
            if any(entry.address == self.address for entry in addresses):
                os.environ.setdefault("GLOO_SOCKET_IFNAME", name)
                os.environ.setdefault("NCCL_SOCKET_IFNAME", f"={name}")
        listening = self.listener.detach() if rank == 0 else None
        store = distributed.TCPStore(host, port, size, rank == 0, MEETING_TIMEOUT, master_listen_fd=listening)
        backend = "cpu:gloo,cuda:nccl" if self.device.type == "cuda" else "gloo"
        distributed.init_process_group(
            backend, store=store, rank=rank, world_size=size, timeout=MEETING_TIMEOUT
        )
        self.ranks = DistributedContext(rank, size)

    def _updates(self, job: Job) -> Iterator[Update]:
        store = self.file_client.cached if self.file_client else cached
        yield from self.run_trial(
            self.file_client.localised(job) if self.file_client else job,
            self.device,
            ranks=self.ranks,
            store=store,
        )
