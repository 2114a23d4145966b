"""Measures how well, and how fast, photos of one leaf are found.

    python benchmarks/grouping.py leak PLANTVILLAGE          # against its leaf ids, which are hidden
    python benchmarks/grouping.py leak PLANTVILLAGE --probe  # and what the leak does to a linear probe
    python benchmarks/grouping.py time --count 54000         # generated photos: first, again, and with 5 more

Each timing is a new process with a cache of its own, and includes Python's start and the check of every file.
"""

import argparse
import json
import os
import resource
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path

import cv2
import numpy as np
from PIL import Image

from orchestrator.data.catalogue import Catalogue, catalogue
from orchestrator.data.images import load_image
from orchestrator.data.parallel import in_parallel
from orchestrator.study.source import DataSpec

SIDE, SHOTS, TEST_SHARE = 256, 4, 0.2
PROBE_MODEL, PROBE_SIZE, PROBE_DRAWS = "vit_small_patch14_dinov2", 224, 10


def leaf_photo(leaf: int, shot: int, side: int = SIDE) -> Image.Image:
    """A leaf with its own outline, veins and spots. Each shot turns, moves, tilts and lights it afresh."""
    own, pose = np.random.default_rng([leaf, 0]), np.random.default_rng([leaf, 1 + shot])
    angles = np.linspace(0, 2 * np.pi, 90)
    waves = sum(own.normal(0, 0.1 / k) * np.cos(k * angles + own.uniform(0, 7)) for k in range(2, 9))
    edge = (1 + waves)[:, None] * np.column_stack(
        [100 * np.cos(angles), own.uniform(55, 80) * np.sin(angles)]
    )
    mottle = cv2.resize(own.normal(0, 9, (20, 20)), (SIDE, SIDE), interpolation=cv2.INTER_CUBIC)
    blade = (own.normal((70, 125, 55), 7) + mottle[..., None]).clip(0, 255).astype(np.uint8)
    for x, reach in own.integers((30, -90), (200, 90), (12, 2)).tolist():
        cv2.line(blade, (x, 128), (x + 35, 128 + reach), (125, 165, 95), 1, cv2.LINE_AA)
    for x, y, radius in own.integers((50, 70, 2), (206, 186, 7), (14, 3)).tolist():
        cv2.circle(blade, (x, y), radius, (80, 55, 30), -1, cv2.LINE_AA)
    mask = cv2.fillPoly(np.zeros((SIDE, SIDE), np.uint8), [np.rint(edge + 128).astype(np.int32)], 1)
    flat = cv2.copyTo(blade, mask, np.full_like(blade, (150, 142, 155)))
    warp = cv2.getRotationMatrix2D((128, 128), pose.uniform(0, 360), pose.uniform(0.9, 1.15))
    warp += pose.normal(0, (0.025, 0.025, 4), (2, 3))
    photo = cv2.warpAffine(flat, warp, (SIDE, SIDE), borderMode=cv2.BORDER_REPLICATE)
    photo = photo * np.float32(pose.uniform(0.88, 1.12)) + pose.integers(-5, 6, (SIDE, SIDE, 1), np.int8)
    return Image.fromarray(photo.clip(0, 255).astype(np.uint8)).resize((side, side))


def agreement(groups: np.ndarray, leaves: Sequence[object]) -> dict[str, float]:
    """Pair precision and recall, and the share of test images expected to have their leaf outside the test set."""
    leaf = np.unique(np.asarray(leaves), return_inverse=True)[1]
    cells, shared = np.unique(np.column_stack([leaf, groups]), axis=0, return_counts=True)
    right, joined, true = (np.sum(n * (n - 1)) for n in (shared, np.bincount(groups), np.bincount(leaf)))
    leak = np.mean(1 - TEST_SHARE ** (np.bincount(cells[:, 0])[leaf] - 1))
    return {"precision": right / max(joined, 1), "recall": right / true, "leak": leak}


def with_ids_hidden(source: Path, folder: Path) -> tuple[Catalogue, np.ndarray]:
    """The images under random names and neutral classes, and each one's leaf, or an empty text."""
    from orchestrator.data.sources.reader import list_source

    listing = list_source(DataSpec(source=str(source)))
    entries = listing.entries
    classes, leaves = sorted({entry.label for entry in entries}), {}
    for entry, number in zip(entries, np.random.default_rng().permutation(len(entries)), strict=True):
        path = f"class{classes.index(entry.label):02}/{number}.jpg"
        (folder / path).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(listing.root / entry.path, folder / path)
        leaves[path] = "".join(entry.leaves)
    found = catalogue(DataSpec(source=str(folder)))
    return found, np.array([leaves[path] for path in found.paths])


