"""`model: auto`: the backbones that may be screened, and the probe that screens them."""

from collections.abc import Collection
from typing import NamedTuple

from orchestrator.study.defaults import Defaults
from orchestrator.study.recipe import COHORT_SETTINGS, JOIN, STRUCTURAL, Recipe

IMAGE_SIZE = 224
PROBE = {"freeze": True, "head": "multiscale", "augment": "none", "epochs": 1}
"""A linear classifier on stored features. It starts from ridge regression, so more epochs add little."""
SCREENING_SECONDS = 180
"""What the backbones may take between them, or a third of the time limit if there is one."""
CORES_PER_GPU = 200
"""Roughly how many CPU cores compute features as fast as one GPU."""


class Backbone(NamedTuple):
    name: str
    seconds: float
    """To run on one image of IMAGE_SIZE, on one CPU core with bfloat16. Older ones take up to twice as long."""


BACKBONES = (
    Backbone("efficientnet_b0.ra_in1k", 0.02),
    Backbone("convnext_tiny.fb_in22k", 0.07),
    Backbone("vit_small_patch14_dinov2.lvd142m", 0.09),
)
"""In the order in which they are worth their time. All the weights are under the Apache 2.0 licence."""


def affordable(images: int, cpus: int, gpus: int, time_limit: float | None) -> list[str]:
    """The first backbone, and as many more as this hardware can run on all the images in the time for screening."""
    left = (time_limit / 3 if time_limit else SCREENING_SECONDS) * (gpus * CORES_PER_GPU or cpus)
    names: list[str] = []
    for name, seconds in BACKBONES:
        if not names or images * seconds <= left:
            names.append(name)
            left -= images * seconds
    return names


def candidates(defaults: Defaults, recipe: Recipe, searched: Collection[str]) -> list[str]:
    """What an arm screens: each backbone, and all of them joined if the probes' features are all that it needs."""
    names = list(defaults.backbones or [BACKBONES[0].name])
    like_probes = recipe.freeze and recipe.head == PROBE["head"] and not recipe.stored_views
    free = like_probes and not {*STRUCTURAL, "augment"}.intersection(searched)
    return [*names, JOIN.join(names)] if defaults.join and free and names[1:] else names


def probe_of(recipe: Recipe) -> Recipe:
    """The probe that stands in for `recipe`: the same backbone and images, under a linear head."""
    kept = {"model", "preprocess", "image_size", "class_weights", "precision", *COHORT_SETTINGS}
    return Recipe.model_validate(recipe.model_dump(include=kept) | PROBE)
