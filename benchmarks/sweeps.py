"""Time orchestrate against the stock script on the same work: whole processes in turn, with a cold cache.

python benchmarks/sweeps.py ROW --data FOLDER_WITH_THE_SAMPLE_SETS [--only ours|stock]
"""

import argparse
import csv
import os
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

from ruamel.yaml import YAML

MODEL = "mobilenetv2_100"
IMAGE_SIZE = 224
BATCH_SIZE = 32
LR = (1e-4, 1e-2)
DROPOUT = (0.2, 0.8)


@dataclass(frozen=True)
class Row:
    folder: str
    classes: tuple[str, ...]
    trials: int
    epochs: int
    augment: str
    freeze: bool


ROWS = {
    "fine-tune": Row(
        "plantvillage/raw/color", ("Pepper*", "Potato*"), trials=4, epochs=2, augment="none", freeze=False
    ),
    "head-only": Row("chilli", ("*",), trials=20, epochs=10, augment="rotate_flip", freeze=True),
}


def our_command(row, data, out):
    study = {
        "data": {"source": str(data / row.folder), "classes": list(row.classes)},
        "train": {
            "model": MODEL,
            "image_size": IMAGE_SIZE,
            "batch_size": BATCH_SIZE,
            "epochs": row.epochs,
            "augment": row.augment,
            "freeze": row.freeze,
            "views": 9,
            "split": "80/20",
        },
        "search": {
            "lr": {"low": LR[0], "high": LR[1], "log": True},
            "dropout": {"low": DROPOUT[0], "high": DROPOUT[1]},
        },
        "pruner": "none",
        "trials": row.trials,
        "repeats": 0,
    }
    path = out.with_name("benchmark.yaml")
    YAML().dump(study, path)
    return ["-m", "orchestrator", "sweep", path, "--out", out]


def stock_command(row, data, out):
    return [
        *(Path(__file__).resolve().with_name("stock.py"), data / row.folder, "--out", out),
        *("--classes", *row.classes, "--augment", row.augment, *(["--freeze"] if row.freeze else [])),
        *("--model", MODEL, "--image-size", IMAGE_SIZE, "--batch-size", BATCH_SIZE),
        *("--lr", *LR, "--dropout", *DROPOUT, "--epochs", row.epochs, "--trials", row.trials),
    ]


CONTENDERS = {"ours": our_command, "stock": stock_command}


def run_python(arguments, folder):
    """Seconds from start to exit. The output is shown only on failure."""
    environment = os.environ | {"ORCHESTRATE_CACHE": str(folder / "cache")}
    environment.pop("MLFLOW_TRACKING_URI", None)
    command = [sys.executable, *map(str, arguments)]
    start = time.perf_counter()
    done = subprocess.run(command, env=environment, cwd=folder, capture_output=True, text=True)
    if done.returncode:
        sys.exit(f"{' '.join(command)} failed:\n{done.stdout[-3000:]}\n{done.stderr[-3000:]}")
    return time.perf_counter() - start


def measure(name, row, data):
    """Seconds and best validation accuracy, from a run that did all the work."""
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary)
        run_python(["-c", f"import timm; timm.create_model({MODEL!r}, pretrained=True)"], folder)
        seconds = run_python(CONTENDERS[name](row, data, folder / "out"), folder)
        trials = list(csv.DictReader((folder / "out" / "trials.csv").read_text().splitlines()))
    epochs = [int(trial["epochs_run"]) for trial in trials]
    if epochs != [row.epochs] * row.trials:
        sys.exit(f"{name} should have run {row.trials} trials of {row.epochs} epochs, but ran {epochs}")
    return seconds, max(float(trial["val_accuracy"]) for trial in trials)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("row", choices=ROWS)
    parser.add_argument("--data", type=Path, required=True, help="the folder that holds the sample sets")
    parser.add_argument("--only", choices=CONTENDERS)
    args = parser.parse_args()
    row, data = ROWS[args.row], args.data.resolve()
    if not (data / row.folder).is_dir():
        parser.error(f"{data / row.folder} is not a folder")

    print(f"{args.row}: {row.trials} trials of {row.epochs} epochs on {os.cpu_count()} cores", flush=True)
    seconds = {}
    for name in [args.only] if args.only else CONTENDERS:
        seconds[name], accuracy = measure(name, row, data)
        print(f"{name:6} {seconds[name]:7.1f} s   best validation accuracy {accuracy:.1%}", flush=True)
    if not args.only:
        ratio = seconds["stock"] / seconds["ours"]
        print(f"ours is {ratio:.1f}× as fast, in {1 / ratio:.0%} of the time")


if __name__ == "__main__":
    main()
