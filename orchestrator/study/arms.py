"""A study's arms: each named arm and each combination under `compare`, with the overrides that match it."""

import itertools
import math
from dataclasses import dataclass, replace
from typing import Any

from orchestrator.hashing import key_of
from orchestrator.study import space
from orchestrator.study.backbones import IMAGE_SIZE, candidates, probe_of
from orchestrator.study.code import CodeRef
from orchestrator.study.defaults import Defaults
from orchestrator.study.document import SECTIONS, Document, Place
from orchestrator.study.overrides import picks
from orchestrator.study.recipe import ARGUMENT, AUTO, CONDITIONS, STRUCTURAL, Recipe, shown_apart
from orchestrator.study.schema import Study
from orchestrator.study.space import Dimension

MAX_ARMS = 1000
MAX_VARIANTS = 200
MAX_GRID = 100_000
DEFAULT_TRIALS = 10
NAMED = "arm"
"""The key under which `Arm.compared` holds the name that `arms` gave it."""
# All that CONDITIONS read.
_CONDITIONAL = {*CONDITIONS, "init", "freeze", "separable", "augment", "epochs", "batch_size"}


@dataclass(frozen=True)
class Arm:
    name: str
    compared: dict[str, Any]
    recipe: Recipe
    search: dict[str, Dimension]
    places: dict[str, Place]
    """Where in the study file each setting got its value."""
    defaults: Defaults
    most_trials: int = 0
    """The search trials that the study asks for."""
    recipes: float = math.inf
    """How many different recipes the search space holds, if that is known to be fewer."""

    @property
    def screened(self) -> int:
        """How many backbones `model: auto` tries. They stand under `model` in the search space."""
        return int(space.size(self.search["model"])) if self.recipe.model == AUTO else 0

    @property
    def tuning(self) -> dict[str, Dimension]:
        """The part of the search space that is left to the search trials."""
        return {name: span for name, span in self.search.items() if not (name == "model" and self.screened)}

    @property
    def trials(self) -> int:
        return int(min(self.most_trials, self.recipes))

    @property
    def structural(self) -> dict[str, Dimension]:
        """The part of the search space whose every value is prepared up front."""
        listed = [k for k, span in self.search.items() if k.startswith("model.") and isinstance(span, list)]
        return {name: self.search[name] for name in (*STRUCTURAL, *sorted(listed)) if name in self.search}

    def variants(self) -> list[Recipe]:
        """One recipe for each network and each kind of pixels that this arm's trials may need, probes last."""
        varied = {name: space.values(dimension) for name, dimension in self.structural.items()}
        # Other searched arguments stand at their upper ends, where a network is likely to be largest.
        ends = {name: self.extremes(name)[-1] for name in self.search if ARGUMENT.fullmatch(name)}
        recipes = [self.recipe.replace(**ends | settings) for settings in _combinations(varied)]
        # Screening has the first of each other searched value.
        return recipes + (
            [probe_of(recipe) for recipe in recipes[:: len(recipes) // self.screened]]
            if self.screened
            else []
        )

    def extremes(self, setting: str) -> list[Any]:
        """The values that bound what `setting` can be in this arm."""
        searched = setting in self.search
        return space.extremes(self.search[setting]) if searched else [getattr(self.recipe, setting)]

    def effects(self, **settings: Any) -> str:
        """A key that two arms share if they train alike, once `settings` are fixed."""
        search = {name: dimension for name, dimension in self.search.items() if name not in settings}
        varied = {name: self.extremes(name) for name in sorted(_CONDITIONAL.intersection(search))}
        recipes = [self.recipe.replace(**settings | each).in_effect() for each in _combinations(varied)]
        return key_of(recipes, {name: space.plain(dimension) for name, dimension in search.items()})


def expand(study: Study, written: Document, defaults: Defaults | None = None) -> list[Arm]:
    axes = ({NAMED: list(study.arms)} if study.arms else {}) | study.compare
    if (count := math.prod(map(len, axes.values()))) > MAX_ARMS:
        problem = (
            f"compare makes {count:,} arms, and the limit is {MAX_ARMS:,}. Move some settings to search."
        )
        raise written.error(("compare",), problem)
    made = [_arm(study, written, compared, defaults or Defaults()) for compared in _combinations(axes)]
    if not (arms := [arm for arm in made if arm]):
        raise written.error(("overrides",), "the overrides skip every arm, which leaves nothing to run")
    arms = _without_idle_arguments(arms)
    arms = [
        replace(arm, most_trials=_trials(study, written, arm)) for arm in _without_idle_search(arms, written)
    ]
    refuse_twins(arms, [arm.effects() for arm in arms], written)
    return arms


def refuse_twins(arms: list[Arm], keys: list[str], written: Document) -> None:
    """Refuse two arms with one key. They would train alike, and luck would name one of them the winner."""
    first: dict[str, Arm] = {}
    for arm, key in zip(arms, keys, strict=True):
        if (twin := first.setdefault(key, arm)) is not arm:
            name = next(name for name, value in arm.compared.items() if value != twin.compared[name])
            why = f": {name} needs {CONDITIONS[name][1]}" if name in CONDITIONS else ""
            problem = f"the arms '{twin.name}' and '{arm.name}' come to the same settings{why}."
            if name == NAMED:
                raise written.error(("arms", arm.compared[name]), f"{problem} Keep one, or change one.")
            raise written.error(("compare", name), f"{problem} Keep one, or leave one out with 'skip: true'.")


def _combinations(choices: dict[str, list[Any]]) -> list[dict[str, Any]]:
    return [dict(zip(choices, picked, strict=True)) for picked in itertools.product(*choices.values())]


def _arm(study: Study, written: Document, compared: dict[str, Any], defaults: Defaults) -> Arm | None:
    label = compared.get(NAMED, "")
    picked = {name: value for name, value in compared.items() if name != NAMED}
    fixed, search = study.train | picked, dict(study.search)
    places: dict[str, Place] = {
        name: (section, name) for section in SECTIONS for name in getattr(study, section)
    }
    # What was typed on the command line holds for every arm, and an arm's own settings hold against overrides.
    settled = {name for name, place in places.items() if written.typed(place)}

    def change(section: str, name: str, value: Any, place: Place) -> None:
        fixed.pop(name, None)
        search.pop(name, None)
        (fixed if section == "train" else search)[name] = value
        places[name] = place

    own = dict(study.arms.get(label, {}))
    for section, settings in {"search": own.pop("search", {}), "train": own}.items():
        for name, value in settings.items():
            where: Place = ("arms", label, section, name) if section == "search" else ("arms", label, name)
            if name in picked:
                raise written.error(
                    where, f"{name} is compared, so an arm cannot change it. Keep one of them."
                )
            change(section, name, value, where)
            settled.add(name)
    before = defaults.recipe.replace(**fixed).model_dump(mode="json")
    for number, override in enumerate(study.overrides):
        place = ("overrides", number)
        if searched := next((name for name in override.when if name in study.search), None):
            raise written.error((*place, "when", searched), f"'when' picks arms, but {searched} is searched")
        if not picks(override, before):
            continue
        if override.skip:
            return None
        for section in ("train", "search"):
            for name, value in getattr(override, section).items():
                if name in picked:
                    problem = (
                        f"{name} is compared, so an override cannot change it. Use 'skip: true' instead."
                    )
                    raise written.error((*place, section, name), problem)
                if name not in settled:
                    change(section, name, value, (*place, section, name))
    if AUTO in space.extremes(search.get("model", [])):
        raise written.error(places["model"], "auto makes a choice of its own. Put it under train or compare.")
    if fixed.get("model") == AUTO:
        for name in ("init", "weights", "separable"):
            if name in search or (name in fixed and fixed[name] != getattr(Recipe(), name)):
                raise written.error(
                    places[name], f"model: auto picks among pretrained networks. Remove {name}."
                )
        fixed["image_size"] = fixed.get("image_size") or IMAGE_SIZE
        search["model"] = candidates(defaults, defaults.recipe.replace(**fixed), search)
    values = [f"{key}={shown_apart(value, study.compare[key])}" for key, value in picked.items()]
    name = ", ".join(filter(None, [label, *values]))
    return Arm(name or "default", compared, defaults.recipe.replace(**fixed), search, places, defaults)


def _without_idle_arguments(arms: list[Arm]) -> list[Arm]:
    """An argument that the whole study sets is left out of the arms that have no function to pass it to.

    If no arm has one, it stays, and is refused when the arm's network is checked.
    """

    def takes(arm: Arm, setting: str) -> bool:
        return any(CodeRef.parse(value) or value == "focal" for value in arm.extremes(setting))

    def trimmed(arm: Arm) -> Arm:
        idle = {
            name
            for name, place in arm.places.items()
            if place[0] in ("train", "search")
            and name.startswith(used)
            and not takes(arm, name.split(".")[0])
        }
        search = {name: dimension for name, dimension in arm.search.items() if name not in idle}
        return replace(arm, recipe=Recipe(**arm.recipe.model_dump(exclude=idle)), search=search)

    used = tuple(f"{setting}." for setting in ("model", "loss") if any(takes(arm, setting) for arm in arms))
    return list(map(trimmed, arms))


def _without_idle_search(arms: list[Arm], written: Document) -> list[Arm]:
    """A setting is searched only in the arms where it makes a difference, and refused if there are none."""
    for name, (_, needs) in CONDITIONS.items():
        searching = [arm for arm in arms if name in arm.search and space.size(arm.search[name]) > 1]
        idle = [arm for arm in searching if len({arm.effects(**{name: v}) for v in arm.extremes(name)}) == 1]
        if idle and len(idle) == len(searching):
            problem = f"searching {name} would change nothing, since it needs {needs}. Remove it."
            raise written.error(idle[0].places[name], problem)
        for arm in idle:
            del arm.search[name]
    return arms


def _trials(study: Study, written: Document, arm: Arm) -> int:
    structural = list(arm.structural)
    if math.prod(space.size(arm.search[name]) for name in structural) > MAX_VARIANTS:
        problem = f"searching {', '.join(structural)} needs over {MAX_VARIANTS} networks or image caches. List a few."
        raise written.error(arm.places[structural[-1]], problem)
    if not arm.tuning:
        if not study.repeats and not arm.screened:
            raise written.error(("repeats",), "with no search and no repeats there is nothing to run")
        return 0
    if study.sampler != "grid":
        return study.trials or DEFAULT_TRIALS
    for name, dimension in arm.search.items():
        if math.isinf(space.size(dimension)):
            problem = f"a grid cannot walk the range of {name}. Give it a step, or a list."
            raise written.error(arm.places[name], problem)
    if (points := int(space.grid_size(arm.tuning))) > MAX_GRID:
        raise written.error(("search",), f"the grid has over {MAX_GRID:,} points, which is the limit")
    return min(study.trials or points, points)