def leak(source: Path, probe: bool, scratch: Path) -> None:
    found, leaves = with_ids_hidden(source, scratch / "images")
    known = np.flatnonzero(leaves != "")
    print(f"{len(found):,} images, {len(found.excluded)} left out, {len(known):,} with a known leaf.")
    print(found.grouping)
    for name, groups in (("Copies only", found.certain_groups), ("With guesses", found.groups)):
        print(f"{name}: {_shares(agreement(groups[known], leaves[known]))}")
    if probe:
        features, labels = _features([found.files[row] for row in known]), found.labels[known]
        image, group, leaf = (
            _probe(features, labels, sets) for sets in (known, found.groups[known], leaves[known])
        )
        print(f"Probe: {image:.2%} by image, {group:.2%} by group, {leaf:.2%} by leaf.")
        print(f"{(image - group) / (image - leaf):.0%} of the gap is closed.")


def _features(files: list[str]) -> np.ndarray:
    import timm
    import torch

    model = timm.create_model(PROBE_MODEL, pretrained=True, num_classes=0, img_size=PROBE_SIZE).eval()
    mean, std = (np.float32(model.pretrained_cfg[key]) for key in ("mean", "std"))
    images = ((load_image(file, PROBE_SIZE) / np.float32(255) - mean) / std for file in files)
    with torch.inference_mode():
        return torch.cat([model(torch.from_numpy(image).permute(2, 0, 1)[None]) for image in images]).numpy()


def _probe(features: np.ndarray, labels: np.ndarray, groups: np.ndarray) -> float:
    """Accuracy in five-fold cross-validation by group, averaged over several draws of the folds."""
    from sklearn.linear_model import LogisticRegression
    from sklearn.model_selection import StratifiedGroupKFold, cross_val_predict
    from sklearn.pipeline import make_pipeline
    from sklearn.preprocessing import StandardScaler

    model = make_pipeline(StandardScaler(), LogisticRegression(max_iter=500))
    draws = [StratifiedGroupKFold(5, shuffle=True, random_state=seed) for seed in range(PROBE_DRAWS)]
    return np.mean(
        [cross_val_predict(model, features, labels, groups=groups, cv=cv) == labels for cv in draws]
    )


def timing(count: int, classes: int, scratch: Path) -> None:
    def write(number: int) -> None:
        leaf, shot = divmod(number, SHOTS)
        (folder := scratch / "images" / f"class{leaf % classes}").mkdir(parents=True, exist_ok=True)
        leaf_photo(leaf, shot).save(folder / f"{number}.jpg", quality=85)

    for title, new in (
        ("First run", range(count)),
        ("Again", ()),
        ("5 photos more", range(count, count + 5)),
    ):
        list(in_parallel(write, new))
        started = time.perf_counter()
        output = subprocess.check_output([sys.executable, __file__, "--work", scratch / "images"])
        row = json.loads(output)
        print(
            f"{title}: {time.perf_counter() - started:.1f} s, {row.pop('cpu'):.1f} s of CPU, "
            f"peak {row.pop('peak') / 1e9:.2f} GB, {_shares(row)}"
        )


def work(folder: str) -> None:
    """The measured process."""
    found = catalogue(DataSpec(source=folder))
    usage = resource.getrusage(resource.RUSAGE_SELF)
    peak = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    scores = agreement(found.groups, [int(Path(path).stem) // SHOTS for path in found.paths])
    print(json.dumps({"cpu": usage.ru_utime + usage.ru_stime, "peak": peak} | scores))


def _shares(scores: dict[str, float]) -> str:
    return ", ".join(f"{name} {value:.1%}" for name, value in scores.items())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    rows = parser.add_subparsers(dest="row", required=True)
    quality, speed = rows.add_parser("leak"), rows.add_parser("time")
    quality.add_argument("source", type=Path, help="a copy of PlantVillage with its leaf map")
    quality.add_argument("--probe", action="store_true", help=f"downloads {PROBE_MODEL}")
    speed.add_argument("--count", type=int, default=54_000)
    speed.add_argument("--classes", type=int, default=38)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["ORCHESTRATE_CACHE"] = str(Path(scratch) / "cache")
        if options.row == "leak":
            leak(options.source.resolve(), options.probe, Path(scratch))
        else:
            timing(options.count, options.classes, Path(scratch))


if __name__ == "__main__":
    work(sys.argv[2]) if sys.argv[1:2] == ["--work"] else main()
