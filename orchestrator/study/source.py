"""The study file's `data` key: where the images are and which of them to use."""

import re
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import BaseModel, ConfigDict, Field, field_validator, model_validator

NAMED_SETS = ("demo", "plantvillage")


class DataSpec(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", coerce_numbers_to_str=True)

    source: Annotated[str, Field(min_length=1)]
    classes: tuple[str, ...] | None = None
    per_class: Annotated[int, Field(ge=1)] | None = None
    group_pattern: str | None = None
    image_column: str | None = None
    label_column: str | None = None
    group_column: str | None = None
    images: str | None = None

    @model_validator(mode="before")
    @classmethod
    def _bare_source(cls, value: Any) -> Any:
        return {"source": str(value)} if isinstance(value, str | Path) else value

    @field_validator("classes", mode="before")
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

    def anchored(self, folder: Path) -> Self:
        """The same spec with its paths made absolute, starting from `folder`."""
        paths = {"images": self.images, "source": None if self.source in NAMED_SETS else self.source}
        return self.model_copy(update={key: absolute(path, folder) for key, path in paths.items() if path})


def absolute(path: str, folder: Path) -> str:
    return str((folder / Path(path).expanduser()).resolve())
