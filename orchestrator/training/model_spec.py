"""The networks that an arm needs, looked up and checked before anything is trained.

What is found out is cached, since finding out means importing timm.
"""

import inspect
import json
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field, replace
from functools import cache
from importlib.metadata import version
from pathlib import Path
from typing import Any

from orchestrator.cache import cached
from orchestrator.errors import UnusableSetting, UserError, did_you_mean
from orchestrator.hashing import key_of, stored_digest
from orchestrator.study import space
from orchestrator.study.arms import Arm
from orchestrator.study.code import Code
from orchestrator.study.document import Document
from orchestrator.study.recipe import ARGUMENT, JOIN, PIXEL_REGULARISERS, STRUCTURAL, Recipe, shown
from orchestrator.study.space import Point
from orchestrator.terminal import say
from orchestrator.training.model_info import ModelInfo

INFO_VERSION = 5
WITHOUT_HEAD: dict[str, Any] = {"dropout": 0.0, "head_lr_scale": 1.0, "l1": 0.0, "l2": 0.0}
_say_once = cache(say)


@dataclass(frozen=True)
class ModelSpec:
    recipe: Recipe
    """With its image size filled in."""
    info: ModelInfo
    weights_key: str
    """Identifies the starting weights; empty from scratch."""
    code: dict[str, Code] = field(default_factory=dict)
    """The user's functions by setting, as they were when the study was checked."""
    weights: str | None = None
    """The file of the starting weights, unless they are timm's."""
    idle: dict[str, Any] = field(default_factory=dict)
    """The settings that this network or loss leaves nothing to act on, each with the value that does nothing."""
    parts: tuple["ModelSpec", ...] = ()
    """If `model` joins several backbones."""

    @property
    def backbones(self) -> tuple["ModelSpec", ...]:
        return self.parts or (self,)

    @property
    def feature_set(self) -> tuple[object, ...]:
        """A key that frozen networks share if they read the same stored features."""
        recipe = self.recipe
        return (
            self.weights_key,
            recipe.image_size,
            recipe.preprocess,
            recipe.augmentation,
            0 if recipe.freeze else recipe.trained_stages,
            self.info.feature_values,
        )


Arms = list[tuple[Arm, list[ModelSpec]]]
"""Each arm, with a spec for each of its variants."""


def checked_specs(arm: Arm, written: Document, classes: int = 2) -> list[ModelSpec]:
    try:
        specs = [model_spec(recipe, classes) for recipe in arm.variants()]
        for spec in specs[: len(specs) - arm.screened]:
            _check_search(arm, spec, classes)
    except UnusableSetting as error:
        raise written.error(arm.places.get(error.setting, ()), f"in the arm '{arm.name}', {error}") from None
    return specs


def _check_search(arm: Arm, spec: ModelSpec, classes: int) -> None:
    """Tries the ends of each searched argument, and refuses any value of a setting that cannot act."""
    for name in filter(ARGUMENT.fullmatch, arm.search.keys() - arm.structural.keys()):
        if spec.recipe.freeze and name.startswith("model."):
            raise UnusableSetting(
                name, f"under freeze, features are stored for each {name}, so list its values."
            )
        for value in arm.extremes(name):
            if model_spec(spec.recipe.replace(**{name: value}), classes).weights != spec.weights:
                raise UnusableSetting(
                    name, f"{name} changes the pretrained layers, so list its values: [a, b]"
                )
    for name in (*PIXEL_REGULARISERS, "drop_path"):
        if spec.recipe.freeze and any(arm.extremes(name)):
            problem = (
                f"{name} cannot apply under freeze, which trains on stored features. Remove one of them."
            )
            raise UnusableSetting(name, problem)
    if rate := max(arm.extremes("drop_path")):
        if "model" in spec.code:
            problem = f"drop_path cannot apply to {spec.recipe.model}. Give that an argument, such as model.drop_path."
            raise UnusableSetting("drop_path", problem)
        model_info(spec.recipe.replace(drop_path=rate, weights=None))
    if arm.extremes("sampling") == arm.extremes("class_weights") == ["balanced"]:
        problem = "balanced sampling and balanced class_weights would favour rare classes twice. Keep one."
        raise UnusableSetting("sampling", problem)
    for name, off in spec.idle.items():
        if name in arm.search or getattr(arm.recipe, name) not in (off, getattr(arm.defaults.recipe, name)):
            why = {
                "label_smoothing": f"{spec.recipe.loss} has no argument of that name",
                "trained_stages": f"timm lists no stages in {spec.recipe.model}",
            }.get(name, f"{spec.recipe.model} does not end in a Linear layer")
            raise UnusableSetting(name, f"{name} cannot apply, since {why}. Remove it.")


