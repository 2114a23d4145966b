"""Time orchestrate against other ways to do the same work: whole processes in turn, with a cold cache.

    python benchmarks/sweeps.py [ROW...] --data FOLDER_WITH_THE_SAMPLE_SETS [--only CONTENDER...] [--seeds N...]

For a given seed, every contender but the stock script has the same training, validation and test images.
"""

import argparse
import os
import subprocess
import sys
import tempfile
from collections import defaultdict
from dataclasses import replace
from pathlib import Path
from statistics import fmean

import rivals
from contenders import CONTENDERS, SPLIT, Failed, Result
from workloads import ROWS, Row, Task

from orchestrator.data.catalogue import Catalogue, catalogue
from orchestrator.data.splits import split
from orchestrator.study.cohort import Cohort
from orchestrator.study.source import DataSpec

SIZES = ("trials", "epochs", "image_size")


def task_for(row: Row, images: Catalogue, seed: int, folder: Path) -> Task:
    """With the split that orchestrate's search trials have."""
    drawn = split(images, Cohort(SPLIT), seed, draw=0)
    parts = {part: drawn.rows(part) for part in ("train", "validation", "test")}
    files = {part: [images.files[number] for number in rows] for part, rows in parts.items()}
    labels = {part: images.labels[rows].tolist() for part, rows in parts.items()}
    folder.mkdir(parents=True)
    return Task(row, seed, list(images.classes), files, labels, folder)


def run_row(name: str, row: Row, source: Path, seeds: list[int], folder: Path) -> bool:
    """Whether every contender did all its work. One that fails does not stop the others."""
    images = catalogue(DataSpec(source=str(source), classes=row.classes))
    download = "import sys, timm; timm.create_model(sys.argv[1], pretrained=True)"
    subprocess.run([sys.executable, "-c", download, row.model], check=True)
    print(
        f"\n{name}: {row.trials} trials of {row.epochs} epochs, {row.model}, {len(images):,} images "
        f"at {row.image_size} px, {os.cpu_count()} cores",
        flush=True,
    )
    results = defaultdict(list)
    for seed in seeds:
        for contender in row.contenders:
            task = task_for(row, images, seed, folder / f"{name}-{contender}-{seed}")
            try:
                results[contender].append(CONTENDERS[contender](task, source))
                print(f"seed {seed:<3}{contender:17}{described(results[contender][-1], row)}", flush=True)
            except Failed as failure:
                print(f"seed {seed:<3}{contender:17}FAILED: {failure}", flush=True)
    means = {contender: mean(runs) for contender, runs in results.items() if len(runs) == len(seeds)}
    if len(seeds) > 1:
        for contender, result in means.items():
            print(f"mean    {contender:17}{described(result, row)}")
    for line in comparisons(means):
        print(line, flush=True)
    return len(means) == len(row.contenders)


def mean(runs: list[Result]) -> Result:
    figures = {
        name: [getattr(run, name) for run in runs] for name in ("seconds", "epochs", "validation", "test")
    }
    return Result(**{name: None if None in values else fmean(values) for name, values in figures.items()})


def described(result: Result, row: Row) -> str:
    words = [f"{result.seconds:7.1f} s"]
    if result.validation is not None:
        words.append(f"validation {result.validation:6.1%}")
    if result.test is not None:
        words.append(f"test {result.test:6.1%}")
    if result.epochs and (row.prune or result.epochs < row.trials * row.epochs):
        words.append(f"{result.epochs / (row.trials * row.epochs):.0%} of the epochs")
    return "   ".join(filter(None, [*words, result.remark]))


def comparisons(means: dict[str, Result]) -> list[str]:
    if "ours" not in means:
        return []
    ratios = {name: other.seconds / means["ours"].seconds for name, other in means.items() if name != "ours"}
    return [
        f"ours takes {1 / ratio - 1:+.1%} over the limit"
        if name == "limit"
        else f"ours is {ratio:.2f}× as fast as {name}"
        for name, ratio in ratios.items()
    ]


def chosen_rows(parser: argparse.ArgumentParser, args: argparse.Namespace) -> dict[str, Row]:
    sizes = {size: getattr(args, size) for size in SIZES if getattr(args, size) is not None}
    if any(size < 1 for size in sizes.values()) or len(set(args.seeds)) < len(args.seeds):
        parser.error("sizes must be at least 1, and seeds must differ")
    rows = {}
    for name in args.rows or ROWS:
        if name not in ROWS:
            parser.error(f"there is no row '{name}'. Choose from {', '.join(ROWS)}")
        row = ROWS[name]
        contenders = tuple(each for each in row.contenders if each in (args.only or CONTENDERS))
        if not contenders and args.rows:
            parser.error(f"the contenders of {name} are {', '.join(row.contenders)}")
        if contenders and not (args.data / row.folder).is_dir():
            parser.error(f"{args.data / row.folder} is not a folder")
        if contenders:
            rows[name] = replace(row, contenders=contenders, augment=args.augment or row.augment, **sizes)
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("rows", nargs="*", metavar="ROW", help=f"{', '.join(ROWS)}; all by default")
    parser.add_argument("--data", type=Path, required=True, help="the folder that holds the sample sets")
    parser.add_argument("--only", nargs="+", choices=CONTENDERS)
    parser.add_argument("--seeds", nargs="+", type=int, default=[0])
    parser.add_argument("--keep", type=Path, help="a new folder in which to leave each run's output and log")
    parser.add_argument("--python", default=rivals.PYTHON, help="a Python 3.12, for the rivals' environments")
    parser.add_argument("--augment", choices=["none", "rotate_flip"], help="in place of the row's own")
    for size in SIZES:
        parser.add_argument(f"--{size.replace('_', '-')}", type=int, help="in place of the row's own")
    args = parser.parse_args()
    rows = chosen_rows(parser, args)
    if args.keep and args.keep.exists():
        parser.error(f"{args.keep} exists. Give --keep a new folder")
    for rival in rivals.REQUIREMENTS:
        if any(rival in row.contenders for row in rows.values()):
            rivals.install(rival, args.python)
    with tempfile.TemporaryDirectory() as temporary:
        os.environ["ORCHESTRATE_CACHE"] = temporary
        folder = (args.keep or Path(temporary) / "runs").resolve()
        passed = [
            run_row(name, row, (args.data / row.folder).resolve(), args.seeds, folder)
            for name, row in rows.items()
        ]
    sys.exit(not all(passed))


if __name__ == "__main__":
    main()
