"""From an arm and a point in its search space to a job that a worker can run."""

import math
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from orchestrator.data.catalogue import Catalogue
from orchestrator.data.splits import split
from orchestrator.ledger.records import ArmRecord, Trial
from orchestrator.study.arms import Arm
from orchestrator.study.recipe import STRUCTURAL, Recipe
from orchestrator.study.schema import Study
from orchestrator.training.job import Job
from orchestrator.training.model_spec import ModelSpec


@dataclass(frozen=True)
class RegisteredArm:
    arm: Arm
    record: ArmRecord
    networks: list[ModelSpec]
    training_images: int
    ranks: int = 1

    def spec_at(self, point: dict[str, float]) -> ModelSpec:
        """Its recipe has nothing left open."""
        settings = {
            name: dimension[int(point[name])] if isinstance(dimension, list) else point[name]
            for name, dimension in self.arm.search.items()
        }
        recipe = self.arm.recipe.replace(**settings)
        structures = [_structure(variant) for variant in self.arm.variants()]
        net = self.networks[structures.index(_structure(recipe))]
        recipe = recipe.replace(image_size=net.recipe.image_size).with_default_rates(net.info.batch_norm)
        piece = self.record.micro_batch if recipe.micro_batch == "auto" else recipe.micro_batch
        share = max(2, math.ceil(recipe.batch_size / self.ranks))
        return replace(net, recipe=recipe.replace(micro_batch=min(piece, share)))


def _structure(recipe: Recipe) -> list[Any]:
    return [getattr(recipe, name) for name in STRUCTURAL]


@dataclass(frozen=True)
class PreparedInputs:
    """What the driver has made ready for the workers."""

    catalogue: Catalogue
    pixels: dict[tuple[int, str], Path]
    """By image size and preprocessing."""
    weights: dict[str, str]
    """By `ModelSpec.weights_key`."""
    code: dict[str, str]
    """Each of the user's preprocessing functions, in the output folder's own copy of its file."""
    resident_bytes: float = 0

    @cached_property
    def labels(self) -> np.ndarray:
        return self.catalogue.labels.astype(np.int64)

    def job(self, study: Study, net: ModelSpec, trial: Trial, **orders: Any) -> Job:
        recipe, repeat = net.recipe, trial.stage == "repeat"
        parts = split(self.catalogue, recipe.cohort, study.seed, trial.number + 1 if repeat else 0)
        return Job(
            recipe=recipe,
            seed=trial.seed,
            classes=len(self.catalogue.classes),
            labels=self.labels,
            pixels=self.pixels[net.info.image_size, recipe.preprocess],
            train=parts.train,
            validation=parts.validation,
            test=parts.test if repeat else None,
            metric=study.metric,
            weights=self.weights.get(net.weights_key),
            weights_key=net.weights_key,
            resident_bytes=self.resident_bytes,
            **orders,
        )
