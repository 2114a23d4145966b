"""From a file, a bundled name or a mapping to a checked study."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ValidationError

from orchestrator.errors import UserError, did_you_mean
from orchestrator.study import document
from orchestrator.study.code import CodeRef
from orchestrator.study.defaults import Defaults
from orchestrator.study.document import SECTIONS, Document, Place
from orchestrator.study.recipe import ARGUMENT, CODE_SETTINGS, COHORT_SETTINGS, Augmentation, Recipe, checked
from orchestrator.study.schema import Override, Resources, Study
from orchestrator.study.source import DataSpec, absolute
from orchestrator.study.space import Dimension, Range, size, value_at
from orchestrator.terminal import say

StudySource = str | Path | Mapping[str, Any]
_MAPPINGS: dict[object, type[BaseModel]] = {
    "data": DataSpec,
    "external": DataSpec,
    "resources": Resources,
    "overrides": Override,
    "augment": Augmentation,
}


def bundled() -> dict[str, Path]:
    """The study files that come with the package: inside it when installed, beside it in a checkout."""
    package = Path(__file__).parents[1]
    folder = (
        package / "searchspaces" if (package / "searchspaces").is_dir() else package.parent / "searchspaces"
    )
    return {file.stem: file for file in sorted(folder.glob("*.yaml"))}


def open_study(source: StudySource | Document, data: Any = None, assignments: Sequence[str] = ()) -> Document:
    if isinstance(source, Document):
        written = source
    elif isinstance(source, Mapping):
        written = document.from_mapping(source)
    elif (file := Path(source).expanduser()).is_file():
        written = document.from_file(file)
    elif str(source) in bundled():
        written = document.from_file(file := bundled()[str(source)])
        if (own := Path(file.name)).is_file() and not own.samefile(file):
            say(f"This is the bundled study {source}. For your own copy, give its file: {own}", "yellow")
    else:
        raise UserError(
            f"No study file at {source}. Give a YAML file, a folder of photos, or one of: {', '.join(bundled())}."
        )
    if data is not None:
        value = document.from_mapping(data).content if isinstance(data, Mapping) else str(data)
        written.put(("data",), value, "--data")
    for assignment in [assignments] if isinstance(assignments, str) else assignments:
        written.set(assignment)
    return written


def read_study(written: Document, defaults: Defaults | None = None) -> Study:
    """The study with every value checked and in normal form, and every path absolute."""
    with _located(written, ()):
        study = Study.model_validate((defaults or Defaults()).keys | {"name": written.name} | written.content)
    _refuse_twice(written, (), {section: getattr(study, section) for section in SECTIONS})
    data = study.data.anchored(written.folder(("data", "source")))
    if study.data.images:
        data = data.model_copy(update={"images": _path(written, ("data", "images"), study.data.images)})
    return study.model_copy(
        update={
            "data": data,
            "external": {
                name: spec.anchored(written.folder(("external", name)))
                for name, spec in study.external.items()
            },
            "train": _section(written, ("train",), study.train, _value),
            "compare": _section(written, ("compare",), study.compare, _choices),
            "search": _section(written, ("search",), study.search, _dimension),
            "arms": {name: _named_arm(written, name, changes) for name, changes in study.arms.items()},
            "overrides": [
                _override(written, ("overrides", n), item) for n, item in enumerate(study.overrides)
            ],
        }
    )


def _named_arm(written: Document, name: str, changes: dict[str, Any]) -> dict[str, Any]:
    place = ("arms", name)
    train = {setting: value for setting, value in changes.items() if setting != "search"}
    if "train" in train:
        raise written.error(
            (*place, "train"), "write an arm's settings right under its name, without 'train'"
        )
    if not isinstance(search := changes.get("search") or {}, dict):
        raise written.error((*place, "search"), "search takes settings, each with a list or a range")
    _refuse_twice(written, place, {"the arm": train, "search": search})
    if not written.typed(place):  # What was typed on the command line holds for every arm.
        typed = {option[1] for option in written.options if option[0] in SECTIONS and option[1:]}
        train, search = ({k: v for k, v in each.items() if k not in typed} for each in (train, search))
    search = _section(written, (*place, "search"), search, _dimension)
    return _section(written, place, train, _value) | ({"search": search} if search else {})


def _override(written: Document, place: Place, override: Override) -> Override:
    _refuse_twice(written, place, {"train": override.train, "search": override.search})
    return Override(
        when=_section(written, (*place, "when"), override.when, _choices),
        train=_section(written, (*place, "train"), override.train, _value),
        search=_section(written, (*place, "search"), override.search, _dimension),
        skip=override.skip,
    )


def _refuse_twice(written: Document, place: Place, sections: dict[str, dict[str, Any]]) -> None:
    first: dict[str, str] = {}
    for section, settings in sections.items():
        for setting in settings:
            if first.setdefault(setting, section) != section:
                problem = f"'{setting}' is under both {first[setting]} and {section}. Keep one of them."
                raise written.error((*place, section, setting), problem)


def _section(written: Document, place: Place, settings: dict[str, Any], read: Any) -> dict[str, Any]:
    for setting in settings:
        if setting not in Recipe.model_fields and not ARGUMENT.fullmatch(setting):
            advice = did_you_mean(_SYNONYMS.get(setting, setting), Recipe.model_fields)
            if setting in Study.model_fields:
                advice = "It belongs at the top level, without indentation."
            raise written.error((*place, setting), f"unknown setting '{setting}'. {advice}")
    return {setting: read(written, (*place, setting), setting, value) for setting, value in settings.items()}


_SYNONYMS = {"learning_rate": "lr", "img_size": "image_size", "pretrained": "init", "batch": "batch_size"}


def _value(written: Document, place: Place, setting: str, value: Any) -> Any:
    if callable(value):
        raise written.error(
            place, "workers cannot be sent a function. Save it in a file, and write file.py:function."
        )
    if isinstance(value, list) and setting != "split" and not ARGUMENT.fullmatch(setting):
        raise written.error(
            place, f"{setting} takes one value here. To try several, move it to compare or search."
        )
    with _located(written, place, setting):
        value = checked(setting, value)
    if setting == "weights" and value:
        return _file(written, place, value)
    if setting in CODE_SETTINGS and (ref := CodeRef.parse(value)):
        return str(ref.at(_file(written, place, str(ref.file))))
    return value


def _path(written: Document, place: Place, path: str) -> str:
    try:
        return absolute(path, written.folder(place))
    except (ValueError, RuntimeError, OSError) as error:
        raise written.error(place, f"{path!r} is not a usable path ({error})") from None


def _file(written: Document, place: Place, path: str) -> str:
    if not Path(file := _path(written, place, path)).is_file():
        raise written.error(place, f"there is no file at {file}")
    return file


def _choices(written: Document, place: Place, setting: str, value: Any) -> list[Any]:
    if isinstance(value, dict) and "low" in value:
        raise written.error(place, f"{setting} takes a list here. A range belongs under search.")
    items = value if isinstance(value, list) else [value]
    if not items:
        raise written.error(place, f"{setting} lists no values. Give at least one, or remove it.")
    choices = [_value(written, (*place, n), setting, item) for n, item in enumerate(items)]
    return list({repr(choice): choice for choice in choices}.values())


def _dimension(written: Document, place: Place, setting: str, value: Any) -> Dimension:
    if setting in COHORT_SETTINGS:
        problem = (
            f"{setting} decides which images are held out, so it cannot be searched. Move it to compare."
        )
        raise written.error(place, problem)
    if not isinstance(value, dict) or setting == "augment":
        return _choices(written, place, setting, value)
    with _located(written, place, setting):
        span = Range.model_validate(value)
    ends = [_value(written, place, setting, end) for end in (span.low, span.high)]
    if ARGUMENT.fullmatch(setting):  # Only the way that the range is written says if it is of whole numbers.
        whole = all(type(value.get(key, 1)) is int for key in ("low", "high", "step"))
        ends = [int(end) if whole else float(end) for end in ends]
    if not all(type(end) in (int, float) for end in ends):
        raise written.error(place, f"{setting} is not a number, so list its choices: [a, b]")
    span = span.model_copy(update={"low": min(ends), "high": max(ends)})
    if span.step and span.whole and not span.step.is_integer():
        raise written.error(place, f"{setting} is a whole number, so its step must be one too")
    if span.step and span.step > span.high - span.low:
        raise written.error(place, f"the step {span.step:g} of {setting} is wider than its range")
    return span.model_copy(update={"high": value_at(span, int(size(span)) - 1)}) if span.step else span


@contextmanager
def _located(written: Document, place: Place, setting: str = "") -> Iterator[None]:
    """Turn pydantic's complaint into one that gives the line, the value and the remedy."""
    try:
        yield
    except ValidationError as failure:
        # A misspelt key also makes the right one go missing; the misspelling is the cause.
        error = min(failure.errors(), key=lambda error: error["type"] != "extra_forbidden")
        inner = tuple(part for part in error["loc"] if isinstance(part, int) or part.isidentifier())
        raise written.error((*place, *inner), _problem(error, setting, inner)) from None


