"""What the frozen part of a network makes of the images, computed once per image and view and kept in the cache."""

import copy
import math
from collections.abc import Callable, Iterator, Sequence
from functools import cache, partial
from pathlib import Path

import numpy as np
import torch
from torch import nn

from orchestrator.cache import Build, write_array
from orchestrator.data.parallel import in_parallel
from orchestrator.hashing import key_of, seed_of
from orchestrator.study.recipe import JOIN, Recipe
from orchestrator.training import precision
from orchestrator.training.augment import draw
from orchestrator.training.backbone import Backbone
from orchestrator.training.early_stages import EarlyStages
from orchestrator.training.folding import fold_batch_norms
from orchestrator.training.inputs import Columns, Features, Images, slices

VERSION = 3
GPU_PIXELS, CPU_PIXELS = 64 * 224**2, 4 * 224**2
"""In one batch. A CPU's stays within its cache."""
PLAIN = -1

Store = Callable[[str, str, Build, int, bool], Path | None]
"""`cache.cached`, or its counterpart for a cluster."""


def features(
    frozen: Sequence[Backbone | EarlyStages],
    recipe: Recipe,
    pixels: Path,
    weights_key: str,
    device: torch.device,
    store: Store,
    tested: np.ndarray | None = None,
) -> Features:
    """The stored features of these pixels, computed if need be. `frozen` has a network for each of the backbones.

    They are computed in the recipe's precision, but in full for the rows that are `tested`, so that a test score is
    that of the saved model. Workers that need the same features each take the files that no other has begun.
    """
    images = Images(pixels, recipe.augmentation, device)
    every = np.arange(len(images.pixels))
    # Cross-validation tests every image, and some processors have nothing but full precision.
    all_full = recipe.cohort.folds > 1 or not precision.half_type(device, recipe.precision)
    wanted = [(PLAIN, every, "full" if all_full else recipe.precision)]
    wanted += [(view, every, recipe.precision) for view in range(recipe.stored_views)]
    exact = [] if tested is None or all_full else [(PLAIN, tested, "full")]
    names = list(zip(recipe.backbones, weights_key.split(JOIN), strict=True))

    @cache
    def folded(part: int) -> nn.Module:
        if isinstance(frozen[part], EarlyStages):
            return frozen[part]
        return fold_batch_norms(copy.deepcopy(frozen[part]).eval(), images.pixels.shape[1]).to(device)

    def entry(part: int, view: int, rows: np.ndarray, mode: str, wait: bool) -> Path | None:
        identity = (VERSION, pixels.stem, *names[part], recipe.separable, frozen[part].reading)
        dtype, shape = np.dtype(np.float32 if view == PLAIN else np.float16), (len(rows), *frozen[part].shape)
        ranges = view != PLAIN and recipe.augmentation.model_dump()
        name = key_of(identity, view, ranges, mode, rows is not every and rows.tolist()) + ".npy"
        computed = _computed(partial(folded, part), images, rows, view, precision.half_type(device, mode))
        write = partial(write_array, shape=shape, dtype=dtype, rows=computed)
        return store("features", name, write, math.prod(shape) * dtype.itemsize, wait)

    entries = [
        [partial(entry, part, view, rows, mode) for part in range(len(frozen))]
        for view, rows, mode in wanted + exact
    ]
    begun = {each: each(False) for row in entries for each in row}
    stored = [Columns(*filter(None, (begun[each] or each(True) for each in row))) for row in entries]
    inputs = Features(stored[0], stored[1 : len(wanted)], device)
    for _, rows, _ in exact:
        inputs.exact = dict(zip(rows.tolist(), stored[-1][:], strict=True))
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