def spec_at(arm: Arm, specs: list[ModelSpec], point: Point, probe: bool = False) -> ModelSpec:
    """The network at a point of the arm's search space. Its recipe lacks only the size of a micro-batch."""
    if probe:
        spec = specs[len(specs) - arm.screened + int(point["model"])]
        return replace(spec, recipe=arm.defaults.fill(spec.recipe, spec.info.batch_norm))
    # A setting that the point leaves out keeps its default, unless no network was prepared for that.
    choices = {name: space.values(dimension) for name, dimension in arm.structural.items()}
    settings = {name: values[0] for name, values in choices.items()} | space.settings_at(arm.search, point)
    index = 0
    for name, values in choices.items():  # In the order of `Arm.variants`.
        index = index * len(values) + values.index(settings[name])
    recipe = arm.recipe.replace(**settings | specs[index].idle | {"image_size": specs[index].info.image_size})
    return replace(specs[index], recipe=arm.defaults.fill(recipe, specs[index].info.batch_norm))


def model_spec(recipe: Recipe, classes: int = 2) -> ModelSpec:
    """Raises UnusableSetting if the recipe's network cannot be built or trained, or its pixels cannot be made."""
    code, idle = _checked_code(recipe), {}
    if recipe.loss != "cross_entropy":
        from orchestrator.training import losses

        function = losses.named(recipe, code.get("loss"))
        _check_arguments(recipe, "loss", function, "logits", "labels")
        with _blaming("loss"):
            losses.check(recipe, code.get("loss"), classes)
        idle = {} if losses.smooths(function) else {"label_smoothing": 0.0}
    transfer = recipe.init == "transfer"
    if recipe.freeze and not transfer:
        raise UnusableSetting(
            "freeze", "a frozen backbone would keep its random weights. Use init: transfer."
        )
    if recipe.freeze and recipe.separable:
        raise UnusableSetting(
            "freeze", "the separable layers would keep their random weights. Remove freeze."
        )
    if "model" in code:
        return _own_spec(recipe, classes, code, idle)
    if recipe.joined:
        return _joined_spec(recipe, classes)
    own = stored_digest(recipe.weights) if transfer and recipe.weights else ""
    info = model_info(recipe, own)
    key = (own or info.hub_id or info.url or "") if transfer else ""
    if transfer and not key:
        problem = (
            f"timm has no pretrained weights for {recipe.model}. Use init: scratch, or give weights: FILE."
        )
        raise UnusableSetting("model", problem)
    return ModelSpec(
        recipe.model_copy(update={"image_size": info.image_size}),
        info,
        key,
        code,
        recipe.weights,
        idle | _idle(info),
    )


def _idle(info: ModelInfo) -> dict[str, Any]:
    return ({} if info.has_head else WITHOUT_HEAD) | ({} if info.has_stages else {"trained_stages": "all"})


def _joined_spec(recipe: Recipe, classes: int) -> ModelSpec:
    if not recipe.freeze or recipe.head != "multiscale" or recipe.weights:
        problem = "backbones that are joined by + need freeze: true, head: multiscale and timm's own weights."
        raise UnusableSetting("model", problem)
    first = model_spec(recipe.replace(model=recipe.backbones[0]), classes)
    parts = tuple(model_spec(first.recipe.replace(model=name), classes) for name in recipe.backbones)
    sizes = ("parameters", "trained_parameters", "activation_bytes", "feature_values")
    totals: dict[str, Any] = {name: sum(getattr(part.info, name) for part in parts) for name in sizes}
    return replace(
        first,
        recipe=first.recipe.replace(model=recipe.model),
        info=replace(first.info, **totals),
        weights_key=JOIN.join(part.weights_key for part in parts),
        parts=parts,
    )


