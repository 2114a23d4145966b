"""The report's speed and size on made-up studies, and the intervals' coverage.

python -m benchmarks.report speed FOLDER
python -m benchmarks.report coverage

Coverage is simulated for true accuracies of 80%, 97% and 99.8%; test sets of 15, 60 and 400 groups; and no, some and
much variation between seeds (none for one repeat). With folds, each group is tested by one of five models, and each
fold has a little luck of its own. Each case runs 1,000 times, or 5,000 times afresh if it first came out under 93%.
Every `metric` is also tried on classes of 70%, 20% and 10%, with three repeats and 500 runs.
"""

import itertools
import resource
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import typer

from orchestrator.files import remove
from orchestrator.hashing import seed_of
from orchestrator.metrics import SELECTING
from tests.report.made_up import MadeUp
from tests.report.simulation import World, coverage, false_alarms, metric_coverage

app = typer.Typer(add_completion=False)
CROPS = ("Apple", "Cherry_(including_sour)", "Corn_(maize)", "Grape", "Pepper,_bell", "Potato", "Tomato")
DISEASES = ("healthy", "Black_rot", "Late_blight", "Cercospora_leaf_spot Gray_leaf_spot", "Leaf_Mold", "Rust")
STUDIES = {
    "small": MadeUp({"preprocess": ["color", "grayscale"]}, images=600, trials=3, train={}),
    "large": MadeUp(
        compare={
            "model": ["inception_v3", "inception_resnet_v2", "mobilenetv2_100", "efficientnet_b0"],
            "init": ["scratch", "transfer"],
            "preprocess": ["color", "grayscale", "segmented"],
            "split": ["80/20", "70/30", "60/40"],
        },
        classes=tuple(map("___".join, itertools.product(CROPS, DISEASES)))[:38],
        images=54_000,
        trials=10,
        repeats=10,
        epochs=45,
        train={},
        accuracy=lambda arm, part: 0.995 - 0.05 * (arm["init"] == "scratch") - seed_of(arm) % 100 / 4000,
    ),
}


@app.command()
def speed(folder: Path) -> None:
    """Times whole processes. The studies are made in FOLDER, and kept for the next run."""
    for name, study in STUDIES.items():
        out = study.write(folder / name / "study")
        for made in (".report.json", "predictions", "pictures"):
            remove(out / made)
        for command, label in (
            ("report", "report"),
            ("report", "report, nothing changed"),
            ("status", "status"),
        ):
            wall, cpu = _timed(command, out)
            print(f"{name}: {label}: {cpu:.1f} s of CPU, {wall:.1f} s on the clock")
        predictions = sum(file.stat().st_size for file in (out / "predictions").iterdir())
        page = (out / "report.html").stat().st_size
        print(f"{name}: report.html {page / 1e6:.1f} MB, predictions {predictions / 1e6:.1f} MB")


def _timed(command: str, out: Path) -> tuple[float, float]:
    started, before = time.perf_counter(), sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
    subprocess.run(
        [sys.executable, "-m", "orchestrator", command, out], check=True, stdout=subprocess.DEVNULL
    )
    return time.perf_counter() - started, sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - before


@app.command("coverage")
def measure_coverage(runs: int = 1000) -> None:
    """For each design, the least and the mean coverage over accuracies, test sets and seed spreads; and power."""
    everything, seeds = [], itertools.count()
    for folds, repeats in ((1, 1), (1, 2), (1, 3), (1, 10), (5, 1), (5, 3)):
        # One repeat claims nothing about other seeds, so it is judged where seeds are all as good.
        spreads = (0,) if repeats == 1 else (0, 0.1, 0.4)
        cases = itertools.product((0.8, 0.97, 0.998), ((15, 4), (60, 1), (400, 3)), spreads)
        worlds = [World(level, *size, repeats, sd, folds) for level, size, sd in cases]
        held = [coverage(world, runs, next(seeds)) for world in worlds]
        # The least of many noisy figures is too low, so the cases that came out low are measured again, and closely.
        held = [
            coverage(world, 5 * runs, next(seeds)) if each[:2].min() < 0.93 else each
            for world, each in zip(worlds, held, strict=True)
        ]
        alarms = false_alarms(World(0.9, 400, 2, repeats, spreads[-1], folds), arms=6, runs=runs)
        print(f"{folds} folds, {repeats} repeats: {_summary(held)}, false alarms {alarms:.1%}", flush=True)
        everything += held
    print(f"all: {_summary(everything)}")
    for name in SELECTING:
        found = {leaves: metric_coverage(name, leaves, runs // 2) for leaves in (40, 300)}
        print(
            f"{name}:",
            *(f"{n} leaves {a:.1%}, difference {b:.1%};" for n, (a, b) in found.items()),
            flush=True,
        )


def _summary(held: list[np.ndarray]) -> str:
    least, mean = np.min(held, 0), np.mean(held, 0)
    return (
        f"accuracy {least[0]:.1%} (mean {mean[0]:.1%}), difference {least[1]:.1%} (mean {mean[1]:.1%}), "
        f"power {mean[2]:.1%} (plain margins {mean[3]:.1%})"
    )


if __name__ == "__main__":
    app()
