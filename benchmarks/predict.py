"""Time `orchestrate predict` against a plain timm and Pillow loop: whole processes, on the same photos.

python benchmarks/predict.py FOLDER_OF_PHOTOS [--photos 1000] [--model mobilenetv2_100]
"""

import argparse
import csv
import os
import resource
import subprocess
import sys
import tempfile
import time
from itertools import cycle, islice
from pathlib import Path

import safetensors.torch
import timm
import torch

from orchestrator.data.images import find_images
from orchestrator.ledger.models import ModelCard, write_model
from orchestrator.study.defaults import Defaults
from orchestrator.study.recipe import Recipe
from orchestrator.training.model import build

SIZE = 224
PLAIN_LOOP = f"""
import sys
from pathlib import Path

import timm, torch
from PIL import Image
from torchvision import transforms

name, weights, folder, step = sys.argv[1:]
model = timm.create_model(name, checkpoint_path=weights).eval()
normalise = transforms.Normalize(model.pretrained_cfg["mean"], model.pretrained_cfg["std"])
transform = transforms.Compose([transforms.Resize(({SIZE}, {SIZE})), transforms.ToTensor(), normalise])
paths = sorted(Path(folder).iterdir())
print("path,label,confidence")
with torch.inference_mode():
    for start in range(0, len(paths), int(step)):
        batch = paths[start : start + int(step)]
        images = torch.stack([transform(Image.open(path).convert("RGB")) for path in batch])
        for path, confidence, label in zip(batch, *model(images).softmax(1).max(1)):
            print(f"{{path}},{{label}},{{confidence:.4f}}")
"""


def save_both(name, folder):
    """timm's ImageNet classifier, once as timm's own file and once as a model folder."""
    network = timm.create_model(name, pretrained=True)
    safetensors.torch.save_file(network.state_dict(), folder / "timm.safetensors")
    recipe = Defaults().resolve(Recipe(model=name), True, image_size=SIZE, micro_batch=32)
    ours = build(recipe, network.num_classes, (str(folder / "timm.safetensors"),))
    ours.head[-1].load_state_dict(network.get_classifier().state_dict())
    state = ours.to(memory_format=torch.contiguous_format).state_dict()
    classes = [str(label) for label in range(network.num_classes)]
    card = ModelCard(
        classes=classes,
        recipe=recipe,
        temperature=1,
        arm="benchmark",
        trial=0,
        stage="repeat",
        data="ImageNet",
    )
    write_model(folder / "model", card, safetensors.torch.save(state))


def measure(arguments):
    """Seconds, CPU seconds and labels."""
    # Importing orchestrator has set this here, and the plain loop is to have torch's own default.
    environment = {name: value for name, value in os.environ.items() if name != "OMP_WAIT_POLICY"}
    start, used = time.perf_counter(), sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
    done = subprocess.run(
        [sys.executable, *map(str, arguments)], stdout=subprocess.PIPE, text=True, check=True, env=environment
    )
    seconds, used = time.perf_counter() - start, sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - used
    return seconds, used, [row["label"] for row in csv.DictReader(done.stdout.splitlines())]


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path)
    parser.add_argument("--photos", type=int, default=1000, help="taken again if the folder has fewer")
    parser.add_argument("--model", default="mobilenetv2_100")
    parser.add_argument("--batches", type=int, nargs="+", default=[1, 4], help="for the plain loop")
    args = parser.parse_args()
    if not (found := find_images(args.folder.resolve())):
        parser.error(f"{args.folder} holds no photos")

    print(f"{args.model}: {args.photos} photos on {os.cpu_count()} cores", flush=True)
    with tempfile.TemporaryDirectory() as temporary:
        work, photos = Path(temporary), Path(temporary, "photos")
        photos.mkdir()
        spread = found[:: max(1, len(found) // args.photos)]
        for number, photo in enumerate(islice(cycle(spread), args.photos)):
            (photos / f"{number:06}{photo.suffix}").symlink_to(photo)
        save_both(args.model, work)
        ours, used, labels = measure(["-m", "orchestrator", "predict", work / "model", photos])
        print(f"orchestrate predict      {ours:5.1f} s ({used:5.1f} s of CPU)", flush=True)
        for step in args.batches:
            seconds, used, plain = measure(
                ["-c", PLAIN_LOOP, args.model, work / "timm.safetensors", photos, step]
            )
            same = sum(a == b for a, b in zip(labels, plain, strict=True))
            print(
                f"plain loop, batch of {step:<3} {seconds:5.1f} s ({used:5.1f} s of CPU)   "
                f"ours is {seconds / ours:.2f}× as fast; {same} labels agree",
                flush=True,
            )


if __name__ == "__main__":
    main()
