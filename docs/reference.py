"""Prints reference.md from the code's own descriptions. `make docs` saves it."""

from collections.abc import Iterable, Mapping
from typing import Any, Literal, get_args, get_origin

import typer
from pydantic import BaseModel

from orchestrator.cli import app
from orchestrator.metrics import METRICS, SELECTING
from orchestrator.study.defaults import Defaults
from orchestrator.study.recipe import AUGMENTATIONS, Augmentation, Recipe, shown
from orchestrator.study.schema import Resources, Study
from orchestrator.study.source import DataSpec
from orchestrator.terminal import listed


def table(heading: Iterable[str], rows: Iterable[Iterable[str]]) -> str:
    heading = list(heading)
    lines = [heading, ["---"] * len(heading), *rows]
    return "\n".join("| " + " | ".join(cell.replace("|", r"\|") for cell in line) + " |" for line in lines)


def code(value: Any) -> str:
    is_mapping = isinstance(value, dict | BaseModel) or value == []
    return "" if value is None or is_mapping else f"`{shown(list(value) if type(value) is tuple else value)}`"


def keys(model: type[BaseModel], defaults: Mapping[str, Any] | None = None) -> str:
    rows = []
    for name, field in model.model_fields.items():
        default = None if field.is_required() else field.get_default(call_default_factory=True)
        choices = get_args(field.annotation) if get_origin(field.annotation) is Literal else ()
        values = f"{listed(map(code, choices), 'or')}. " if choices else ""
        rows.append([code(name), code((defaults or {}).get(name, default)), f"{values}{field.description}"])
    return table(["Name", "Default", "Meaning"], rows)


def augmentations() -> str:
    named = {name: ranges for name, ranges in AUGMENTATIONS.items() if name != "none"}
    rows = [
        [code(name), field.description or "", *(code(getattr(each, name)) for each in named.values())]
        for name, field in Augmentation.model_fields.items()
    ]
    return table(["Range", "Meaning", *map(code, named)], rows)


def metrics() -> str:
    rows = [[code(name), each.label, "yes" if name in SELECTING else "no"] for name, each in METRICS.items()]
    return table(["Name", "Metric", "Can be the `metric`"], rows)


def command(name: str, found: Any) -> str:
    def spelt(option: Any) -> str:
        if option.param_type_name == "argument":
            return str(option.metavar or option.name).upper()
        return (
            option.opts[0] if option.is_flag else f"{option.opts[0]} {option.metavar or option.name.upper()}"
        )

    rows = [[code(spelt(option)), option.help or ""] for option in found.params]
    return f"### {name}\n\n{found.help}" + f"\n\n{table(['Given', 'Meaning'], rows)}" * bool(rows)


def reference() -> str:
    commands = typer.main.get_command(app).commands  # type: ignore[attr-defined]
    sections = {
        "Keys": keys(Study),
        "Settings": keys(Recipe, dict(Defaults().recipe)),
        "Data keys": keys(DataSpec),
        "Resource keys": keys(Resources),
        "Augmentation": augmentations(),
        "Metrics": metrics(),
        "Commands": "\n\n".join(command(name, found) for name, found in commands.items()),
    }
    opening = "# Keys, settings and options\n\n`make docs` writes this page from the code."
    return "\n\n".join([opening, *(f"## {title}\n\n{text}" for title, text in sections.items())]) + "\n"


if __name__ == "__main__":
    print(reference(), end="")
