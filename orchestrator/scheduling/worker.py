"""A Ray actor that stays warm and runs one job after another."""

import gc
import time
from collections.abc import Iterator
from typing import Any

from ray import tune

from orchestrator.errors import UserError
from orchestrator.training.allocator import keep_freed_pages
from orchestrator.training.job import Job, Update

IDLE_SECONDS = 0.1


class Envelope:
    """Tune copies and keeps every config and result. An envelope is never copied, and is emptied when read."""

    def __init__(self, content: Any) -> None:
        self.content = content

    def take(self) -> Any:
        content, self.content = self.content, None
        return content

    def __deepcopy__(self, memo: object) -> "Envelope":
        return self


class Worker(tune.Trainable):
    updates: Iterator[Update] | None = None

    def setup(self, config: dict[str, Any]) -> None:
        keep_freed_pages()
        import torch

        from orchestrator.training.trial import run_trial

        torch.set_num_threads(config["cpus"])
        self.device, self.run_trial = torch.device("cuda" if config["gpus"] else "cpu"), run_trial
        # The libraries' objects live for ever; without them, collecting a finished trial takes no time.
        gc.freeze()
        self.reset_config(config)

    def reset_config(self, config: dict[str, Any]) -> bool:
        self.updates = None
        gc.collect()
        job: Job | None = config["job"].take()
        if job:
            self.updates = self.run_trial(job, self.device)
        return True

    def step(self) -> dict[str, Any]:
        if not self.updates:
            time.sleep(IDLE_SECONDS)
            return {"update": Envelope(None)}
        try:
            return {"update": Envelope(next(self.updates))}
        except (UserError, OSError) as error:
            # A full disk or a missing file would meet every trial alike, so the driver stops the sweep.
            return {"update": Envelope(UserError(f"A worker cannot go on: {error}"))}
