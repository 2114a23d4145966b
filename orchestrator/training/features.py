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
from orchestrator.data.parallel import in_parallel
from orchestrator.hashing import key_of, seed_of
from orchestrator.study.recipe import Recipe
from orchestrator.training import precision
from orchestrator.training.augment import draw
from orchestrator.training.folding import fold_batch_norms
from orchestrator.training.inputs import Features, Images, slices
from orchestrator.training.model import Backbone

VERSION = 2
GPU_PIXELS, CPU_PIXELS = 64 * 224**2, 4 * 224**2
"""In one batch. A CPU's stays within its cache."""
PLAIN = -1

Store = Callable[[str, str, Build, int, bool], Path | None]
"""`cache.cached`, or its counterpart for a cluster."""


def features(
    backbone: Backbone,
    recipe: Recipe,
    pixels: Path,
    weights_key: str,
    device: torch.device,
    store: Store,
    tested: np.ndarray | None = None,
) -> Features:
    """The stored features of these pixels, computed if need be.

    They are computed in the recipe's precision, but in full for the rows that are `tested`, so that a test score is
    that of the saved model. Workers that need the same features each take the views that no other has begun.
    """
    images = Images(pixels, recipe.augmentation, device)
    every = np.arange(len(images.pixels))
    reading = (
        "multiscale" if backbone.multiscale else (backbone.reads_map, backbone.pools and backbone.reads_map)
    )
    identity = (VERSION, pixels.stem, recipe.model, weights_key, recipe.separable, reading)

    @cache
    def folded() -> nn.Module:
        return fold_batch_norms(copy.deepcopy(backbone).eval(), images.pixels.shape[1]).to(device)

    def entry(view: int, rows: np.ndarray, mode: str, wait: bool = True) -> Path | None:
        dtype, shape = np.dtype(np.float32 if view == PLAIN else np.float16), (len(rows), *backbone.shape)
        ranges = view != PLAIN and recipe.augmentation.model_dump()
        name = key_of(identity, view, ranges, mode, rows is not every and rows.tolist()) + ".npy"
        computed = _computed(folded, images, rows, view, precision.half_type(device, mode))
        write = partial(write_array, shape=shape, dtype=dtype, rows=computed)
        return store("features", name, write, math.prod(shape) * dtype.itemsize, wait)

    # Cross-validation tests every image, and some processors have nothing but full precision.
    all_full = recipe.cohort.folds > 1 or not precision.half_type(device, recipe.precision)
    modes = {PLAIN: "full" if all_full else recipe.precision} | dict.fromkeys(
        range(recipe.stored_views), recipe.precision
    )
    begun = {view: entry(view, every, mode, wait=False) for view, mode in modes.items()}
    plain, *augmented = filter(
        None, [file or entry(view, every, modes[view]) for view, file in begun.items()]
    )
    inputs = Features(plain, augmented, device)
    if tested is not None and not all_full:
        inputs.exact = dict(
            zip(tested.tolist(), np.load(str(entry(PLAIN, tested, "full")), mmap_mode="r"), strict=True)
        )
    return inputs


def _computed(
    folded: Callable[[], nn.Module], images: Images, rows: np.ndarray, view: int, half: torch.dtype | None
) -> Iterator[np.ndarray]:
    """On a CPU each thread runs batches of its own, which beats sharing every small layer among them."""
    device, backbone = images.device, folded()
    draws = None if view == PLAIN else draw(np.random.default_rng(seed_of("view", view)), len(rows))
    pixels_at_once = GPU_PIXELS if device.type == "cuda" else CPU_PIXELS

    @torch.no_grad()
    def compute(part: slice) -> np.ndarray:
        batch = images.batch(rows[part], None if draws is None else draws[part])
        with precision.mixed(device, half):
            return backbone(batch).float().cpu().numpy()

    parts, threads = (
        slices(len(rows), max(2, pixels_at_once // images.pixels.shape[1] ** 2)),
        torch.get_num_threads(),
    )
    torch.set_num_threads(1)
    try:
        with precision.full(device):
            yield from in_parallel(compute, parts, 1 if device.type == "cuda" else threads)
    finally:
        torch.set_num_threads(threads)
