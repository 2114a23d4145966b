"""The study file's `data` key: where the images are and which of them to use."""

import re
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import BaseModel, ConfigDict, Field, field_validator, model_validator

NAMED_SETS = ("demo", "plantvillage")
TABLE_KEYS = ("tables", "images", "image_column", "label_column", "group_column", "part_column")


class DataSpec(BaseModel):
    model_config = ConfigDict(
        frozen=True, extra="forbid", coerce_numbers_to_str=True, use_attribute_docstrings=True
    )

    source: Annotated[str, Field(min_length=1)]
    """A folder, a `.zip`, a table of labels, `plantvillage` or `demo`."""
    classes: tuple[str, ...] | None = None
    """The classes to use, as names or globs."""
    per_class: Annotated[int, Field(ge=1)] | None = None
    """The most images of each class. It is a fixed draw by file name, from each given part in proportion."""
    group_pattern: str | None = None
    """A regular expression that finds the leaf or plant in a file's path. `none` ignores file names."""
    layout: str | None = None
    """The path from the source to the class folders, as in `ANY/CLASS`."""
    encoding: str | None = None
    """Of class names and tables that are not UTF-8, as in `cp1252`, `gbk` or `utf-16`."""
    tables: Annotated[tuple[str, ...], Field(min_length=1)] | None = None
    """Which tables of a folder or zip to read, as names or globs. By default all that name its images."""
    image_column: str | None = None
    """By default the column whose cells name image files."""
    label_column: str | Annotated[tuple[str, ...], Field(min_length=1)] | None = None
    """One or several. By default that with a name such as `label`, one-hot columns, or the only other."""
    group_column: str | None = None
    """By default `group`, `leaf`, `plant`, `tree`, `plot` or `field`, with or without `id`. Or `none`."""
    part_column: str | None = None
    """By default the column that holds train, validation and test, or flags such as `is_valid`. Or `none`."""
    images: str | None = None
    """Where a table's images are. By default its own folder, with its subfolders."""

    @model_validator(mode="before")
    @classmethod
    def _bare_source(cls, value: Any) -> Any:
        return {"source": str(value)} if isinstance(value, str | Path) else value

    @field_validator("classes", "tables", mode="before")
    @classmethod
    def _one_glob(cls, value: Any) -> Any:
        return [value] if isinstance(value, str) else value

    @field_validator("group_pattern")
    @classmethod
    def _compiles(cls, pattern: str | None) -> str | None:
        try:
            re.compile(pattern or "")
        except re.error as error:
            raise ValueError(f"not a regular expression ({error})") from None
        return pattern

    @field_validator("layout")
    @classmethod
    def _names_the_classes(cls, layout: str | None) -> str | None:
        if layout is not None and "CLASS" not in layout.split("/"):
            raise ValueError("write a path with CLASS where the class folders are, such as ANY/CLASS")
        return layout

    @field_validator("encoding")
    @classmethod
    def _known(cls, encoding: str | None) -> str | None:
        try:
            "".encode(encoding or "utf-8")
        except LookupError:
            raise ValueError("not a known encoding, such as cp1252 or gbk") from None
        return encoding

    def given(self, *keys: str) -> list[str]:
        """Those of `keys` that have a value."""
        return [key for key in keys if getattr(self, key) is not None]

    def anchored(self, folder: Path) -> Self:
        """The same spec with its paths made absolute, starting from `folder`."""
        paths = {"images": self.images, "source": None if self.source in NAMED_SETS else self.source}
        return self.model_copy(update={key: absolute(path, folder) for key, path in paths.items() if path})


def absolute(path: str, folder: Path) -> str:
    return str((folder / Path(path).expanduser()).resolve())
