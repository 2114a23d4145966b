"""Does a separable InceptionV3 gain from starting at the pretrained kernels? Validation accuracy over seeds.

python benchmarks/separable.py --data FOLDER_WITH_THE_SAMPLE_SETS
"""

import argparse
from pathlib import Path
from statistics import fmean
from unittest import mock

import numpy as np
import torch

from orchestrator.data.catalogue import catalogue
from orchestrator.data.pixels import pixels
from orchestrator.data.splits import split
from orchestrator.study.defaults import Defaults
from orchestrator.study.recipe import Recipe
from orchestrator.study.source import DataSpec
from orchestrator.training import model, separable
from orchestrator.training.allocator import keep_freed_pages
from orchestrator.training.job import Job
from orchestrator.training.model_spec import model_info
from orchestrator.training.pretrained import fetch
from orchestrator.training.trial import start

RECIPE = Recipe(model="inception_v3", separable=True, image_size=107, epochs=8, batch_size=16, micro_batch=16)
CLASSES = ("Apple*", "Pepper*", "Potato*")
PER_CLASS = 50
SEEDS = range(3)


@torch.no_grad()
def fitted(full, at_random=separable._separated):
    """One input channel's kernels form an outputs × taps matrix, whose top singular pair is the best fit."""
    depthwise, pointwise = pair = at_random(full)
    left, values, right = torch.linalg.svd(full.weight.flatten(2).transpose(0, 1), full_matrices=False)
    depthwise.weight.copy_(right[:, 0].reshape_as(depthwise.weight))
    pointwise.weight.copy_((left[:, :, 0] * values[:, :1]).T.reshape_as(pointwise.weight))
    pointwise.bias = full.bias
    return pair


def accuracy(images, seed, make_pair):
    recipe = Defaults().resolve(RECIPE, batch_norm=True)
    parts = split(images, recipe.cohort, seed, draw=0)
    held_out = np.concatenate([parts.validation, parts.test])
    job = Job(
        *(recipe, seed, len(images.classes), images.labels.astype(np.int64)),
        *(pixels(images, recipe.image_size, "color"), parts.train, held_out),
        weights=(fetch(recipe.model, model_info(recipe)),),
    )
    model._pretrained.cache_clear()
    with mock.patch.object(separable, "_separated", make_pair):
        _, trainer = start(job, torch.device("cuda" if torch.cuda.is_available() else "cpu"))
    list(trainer.run())
    return trainer.history[-1].validation["accuracy"]


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--data", type=Path, required=True, help="the folder that holds the sample sets")
    source = parser.parse_args().data.resolve() / "plantvillage"
    images = catalogue(DataSpec(source=str(source), classes=CLASSES, per_class=PER_CLASS))
    keep_freed_pages()
    for name, make_pair in (("fitted", fitted), ("random", separable._separated)):
        found = [accuracy(images, seed, make_pair) for seed in SEEDS]
        print(f"{name}: mean {fmean(found):.1%} of", ", ".join(f"{each:.1%}" for each in found), flush=True)


if __name__ == "__main__":
    main()
