"""A checked study as YAML that reads back to the same study."""

import io
from typing import Any

from ruamel.yaml import YAML

from orchestrator.study import space
from orchestrator.study.recipe import Recipe
from orchestrator.study.schema import Study


def as_mapping(study: Study, default_split: str) -> dict[str, Any]:
    """Defaults are spelt out, so that the file means the same if a later release changes them."""
    content = study.model_dump(mode="json", exclude={"search", "overrides"}, exclude_none=True)
    fixed = Recipe.model_validate({"split": default_split} | study.train).model_dump(mode="json")
    content["train"] = {name: fixed[name] for name in fixed if name not in study.compare | study.search}
    content["search"] = _plain(study.search)
    content["overrides"] = [
        override.model_dump(mode="json", exclude={"search"}) | {"search": _plain(override.search)}
        for override in study.overrides
    ]
    if study.time_limit:
        content["time_limit"] = f"{study.time_limit:f}".rstrip("0").rstrip(".") + "s"
    return {key: content[key] for key in Study.model_fields if key in content}


def as_yaml(content: dict[str, Any]) -> str:
    text = io.StringIO()
    YAML().dump(content, text)
    return text.getvalue()


def _plain(search: dict[str, space.Dimension]) -> dict[str, Any]:
    return {name: space.plain(dimension) for name, dimension in search.items()}