def _own_spec(recipe: Recipe, classes: int, code: dict[str, Code], idle: dict[str, Any]) -> ModelSpec:
    from orchestrator.training.own_network import pretrained_file

    if recipe.weights:
        problem = f"weights cannot apply to {recipe.model}. Have it load them when `pretrained` is true."
        raise UnusableSetting("weights", problem)
    _check_arguments(recipe, "model", code["model"].function(), classes=2, pretrained=False)
    with _blaming("model"):
        info = model_info(recipe.replace(drop_path=0), code=code["model"])
        recipe = recipe.model_copy(update={"image_size": info.image_size})
        file = pretrained_file(code["model"], recipe, classes) if recipe.init == "transfer" else None
    idle = idle | _idle(info)
    if not file:
        return ModelSpec(recipe, info, "", code, None, idle)
    # Stored features are found by this key, and depend on the code too.
    key = key_of(file.stem, code["model"].key, recipe.arguments("model")) if recipe.freeze else file.stem
    return ModelSpec(recipe, info, key, code, str(file), idle)


def _checked_code(recipe: Recipe) -> dict[str, Code]:
    code = {}
    for setting, ref in recipe.code.items():
        with _blaming(setting):
            code[setting] = ref.read()
            code[setting].function()
    for setting, takes in (("model", "model" in code), ("loss", recipe.loss != "cross_entropy")):
        if not takes and (name := next(iter(recipe.arguments(setting)), None)):
            problem = f"{setting}.{name} cannot apply, since {getattr(recipe, setting)} takes no arguments."
            raise UnusableSetting(f"{setting}.{name}", f"{problem} They are for {setting}: file.py:function.")
    return code


def _check_arguments(
    recipe: Recipe, setting: str, function: Callable[..., Any], *first: str, **fixed: Any
) -> None:
    """Refuses a function that cannot be called with `first`, `fixed` and the recipe's arguments for it."""
    signature, given, owner = inspect.signature(function), recipe.arguments(setting), getattr(recipe, setting)
    taken = {*fixed, *list(signature.parameters)[: len(first)], "label_smoothing"}
    free = {name: each for name, each in signature.parameters.items() if name not in taken}
    takes_any = any(each.kind is each.VAR_KEYWORD for each in free.values())
    for name in given:
        if name in taken or not (name in free or takes_any):
            advice = (
                did_you_mean(f"{setting}.{name}", [f"{setting}.{n}" for n in free]) if free else "Remove it."
            )
            raise UnusableSetting(f"{setting}.{name}", f"{owner} takes no setting {setting}.{name}. {advice}")
    try:
        signature.bind_partial(*first, **fixed)
    except TypeError:
        raise UnusableSetting(setting, f"{owner} must take {' and '.join([*first, *fixed])}.") from None
    for name, each in free.items():
        if (
            each.default is each.empty
            and name not in given
            and each.kind not in (each.VAR_KEYWORD, each.VAR_POSITIONAL)
        ):
            raise UnusableSetting(setting, f"{owner} has no default for '{name}'. Set {setting}.{name}.")


@contextmanager
def _blaming(setting: str) -> Iterator[None]:
    try:
        yield
    except UserError as error:
        raise UnusableSetting(getattr(error, "setting", setting), str(error)) from None


def model_info(recipe: Recipe, weights_key: str = "", code: Code | None = None) -> ModelInfo:
    def find_out(path: Path) -> None:
        _say_once(f"Trying out {shown(recipe.model)} ...")
        from orchestrator.training.model_check import check_model

        path.write_text(json.dumps(asdict(check_model(recipe, code))))

    network = recipe.model_dump(include={*STRUCTURAL} - {"init", "weights", "preprocess", "loss"})
    network |= {"model": [code.key, recipe.arguments("model")]} if code else {}
    network |= {"drop_path": True} if recipe.drop_path else {}
    name = key_of(INFO_VERSION, version("timm"), network, weights_key) + ".json"
    return ModelInfo(**json.loads(cached("models", name, find_out).read_bytes()))
