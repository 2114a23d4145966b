"""Score and time `preprocess: segmented` against PlantVillage's own masks, on one thread.

python benchmarks/segmentation.py --data FOLDER_WITH_THE_SAMPLE_SETS
"""

import argparse
import time
from pathlib import Path

import cv2
import numpy as np
from PIL import Image

from orchestrator.data.preprocess import segmented
from orchestrator.data.segmentation import leaf_mask

# The official files are JPEGs, whose black background is not quite black.
BLACK = 20


def load_pairs(raw, size):
    """Each photograph that has an official masked version, with the mask of that version."""
    pairs = []
    for masked in sorted(raw.glob("segmented/*/*")):
        name = masked.stem.removesuffix("_final_masked").split("___")[-1]
        (photo,) = (raw / "color" / masked.parent.name).glob(f"*{name}.*")
        pairs.append((read(photo, size), foreground(read(masked, size))))
    return pairs


def read(path, size):
    with Image.open(path) as image:
        return np.asarray(image.convert("RGB").resize((size, size), Image.Resampling.BILINEAR))


def foreground(image):
    return image.max(axis=2) > BLACK


def overlap(photo, official):
    """Intersection over union, and the share of the official leaf that is kept."""
    ours = leaf_mask(photo) > 0
    shared = (ours & official).sum()
    return shared / (ours | official).sum(), shared / official.sum()


def milliseconds_per_image(photos):
    start = time.process_time()
    for photo in photos:
        segmented(photo)
    return 1000 * (time.process_time() - start) / len(photos)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--data", type=Path, required=True, help="the folder that holds plantvillage/")
    raw = parser.parse_args().data / "plantvillage" / "raw"
    if not (raw / "segmented").is_dir():
        parser.error(f"{raw / 'segmented'} is not a folder")
    cv2.setNumThreads(1)
    print("px   images  mean IoU  tuned half  other half  leaf kept  ms per image")
    for size in (128, 256, 299):
        pairs = load_pairs(raw, size)
        iou, kept = np.transpose([overlap(*pair) for pair in pairs])
        cost = milliseconds_per_image([photo for photo, _ in pairs])
        # The thresholds were chosen on every second image, from the first.
        halves = f"{iou[::2].mean():10.3f}  {iou[1::2].mean():10.3f}"
        print(f"{size}  {len(pairs):6}  {iou.mean():8.3f}  {halves}  {kept.mean():9.1%}  {cost:12.2f}")


if __name__ == "__main__":
    main()
