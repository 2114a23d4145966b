"""What orchestrate adds to the training itself.

python benchmarks/overhead.py start           --help, --dry-run and the first training step, with a warm cache
python benchmarks/overhead.py trials          the pause between 2,000 trials that take no time, on one worker
python benchmarks/overhead.py slots           how busy 32 workers stay when their trials only sleep
python benchmarks/overhead.py pauses FOLDER   the time between epochs, which holds the checkpoints, in a study
"""

import argparse
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from itertools import pairwise
from pathlib import Path
from statistics import fmean
from unittest import mock

import orchestrator
from orchestrator.ledger.records import Trial
from orchestrator.ledger.store import read_study
from orchestrator.runtime.machine import Machine
from orchestrator.runtime.worker import Report, Worker
from orchestrator.terminal import console
from orchestrator.training.job import Epoch, Job, Outcome, Update

TRIALS, SLOTS, ROUNDS = 2000, 32, 8
SLEEPING_EPOCHS, EPOCH_SECONDS = 5, 2


class Sleeper:
    """In place of a worker's training loop."""

    def __init__(self, seconds: float) -> None:
        self.seconds = seconds

    def begin(self, job: Job | None) -> None:
        self.updates = self.slept(job) if job else iter(())

    def step(self) -> Report:
        return Report(next(self.updates), ["here"])

    def slept(self, job: Job) -> Iterator[Update]:
        for number in range(1, job.recipe.epochs + 1):
            time.sleep(self.seconds)
            score = job.recipe.dropout
            epoch = Epoch(
                epoch=number,
                train_loss=1,
                train_accuracy=score,
                validation={"accuracy": score, "loss": 1},
                lr=1,
                seconds=self.seconds,
                ended=time.time(),
            )
            outcome = Outcome("complete", parameters=1) if number == job.recipe.epochs else None
            yield Update([epoch], len(job.train), self.seconds, outcome=outcome)


def sleeping_sweep(out: Path, slots: int, trials: int, epochs: int, seconds: float) -> list[Trial]:
    """With the real Tune, TPE, ledger and MLflow."""

    class SleepingWorker(Worker):
        def setup(self, config: dict) -> None:
            self.trainer = Sleeper(seconds)
            self.reset_config(config)

    study = {
        "data": "demo",
        "train": {"model": "test_resnet", "init": "scratch", "image_size": 32, "epochs": epochs},
        "search": {"lr": {"low": 1e-4, "high": 1e-2, "log": True}, "dropout": {"low": 0, "high": 0.5}},
        "trials": trials,
        "repeats": 0,
        "resources": {"cpus": 1},
        "pruner": "none",
    }
    with (
        mock.patch("orchestrator.runtime.tune_adapter.Worker", SleepingWorker),
        mock.patch("orchestrator.driver.plan.this_machine", lambda: Machine(slots, 10**12)),
        mock.patch("orchestrator.driver.sweep.write_report"),
        mock.patch.object(console, "quiet", True),
    ):
        orchestrator.sweep(study, out=out)
    return read_study(out).trials


def began(epoch: Epoch) -> float:
    return epoch.ended - epoch.seconds


def start(out: Path) -> None:
    def seconds(*words: object) -> float:
        before = time.perf_counter()
        subprocess.run(
            [sys.executable, "-m", "orchestrator", *map(str, words)], check=True, capture_output=True
        )
        return time.perf_counter() - before

    study = ["sweep", "demo", "--set=trials=1", "--set=repeats=0", "--set=train.epochs=1"]
    seconds(*study, "--out", out / "cold")
    print(f"--help      {min(seconds('--help') for _ in range(3)):.2f} s")
    print(f"--dry-run   {min(seconds(*study, '--dry-run') for _ in range(3)):.2f} s")
    before = time.time()
    seconds(*study, "--out", out / "warm")
    print(f"first step  {min(began(t.epochs[0]) for t in read_study(out / 'warm').trials) - before:.1f} s")


def trials(out: Path) -> None:
    ends = [trial.epochs[0].ended for trial in sleeping_sweep(out, 1, TRIALS, 1, 0)]
    for first, last in ((10, 60), (TRIALS // 2 - 50, TRIALS // 2 + 50), (TRIALS - 101, TRIALS - 1)):
        print(f"trials {first} to {last}: {1000 * (ends[last] - ends[first]) / (last - first):.0f} ms each")


def slots(out: Path) -> None:
    done = sleeping_sweep(out, SLOTS, SLOTS * ROUNDS, SLEEPING_EPOCHS, EPOCH_SECONDS)
    spans = [(began(epoch), epoch.ended) for trial in done for epoch in trial.epochs]
    first, last = min(spans)[0], max(began(trial.epochs[0]) for trial in done)
    all_up = max(began(trial.epochs[0]) for trial in done[:SLOTS])
    for name, since in (("the first trial began", first), (f"all {SLOTS} workers were up", all_up)):
        busy = sum(max(0, min(end, last) - max(begin, since)) for begin, end in spans)
        print(f"busy {busy / SLOTS / (last - since):.1%} of the {last - since:.0f} s after {name}")


def pauses(folder: Path) -> None:
    pairs = [pair for trial in read_study(folder).trials for pair in pairwise(trial.epochs)]
    gaps, work = (
        [began(after) - before.ended for before, after in pairs],
        [after.seconds for _, after in pairs],
    )
    print(
        f"{sum(gaps) / sum(work):.2%} of the training time, over {len(pairs)} epochs of {fmean(work):.0f} s; "
        f"the longest took {max(gaps):.2f} s"
    )


def main() -> None:
    parts = {part.__name__: part for part in (start, trials, slots, pauses)}
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("part", choices=parts)
    parser.add_argument("folder", nargs="?", type=Path, help="for pauses: a study that was never interrupted")
    args = parser.parse_args()
    if (args.part == "pauses") != bool(args.folder):
        parser.error("pauses takes a folder, and the other parts take none")
    with tempfile.TemporaryDirectory() as temporary:
        parts[args.part](args.folder or Path(temporary))


if __name__ == "__main__":
    main()
