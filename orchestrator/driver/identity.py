"""What makes an arm the same arm in a later run."""

from typing import Any

from orchestrator.data.preprocess import preprocess_key
from orchestrator.hashing import stored_digest
from orchestrator.study import space
from orchestrator.study.arms import Arm
from orchestrator.study.schema import Study
from orchestrator.training.model_spec import ModelSpec


def fixed_settings(arm: Arm, networks: list[ModelSpec]) -> dict[str, Any]:
    """The settings that are not searched, with the defaults that all of the arm's trials share filled in."""
    optimizers = arm.extremes("optimizer")
    resolved = [
        net.recipe.replace(optimizer=optimizer).with_default_rates(net.info.batch_norm)
        for net in networks
        for optimizer in optimizers
    ]
    settings = arm.recipe.model_dump(mode="json", exclude=set(arm.search))
    for name in {"image_size", "lr", "head_lr_scale"} & set(settings):
        if len(values := {getattr(recipe, name) for recipe in resolved}) == 1:
            settings[name] = values.pop()
    return settings


def identity(study: Study, arm: Arm, networks: list[ModelSpec], fingerprint: str) -> dict[str, Any]:
    """Files count by their content, not by their place. A change to these keys orphans stored arms."""
    searched = {
        name: [_portable(name, value) for value in dimension]
        if isinstance(dimension, list)
        else space.plain(dimension)
        for name, dimension in arm.search.items()
    }
    return {
        **{name: _portable(name, value) for name, value in fixed_settings(arm, networks).items()},
        **searched,
        **({"sampler": study.sampler, "pruner": study.pruner} if arm.search else {}),
        "seed": study.seed,
        "metric": study.metric,
        "the pretrained weights": sorted({net.weights_key for net in networks}),
        "the images": fingerprint,
    }


def differences(old: dict[str, Any], new: dict[str, Any]) -> list[str]:
    return [name for name in old | new if old.get(name) != new.get(name)]


def _portable(setting: str, value: Any) -> Any:
    if setting == "preprocess":
        return preprocess_key(value)
    return stored_digest(value) if setting == "weights" and value else value
