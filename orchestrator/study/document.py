"""A study as it was written, which knows where each of its values came from."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML, YAMLError
from ruamel.yaml.events import CollectionEndEvent, CollectionStartEvent
from ruamel.yaml.nodes import MappingNode, Node, SequenceNode

from orchestrator.errors import UserError

MAX_BYTES = 100_000
MAX_VALUES = 20_000
MAX_DEPTH = 20
SECTIONS = ("train", "compare", "search")

Place = tuple[str | int, ...]


@dataclass
class Document:
    content: dict[str, Any]
    name: str
    file: Path | None = None
    lines: dict[Place, int] = field(default_factory=dict)
    options: dict[Place, str] = field(default_factory=dict)
    """What was typed on the command line, by the place that it changed."""
    original: dict[str, Any] = field(init=False)
    """The content before those changes."""

    def __post_init__(self) -> None:
        self.original = _copied(self.content)

    def typed(self, place: Place) -> bool:
        """Whether the command line gave this value, a part of it, or something that holds it."""
        return any(option[: len(place)] == place[: len(option)] for option in self.options)

    def error(self, place: Place, problem: str) -> UserError:
        return UserError(f"{self.where(place)}: {problem}")

    def where(self, place: Place) -> str:
        if option := self._option(place):
            return option
        line = next(
            (self.lines[place[:n]] for n in range(len(place), 0, -1) if place[:n] in self.lines), None
        )
        return f"{self.file or 'The study'}" + (f", line {line}" if line else "")

    def folder(self, place: Place) -> Path:
        """Where a relative path at `place` starts from."""
        return self.file.parent if self.file and not self._option(place) else Path.cwd()

    def set(self, assignment: str) -> None:
        """Apply one `--set key.path=value`."""
        key, equals, text = assignment.partition("=")
        option = f"--set {assignment}"
        if not equals or not key.strip():
            raise UserError(f"{option}: write it as key=value, for example --set train.epochs=5")
        # The dot of an argument, as in train.model.width, is part of its name.
        place = re.split(r"(?<!\.model)(?<!\.loss)\.", key.strip())
        self.put(tuple(place), _parse(text, option)[0], option)

    def put(self, place: Place, value: Any, option: str) -> None:
        if place[0] == "data" and len(place) > 1 and isinstance(self.content.get("data"), str):
            self.content["data"] = {"source": self.content["data"]}
        if place[0] in SECTIONS and len(place) == 2:
            # Fixing a setting that the file compares or searches moves it, and so does the reverse.
            for section in SECTIONS:
                if section != place[0] and isinstance(self.content.get(section), dict):
                    self.content[section].pop(place[1], None)
        parent: Any = self.content
        for key in place[:-1]:
            if parent.get(key) is None:
                parent[key] = {}
            parent = parent[key]
            if not isinstance(parent, dict):
                raise UserError(f"{option}: '{key}' is not a mapping, so set it as a whole")
        parent[place[-1]] = value
        self.options[place] = option

    def _option(self, place: Place) -> str | None:
        return next(
            (self.options[place[:n]] for n in range(len(place), 0, -1) if place[:n] in self.options), None
        )


def from_file(file: Path) -> Document:
    try:
        with file.open("rb") as stream:
            text = stream.read(MAX_BYTES + 1)
    except OSError as error:
        raise UserError(f"Cannot read {file}: {error.strerror}") from None
    return from_text(text, file)


def from_text(text: bytes, file: Path) -> Document:
    if len(text) > MAX_BYTES:
        raise UserError(f"{file} is over the limit of {MAX_BYTES:,} bytes for a study file.")
    content, lines = _parse(text, str(file))
    if not isinstance(content, dict):
        raise UserError(f"{file}: a study file holds 'key: value' lines; the least is 'data: path/to/photos'")
    return Document(content, file.stem, file, lines)


def from_mapping(content: Mapping[str, Any]) -> Document:
    return Document(_copied(content), "study")


def _copied(value: Any) -> Any:
    """Plain containers, none of them shared, so that a `--set` changes one place only."""
    if isinstance(value, Mapping):
        return {key: _copied(item) for key, item in value.items()}
    if isinstance(value, Sequence) and not isinstance(value, str | bytes):
        return [_copied(item) for item in value]
    return str(value) if isinstance(value, Path) else value


def _parse(text: str | bytes, origin: str) -> tuple[Any, dict[Place, int]]:
    lines: dict[Place, int] = {}
    try:
        depth = 0
        for event in _yaml().parse(text):
            depth += isinstance(event, CollectionStartEvent) - isinstance(event, CollectionEndEvent)
            if depth > MAX_DEPTH:
                raise ValueError(f"it nests deeper than the limit of {MAX_DEPTH} levels")
        _index(_yaml().compose(text), (), lines, [0])
        return _copied(_yaml().load(text)), lines
    except (YAMLError, ValueError, TypeError, KeyError, AssertionError) as error:
        mark = getattr(error, "problem_mark", None)
        problem = str(getattr(error, "problem", None) or error).splitlines()[0]
        if "'\\t'" in problem:
            problem = "it holds a tab; indent with spaces"
        elif "unacceptable character" in problem:
            problem = "it is not UTF-8 text; save it as UTF-8"
        elif "'`'" in problem:
            problem = "it holds a backtick; remove the ``` lines around the study"
        elif mark and "\N{NO-BREAK SPACE}".encode() in (text.encode() if isinstance(text, str) else text):
            problem += "; it holds no-break spaces, as text from a web page can: type plain ones"
        elif "escape" in problem:
            problem += "; put text with backslashes in single quotes"
        raise UserError(
            f"{origin}{f', line {mark.line + 1}' if mark else ''}: not valid YAML: {problem}"
        ) from None


def _yaml() -> YAML:
    return YAML(typ="safe", pure=True)


def _index(node: Node, place: Place, lines: dict[Place, int], seen: list[int]) -> None:
    """Record each value's line. Aliases are followed, so one that explodes is met before it is built."""
    seen[0] += 1
    if seen[0] > MAX_VALUES or len(place) > MAX_DEPTH:
        raise ValueError(f"it expands past the limit of {MAX_VALUES:,} values or {MAX_DEPTH} levels")
    if isinstance(node, MappingNode):
        for key, child in node.value:
            if isinstance(key, MappingNode | SequenceNode):
                raise ValueError(f"the key on line {key.start_mark.line + 1} is not a plain name")
            lines[(*place, key.value)] = key.start_mark.line + 1
            _index(child, (*place, key.value), lines, seen)
    elif isinstance(node, SequenceNode):
        for number, child in enumerate(node.value):
            lines[(*place, number)] = child.start_mark.line + 1
            _index(child, (*place, number), lines, seen)
