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
Point = dict[str, float]
"""A place in a search space: for each setting, a number from its range or an index into its list."""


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


def grid_size(search: dict[str, Dimension]) -> float:
    return math.prod(map(size, search.values()))


def grid_point(search: dict[str, Dimension], position: int) -> Point:
    """One of the `grid_size` points of a space that has no continuous range."""
    point = {}
    for name, dimension in sorted(search.items()):
        position, index = divmod(position, int(size(dimension)))
        point[name] = index if isinstance(dimension, list) else value_at(dimension, index)
    return point


def settings_at(search: dict[str, Dimension], point: Point) -> dict[str, Any]:
    return {
        name: dimension[int(place)] if isinstance(dimension := search[name], list) else place
        for name, place in point.items()
    }


def point_of(search: dict[str, Dimension], settings: dict[str, Any]) -> Point:
    """The place of these settings in the space, for those of them that it holds."""
    point: Point = {}
    for name, dimension in search.items():
        value = settings.get(name, ...)
        if isinstance(dimension, list):
            point |= {name: dimension.index(value)} if value in dimension else {}
        elif isinstance(value, int | float) and dimension.low <= value <= dimension.high:
            on_a_step = (
                not dimension.step or (_exact(value) - _exact(dimension.low)) % _exact(dimension.step) == 0
            )
            point |= {name: value} if on_a_step else {}
    return point


def extremes(dimension: Dimension) -> list[Any]:
    return dimension if isinstance(dimension, list) else [dimension.low, dimension.high]


def plain(dimension: Any) -> Any:
    """The dimension as a study file writes it."""
    return dimension.model_dump(exclude_defaults=True) if isinstance(dimension, Range) else dimension


def _exact(number: float) -> Decimal:
    """In decimal, 0.2 + 0.1 is 0.3 and a range's last step is not lost to rounding."""
    return Decimal(str(number))
