"""Images per second, and the time left."""

import time
from collections import Counter, deque
from collections.abc import Iterator
from statistics import fmean

from orchestrator.ledger.records import Trial
from orchestrator.search.jobs import RegisteredArm
from orchestrator.search.queue import TrialQueue
from orchestrator.training.job import Update

RATE_WINDOW_SECONDS = 20
# Of a search trial's epochs, until the study has shown its own share.
USUAL_SHARE_RUN = 0.65


class Forecast:
    def __init__(self, queue: TrialQueue) -> None:
        self.queue = queue
        self.images: Counter[str] = Counter()
        self.seconds: dict[str, float] = dict.fromkeys(queue.arms, 0.0)
        self.into_epoch: Counter[int] = Counter()
        self.recent: deque[tuple[float, Update]] = deque()

    def hear(self, trial: Trial, update: Update) -> None:
        self.images[trial.arm] += update.images
        self.seconds[trial.arm] += update.seconds if update.images else 0
        self.into_epoch[trial.id] = 0 if update.epochs else self.into_epoch[trial.id] + update.images
        if trial.status != "running":
            del self.into_epoch[trial.id]
        if update.images:
            self.recent.append((time.time(), Update(images=update.images, seconds=update.seconds)))
            while self.recent[0][0] < time.time() - RATE_WINDOW_SECONDS:
                self.recent.popleft()

    def epochs_done(self, trial: Trial) -> float:
        size = self.queue.arms[trial.arm].training_images
        return len(trial.epochs) + min(self.into_epoch[trial.id] / size, 0.99)

    def images_per_second(self) -> float | None:
        if not self.recent:
            return None
        span = self.recent[-1][0] - min(heard - update.seconds for heard, update in self.recent)
        return sum(update.images for _, update in self.recent) / max(span, 1e-3)

    def seconds_left(self) -> float | None:
        """None before the first steps, and while probes run: their time goes on features, which steps do not show."""
        if not any(self.images.values()) or any(trial.stage.probes for trial in self.queue.running.values()):
            return None
        left = sum(self.work().values()) / max(self.queue.slots, 1)
        return min(left, max(0, self.queue.deadline - time.time())) if self.queue.deadline else left

    def work(self) -> dict[str, float]:
        """Each arm's seconds left on one worker. One that has not run yet costs in proportion to its activations."""
        arms = self.queue.arms
        paces = {arm: self.seconds[arm] / count for arm, count in self.images.items() if count}
        per_byte = fmean(pace / _weight(arms[arm]) for arm, pace in paces.items())
        work = dict.fromkeys(arms, 0.0)
        for arm, epochs in self._epochs_left():
            work[arm] += epochs * arms[arm].training_images * paces.get(arm, per_byte * _weight(arms[arm]))
        return work

    def _epochs_left(self) -> Iterator[tuple[str, float]]:
        """An arm's id and a number of epochs, for each trial that has begun and each stage's trials to come."""
        for trial in (*self.queue.running.values(), *self.queue.waiting):
            yield trial.arm, trial.recipe.epochs - self.epochs_done(trial)
        standings = {arm.arm.id: arm for arm in self.queue.standings}
        usual = 1 if self.queue.study.pruner == "none" else USUAL_SHARE_RUN
        for (arm, stage), count in self.queue.unstarted().items():
            shares = [
                len(t.epochs) / t.recipe.epochs for t in standings[arm].stages[stage] if t.status != "running"
            ]
            share = fmean([usual if stage.pruned else 1] * 3 + shares)
            yield arm, count * share * fmean(self.queue.arms[arm].arm.extremes("epochs"))


def _weight(arm: RegisteredArm) -> float:
    return fmean(net.info.activation_bytes for net in arm.specs)
