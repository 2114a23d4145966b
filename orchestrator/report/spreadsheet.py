"""CSV in which users' text stays text when a spreadsheet opens it."""

from pathlib import Path
from typing import TYPE_CHECKING, TypeVar

from orchestrator.files import replacing

if TYPE_CHECKING:
    import pandas as pd

T = TypeVar("T")


def inert[T](cell: T) -> T | str:
    """A leading apostrophe keeps a spreadsheet from running text as a formula."""
    return f"'{cell}" if isinstance(cell, str) and cell.lstrip(" ").startswith(tuple("=+-@\t\r")) else cell


def write_csv(table: pd.DataFrame, path: Path) -> None:
    table = table.rename(columns=inert)
    for position, dtype in enumerate(table.dtypes):
        if dtype.kind == "O":
            table.isetitem(position, table.iloc[:, position].astype(object).map(inert))
    with replacing(path) as scratch:
        table.to_csv(scratch, index=False, lineterminator="\n", errors="backslashreplace")
