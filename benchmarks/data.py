"""Times the data layer on generated images.

    python benchmarks/data.py prepare   # catalogue, find copies and decode 54,000 images; then again
    python benchmarks/data.py scale     # catalogue and find copies at 54,000 and at 540,000 images
    python benchmarks/data.py photos    # 12 MP photos, against a full decode and resize

Each measurement is a new process with a cache of its own, and includes Python's start. Images are generated
in a temporary folder, or kept for the next run in `--images`. One in a hundred is a flipped, re-encoded copy,
and each row says how many copies were found.
"""

import argparse
import json
import os
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from PIL import Image

CLASSES = 38
COPY_EVERY = 100
PHOTO = (4000, 3000)
SIZE = 224


def leaf(number: int, shape: tuple[int, int], grain: np.ndarray) -> np.ndarray:
    """A shaded leaf near the middle of a card, so that the pictures are as alike as lab photos are."""
    import cv2

    rng = np.random.default_rng(number)
    card = np.clip(150 + rng.normal(0, 12, (4, 4, 1)) + rng.normal(0, 6, 3), 0, 255).astype(np.uint8)
    picture = cv2.resize(card, (64, 64))
    blade = np.clip(rng.normal(0, 18, (6, 6, 1)) + np.array([70, 120, 60]), 0, 255).astype(np.uint8)
    mask = np.zeros((64, 64), np.uint8)
    cv2.ellipse(mask, (rng.normal(32, 3, 2), rng.uniform((36, 22), (60, 44)), rng.uniform(0, 180)), 1, -1)
    picture = cv2.copyTo(cv2.resize(blade, (64, 64)), mask, picture)
    for x, y, radius in rng.integers((18, 18, 1), (46, 46, 4), (4, 3)).tolist():
        cv2.circle(picture, (x, y), radius, (60, 45, 30), -1)
    x, y = rng.integers(0, 64, 2)
    return cv2.add(cv2.resize(picture, shape), grain[y : y + shape[1], x : x + shape[0]])


def generate(parent: Path, count: int, shape: tuple[int, int]) -> Path:
    """The grain makes a 256 px file about as large as PlantVillage's, and a 12 MP file as a phone's."""
    from orchestrator.data.parallel import in_parallel

    folder = parent / f"{count}-{shape[0]}x{shape[1]}"
    if (folder / "complete").exists():
        return folder
    grain = np.random.default_rng(0).integers(0, 16, (shape[1] + 64, shape[0] + 64, 1), np.uint8).repeat(3, 2)

    def write(number: int) -> None:
        copy = number % COPY_EVERY == 1
        picture = leaf(number - copy, shape, grain)
        path = folder / f"class{(number - copy) % CLASSES}" / f"{number}.jpg"
        Image.fromarray(picture[:, ::-1] if copy else picture).save(path, quality=70 if copy else 90)

    for label in range(CLASSES):
        (folder / f"class{label}").mkdir(parents=True, exist_ok=True)
    for _ in in_parallel(write, range(count)):
        pass
    (folder / "complete").touch()
    return folder


def work(job: str, folder: str) -> None:
    """The measured process."""
    copies = None
    if job == "stock":
        for file in Path(folder).glob("*/*.jpg"):
            np.asarray(Image.open(file).convert("RGB").resize((SIZE, SIZE), Image.Resampling.BILINEAR))
    else:
        from orchestrator.data.catalogue import catalogue
        from orchestrator.study.source import DataSpec

        found = catalogue(DataSpec(source=folder))
        copies = len(found) - int(found.certain_groups.max()) - 1
        if job == "prepare":
            from orchestrator.data.pixels import pixels

            pixels(found, SIZE, "color")
    usage = resource.getrusage(resource.RUSAGE_SELF)
    peak = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    print(json.dumps({"cpu": usage.ru_utime + usage.ru_stime, "peak": peak, "copies": copies}))


def measure(title: str, job: str, folder: Path, cache: Path) -> dict[str, float]:
    started = time.perf_counter()
    output = subprocess.check_output(
        [sys.executable, __file__, "--work", job, str(folder)],
        env=os.environ | {"ORCHESTRATE_CACHE": str(cache)},
    )
    row = json.loads(output) | {"wall": time.perf_counter() - started}
    copies = "" if row["copies"] is None else f", {row['copies']:,} copies found"
    print(f"{title}: {row['wall']:.1f} s, {row['cpu']:.1f} s of CPU, peak {row['peak'] / 1e9:.2f} GB{copies}")
    return row


def prepare(images: Path, cache: Path, count: int = 54_000, side: int = 256) -> None:
    folder = generate(images, count, (side, side))
    for run in ("first", "second"):
        measure(f"{count:,} images of {side} px, {run} time", "prepare", folder, cache)


def scale(images: Path, cache: Path, count: int = 54_000, side: int = 64) -> None:
    """Small images are cheaper to make, and the harder case: less linear decoding hides the copy search."""
    folders = {number: generate(images, number, (side, side)) for number in (count, 10 * count)}
    small, large = (
        measure(f"{number:,} images of {side} px", "catalogue", folder, cache)
        for number, folder in folders.items()
    )
    print(f"Ten times the images take {large['cpu'] / small['cpu']:.1f} times the CPU time")


def photos(images: Path, cache: Path, count: int = 200, side: int = PHOTO[0]) -> None:
    folder = generate(images, count, (side, side * PHOTO[1] // PHOTO[0]))
    megabytes = sum(file.stat().st_size for file in folder.glob("*/*.jpg")) / count / 1e6
    stock = measure(f"{count} photos of {megabytes:.1f} MB, full decode and resize", "stock", folder, cache)
    ours = measure("The same, catalogued and prepared", "prepare", folder, cache)
    print(f"{stock['wall'] / ours['wall']:.1f} times as fast; by CPU time, {stock['cpu'] / ours['cpu']:.1f}")


def main() -> None:
    rows = {row.__name__: row for row in (prepare, scale, photos)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("row", choices=rows)
    parser.add_argument("--count", type=int, help="number of images")
    parser.add_argument("--side", type=int, help="their width in pixels")
    parser.add_argument("--images", type=Path, help="a folder to keep the generated images in")
    options = parser.parse_args()
    sizes = {key: value for key in ("count", "side") if (value := getattr(options, key))}
    with tempfile.TemporaryDirectory() as scratch:
        rows[options.row]((options.images or Path(scratch)).absolute(), Path(scratch) / "cache", **sizes)


if __name__ == "__main__":
    work(*sys.argv[2:]) if sys.argv[1:2] == ["--work"] else main()
