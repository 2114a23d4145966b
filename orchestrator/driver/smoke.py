"""A study cut down so that every arm passes through every stage in minutes."""

from contextlib import suppress
from dataclasses import replace

from orchestrator.errors import UserError
from orchestrator.study.arms import Arm
from orchestrator.study.document import Document
from orchestrator.study.schema import Study
from orchestrator.training.model_spec import Arms, ModelSpec, checked_specs

IMAGES_PER_CLASS = 5
IMAGE_SIZES = (64, 96)  # The Inceptions need 75, and some transformers take their own size only.


def shrink(study: Study, written: Document, arms: Arms, classes: int) -> tuple[Study, Arms]:
    small = {"name": f"{study.name}-smoke", "repeats": min(study.repeats, 1), "time_limit": None}
    return study.model_copy(update=small), [
        _shrunk(arm, networks, written, classes) for arm, networks in arms
    ]


def _shrunk(
    arm: Arm, networks: list[ModelSpec], written: Document, classes: int
) -> tuple[Arm, list[ModelSpec]]:
    for size in IMAGE_SIZES:
        small = _with(
            arm, epochs=1, views=1, image_size=min(size, *(net.info.image_size for net in networks))
        )
        with suppress(UserError):
            return small, checked_specs(small, written, classes)
    return _with(arm, epochs=1, views=1), networks


def _with(arm: Arm, **settings: int) -> Arm:
    search = {name: dimension for name, dimension in arm.search.items() if name not in settings}
    # Without a dimension left, one with a single choice keeps the search stage.
    search = search | ({"epochs": [1]} if arm.tuning else {})
    return replace(arm, recipe=arm.recipe.replace(**settings), search=search, most_trials=min(arm.trials, 1))
