"""A study's arms: each combination under `compare`, with the overrides that match it."""

import itertools
import math
from dataclasses import dataclass
from typing import Any

from orchestrator.study import space
from orchestrator.study.document import Document, Place
from orchestrator.study.recipe import STRUCTURAL, Recipe, shown
from orchestrator.study.schema import Study
from orchestrator.study.space import Dimension

MAX_ARMS = 1000
MAX_VARIANTS = 200
MAX_GRID = 100_000
DEFAULT_TRIALS = 10


@dataclass(frozen=True)
class Arm:
    name: str
    compared: dict[str, Any]
    recipe: Recipe
    search: dict[str, Dimension]
    trials: int
    places: dict[str, Place]
    """Where in the study file each setting got its value."""

    def variants(self) -> list[Recipe]:
        """One recipe for each network and each kind of pixels that this arm's trials may need."""
        varied = {name: space.values(self.search[name]) for name in STRUCTURAL if name in self.search}
        return [self.recipe.replace(**settings) for settings in _combinations(varied)]

    def extremes(self, setting: str) -> list[Any]:
        """The values that bound what `setting` can be in this arm."""
        return (
            space.extremes(self.search[setting])
            if setting in self.search
            else [getattr(self.recipe, setting)]
        )


def expand(study: Study, written: Document, default_split: str = "80/20") -> list[Arm]:
    if (count := math.prod(map(len, study.compare.values()))) > MAX_ARMS:
        problem = (
            f"compare makes {count:,} arms, and the limit is {MAX_ARMS:,}. Move some settings to search."
        )
        raise written.error(("compare",), problem)
    arms = [_arm(study, written, compared, default_split) for compared in _combinations(study.compare)]
    kept = [arm for arm in arms if arm]
    if not kept:
        raise written.error(("overrides",), "the overrides skip every arm, which leaves nothing to run")
    return kept


def _combinations(choices: dict[str, list[Any]]) -> list[dict[str, Any]]:
    return [dict(zip(choices, picked, strict=True)) for picked in itertools.product(*choices.values())]


def _arm(study: Study, written: Document, compared: dict[str, Any], default_split: str) -> Arm | None:
    fixed, search = {"split": default_split} | study.train | compared, dict(study.search)
    places: dict[str, Place] = {
        name: (section, name)
        for section in ("train", "compare", "search")
        for name in getattr(study, section)
    }
    before = Recipe.model_validate(fixed).model_dump(mode="json")
    for number, override in enumerate(study.overrides):
        place = ("overrides", number)
        if searched := next((name for name in override.when if name in study.search), None):
            raise written.error((*place, "when", searched), f"'when' picks arms, but {searched} is searched")
        if not all(before[name] in choices for name, choices in override.when.items()):
            continue
        if override.skip:
            return None
        for section in ("train", "search"):
            for name, value in getattr(override, section).items():
                if name in compared:
                    problem = (
                        f"{name} is compared, so an override cannot change it. Use 'skip: true' instead."
                    )
                    raise written.error((*place, section, name), problem)
                # What was typed on the command line holds for every arm.
                if places.get(name) not in written.options:
                    fixed.pop(name, None)
                    search.pop(name, None)
                    (fixed if section == "train" else search)[name] = value
                    places[name] = (*place, section, name)
    name = (
        ", ".join(f"{key}={_label(value, study.compare[key])}" for key, value in compared.items())
        or "default"
    )
    trials = _trials(study, written, search, places)
    return Arm(name, compared, Recipe.model_validate(fixed), search, trials, places)


def _label(value: Any, among: list[Any]) -> str:
    """Short, unless that would give two arms one name."""
    return shown(value) if sum(shown(other) == shown(value) for other in among) == 1 else str(value)


def _trials(study: Study, written: Document, search: dict[str, Dimension], places: dict[str, Place]) -> int:
    structural = [name for name in STRUCTURAL if name in search]
    if math.prod(space.size(search[name]) for name in structural) > MAX_VARIANTS:
        problem = f"searching {', '.join(structural)} needs over {MAX_VARIANTS} networks or image caches. List a few."
        raise written.error(places[structural[-1]], problem)
    if not search:
        if not study.repeats:
            raise written.error(("repeats",), "with no search and no repeats there is nothing to run")
        return 0
    if study.sampler != "grid":
        return study.trials or DEFAULT_TRIALS
    for name, dimension in search.items():
        if math.isinf(space.size(dimension)):
            raise written.error(
                places[name], f"a grid cannot walk the range of {name}. Give it a step, or a list."
            )
    points = math.prod(int(space.size(dimension)) for dimension in search.values())
    if points > MAX_GRID:
        raise written.error(("search",), f"the grid has over {MAX_GRID:,} points, which is the limit")
    return min(study.trials or points, points)
