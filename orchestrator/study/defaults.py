"""What a study gets for all that it leaves unsaid.

An output folder stores the defaults that it began with, and keeps them. So a release can change any default, and
stored arms are neither restarted nor compared with arms that had other defaults.
"""

import math
from typing import Any, Self

from pydantic import Field

from orchestrator.study.recipe import Recipe, ResolvedRecipe, Settings
from orchestrator.study.schema import Study

PINNED_KEYS = ("repeats", "final_fit", "metric", "sampler", "pruner", "seed")
MANY_IMAGES = 2000
MOST_IMAGES_TO_JOIN = 10_000
"""Beyond this, fitting a head to joined backbones takes minutes and gigabytes."""


class Defaults(Settings):
    recipe: Recipe = Recipe(trained_stages=2, label_smoothing=0)
    keys: dict[str, Any] = Field(default={key: Study.model_fields[key].default for key in PINNED_KEYS})
    lr: dict[str, float] = Field(
        default={
            "transfer": 1e-3,
            "scratch": 3e-3,
            "no batch norm": 1e-4,
            "head": 1e-2,
            "wide head": 1e-4,
            "fitted head": 1e-5,
        }
    )
    """By what is trained. SGD takes ten times these."""
    head_lr_scale: float = 1.0
    """For a new classifier on layers that are fine-tuned."""
    weight_decay: dict[str, float] = Field(default={"adamw": 0.01, "sgd": 1e-4, "adam": 0.0})
    """At their default rates, the first two shrink a weight equally fast. Adam adds the decay to the gradient and
    then rescales that, so any amount would wipe out the weights whose gradients are small."""

    margin: float = 2.0
    """The standard errors by which an earlier epoch must beat a later one to be kept. In replays of real curves, two
    gained nearly as much as always keeping the last."""
    unjudged: float = 0.3
    """The share of its epochs that a search trial runs before it can be pruned. High dropout, large batches and low
    rates all start slowly."""
    first_trial: bool = True
    """Whether a search begins with the default recipe."""
    backbones: tuple[str, ...] = ()
    """What `model: auto` screens. It is fitted to the hardware on which a folder first uses it."""
    join: bool = True
    """Whether it may also try them joined."""

    @classmethod
    def for_size(cls, images: int) -> Self:
        """A new folder's. A faster head and label smoothing cost points on small sets, and gain them on large ones."""
        if images < MANY_IMAGES:
            return cls()
        smoothed = cls().recipe.replace(label_smoothing=0.1)
        return cls(recipe=smoothed, head_lr_scale=10.0, join=images <= MOST_IMAGES_TO_JOIN)

    def first_judged_epoch(self, epochs: int) -> int:
        return math.ceil(round(epochs * self.unjudged, 6))

    def for_data(self, has_parts: bool) -> Self:
        """Data that comes in parts is split as given."""
        return self.model_copy(update={"recipe": self.recipe.replace(split="given")}) if has_parts else self

    def fill(self, recipe: Recipe, batch_norm: bool) -> Recipe:
        """`recipe` with the rates that it leaves open, for a network with or without batch norm."""
        trained: str = recipe.init if batch_norm else "no batch norm"
        if recipe.freeze:
            wide = recipe.head == "dense" or (recipe.head == "original" and recipe.model.startswith("vgg"))
            trained = "fitted head" if recipe.head == "multiscale" else "wide head" if wide else "head"
        fine_tuned = recipe.init == "transfer" and not recipe.freeze and recipe.head != "dense"
        rates = {
            "lr": self.lr[trained] * (10 if recipe.optimizer == "sgd" else 1),
            "head_lr_scale": self.head_lr_scale if fine_tuned else 1.0,
            "weight_decay": self.weight_decay[recipe.optimizer],
        }
        return recipe.replace(**{name: rate for name, rate in rates.items() if getattr(recipe, name) is None})

    def resolve(self, recipe: Recipe, batch_norm: bool, **settings: Any) -> ResolvedRecipe:
        """`recipe` with nothing left open. `settings` give what no default can: the sizes."""
        return ResolvedRecipe.model_validate(self.fill(recipe, batch_norm).model_dump() | settings)
