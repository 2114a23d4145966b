"""The ranks of a data-parallel trial, kept warm in the trial's placement group and stepped together."""

from dataclasses import replace
from typing import Any

import ray
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from orchestrator.runtime.file_server import FileServer
from orchestrator.runtime.rank import Rank, Report
from orchestrator.runtime.resources import TrialResources
from orchestrator.training.job import Job

# A rank also fails when a peer's machine is lost. That is no failure of the trial, and Ray takes time to see it.
FAILURE_PATIENCE_SECONDS = 60


class WorkerGroup:
    """Acts as one `Rank`. A rank that dies raises here, and Tune then removes the group with all the others."""

    def __init__(self, shape: TrialResources, file_server: FileServer | None) -> None:
        self.shape, self.file_server = shape, file_server
        self.ranks: list[Any] = []

    def begin(self, job: Job | None) -> None:
        self.ranks = self.ranks or self._assembled()
        quiet = job and replace(job, send_model_above=None)
        ray.get([rank.begin.remote(quiet if number else job) for number, rank in enumerate(self.ranks)])

    def step(self) -> Report:
        steps = [rank.step.remote() for rank in self.ranks]
        pending, heard = steps, dict[Any, Report]()
        failure: Report | None = None
        while pending:
            done, pending = ray.wait(pending, timeout=FAILURE_PATIENCE_SECONDS if failure else None)
            if not done:
                break
            heard[done[0]] = report = ray.get(done[0])
            failure = failure or (report if report.failed else None)
        if failure:  # The others may be waiting for gradients that never come.
            while self.ranks:
                ray.kill(self.ranks.pop())
        return Report(
            (failure or heard[steps[0]]).update,
            [node for report in heard.values() for node in report.nodes],
            [note for report in heard.values() for note in report.notes],
        )

    def _assembled(self) -> list[Any]:
        shape, group = self.shape, ray.util.get_current_placement_group()
        cpus, gpus = shape.cpus // shape.ranks_per_worker, min(shape.gpus, 1)
        ranks = [
            ray.remote(Rank)
            .options(
                num_cpus=cpus,
                num_gpus=gpus,
                scheduling_strategy=PlacementGroupSchedulingStrategy(group, place),
            )
            .remote(max(cpus, 1), self.file_server)
            for place in range(shape.workers)
            for _ in range(shape.ranks_per_worker)
        ]
        host, port = ray.get(ranks[0].host.remote())
        ray.get([rank.join.remote(number, len(ranks), host, port) for number, rank in enumerate(ranks)])
        return ranks
