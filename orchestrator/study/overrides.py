"""Which arms an override's `when` picks."""

import operator
from collections.abc import Iterator
from contextlib import suppress
from itertools import zip_longest
from typing import Any

from orchestrator.errors import did_you_mean
from orchestrator.study.code import CodeRef
from orchestrator.study.defaults import Defaults
from orchestrator.study.document import Document
from orchestrator.study.recipe import JOIN, checked, shown
from orchestrator.study.schema import Override, Study


def picks(override: Override, settings: dict[str, Any]) -> bool:
    return all(_any_fits(name, choices, [settings.get(name)]) for name, choices in override.when.items())


def matching_overrides(study: Study, defaults: Defaults) -> list[Override]:
    """The overrides that pick an arm, each with only the values that do."""
    kept = []
    for override in study.overrides:
        when = {
            name: [choice for choice in choices if _any_fits(name, [choice], _values(study, defaults, name))]
            for name, choices in override.when.items()
        }
        kept += [override.model_copy(update={"when": when})] if all(when.values()) else []
    return kept


def refuse_unmatched(study: Study, written: Document, defaults: Defaults) -> None:
    """Refuse a `when` value that no arm has, neither now nor before the command line narrowed the study."""
    for number, override in enumerate(study.overrides):
        for name, choices in override.when.items():
            values = _values(study, defaults, name)
            known = [*values, *_before_options(written, defaults, name)]
            for choice in choices:
                if not _any_fits(name, [_file_name(choice)], list(map(_file_name, known))):
                    advice = did_you_mean(shown(choice), map(shown, values))
                    if None in values:
                        advice = f"It is left open, so to pick arms by it, set {name} under train or compare."
                    problem = f"no arm has {name} {shown(choice)}, so this would change nothing. {advice}"
                    raise written.error(("overrides", number, "when", name), problem)
        if study.arms and not written.typed(("arms",)) and not any(_may_pick(study, override, defaults)):
            raise written.error(
                ("overrides", number, "when"), "no arm has all of these, so this would change nothing."
            )


def _may_pick(study: Study, override: Override, defaults: Defaults) -> Iterator[bool]:
    """For each named arm, whether it has what `when` asks for, among the settings that named arms change."""
    changed = {name for changes in study.arms.values() for name in changes}.intersection(override.when)
    for changes in study.arms.values():
        own = defaults.recipe.model_dump(mode="json") | study.train | changes
        yield all(_any_fits(name, override.when[name], [own.get(name)]) for name in changed)


def _any_fits(name: str, choices: list[Any], values: list[Any]) -> bool:
    fits = _names_model if name == "model" else operator.eq
    return any(fits(choice, value) for choice in choices for value in values)


def _names_model(choice: str, model: str) -> bool:
    """A backbone's name without a tag stands for that architecture with any weights."""
    pairs = zip_longest(choice.split(JOIN), model.split(JOIN), fillvalue="")
    return all(asked in (name, name.partition(".")[0]) for asked, name in pairs)


def _values(study: Study, defaults: Defaults, name: str) -> list[Any]:
    named = [changes[name] for changes in study.arms.values() if name in changes]
    return [*(study.compare.get(name) or [study.train.get(name, defaults.recipe.plain(name))]), *named]


def _before_options(written: Document, defaults: Defaults, name: str) -> list[Any]:
    with suppress(ValueError, AttributeError):  # The option may be there to mend the file.
        compare, train = (written.original.get(section) or {} for section in ("compare", "train"))
        if name not in compare:
            # `--data` can change the default split.
            unset = ["80/20", "given"] if name == "split" and written.typed(("data",)) else []
            return [checked(name, train[name])] if name in train else [defaults.recipe.plain(name), *unset]
        values = compare[name] if isinstance(compare[name], list) else [compare[name]]
        return [checked(name, value) for value in values]
    return []


def _file_name(value: Any) -> Any:
    """Paths are absolute in a checked study, and were not in the file."""
    is_path = CodeRef.parse(value) or (
        isinstance(value, str) and value.endswith((".pth", ".pt", ".safetensors"))
    )
    return value.rpartition("/")[2] if is_path else value
