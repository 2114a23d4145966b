"""One trial of the expert's sweep."""

import math
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import timm
import torch
from PIL import Image
from torch import Tensor, nn
from torch.nn.functional import cross_entropy
from torchvision import transforms
from workloads import BATCH_SIZE, Task

MEAN = 255 * torch.tensor(timm.data.IMAGENET_DEFAULT_MEAN).view(3, 1, 1)
STD = 255 * torch.tensor(timm.data.IMAGENET_DEFAULT_STD).view(3, 1, 1)
ROTATE_FLIP = transforms.Compose(
    [
        transforms.RandomAffine(degrees=180, translate=(0.1, 0.1)),
        transforms.RandomHorizontalFlip(),
        transforms.RandomVerticalFlip(),
    ]
)


def as_batch(pixels: np.ndarray, augment: str = "none") -> Tensor:
    """N × H × W × 3 bytes are channels-last already."""
    if augment == "rotate_flip":
        pixels = np.stack([ROTATE_FLIP(Image.fromarray(image)) for image in pixels])
    return torch.tensor(pixels).permute(0, 3, 1, 2).float().sub_(MEAN).div_(STD)


def network(task: Task, dropout: float = 0) -> nn.Module:
    model = timm.create_model(
        task.row.model, pretrained=True, num_classes=len(task.classes), drop_rate=dropout
    )
    # timm's own start for these heads is sized for 1,000 classes, and gives a few classes huge logits.
    model.get_classifier().reset_parameters()
    if task.row.freeze:
        model.requires_grad_(False)
        model.get_classifier().requires_grad_(True)
    return model.to(memory_format=torch.channels_last)


def train(
    config: dict[str, float], task: Task, pixels: dict[str, np.ndarray], weights: Path, float32: bool
) -> Iterator[dict[str, float]]:
    """Yields each epoch's scores, and keeps the best epoch in `weights`."""
    torch.manual_seed(task.seed)
    mixed = not float32 and torch.cpu._is_avx512_bf16_supported()
    row, model = task.row, network(task, config["dropout"])
    labels, truth = torch.tensor(task.labels["train"]), torch.tensor(task.labels["validation"])
    batches = math.ceil(len(labels) / BATCH_SIZE)
    optimizer = torch.optim.AdamW(
        [p for p in model.parameters() if p.requires_grad], config["lr"], fused=True
    )
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, batches * row.epochs)
    best = (-1.0, 0.0)
    for _ in range(row.epochs):
        model.train()
        if row.freeze:
            for module in model.modules():
                if isinstance(module, nn.BatchNorm2d):
                    module.eval()
        for rows in torch.randperm(len(labels)).tensor_split(batches):
            images = as_batch(pixels["train"][rows.numpy()], row.augment)
            with torch.autocast("cpu", enabled=mixed):
                loss = cross_entropy(model(images), labels[rows])
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            schedule.step()
        with torch.autocast("cpu", enabled=mixed):
            found = logits(model, pixels["validation"]).float()
        accuracy, loss = (found.argmax(1) == truth).float().mean().item(), cross_entropy(found, truth).item()
        if (accuracy, -loss) > best:
            best = (accuracy, -loss)
            torch.save(model.state_dict(), weights)
        yield {"val_accuracy": accuracy, "val_loss": loss, "best_accuracy": best[0], "best_loss": -best[1]}


@torch.inference_mode()
def logits(model: nn.Module, pixels: np.ndarray, batch_size: int = 8) -> Tensor:
    """Small batches stay in the processor's cache."""
    model.eval()
    starts = range(0, len(pixels), batch_size)
    return torch.cat([model(as_batch(pixels[start : start + batch_size])) for start in starts])


def predicted(task: Task, pixels: np.ndarray, weights: Path) -> list[int]:
    model = network(task)
    model.load_state_dict(torch.load(weights))
    return logits(model, pixels).argmax(1).tolist()
