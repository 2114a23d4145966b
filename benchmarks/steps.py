"""Training images per second, on the GPU if there is one and otherwise on one core. Needs no Ray or MLflow.

    python benchmarks/steps.py [MODEL...] [--batch-sizes N...] [--images N] [--only CONTENDER...]

Each contender has a process of its own, and trains on generated images: one epoch to warm up, one that is timed.
"""

import argparse
import multiprocessing
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
import timm
import torch
from PIL import Image
from torch.nn.functional import cross_entropy
from torchvision import datasets, transforms

from orchestrator.study.defaults import Defaults
from orchestrator.study.recipe import Recipe
from orchestrator.training import precision
from orchestrator.training.allocator import keep_freed_pages
from orchestrator.training.job import Job
from orchestrator.training.trial import start

MODELS = (
    *("mobilenetv2_100", "efficientnet_b0", "resnet18", "vgg16"),
    *("inception_v3", "inception_resnet_v2", "legacy_xception"),
)
CLASSES, DISTINCT = 38, 256
DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
ON_GPU = DEVICE.type == "cuda"


def pictures(size: int) -> np.ndarray:
    coarse = np.random.default_rng(0).integers(0, 256, (DISTINCT, 32, 32, 3), np.uint8)
    return np.stack([Image.fromarray(picture).resize((size, size)) for picture in coarse])


def stock(model: str, size: int, batch: int, images: int, folder: Path) -> Callable[[], object]:
    """As torchvision's tutorial has it, with its four loading processes where a GPU does the training."""
    (folder / "class").mkdir()
    for number, picture in enumerate(pictures(256)):
        Image.fromarray(picture).save(folder / f"class/{number}.jpg")
    normalize = transforms.Normalize(timm.data.IMAGENET_DEFAULT_MEAN, timm.data.IMAGENET_DEFAULT_STD)
    files = datasets.ImageFolder(
        folder, transforms.Compose([transforms.Resize((size, size)), transforms.ToTensor(), normalize])
    )
    data = torch.utils.data.Subset(files, np.arange(images) % DISTINCT)
    loader = torch.utils.data.DataLoader(data, batch, shuffle=True, num_workers=4 * ON_GPU)
    network = timm.create_model(model, num_classes=CLASSES).to(DEVICE)
    optimizer = torch.optim.AdamW(network.parameters())

    def epoch() -> None:
        for inputs, labels in loader:
            optimizer.zero_grad()
            cross_entropy(network(inputs.to(DEVICE)), labels.to(DEVICE)).backward()
            optimizer.step()

    return epoch


def ours(model: str, size: int, batch: int, images: int, folder: Path) -> Callable[[], object]:
    """The trial's own loop, with the default augmentation and weight averaging."""
    keep_freed_pages()
    np.save(folder / "pixels.npy", pictures(size))
    recipe = Recipe(model=model, init="scratch", image_size=size, batch_size=batch, micro_batch=batch)
    rows, labels = np.arange(images) % DISTINCT, np.arange(DISTINCT) % CLASSES
    recipe = Defaults().resolve(recipe, batch_norm=False)
    job = Job(recipe, 0, CLASSES, labels, folder / "pixels.npy", rows, rows[:2], resident_bytes=np.inf)
    _, trainer = start(job, DEVICE)
    return lambda: list(trainer._train(np.random.default_rng(0)))


def limit(model: str, size: int, batch: int, images: int, folder: Path) -> Callable[[], object]:
    """One batch, again and again. On a GPU the network is compiled and replayed as a CUDA graph."""
    keep_freed_pages()
    network = timm.create_model(model, num_classes=CLASSES).to(DEVICE, memory_format=torch.channels_last)
    optimizer = torch.optim.AdamW(network.parameters(), fused=True)
    forward = torch.compile(network, mode="reduce-overhead", disable=not ON_GPU)
    inputs = torch.rand(batch, size, size, 3, device=DEVICE).permute(0, 3, 1, 2)
    labels = torch.arange(batch, device=DEVICE) % CLASSES

    def epoch() -> None:
        for _ in range(images // batch):
            with precision.mixed(DEVICE, precision.half_type(DEVICE, "mixed")):
                loss = cross_entropy(forward(inputs), labels)
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()

    return epoch


CONTENDERS = {contender.__name__: contender for contender in (stock, ours, limit)}


def rate(contender: str, model: str, size: int, batch: int, images: int) -> float:
    if not ON_GPU:
        torch.set_num_threads(1)
    images = batch * max(1, images // batch)
    with tempfile.TemporaryDirectory() as folder:
        epoch = CONTENDERS[contender](model, size, batch, images, Path(folder))
        for _ in range(2):
            before = time.perf_counter()
            epoch()
            if ON_GPU:
                torch.cuda.synchronize()
        return images / (time.perf_counter() - before)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("models", nargs="*", default=MODELS, metavar="MODEL", help="timm names")
    parser.add_argument("--batch-sizes", nargs="+", type=int, default=[32, 96, 180] if ON_GPU else [16])
    parser.add_argument("--images", type=int, default=4000 if ON_GPU else 32, help="in an epoch")
    parser.add_argument("--only", nargs="+", choices=CONTENDERS, default=list(CONTENDERS)[: 2 + ON_GPU])
    args = parser.parse_args()
    print(torch.cuda.get_device_name() if ON_GPU else "One CPU core", flush=True)
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), max_tasks_per_child=1) as pool:
        for model in args.models:
            size = timm.get_pretrained_cfg(model).input_size[-1]
            for batch in args.batch_sizes:
                rates = {
                    name: pool.submit(rate, name, model, size, batch, args.images).result()
                    for name in args.only
                }
                figures = [
                    f"{name} {found:,.1f}/s ({args.images / found:.1f} s)" for name, found in rates.items()
                ]
                print(f"{model} at {size} px, batch {batch}:", ", ".join(figures), flush=True)


if __name__ == "__main__":
    main()
