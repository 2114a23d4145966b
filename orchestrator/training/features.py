"""A frozen backbone's features, computed once per image and view and kept in the cache."""

import copy
import math
from collections.abc import Callable, Iterator
from functools import cache, partial
from pathlib import Path

import numpy as np
import torch
from torch import nn

from orchestrator.cache import Build, write_array
from orchestrator.hashing import key_of, seed_of
from orchestrator.study.recipe import Recipe
from orchestrator.training import precision
from orchestrator.training.augment import draw
from orchestrator.training.folding import fold_batch_norms
from orchestrator.training.inputs import Features, Images, chunks
from orchestrator.training.model import Backbone

VERSION = 1
PLAIN = -1

Store = Callable[[str, str, Build, int, bool], Path | None]
"""`cache.cached`, or its counterpart for a cluster."""


def features(
    backbone: Backbone, recipe: Recipe, pixels: Path, weights_key: str, device: torch.device, store: Store
) -> Features:
    """Workers that need the same features share the work: each takes the views that no other has begun."""
    images = Images(pixels, recipe.augmentation, device)
    reading = (
        "multiscale" if backbone.multiscale else (backbone.reads_map, backbone.pools and backbone.reads_map)
    )
    identity = (VERSION, pixels.stem, recipe.model, weights_key, recipe.separable, reading)
    views = [PLAIN, *range(recipe.stored_views)]
    shape = (len(images.pixels), *backbone.shape)
    piece = max(2, 64 * 224**2 // images.pixels.shape[1] ** 2) if device.type == "cuda" else 8

    @cache
    def folded() -> nn.Module:
        return fold_batch_norms(copy.deepcopy(backbone).eval(), images.pixels.shape[1]).to(device)

    def entry(view: int, wait: bool) -> Path | None:
        # Scores come from the plain view, so it keeps full precision and matches the saved model.
        dtype = np.dtype(np.float32 if view == PLAIN else np.float16)
        half = None if view == PLAIN else precision.half_type(device, recipe.precision)
        name = (
            key_of(identity, view, view != PLAIN and (recipe.augmentation.model_dump(), recipe.precision))
            + ".npy"
        )
        computed = _computed(folded, images, view, half, piece)
        write = partial(write_array, shape=shape, dtype=dtype, rows=computed)
        return store("features", name, write, math.prod(shape) * dtype.itemsize, wait)

    begun = [entry(view, wait=False) for view in views]
    files = [file or entry(view, wait=True) for view, file in zip(views, begun, strict=True)]
    plain, *augmented = filter(None, files)
    return Features(plain, augmented, device)


@torch.no_grad()
def _computed(
    folded: Callable[[], nn.Module], images: Images, view: int, half: torch.dtype | None, piece: int
) -> Iterator[np.ndarray]:
    device, count = images.device, len(images.pixels)
    backbone = folded()
    random = None if view == PLAIN else np.random.default_rng(seed_of("view", view))
    for rows in chunks(np.arange(count), piece):
        batch = images.batch(rows, draw(random, len(rows)) if random else None)
        with precision.mixed(device, half) if half else precision.full(device):
            computed = backbone(batch)
        yield computed.float().cpu().numpy()
