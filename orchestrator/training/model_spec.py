"""The networks that an arm needs, looked up and checked before anything is trained.

What is found out is cached, since finding out means importing timm.
"""

import json
from dataclasses import asdict, dataclass, replace
from functools import cache
from importlib.metadata import version
from pathlib import Path

from orchestrator.cache import cached
from orchestrator.data.preprocess import preprocessor
from orchestrator.errors import UnusableSetting, UserError
from orchestrator.hashing import key_of, stored_digest
from orchestrator.study import space
from orchestrator.study.arms import Arm
from orchestrator.study.document import Document
from orchestrator.study.recipe import STRUCTURAL, Recipe
from orchestrator.study.space import Point
from orchestrator.terminal import say
from orchestrator.training.model_info import ModelInfo

INFO_VERSION = 3
_say_once = cache(say)


@dataclass(frozen=True)
class ModelSpec:
    recipe: Recipe
    """With its image size filled in."""
    info: ModelInfo
    weights_key: str
    """Identifies the starting weights; empty from scratch."""

    @property
    def feature_set(self) -> tuple[object, ...]:
        """A key that frozen networks share if they read the same stored features."""
        recipe = self.recipe
        return (
            self.weights_key,
            recipe.image_size,
            recipe.preprocess,
            recipe.augmentation,
            self.info.feature_values,
        )


Arms = list[tuple[Arm, list[ModelSpec]]]
"""Each arm, with a spec for each of its variants."""


def checked_specs(arm: Arm, written: Document) -> list[ModelSpec]:
    try:
        return [model_spec(recipe) for recipe in arm.variants()]
    except UnusableSetting as error:
        raise written.error(arm.places.get(error.setting, ()), f"in the arm '{arm.name}', {error}") from None


def spec_at(arm: Arm, specs: list[ModelSpec], point: Point, probe: bool = False) -> ModelSpec:
    """The network at a point of the arm's search space. Its recipe lacks only the size of a micro-batch."""
    if probe:
        spec = specs[len(specs) - arm.screened + int(point["model"])]
        return replace(spec, recipe=arm.defaults.fill(spec.recipe, spec.info.batch_norm))
    # A setting that the point leaves out keeps its default, unless no network was prepared for that.
    choices = {name: space.values(arm.search[name]) for name in STRUCTURAL if name in arm.search}
    settings = {name: values[0] for name, values in choices.items()} | space.settings_at(arm.search, point)
    index = 0
    for name, values in choices.items():  # In the order of `Arm.variants`.
        index = index * len(values) + values.index(settings[name])
    recipe = arm.recipe.replace(**settings | {"image_size": specs[index].info.image_size})
    return replace(specs[index], recipe=arm.defaults.fill(recipe, specs[index].info.batch_norm))


def model_spec(recipe: Recipe) -> ModelSpec:
    """Raises UnusableSetting if the recipe's network cannot be built or trained, or its pixels cannot be made."""
    try:
        preprocessor(recipe.preprocess)
    except UserError as error:
        raise UnusableSetting("preprocess", str(error)) from None
    transfer = recipe.init == "transfer"
    if recipe.freeze and not transfer:
        raise UnusableSetting(
            "freeze", "a frozen backbone would keep its random weights. Use init: transfer."
        )
    if recipe.freeze and recipe.separable:
        raise UnusableSetting(
            "freeze", "the separable layers would keep their random weights. Remove freeze."
        )
    own = stored_digest(recipe.weights) if transfer and recipe.weights else ""
    info = model_info(recipe, own)
    key = (own or info.hub_id or info.url or "") if transfer else ""
    if transfer and not key:
        problem = (
            f"timm has no pretrained weights for {recipe.model}. Use init: scratch, or give weights: FILE."
        )
        raise UnusableSetting("model", problem)
    return ModelSpec(recipe.model_copy(update={"image_size": info.image_size}), info, key)


def model_info(recipe: Recipe, weights_key: str = "") -> ModelInfo:
    def find_out(path: Path) -> None:
        _say_once(f"Trying out {recipe.model} ...")
        from orchestrator.training.model_check import check_model

        path.write_text(json.dumps(asdict(check_model(recipe))))

    network = recipe.model_dump(include={*STRUCTURAL} - {"init", "weights", "preprocess"})
    name = key_of(INFO_VERSION, version("timm"), network, weights_key) + ".json"
    return ModelInfo(**json.loads(cached("models", name, find_out).read_bytes()))
