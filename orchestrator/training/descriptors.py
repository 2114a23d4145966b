"""A photo's descriptor: what a network's two middle stages see in it, averaged over the photo.

These tell one crop and setting from another far better than the last stage, which has learnt to ignore both.
"""

import copy
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from orchestrator.hashing import key_of
from orchestrator.training import precision
from orchestrator.training.backbone import AnyBackbone
from orchestrator.training.familiarity import evenly
from orchestrator.training.features import Store
from orchestrator.training.folding import fold_batch_norms
from orchestrator.training.inputs import Features, Images, Inputs, chunks
from orchestrator.training.job import Job
from orchestrator.training.network_stages import has_channels_last, stages_of

VERSION = 1
MIDDLE = slice(-3, -1)
_pass = threading.local()


class Describing(nn.Module):
    """A backbone that gives each image's descriptor beside its features, from the same pass."""

    def __init__(self, backbone: AnyBackbone, size: int) -> None:
        """Takes `backbone` over, and folds its batch norms."""
        super().__init__()
        self.backbone = fold_batch_norms(backbone.eval(), size)
        self.columns = _columns(backbone, size) if backbone.multiscale else []
        self.channels_last = any(map(has_channels_last, backbone.modules()))
        for stage in [] if self.columns else stages_of(backbone)[MIDDLE]:
            stage.register_forward_hook(self._note)

    def forward(self, images: Tensor) -> tuple[Tensor, Tensor]:
        _pass.means = []
        features = self.backbone(images)
        parts = _pass.means or [features[:, span] for span in self.columns]
        # A network whose stages are unknown is described by its last.
        return features, torch.cat(parts or [features.mean((2, 3)) if features.ndim == 4 else features], 1)

    def _note(self, _stage: nn.Module, _inputs: Any, output: Any) -> None:
        if isinstance(output, Tensor) and output.ndim in (3, 4):
            _pass.means.append(
                output.mean(1 if output.ndim == 3 else (1, 2) if self.channels_last else (2, 3))
            )


def describe_training_images(
    job: Job, backbone: AnyBackbone, inputs: Inputs, most: int, device: torch.device, store: Store
) -> tuple[np.ndarray, np.ndarray]:
    """The rows of at most `most` of the job's training images, and their descriptors."""
    rows, size = evenly(job.train, most), job.recipe.image_size
    if not (job.recipe.freeze and isinstance(inputs, Features)):
        if job.recipe.trained_stages == 1:  # The descriptor begins among the frozen stages.
            backbone.parts[0].start_after(None)
            inputs = (
                inputs if isinstance(inputs, Images) else Images(job.pixels, job.recipe.augmentation, device)
            )
        return rows, np.concatenate([*_computed(backbone, inputs, rows, size, device)])
    if backbone.multiscale:
        stored = inputs.plain[rows]
        return rows, np.hstack([stored[:, span] for span in _columns(backbone, size)])

    # A frozen trial takes seconds, so all those of one backbone share a pass over a sample of the images.
    def write(path: Path) -> None:
        images = Images(job.pixels, job.recipe.augmentation, device)
        with path.open("wb") as file:
            np.save(file, np.concatenate([*_computed(backbone, images, sample, size, device)]))

    sample = evenly(np.arange(len(job.labels)), most)
    name = key_of("descriptors", VERSION, job.pixels.stem, job.recipe.model, job.weights_key, most) + ".npy"
    trained = np.isin(sample, job.train)
    return sample[trained], np.load(str(store("features", name, write, 0, True)))[trained]


@torch.no_grad()
def _computed(
    backbone: AnyBackbone, images: Inputs, rows: np.ndarray, size: int, device: torch.device
) -> Iterator[np.ndarray]:
    describing = Describing(copy.deepcopy(backbone).cpu(), size).to(device)
    for batch in chunks(rows, max(2, 8 * 224**2 // size**2)):
        with precision.full(device):
            described = describing(images.batch(batch))[1]
        yield described.cpu().numpy()


@torch.no_grad()
def _columns(backbone: AnyBackbone, size: int) -> list[slice]:
    """Where the middle stages' means are in the first backbone's features, which end in each mean and maximum."""
    first = backbone.parts[0]
    widths = [stage.shape[1] for stage in first.stages(first.mean.new_zeros(1, 3, size, size))[1]]
    starts = [first.shape[0] - 2 * sum(widths[at:]) for at in range(len(widths))]
    spans = [slice(start, start + width) for start, width in zip(starts, widths, strict=True)]
    return spans[MIDDLE] or spans
