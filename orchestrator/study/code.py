"""A reference to a function of the user's own, which a study writes as `file.py:function`."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self


@dataclass(frozen=True)
class CodeRef:
    file: Path
    function: str

    @classmethod
    def parse(cls, value: object) -> Self | None:
        """The reference that a setting's value makes, or None if it is not one."""
        file, _, function = value.rpartition(":") if isinstance(value, str) else ("", "", "")
        return cls(Path(file), function) if file.endswith(".py") else None

    def at(self, file: str | Path) -> Self:
        """The same function in another copy of the file."""
        return replace(self, file=Path(file))

    def __str__(self) -> str:
        return f"{self.file}:{self.function}"
