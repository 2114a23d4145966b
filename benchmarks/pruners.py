"""Epochs saved against winners lost, by replaying real learning curves through each pruner.

    python benchmarks/pruners.py --data FOLDER_WITH_THE_SAMPLE_SETS --out FOLDER

The curves come from an unpruned random search, which is kept in FOLDER and not trained again.
"""

import argparse
import random
from collections import deque
from collections.abc import Iterator
from dataclasses import replace
from itertools import product
from pathlib import Path
from statistics import fmean

import optuna
from workloads import DROPOUT, LR

import orchestrator
from orchestrator.driver.plan import make_plan
from orchestrator.ledger.records import Trial
from orchestrator.ledger.store import read_study
from orchestrator.search import optuna_search as search

CURVES, TRIALS, DRAWS, WORKERS = 30, 20, 100, 2
PRUNERS, WARM_UPS = ("halving", "median", "hyperband"), (0.2, 0.3)
# The data, the network and the starts. The pruner was chosen on PlantVillage's, and the others are its check.
TASKS = {
    "tomato": (
        {"source": "plantvillage", "classes": ["Tomato*"], "per_class": 60},
        "mobilenetv2_100",
        ["scratch", "transfer"],
    ),
    "pepper-potato": (
        {"source": "plantvillage", "classes": ["Pepper*", "Potato*"]},
        "efficientnet_b0",
        ["transfer"],
    ),
    "beans": ({"source": "whole/beans/train", "per_class": 200}, "mobilenetv2_100", ["transfer"]),
    "chilli": ({"source": "whole/chilli"}, "mobilenetv2_100", ["transfer"]),
}


def study_of(data: Path, task: str) -> dict:
    """With many validation images, so that one of them more or less does not pick the winner."""
    images, network, starts = TASKS[task]
    return {
        "data": images | {"source": str(data / images["source"])},
        "train": {"model": network, "image_size": 64, "epochs": 10, "split": "50/40/10"},
        "compare": {"init": starts},
        "search": {
            "lr": {"low": LR[0], "high": LR[1], "log": True},
            "dropout": {"low": DROPOUT[0], "high": DROPOUT[1]},
            "batch_size": {"low": 16, "high": 64, "step": 8},
        },
        "trials": CURVES,
        "repeats": 0,
        "sampler": "random",
        "pruner": "none",
    }


def replayed(judge: search.Search, curves: list[Trial], workers: int) -> tuple[float, float]:
    """The share of the epochs that ran, and the validation accuracy that the winner lacks."""
    trials = [
        replace(curve, number=number, status="running", epochs=[]) for number, curve in enumerate(curves)
    ]
    waiting, running = deque(trials), deque()
    while waiting or running:
        while waiting and len(running) < workers:
            running.append(waiting.popleft())
            judge.ask(running[-1].number)
        trial = running.popleft()
        whole = curves[trial.number].epochs
        trial.epochs = whole[: len(trial.epochs) + 1]
        pruned = judge.should_prune(trial)
        if pruned or trial.epochs == whole:
            trial.status = "pruned" if pruned else "complete"
            judge.tell(trial)
        else:
            running.append(trial)
    winner = max(trial.best.validation["accuracy"] for trial in trials if trial.status == "complete")
    ran, offered = (sum(len(trial.epochs) for trial in each) for each in (trials, curves))
    return ran / offered, max(curve.best.validation["accuracy"] for curve in curves) - winner


def compare(task: str, study: dict, out: Path) -> Iterator[str]:
    plan, stored = make_plan(study), read_study(out)
    for (arm, specs), record in zip(plan.arms, stored.arms, strict=True):
        curves = [trial for trial in stored.trials if trial.arm == record.id and trial.status == "complete"]
        for pruner, share in product(PRUNERS, WARM_UPS):
            settings = plan.study.model_copy(update={"pruner": pruner})
            chance = random.Random(0)
            judged = replace(arm, defaults=arm.defaults.model_copy(update={"unjudged": share}))
            draws = [
                replayed(search.Search(settings, judged, specs, []), chance.sample(curves, TRIALS), WORKERS)
                for _ in range(DRAWS)
            ]
            epochs, losses = zip(*draws, strict=True)
            yield (
                f"{task:14}{arm.name:14}{pruner:10} warm-up {share:.0%}: {fmean(epochs):.0%} of the epochs, "
                f"{100 * fmean(losses):.2f} points lost, winner lost in {fmean(map(bool, losses)):.0%}"
            )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--data", type=Path, required=True, help="the folder that holds the sample sets")
    parser.add_argument("--out", type=Path, required=True)
    args = parser.parse_args()
    studies = {task: study_of(args.data.resolve(), task) for task in TASKS}
    for task, study in studies.items():
        orchestrator.sweep(study, out=args.out / task)
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    for task, study in studies.items():
        print(*compare(task, study, args.out / task), sep="\n")


if __name__ == "__main__":
    main()
