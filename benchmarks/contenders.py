"""How each contender is run on a task, timed as a whole process, and checked for having done all the work."""

import csv
import json
import os
import shlex
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from statistics import fmean

import rivals
from ruamel.yaml import YAML
from workloads import BATCH_SIZE, DROPOUT, LR, Task

HERE = Path(__file__).resolve().parent
SPLIT = "80/20"


class Failed(Exception):
    pass


@dataclass(frozen=True)
class Result:
    seconds: float
    epochs: int | None = None
    validation: float | None = None
    test: float | None = None
    remark: str = ""


def ours(task: Task, source: Path) -> Result:
    seconds = timed(
        task, [sys.executable, "-m", "orchestrator", "sweep", study(task, source), "--out", task.out]
    )
    images = table(task.out / "images.csv")
    for part, files in task.files.items():
        if {str(source / image["path"]) for image in images if image[f"split {SPLIT}"] == part} != set(files):
            raise Failed(f"its {part} images are not those that the others are given")
    epochs, validation = work_done(task, may_prune=task.row.prune)
    return Result(seconds, epochs, validation, our_accuracy(task))


def our_accuracy(task: Task) -> float:
    """Of `model/` in the task's output folder, on the test images."""
    import orchestrator

    names = orchestrator.load_model(task.out).predict(task.files["test"])["label"]
    return accuracy(task, [task.classes.index(name) for name in names])


def stock(task: Task, source: Path) -> Result:
    """It draws its own split and saves no model, so it has no test score."""
    row = task.row
    command = [
        *(sys.executable, HERE / "stock.py", source, "--out", task.out, "--classes", *row.classes),
        *("--augment", row.augment, "--preprocess", row.preprocess, *(["--freeze"] if row.freeze else [])),
        *("--model", row.model, "--image-size", row.image_size, "--batch-size", BATCH_SIZE),
        *("--lr", *LR, "--dropout", *DROPOUT, "--epochs", row.epochs, "--trials", row.trials),
        *("--seed", task.seed),
    ]
    return Result(timed(task, command), *work_done(task, may_prune=False))


def expert(task: Task, source: Path, options: Sequence[str] = ()) -> Result:
    return scripted(task, [sys.executable, HERE / "expert.py", task.save(), *options])


def rival(task: Task, source: Path, name: str) -> Result:
    with rival_command(task, name) as command:
        return scripted(task, command, stops_when_perfect=name == "autogluon")


@contextmanager
def rival_command(task: Task, name: str) -> Iterator[list[object]]:
    with tempfile.TemporaryDirectory() as home:
        command = [*rivals.confined(name, home), HERE / f"rival_{name}.py"]
        # Its libraries are compiled and read from disk before the clock starts, as ours have been.
        timed(task, [*command, "--help"])
        yield [*command, task.save()]


def limit(task: Task, source: Path) -> Result:
    timed(task, [sys.executable, HERE / "limit.py", task.save(), study(task, source)])
    found = json.loads((task.folder / "limit.json").read_text())
    remark = f"scaled from {found['training']:.1f} training and {found['validation']:.1f} validation images/s"
    return Result(found["seconds"], remark=remark)


CONTENDERS: dict[str, Callable[[Task, Path], Result]] = {
    "ours": ours,
    "stock": stock,
    "expert": expert,
    "expert+allocator": partial(expert, options=["--allocator"]),
    "expert-float32": partial(expert, options=["--float32"]),
    "limit": limit,
    **{name: partial(rival, name=name) for name in rivals.REQUIREMENTS},
}


def study(task: Task, source: Path) -> Path:
    row, path = task.row, task.folder / "benchmark.yaml"
    settings = ("model", "image_size", "epochs", "augment", "preprocess", "freeze")
    content = {
        "data": {"source": str(source), "classes": list(row.classes)},
        "train": {name: getattr(row, name) for name in settings}
        | {"batch_size": BATCH_SIZE, "views": 9, "split": SPLIT},
        "search": {
            "lr": {"low": LR[0], "high": LR[1], "log": True},
            "dropout": {"low": DROPOUT[0], "high": DROPOUT[1]},
        },
        "trials": row.trials,
        "repeats": 0,
        "seed": task.seed,
    }
    YAML().dump(content if row.prune else content | {"pruner": "none"}, path)
    return path


def scripted(task: Task, command: Sequence[object], stops_when_perfect: bool = False) -> Result:
    """For a script that searches, and then with `--predict` runs its winner on the test images."""
    seconds = timed(task, command)
    epochs, validation = work_done(task, task.row.prune, stops_when_perfect)
    timed(task, [*command, "--predict"])
    return Result(seconds, epochs, validation, accuracy(task, task.reported_predictions()))


def timed(task: Task, command: Sequence[object]) -> float:
    """Seconds from start to exit, with an empty cache. The output is shown only on failure."""
    environment = os.environ | {"ORCHESTRATE_CACHE": str(task.folder / "cache")}
    environment.pop("MLFLOW_TRACKING_URI", None)
    words, log = list(map(str, command)), task.folder / "output.log"
    with log.open("a") as output:
        start = time.perf_counter()
        done = subprocess.run(words, env=environment, cwd=task.folder, stdout=output, stderr=output)
        seconds = time.perf_counter() - start
    if done.returncode:
        raise Failed(
            f"{shlex.join(words)} exited with {done.returncode}:\n{log.read_text(errors='replace')[-4000:]}"
        )
    return seconds


def work_done(task: Task, may_prune: bool, stops_when_perfect: bool = False) -> tuple[int, float]:
    """The epochs run, and the best validation accuracy of a trial that ran to its end.

    AutoGluon ends a trial that reaches 100%, and has no setting against that.
    """
    row, trials = task.row, table(task.out / "trials.csv")
    if errors := [trial["error"] for trial in trials if trial.get("error")]:
        raise Failed(f"{len(errors)} trials failed: {errors[0]}")
    epochs = [int(trial["epochs_run"]) for trial in trials]
    scores = [float(trial["val_accuracy"] or 0) for trial in trials]
    whole = [
        score
        for count, score in zip(epochs, scores, strict=True)
        if count == row.epochs or (stops_when_perfect and score == 1)
    ]
    enough = len(whole) >= (1 if may_prune else row.trials)
    if len(trials) != row.trials or not enough or not all(1 <= count <= row.epochs for count in epochs):
        raise Failed(f"it should have run {row.trials} trials of {row.epochs} epochs, but ran {epochs}")
    return sum(epochs), max(whole)


def accuracy(task: Task, predicted: list[int]) -> float:
    return fmean(found == label for found, label in zip(predicted, task.labels["test"], strict=True))


def table(path: Path) -> list[dict[str, str]]:
    return list(csv.DictReader(path.read_text(encoding="utf-8-sig").splitlines()))
