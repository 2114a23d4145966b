"""The time of a whole epoch, on the GPU if there is one and otherwise on one core. Needs no Ray or MLflow.

    python -m benchmarks.steps [MODEL...] [--batch-size N] [--images N] [--validation N] [--only CONTENDER...]

On a GPU the epoch is the size of PlantVillage's, with validation. The images are generated. Each contender has a
process of its own. They all warm up at once, and are then timed one after another.
"""

import argparse
import multiprocessing
import tempfile
import time
from collections.abc import Callable, Iterable
from concurrent.futures import ProcessPoolExecutor
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from threading import Barrier, Lock

import numpy as np
import timm
import torch
from PIL import Image
from torch.nn.functional import cross_entropy
from torch.utils.data import DataLoader, Subset
from torchvision import datasets, transforms

from orchestrator.study.defaults import Defaults
from orchestrator.study.recipe import Recipe
from orchestrator.training import graphs, precision
from orchestrator.training.allocator import keep_freed_pages
from orchestrator.training.job import Epoch, Job
from orchestrator.training.trial import start

MODELS = (
    *("mobilenetv2_100", "efficientnet_b0", "resnet18", "vgg16"),
    *("inception_v3", "inception_resnet_v2", "legacy_xception"),
)
DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
ON_GPU = DEVICE.type == "cuda"
CLASSES, DISTINCT = 38, 2048 if ON_GPU else 256

Batches = Iterable[tuple[torch.Tensor, torch.Tensor]]
RunEpoch = Callable[[], object]


@dataclass(frozen=True)
class Task:
    model: str
    size: int
    batch: int
    images: int
    validation: int


def pictures(size: int) -> np.ndarray:
    coarse = np.random.default_rng(0).integers(0, 256, (DISTINCT, 32, 32, 3), np.uint8)
    return np.stack([Image.fromarray(picture).resize((size, size)) for picture in coarse])


def plain_epoch(
    network: torch.nn.Module,
    optimizer: torch.optim.Optimizer,
    training: Batches,
    validation: Batches,
    half: torch.dtype | None = None,
) -> float:
    network.train()
    for inputs, labels in training:
        optimizer.zero_grad()
        with precision.mixed(DEVICE, half):
            loss = cross_entropy(network(inputs.to(DEVICE)), labels.to(DEVICE))
        loss.backward()
        optimizer.step()
    network.eval()
    with torch.no_grad(), precision.mixed(DEVICE, half):
        return float(sum((network(x.to(DEVICE)).argmax(1) == y.to(DEVICE)).sum() for x, y in validation))


def stock(task: Task, folder: Path) -> RunEpoch:
    """The loop of stock.py without augmentation, and with four loading processes where a GPU does the training."""
    (folder / "class").mkdir()
    for number, picture in enumerate(pictures(256)):
        Image.fromarray(picture).save(folder / f"class/{number}.jpg")
    normalize = transforms.Normalize(timm.data.IMAGENET_DEFAULT_MEAN, timm.data.IMAGENET_DEFAULT_STD)
    resize = transforms.Resize((task.size, task.size))
    files = datasets.ImageFolder(folder, transforms.Compose([resize, transforms.ToTensor(), normalize]))
    loading = {"num_workers": 4, "multiprocessing_context": "fork"} if ON_GPU else {}

    def loader(count: int) -> Batches:
        return DataLoader(Subset(files, np.arange(count) % DISTINCT), task.batch, **loading)

    network = timm.create_model(task.model, num_classes=CLASSES).to(DEVICE)
    epoch = partial(plain_epoch, network, torch.optim.AdamW(network.parameters()))
    epoch(loader(2 * task.batch), loader(task.batch))
    return partial(epoch, loader(task.images), loader(task.validation))


def compiled(task: Task, folder: Path) -> RunEpoch:
    """torch.compile with its own CUDA graphs, in mixed precision, on one batch that is already on the device."""
    network = timm.create_model(task.model, num_classes=CLASSES).to(DEVICE, memory_format=torch.channels_last)
    optimizer = torch.optim.AdamW(network.parameters(), fused=True)
    inputs = torch.rand(task.batch, task.size, task.size, 3, device=DEVICE).permute(0, 3, 1, 2)
    one = [(inputs, torch.arange(task.batch, device=DEVICE) % CLASSES)]
    network.compile(mode="reduce-overhead")
    epoch = partial(plain_epoch, network, optimizer, half=precision.half_type(DEVICE, "mixed"))
    epoch(one * 4, one * 4)
    return partial(epoch, one * round(task.images / task.batch), one * round(task.validation / task.batch))


