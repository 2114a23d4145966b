"""The networks that an arm needs, looked up and checked before anything is trained."""

from dataclasses import dataclass

from orchestrator.data.preprocess import preprocessor
from orchestrator.errors import UserError
from orchestrator.hashing import stored_digest
from orchestrator.study.arms import Arm, expand
from orchestrator.study.document import Document
from orchestrator.study.recipe import Recipe
from orchestrator.study.schema import Study
from orchestrator.training.model_info import ModelInfo, UnusableSetting, facts, require_model


@dataclass(frozen=True)
class ModelSpec:
    recipe: Recipe
    """With its image size filled in."""
    info: ModelInfo
    weights_key: str
    """Identifies the starting weights; empty from scratch."""


Arms = list[tuple[Arm, list[ModelSpec]]]


def network(recipe: Recipe) -> ModelSpec:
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
    found = facts(recipe, own)
    key = (own or found.hub_id or found.url or "") if transfer else ""
    if transfer and not key:
        problem = (
            f"timm has no pretrained weights for {recipe.model}. Use init: scratch, or give weights: FILE."
        )
        raise UnusableSetting("model", problem)
    return ModelSpec(recipe.model_copy(update={"image_size": found.image_size}), found, key)


def checked_specs(arm: Arm, written: Document) -> list[ModelSpec]:
    try:
        for recipe in arm.variants():
            _load_preprocessing(recipe)
        return [network(recipe) for recipe in arm.variants()]
    except UnusableSetting as error:
        raise written.error(arm.places.get(error.setting, ()), f"in the arm '{arm.name}', {error}") from None


def checked_arms(study: Study, written: Document, has_parts: bool) -> tuple[str, Arms]:
    """The default split, and each arm with its networks."""
    default_split = "given" if has_parts else "80/20"
    arms = [(arm, checked_specs(arm, written)) for arm in expand(study, written, default_split)]
    models = {arm.recipe.model for arm, _ in arms} | set(study.compare.get("model", ()))
    for number, override in enumerate(study.overrides):
        # One that matches no arm may be left over from a wider study, but a misspelt one would be lost in silence.
        for model in sorted(set(override.when.get("model", ())) - models):
            place = ("overrides", number, "when", "model")
            try:
                require_model(model)
            except UnusableSetting as error:
                raise written.error(place, str(error)) from None
    return default_split, arms


def _load_preprocessing(recipe: Recipe) -> None:
    try:
        preprocessor(recipe.preprocess)
    except UserError as error:
        raise UnusableSetting("preprocess", str(error)) from None