def _problem(error: Mapping[str, Any], setting: str, inner: Place) -> str:
    if error["type"] == "extra_forbidden":
        key, parents = error["loc"][-1], [setting, *error["loc"][:-1]]
        owner = next((_MAPPINGS[part] for part in parents if part in _MAPPINGS), Range if setting else Study)
        if owner is Study and (key in Recipe.model_fields or ARGUMENT.fullmatch(key)):
            return f"'{key}' is a recipe setting. Put it under train, compare or search."
        return f"unknown key '{key}'. {did_you_mean(key, owner.model_fields)}"
    name = ".".join(
        map(str, filter(None, [setting, *(part for part in inner if part not in ("int", "float"))]))
    )
    if error["type"] == "missing" or (name == "data" and error["input"] is None):
        return f"'{name}' is missing." + (
            " Add 'data: path/to/photos', or pass --data." if name == "data" else ""
        )
    advice = error["msg"].removeprefix("Value error, ").replace("Input should", "it should").rstrip(".") + "."
    if error["type"] == "literal_error":
        valid = error["ctx"]["expected"].replace(" or ", ", ").replace("'", "").split(", ")
        advice = did_you_mean(error["input"], valid)
    return f"{name} cannot be {str(error['input'])[:80]!r}: {advice}"


def data_spec(source: str, assignments: Sequence[str] | None) -> DataSpec:
    """A source with its keys as typed, such as `label_column=disease` or `data.label_column=disease`."""
    keys = [key if key.startswith("data.") else f"data.{key}" for key in assignments or ()]
    return read_study(open_study({}, source, keys)).data
