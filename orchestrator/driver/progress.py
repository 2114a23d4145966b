"""The view of a running sweep: a live table in a terminal, plain lines anywhere else."""

import time
from collections.abc import Iterator
from contextlib import contextmanager

from rich.console import Group
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Table

from orchestrator.driver.estimate import LONG_SECONDS, ways_to_shorten
from orchestrator.driver.plan import Plan
from orchestrator.ledger.records import Trial
from orchestrator.ledger.standings import rank, winner
from orchestrator.metrics import METRICS, score_text
from orchestrator.search.forecast import Forecast
from orchestrator.search.queue import TrialQueue
from orchestrator.terminal import console, counted, duration, printable, say
from orchestrator.training.job import Update

REDRAW_SECONDS = 0.5
FIRST_LINE_SECONDS, LINE_SECONDS = 20, 60
MOST_ROWS = 16


class View:
    def __init__(self, plan: Plan, queue: TrialQueue) -> None:
        self.plan = plan
        self.queue, self.metric, self.forecast = queue, queue.study.metric, Forecast(queue)
        self.live: Live | None = None
        self.began = time.monotonic()
        self.due = self.began + FIRST_LINE_SECONDS
        self.advised = False

    @contextmanager
    def shown(self) -> Iterator[None]:
        if not console.is_terminal or console.is_dumb_terminal:
            say("Starting the workers ...")
            yield
            return
        options = {
            "auto_refresh": False,
            "transient": True,
            "redirect_stdout": False,
            "redirect_stderr": False,
        }
        with Live("Starting the workers ...", console=console, **options) as self.live:  # type: ignore[arg-type]
            self.live.refresh()
            self.due = 0
            yield

    def hear(self, trial: Trial, update: Update) -> None:
        self.forecast.hear(trial, update)
        if trial.status != "running":
            say(f"{self._name(trial)}: {self._ending(trial)}", style="red" if trial.error else None)

    def tick(self) -> None:
        if time.monotonic() < self.due:
            return
        self.due = time.monotonic() + (REDRAW_SECONDS if self.live else LINE_SECONDS)
        left = self.forecast.seconds_left()
        if self.live:
            self.live.update(Group(self._running(), self._best(), self._progress(left)), refresh=True)
        else:
            say(f"{self._progress(left)}. {self._best()}")
        if (
            left
            and left > LONG_SECONDS
            and not self.advised
            and time.monotonic() > self.began + FIRST_LINE_SECONDS
        ):
            self.advised = True
            costs = {self.queue.arms[arm].arm.name: work for arm, work in self.forecast.work().items()}
            say(f"This study needs about {duration(left)} here, and Ctrl-C stops it.")
            say(ways_to_shorten(self.plan, costs, left))

    def _name(self, trial: Trial) -> str:
        return f"Trial {trial.id} ({self.queue.arms[trial.arm].arm.name}; {trial.label})"

    def _ending(self, trial: Trial) -> str:
        if trial.status == "failed":
            return f"failed: {trial.error}"
        if trial.status == "pruned":
            return f"pruned after epoch {len(trial.epochs)} of {trial.recipe.epochs}"
        score = (
            f", validation {METRICS[self.metric].label} {self._score(trial)}" if self._score(trial) else ""
        )
        return f"complete in {duration(trial.seconds)}{score}"

    def _score(self, trial: Trial) -> str:
        validated = trial.best_epoch and trial.best.validation
        return score_text(self.metric, trial.best.validation[self.metric]) if validated else ""

    def _running(self) -> Table:
        table = Table.grid(padding=(0, 2))
        for trial in list(self.queue.running.values())[:MOST_ROWS]:
            total = trial.recipe.epochs
            bar = ProgressBar(total, self.forecast.epochs_done(trial), width=16)
            epoch = f"epoch {min(len(trial.epochs) + 1, total)}/{total}"
            table.add_row(printable(self._name(trial)), bar, epoch, self._score(trial))
        return table

    def _best(self) -> str:
        best = winner(rank(self.queue.standings, self.metric))
        if not best or not best.scored:
            return "No trial is complete yet."
        score = f"{METRICS[self.metric].label} {score_text(self.metric, best.validation(self.metric))}"
        # The figure falls when repeats take over from the search, so it says what it rests on.
        basis = (
            f"mean of {counted(len(best.scored), 'repeat')}"
            if best.complete
            else "its luckiest trial; repeats tend to score lower"
        )
        return printable(f"Best so far: {best.arm.name}, validation {score} ({basis})")

    def _progress(self, left: float | None) -> str:
        trials, rate = (
            [t for arm in self.queue.standings for t in arm.trials],
            self.forecast.images_per_second(),
        )
        done = sum(trial.status != "running" for trial in trials)
        parts = [f"{done:,} of {len(trials) + self.queue.unstarted().total():,} trials done"]
        if not self.queue.slots:
            return f"{parts[0]}, waiting for a node to join the cluster"
        parts += [f"{rate:,.0f} images/s"] if rate else []
        parts += [f"about {duration(left)} left"] if left is not None else []
        return ", ".join(parts)
