"""How long a recipe takes per image on a worker, from a few real steps on blank images."""

import itertools
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch

from orchestrator.study.code import Code
from orchestrator.study.recipe import ResolvedRecipe
from orchestrator.training import precision
from orchestrator.training.allocator import keep_freed_pages
from orchestrator.training.inputs import Columns, Features, Images, Inputs
from orchestrator.training.job import Job
from orchestrator.training.loop import Trainer
from orchestrator.training.model import build
from orchestrator.training.trial import frozen_part

SECONDS = 1.0
"""Each kind of work is repeated for about this long, after it has warmed up."""
CPU_BATCH = 16
"""A CPU takes as long per image in a larger batch, and the estimate would come later."""


class Pace(NamedTuple):
    """Seconds per image."""

    training: float
    scoring: float
    features: float
    """For each run of a frozen part whose output is stored, and otherwise 0."""


def measure_pace(
    recipe: ResolvedRecipe, classes: int, threads: int, on_gpu: bool, images: int, **code: Code
) -> Pace:
    """It tunes the allocator and torch's threads, so call it only in a process that is ours."""
    keep_freed_pages()
    torch.set_num_threads(threads)
    device, size = torch.device("cuda" if on_gpu else "cpu"), recipe.image_size
    batch = (
        recipe.batch_size
        if on_gpu or recipe.freeze
        else min(recipe.batch_size, recipe.micro_batch, CPU_BATCH)
    )
    model, rows = build(recipe, classes, code=code.get("model")), np.arange(batch)
    with tempfile.TemporaryDirectory() as folder:
        np.save(pixels := Path(folder, "pixels.npy"), np.zeros((batch, size, size, 3), np.uint8))
        # One long epoch, so that all that is timed is steps.
        job = Job(
            recipe.replace(batch_size=batch),
            0,
            classes,
            np.arange(max(images, batch)) % classes,
            pixels,
            np.tile(rows, 10_000),
            rows,
            code=code,
        )
        inputs: Inputs = Images(pixels, recipe.augmentation, device)
        features = 0.0
        if frozen := [part.to(device).eval() for part in frozen_part(job, model, device)]:
            sample = inputs.batch(rows if on_gpu else rows[:4])
            with torch.no_grad(), precision.mixed(device, precision.half_type(device, recipe.precision)):
                features = _seconds(lambda: [part(sample).cpu() for part in frozen], warm_up=1) / len(sample)
            shape = (model.backbone if recipe.freeze else frozen[0]).shape
            np.save(stored := Path(folder, "features.npy"), np.zeros((batch, *shape), np.float32))
            inputs = Features(Columns(stored), [], device)
        trainer = Trainer(job, model.head if recipe.freeze else model, model.head, inputs, device)
        steps = trainer.run()
        # On a GPU the first steps record the graph, and the host runs a few steps ahead.
        training = _seconds(lambda: next(steps), warm_up=20 if on_gpu else 1) / batch
        with precision.mixed(device, trainer.step.half):
            scoring = _seconds(lambda: trainer.logits(trainer.network, rows), warm_up=1) / batch
    return Pace(training, scoring, features)


def _seconds(work: Callable[[], object], warm_up: int) -> float:
    for _ in range(warm_up):
        work()
    began = time.perf_counter()
    for count in itertools.count(1):
        work()
        if (passed := time.perf_counter() - began) > SECONDS or count == 1000:
            break
    return passed / count
