"""What planning needs to know about a network. It is cached, since finding out means importing timm."""

import json
from dataclasses import asdict, dataclass
from functools import cache
from importlib.metadata import version
from pathlib import Path

from orchestrator.cache import cached
from orchestrator.errors import UserError
from orchestrator.hashing import key_of
from orchestrator.study.recipe import Recipe
from orchestrator.terminal import say

VERSION = 2
_say_once = cache(say)


class UnusableSetting(UserError):
    def __init__(self, setting: str, problem: str) -> None:
        super().__init__(problem)
        self.setting = setting


@dataclass(frozen=True)
class ModelInfo:
    image_size: int
    parameters: int
    """Like the sizes below, with a head of two classes."""
    trained_parameters: int
    activation_bytes: int
    """What one image leaves in memory for the backward pass, in float32."""
    feature_values: int
    batch_norm: bool
    hub_id: str | None
    url: str | None


def require_model(model: str) -> None:
    """Raises UnusableSetting if timm does not know the name."""

    def look_up(path: Path) -> None:
        from orchestrator.training.probe import config_of

        config_of(model)
        path.touch()

    cached("models", key_of(version("timm"), model), look_up)


def facts(recipe: Recipe, weights_key: str) -> ModelInfo:
    """Raises UnusableSetting if the recipe's network cannot be built, or cannot take its image size."""

    def find_out(path: Path) -> None:
        _say_once(f"Trying out {recipe.model} ...")
        from orchestrator.training.probe import probe

        path.write_text(json.dumps(asdict(probe(recipe))))

    network = recipe.model_dump(include={"model", "freeze", "head", "separable", "image_size"})
    name = key_of(VERSION, version("timm"), network, weights_key) + ".json"
    return ModelInfo(**json.loads(cached("models", name, find_out).read_bytes()))
