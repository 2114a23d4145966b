"""What makes an arm the same arm in a later run."""

from collections.abc import Iterable
from typing import Any

from orchestrator.data.preprocess import preprocess_key
from orchestrator.hashing import key_of, stored_digest
from orchestrator.study import space
from orchestrator.study.arms import Arm
from orchestrator.study.defaults import Defaults
from orchestrator.study.recipe import CODE_SETTINGS, Recipe
from orchestrator.study.schema import Study
from orchestrator.training.model_spec import ModelSpec

Identity = dict[str, Any]


def shared_recipe(arm: Arm, specs: list[ModelSpec]) -> Recipe:
    """The arm's recipe, with each open setting filled in on which all of its trials agree."""
    filled = [
        arm.defaults.fill(spec.recipe.replace(optimizer=optimizer), spec.info.batch_norm)
        for spec in specs[: len(specs) - arm.screened]
        for optimizer in arm.extremes("optimizer")
    ]
    left_open = [name for name, value in arm.recipe if value is None and name not in arm.search]
    values = {name: {getattr(recipe, name) for recipe in filled} for name in left_open}
    idle = {name: off for name, off in specs[0].idle.items() if all(name in spec.idle for spec in specs)}
    agreed = {name: found.pop() for name, found in values.items() if len(found) == 1}
    return arm.recipe.replace(**agreed | idle)


def identity(study: Study, arm: Arm, specs: list[ModelSpec], fingerprint: str) -> Identity:
    """All that an arm's results depend on. Files count by their content, and names do not count."""
    code = {str(each.ref): each.key for spec in specs for each in spec.code.values()}
    fixed = shared_recipe(arm, specs).model_dump(mode="json", exclude=set(arm.search))
    searched = {
        name: [_portable(name, value, code) for value in dimension]
        if isinstance(dimension, list)
        else space.plain(dimension)
        for name, dimension in arm.search.items()
    }
    return {
        **{name: _portable(name, value, code) for name, value in fixed.items()},
        **searched,
        **({"sampler": study.sampler, "pruner": study.pruner} if arm.tuning else {}),
        "seed": study.seed,
        "metric": study.metric,
        "the pretrained weights": sorted({spec.weights_key for spec in specs}),
        "the images": fingerprint,
    }


def identity_keys(identities: Iterable[Identity], defaults: Defaults) -> list[str]:
    """Hashes that leave out each setting at the folder's default, so that adding a setting changes none."""
    return [key_of(each) for each in _unusual(identities, defaults)]


def differences(old: Identity, new: Identity, defaults: Defaults) -> list[str]:
    old, new = _unusual([old, new], defaults)
    return [name for name in old | new if old.get(name, ...) != new.get(name, ...)]


def _unusual(identities: Iterable[Identity], defaults: Defaults) -> list[Identity]:
    usual = defaults.recipe.model_dump(mode="json")
    return [
        {name: value for name, value in each.items() if usual.get(name, ...) != value} for each in identities
    ]


def _portable(setting: str, value: Any, code: dict[str, str]) -> Any:
    if setting in CODE_SETTINGS and value in code:
        return code[value]
    if setting == "preprocess":
        return preprocess_key(value)
    return stored_digest(value) if setting == "weights" and value else value
