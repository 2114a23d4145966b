"""What a search may try for one setting: a list of choices, or a range."""

import math
from decimal import Decimal
from typing import Any, Self

from pydantic import model_validator

from orchestrator.study.recipe import Number, Positive, Settings, Whole


class Range(Settings):
    low: Whole | Number
    high: Whole | Number
    step: Positive | None = None
    log: bool = False

    @model_validator(mode="after")
    def _usable(self) -> Self:
        if self.log and min(self.low, self.high) <= 0:
            raise ValueError("a log range cannot reach 0; start it at a small value such as 1e-6")
        if self.log and self.step:
            raise ValueError("a range takes log or step, not both; for a few values, list them")
        return self

    @property
    def whole(self) -> bool:
        return isinstance(self.low, int)


Dimension = Range | list[Any]


def size(dimension: Dimension) -> float:
    """How many values there are; infinite for a continuous range."""
    if isinstance(dimension, list):
        return len(dimension)
    if not dimension.step and not dimension.whole:
        return math.inf
    return math.floor((_exact(dimension.high) - _exact(dimension.low)) / _exact(dimension.step or 1)) + 1


def value_at(dimension: Dimension, index: int) -> Any:
    if isinstance(dimension, list):
        return dimension[index]
    value = _exact(dimension.low) + index * _exact(dimension.step or 1)
    return int(value) if dimension.whole else float(value)


def values(dimension: Dimension) -> list[Any]:
    return [value_at(dimension, index) for index in range(int(size(dimension)))]


def extremes(dimension: Dimension) -> list[Any]:
    return dimension if isinstance(dimension, list) else [dimension.low, dimension.high]


def plain(dimension: Dimension) -> Any:
    """The dimension as a study file writes it."""
    return dimension if isinstance(dimension, list) else dimension.model_dump(exclude_defaults=True)


def _exact(number: float) -> Decimal:
    """In decimal, 0.2 + 0.1 is 0.3 and a range's last step is not lost to rounding."""
    return Decimal(str(number))