def ours(
    task: Task, folder: Path, compile_after: float = np.inf, room: float = np.inf, **settings: object
) -> RunEpoch:
    """A trial's own loop, on every layer unless told otherwise, with augmentation and averaging. One epoch warms up."""
    keep_freed_pages()
    graphs.COMPILE_AFTER_SECONDS = compile_after
    np.save(pixels := folder / "pixels.npy", pictures(task.size))
    sizes = {"image_size": task.size, "batch_size": task.batch, "micro_batch": task.batch}
    recipe = Defaults().resolve(Recipe(model=task.model, **settings, **sizes), batch_norm=False)
    train, validation = (np.arange(count) % DISTINCT for count in (task.images, task.validation))
    labels = np.arange(DISTINCT) % CLASSES
    job = Job(recipe, 0, CLASSES, labels, pixels, train, validation, resident_bytes=room)

    def store(kind: str, name: str, write: Callable[[Path], None], *_: object) -> Path:
        write(folder / name)
        return folder / name

    _, trainer = start(job, DEVICE, store=store)
    epochs = (event for event in trainer.run() if isinstance(event, Epoch))
    next(epochs)
    graph, wanted = trainer.graphed.trusted.get(task.batch), np.isfinite(compile_after)
    if ON_GPU and not (graph and graph.compiled == wanted):
        print(f"Our steps did not run as a {'compiled ' * int(wanted)}graph.", flush=True)
    return partial(next, epochs)


CONTENDERS: dict[str, Callable[[Task, Path], RunEpoch]] = {
    "stock": stock,
    "ours": ours,
    "compiled": compiled,
    "ours-compiled": partial(ours, compile_after=10),
    "ours-from-host": partial(ours, room=0),
    "ours-two-stages": partial(ours, trained_stages=2),
    "ours-head-only": partial(ours, freeze=True),
}


def timed(contender: str, task: Task, all_warm: Barrier, turn: "Lock | None") -> tuple[float, float]:
    """The seconds that it took to get ready, and those of one epoch."""
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as folder:
        began = time.perf_counter()
        try:
            epoch = CONTENDERS[contender](task, Path(folder))
            ready = time.perf_counter() - began
        finally:
            all_warm.wait()
        with turn or nullcontext():
            began = time.perf_counter()
            epoch()
            if ON_GPU:
                torch.cuda.synchronize()
            seconds = time.perf_counter() - began
    return ready, seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    models = ["efficientnet_b0"] if ON_GPU else MODELS
    parser.add_argument("models", nargs="*", default=models, metavar="MODEL", help="timm names")
    parser.add_argument("--batch-size", type=int, default=32 if ON_GPU else 16)
    parser.add_argument("--images", type=int, default=43_444 if ON_GPU else 32, help="to train on")
    parser.add_argument("--validation", type=int, default=10_861 if ON_GPU else 0, help="images to score")
    parser.add_argument(
        "--only", nargs="+", choices=CONTENDERS, default=list(CONTENDERS)[: None if ON_GPU else 2]
    )
    parser.add_argument(
        "--together", action="store_true", help="time them all at once, as trials that share a GPU"
    )
    args = parser.parse_args()
    print(torch.cuda.get_device_name() if ON_GPU else "One CPU core", f"with torch {torch.__version__}")
    context = multiprocessing.get_context("spawn")
    for model in args.models:
        size = timm.get_pretrained_cfg(model).input_size[-1]
        task = Task(model, size, args.batch_size, args.images, args.validation)
        print(f"\n{model} at {size} px, batch {task.batch}, {task.images:,} + {task.validation:,} images")
        print(f"{'':16}{'epoch, s':>10}{'images/s':>10}{'warm-up, s':>12}", flush=True)
        with context.Manager() as manager, ProcessPoolExecutor(len(args.only), context) as pool:
            turn = None if args.together else manager.Lock()
            run = partial(timed, task=task, all_warm=manager.Barrier(len(args.only)), turn=turn)
            for name, (ready, seconds) in zip(args.only, pool.map(run, args.only), strict=True):
                print(f"{name:16}{seconds:10.2f}{task.images / seconds:10,.1f}{ready:12.0f}", flush=True)


if __name__ == "__main__":
    main()
