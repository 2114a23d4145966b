"""A checked study as YAML that reads back to the same study."""

import io
from collections.abc import Callable
from typing import Any

from ruamel.yaml import YAML

from orchestrator.study import space
from orchestrator.study.defaults import Defaults
from orchestrator.study.overrides import matching_overrides
from orchestrator.study.schema import Study


def spelt_out(study: Study, defaults: Defaults) -> Study:
    """The study with its defaults written under `train`, and without the overrides that `--set` has left idle."""
    fixed = defaults.recipe.replace(**study.train).model_dump(
        mode="json", exclude={*study.compare, *study.search}
    )
    return study.model_copy(update={"train": fixed, "overrides": matching_overrides(study, defaults)})


def as_mapping(study: Study) -> dict[str, Any]:
    content = study.model_dump(mode="json", exclude={"search", "arms", "overrides"}, exclude_none=True)
    content["search"] = _plain(study.search)
    if study.arms:
        content["arms"] = {
            name: {key: _plain(value) if key == "search" else value for key, value in changes.items()}
            for name, changes in study.arms.items()
        }
    content["overrides"] = [
        override.model_dump(mode="json", exclude={"search"}) | {"search": _plain(override.search)}
        for override in study.overrides
    ]
    if study.time_limit:
        content["time_limit"] = f"{study.time_limit:f}".rstrip("0").rstrip(".") + "s"
    return {key: content[key] for key in Study.model_fields if key in content}


def with_texts(content: Any, change: Callable[[str], str]) -> Any:
    """`content` with every text value changed, however deep it lies."""
    if isinstance(content, dict):
        return {key: with_texts(item, change) for key, item in content.items()}
    if isinstance(content, list):
        return [with_texts(item, change) for item in content]
    return change(content) if isinstance(content, str) else content


def as_yaml(content: dict[str, Any]) -> str:
    text = io.StringIO()
    YAML().dump(content, text)
    return text.getvalue()


def _plain(search: dict[str, space.Dimension]) -> dict[str, Any]:
    return {name: space.plain(dimension) for name, dimension in search.items()}
