"""The actor that Tune places. It stays warm and runs one job after another."""

import time
from typing import Any

from ray import tune

from orchestrator.runtime.rank import Rank
from orchestrator.runtime.worker_group import WorkerGroup

IDLE_SECONDS = 0.1


class Envelope:
    """Tune copies and keeps every config and result. An envelope is never copied, and is emptied when read."""

    def __init__(self, content: Any) -> None:
        self.content = content

    def take(self) -> Any:
        content, self.content = self.content, None
        return content

    def __deepcopy__(self, memo: object) -> Envelope:
        return self


class Worker(tune.Trainable):
    def setup(self, config: dict[str, Any]) -> None:
        shape, file_server = config["site"].content
        self.trainer = WorkerGroup(shape, file_server) if shape.ranks > 1 else Rank(shape.cpus, file_server)
        self.reset_config(config)

    def reset_config(self, config: dict[str, Any]) -> bool:
        job = config["job"].take()
        self.idle = job is None
        self.trainer.begin(job)
        return True

    def step(self) -> dict[str, Any]:
        if self.idle:
            time.sleep(IDLE_SECONDS)
        return {"report": Envelope(None if self.idle else self.trainer.step())}
