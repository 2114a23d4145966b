"""The JSON Schema with which editors complete and check a study file. It knows each value's usual spelling."""

from typing import Any

from pydantic.json_schema import models_json_schema

from orchestrator.study.recipe import (
    ARGUMENT,
    AUGMENTATIONS,
    AUTO,
    COHORT_SETTINGS,
    EVERYDAY_NAMES,
    LOSSES,
    PREPROCESSORS,
    Recipe,
)
from orchestrator.study.schema import Study
from orchestrator.study.source import NAMED_SETS
from orchestrator.study.space import Range

Schema = dict[str, Any]
_BOUNDS = {"ge": "minimum", "gt": "exclusiveMinimum", "le": "maximum", "lt": "exclusiveMaximum"}


def json_schema() -> Schema:
    _, generated = models_json_schema([(model, "validation") for model in (Study, Recipe, Range)])
    models = _plain(generated["$defs"])
    study, settings = models.pop("Study"), models.pop("Recipe")["properties"]
    settings["model"]["examples"] = [AUTO, *EVERYDAY_NAMES.values()]
    settings["split"] |= {"type": ["string", "number"], "examples": ["80/20", "70/10/20", "5-fold", "given"]}
    for name, built_in in (("preprocess", PREPROCESSORS), ("loss", LOSSES)):
        settings[name]["anyOf"] = [{"enum": list(built_in)}, {"pattern": r"\.py:\w+$"}]
    settings["augment"]["anyOf"] = [{"enum": list(AUGMENTATIONS)}, _named("Augmentation")]
    lists = {name: {"type": "array", "items": _named(name), "minItems": 1} for name in settings}
    sections = {
        "train": {name: _named(name) for name in settings},
        "compare": {name: {"anyOf": [lists[name], _named(name)]} for name in settings},
        "search": {
            name: {"anyOf": [lists[name], _named(name), *[_named("Range")] * _numeric(setting)]}
            for name, setting in settings.items()
            if name not in COHORT_SETTINGS
        },
    }
    others = {"patternProperties": {f"^{ARGUMENT.pattern}$": {}}, "additionalProperties": False}
    for section, keys in (sections | {"arm": sections["train"] | {"search": _named("search")}}).items():
        models[section] = {"type": ["object", "null"], "properties": keys} | others
    models["Override"]["properties"] |= {key: _named(key) for key in ("train", "search")}
    models["Override"]["properties"]["when"] = _named("compare")
    study["properties"] |= {section: _named(section) for section in sections} | {
        "data": {"anyOf": [{"type": "string", "examples": list(NAMED_SETS)}, _named("DataSpec")]},
        "external": {
            "type": "object",
            "additionalProperties": {"anyOf": [{"type": "string"}, _named("DataSpec")]},
        },
        "arms": {"type": "object", "additionalProperties": _named("arm")},
        "time_limit": {"type": ["string", "null"], "examples": ["45m", "8h"]},
    }
    for key in ("classes", "tables"):
        models["DataSpec"]["properties"][key]["anyOf"].append({"type": "string"})
    header = {"$schema": "https://json-schema.org/draft/2020-12/schema", "title": "An orchestrate study"}
    return header | study | {"required": ["data"], "$defs": models | settings}


def _named(name: str) -> Schema:
    return {"$ref": f"#/$defs/{name}"}


def _numeric(setting: Schema) -> bool:
    return any(option.get("type") in ("integer", "number") for option in setting.get("anyOf", [setting]))


def _plain(schema: Any) -> Any:
    """Pydantic adds titles that repeat the keys, and leaves bounds that follow a validator under its own names."""
    if isinstance(schema, dict):
        return {_BOUNDS.get(key, key): _plain(value) for key, value in schema.items() if key != "title"}
    return list(map(_plain, schema)) if isinstance(schema, list) else schema
