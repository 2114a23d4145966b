"""From an arm and a point in its search space to a job that a worker can run."""

import math
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from orchestrator.data.catalogue import Catalogue
from orchestrator.data.splits import Split, SplitKey
from orchestrator.hashing import key_of
from orchestrator.ledger.records import ArmRecord, Trial
from orchestrator.ledger.stages import Stage
from orchestrator.study.arms import Arm
from orchestrator.study.recipe import ResolvedRecipe
from orchestrator.study.space import Point
from orchestrator.training.job import Job
from orchestrator.training.model_spec import ModelSpec, spec_at


@dataclass(frozen=True)
class RegisteredArm:
    arm: Arm
    record: ArmRecord
    specs: list[ModelSpec]
    training_images: int
    ranks: int = 1

    def spec_at(self, point: Point, stage: Stage) -> ModelSpec:
        return spec_at(self.arm, self.specs, point, stage.probes)

    def recipe_at(self, point: Point, stage: Stage) -> ResolvedRecipe:
        recipe = self.spec_at(point, stage).recipe
        most = self.record.micro_batch if recipe.micro_batch == "auto" else recipe.micro_batch
        share = max(2, math.ceil(recipe.batch_size / self.ranks))
        return ResolvedRecipe.model_validate(recipe.model_dump() | {"micro_batch": min(most, share)})


def recipe_key(arm: Arm, specs: list[ModelSpec], point: Point) -> str:
    """A key that two points share if their recipes train alike."""
    return key_of(spec_at(arm, specs, point).recipe.in_effect())


@dataclass(frozen=True)
class PreparedInputs:
    """What the driver has made ready for the workers."""

    catalogue: Catalogue
    """With the images of the external sets at its end."""
    external: dict[str, np.ndarray]
    splits: dict[SplitKey, Split]
    """As the ledger holds them."""
    pixels: dict[tuple[int | None, str], Path]
    """By image size and preprocessing."""
    weights: dict[str, str]
    """By `ModelSpec.weights_key`."""
    code: dict[str, str]
    """Each of the user's functions, in the output folder's own copy of its file."""
    resident_bytes: float = 0
    lone_threads: int | None = None

    @cached_property
    def labels(self) -> np.ndarray:
        return self.catalogue.labels.astype(np.int64)

    def job(self, arm: RegisteredArm, trial: Trial, **orders: Any) -> Job:
        spec, stage = arm.spec_at(trial.point, trial.stage), trial.stage
        # The user's files may have moved since the trial began.
        recipe = trial.recipe.replace(**spec.recipe.model_dump(include={"weights", *spec.recipe.code}))
        split = self.splits[SplitKey(recipe.cohort, stage.draw(trial.number), trial.fold)]
        return Job(
            recipe=recipe,
            seed=trial.seed,
            classes=len(self.catalogue.classes),
            labels=self.labels,
            pixels=self.pixels[recipe.image_size, recipe.preprocess],
            train=split.rows(*stage.trains_on),
            validation=split.validation if stage.validated else split.rows(),
            test=split.test if stage.tested else None,
            external=self.external if stage.tested else {},
            margin=arm.arm.defaults.margin,
            weights=tuple(self.weights[part.weights_key] for part in spec.backbones if part.weights_key),
            weights_key=spec.weights_key,
            code={setting: code for setting, code in spec.code.items() if setting != "preprocess"},
            resident_bytes=self.resident_bytes,
            threads=self.lone_threads if stage.winner_only else None,
            **orders,
        )
