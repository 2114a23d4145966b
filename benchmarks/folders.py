"""Test error against seconds, from a folder of photos to a model: whole processes in turn, with a cold cache.

    python benchmarks/folders.py [SET...] --data FOLDER_WITH_THE_SAMPLE_SETS --out FOLDER [--only CONTENDER...]
                                 [--release CHECKOUT]

We run `init` and `sweep`, and every other contender is given our test images. AutoGluon may take five times our time.
CHECKOUT is an earlier release of orchestrate. Results are kept in FOLDER, and what is there is not run again.
"""

import argparse
import json
import shutil
import sys
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path

import rivals
from contenders import Failed, Result, accuracy, expert, our_accuracy, rival_command, table, timed
from workloads import Row, Task

SETS = {
    "chilli": ("whole/chilli",),
    "beans": ("whole/beans",),
    "coffee": ("whole/coffee/dataset.csv", "--set", "data.label_column=predominant_stress"),
    "plantvillage": ("plantvillage",),
}
PARTS = ("train", "validation", "test")
EXPERT = Row("", (), trials=4, epochs=3, image_size=128)
RIVALS_TIME = 5


def first_study(task: Task, *data: object, checkout: Path | None = None) -> float:
    """The seconds that `init` and `sweep` take together."""
    command = ["env", *([f"PYTHONPATH={checkout}"] if checkout else []), sys.executable, "-m", "orchestrator"]
    return timed(task, [*command, "init", *data]) + timed(
        task, [*command, "sweep", "study.yaml", "--out", task.out]
    )


def ours(source: Path, options: list[str], folder: Path) -> Result:
    """It leaves the task for the others."""
    seconds = first_study(task := Task(EXPERT, 0, [], {}, {}, folder), source, *options)
    images = table(task.out / "images.csv")
    (column,) = (name for name in images[0] if name.startswith("split "))
    parts = {part: [image for image in images if image[column] == part] for part in PARTS}
    root, classes = (
        source if source.is_dir() else source.parent,
        sorted({image["label"] for image in parts["train"]}),
    )
    task = replace(
        task,
        classes=classes,
        files={part: [str(root / image["path"]) for image in held] for part, held in parts.items()},
        labels={part: [classes.index(image["label"]) for image in held] for part, held in parts.items()},
    )
    task.save()
    return Result(seconds, test=our_accuracy(task))


def release(task: Task, _our_seconds: float, checkout: Path) -> Result:
    """It is handed our parts as folders, and keeps the files' names, from which it may find groups."""
    for part in PARTS:
        for file, label in zip(task.files[part], task.labels[part], strict=True):
            (folder := task.folder / "photos" / part / task.classes[label]).mkdir(parents=True, exist_ok=True)
            shutil.copyfile(file, folder / Path(file).name)
    return Result(first_study(task, "photos", checkout=checkout), test=our_accuracy(task))


def autogluon(task: Task, our_seconds: float, preset: str) -> Result:
    task = replace(task, row=replace(task.row, preset=preset, time_limit=round(RIVALS_TIME * our_seconds)))
    with rival_command(task, "autogluon") as command:
        seconds = timed(task, command)
        timed(task, [*command, "--predict"])
    return Result(seconds, test=accuracy(task, task.reported_predictions()))


OTHERS: dict[str, Callable[..., Result]] = {
    "expert": lambda task, _our_seconds: expert(task, task.folder),
    **{f"autogluon-{name}": partial(autogluon, preset=f"{name}_quality") for name in ("medium", "high")},
}


def kept(folder: Path, run: Callable[[], Result]) -> Result:
    """The result in `folder`, or that of a new run there."""
    if not (file := folder / "result.json").exists():
        if folder.exists():
            raise Failed(f"{folder} holds a run that did not end. Remove it.")
        folder.mkdir(parents=True)
        file.write_text(json.dumps(vars(run())))
    return Result(**json.loads(file.read_text()))


def run_set(name: str, data: Path, folder: Path, others: dict[str, Callable[..., Result]]) -> bool:
    """Whether every contender finished. One that fails does not stop the others."""

    def show(contender: str, result: Result) -> None:
        errors = round((1 - result.test) * (tested := len(task.labels["test"])))
        print(f"{name:14}{contender:18}{result.seconds:7.0f} s   {errors} errors in {tested}", flush=True)

    (source, *options), passed = SETS[name], True
    first = kept(folder / "ours", partial(ours, data / source, options, folder / "ours"))
    task = Task.load(str(folder / "ours" / "task.json"))
    show("ours", first)
    for contender, run in others.items():
        own = replace(task, folder=folder / contender)
        try:
            show(contender, kept(own.folder, partial(run, own, first.seconds)))
        except Failed as failure:
            print(f"{name:14}{contender:18}FAILED: {failure}", flush=True)
            passed = False
    return passed


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument(
        "sets", nargs="*", metavar="SET", choices=SETS, help=f"{', '.join(SETS)}; all by default"
    )
    parser.add_argument("--data", type=Path, required=True, help="the folder that holds the sample sets")
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--only", nargs="*", choices=["release", *OTHERS], help="the contenders beside us")
    parser.add_argument("--release", type=Path, help="a checkout of the release to compare with")
    parser.add_argument("--python", default=rivals.PYTHON, help="a Python 3.12, for AutoGluon's environment")
    args = parser.parse_args()
    offered = (
        {"release": partial(release, checkout=args.release.resolve())} if args.release else {}
    ) | OTHERS
    if "release" in (args.only or ()) and not args.release:
        parser.error("the release needs --release")
    runs = offered if args.only is None else {name: offered[name] for name in args.only}
    if any(name.startswith("autogluon") for name in runs):
        rivals.install("autogluon", args.python)
    passed = [
        run_set(name, args.data.resolve(), args.out.resolve() / name, runs) for name in args.sets or SETS
    ]
    sys.exit(not all(passed))


if __name__ == "__main__":
    main()
