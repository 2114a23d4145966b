"""A table, and its three files. CSV holds the numbers in full; Markdown and LaTeX hold them as they are shown."""

import re
import unicodedata
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import groupby
from pathlib import Path
from typing import Any, NamedTuple

import pandas as pd

from orchestrator.report.spreadsheet import write_csv
from orchestrator.terminal import printable

TEXT, COUNT, PERCENT, POINTS, SIGNED_POINTS = "", ",d", ".2%", "points", "+points"
LATEX_ROWS_PER_PAGE = 42


class Column(NamedTuple):
    heading: str
    style: str = TEXT
    """A format specification, or percentage points."""
    group: str = ""
    """A heading above this column and its neighbours."""

    @property
    def full_heading(self) -> str:
        return f"{self.group} {self.heading}".strip()

    def show(self, value: Any) -> str:
        if value is None:
            return "–"
        if self.style == TEXT:
            return one_line(str(value))
        if self.style in (POINTS, SIGNED_POINTS):
            return format(value * 100, self.style.replace(POINTS, "z.2f")).replace("-", "−")
        return format(value, self.style)


@dataclass(frozen=True)
class Table:
    name: str
    title: str
    note: str
    columns: list[Column]
    rows: list[list[Any]]
    folded: bool = False
    """The page shows only the title until it is clicked."""

    @cached_property
    def cells(self) -> list[list[str]]:
        return [[c.show(value) for c, value in zip(self.columns, row, strict=True)] for row in self.rows]

    @property
    def spans(self) -> list[tuple[str, int]]:
        """The upper headings and how many columns each covers; nothing if no column has one."""
        spans = [(group, len(list(run))) for group, run in groupby(column.group for column in self.columns)]
        return spans if any(group for group, _ in spans) else []

    def save(self, folder: Path, provenance: str, warning: str = "") -> None:
        """Write the three files. CSV has no caption, so there a `warning` takes a column."""
        caption = " ".join(filter(None, [f"{self.title}.", self.note, provenance]))
        headings = [column.full_heading for column in self.columns]
        frame = pd.DataFrame(self.rows, columns=headings, dtype=object)
        write_csv(frame.assign(note=warning) if warning else frame, folder / f"{self.name}.csv")
        for suffix, lines in (("md", _markdown(self, caption)), ("tex", _latex(self, caption))):
            (folder / f"{self.name}.{suffix}").write_text("\n".join(lines) + "\n", encoding="utf-8")


def _markdown(table: Table, caption: str) -> Iterator[str]:
    def row(cells: list[str]) -> str:
        return f"| {' | '.join(map(markdown, cells))} |"

    yield f"{markdown(caption)}\n"
    yield row([column.full_heading for column in table.columns])
    yield "|" + "".join("---|" if column.style == TEXT else "---:|" for column in table.columns)
    yield from map(row, table.cells)


def _latex(table: Table, caption: str) -> Iterator[str]:
    yield r"% Needs \usepackage{booktabs,graphicx}."
    for start in range(0, len(table.rows), LATEX_ROWS_PER_PAGE):
        yield r"\begin{table}[htbp]\centering\small"
        if start:
            yield rf"\caption{{{latex(table.title)}, continued.}}"
        else:
            yield rf"\caption{{{latex(caption)}}}\label{{tab:{table.name}}}"
        yield r"\resizebox{\ifdim\width>\linewidth\linewidth\else\width\fi}{!}{%"
        yield rf"\begin{{tabular}}{{{''.join('l' if c.style == TEXT else 'r' for c in table.columns)}}}"
        yield from _latex_headings(table)
        yield from map(_latex_row, table.cells[start : start + LATEX_ROWS_PER_PAGE])
        yield "\\bottomrule\n\\end{tabular}}\n\\end{table}"


def _latex_headings(table: Table) -> Iterator[str]:
    yield r"\toprule"
    if table.spans:
        yield " & ".join(rf"\multicolumn{{{n}}}{{c}}{{{latex(group)}}}" for group, n in table.spans) + r" \\"
    last = 0
    for group, width in table.spans:
        last += width
        if group:
            yield rf"\cmidrule(lr){{{last - width + 1}-{last}}}"
    yield _latex_row([column.heading for column in table.columns])
    yield r"\midrule"


def _latex_row(cells: list[str]) -> str:
    return " & ".join(map(latex, cells)) + r" \\"


_LATEX = {
    **{sign: f"\\{sign}" for sign in "&%$#_{}"},
    # After a row's end, a bracket or a star would be read as its argument. Hyphens would join into dashes.
    **{sign: f"{{{sign}}}" for sign in "[]*"},
    "-": "-{}",
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "`": r"\textasciigrave{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    '"': r"\texttt{\char34}",
    "–": "--",
    "−": "$-$",
    "×": r"$\times$",
    "ß": r"\ss{}",
    "ø": r"\o{}",
    "æ": r"\ae{}",
    "ł": r"\l{}",
}
# The combining accents that every LaTeX font encoding has, and the command for each.
_ACCENTS = dict(
    zip(
        "\u0300\u0301\u0302\u0303\u0304\u0306\u0307\u0308\u030a\u030b\u030c\u0327",
        "`'^~=u.\"rHvc",
        strict=True,
    )
)


def one_line(text: str) -> str:
    return re.sub(r"[\t\n\x85\u2028\u2029]", " ", printable(text))


def markdown(text: str) -> str:
    """Escape `text` for Markdown. An underscore inside a word is left alone, since it cannot start emphasis there."""
    signs = r"[\\`*\[\]<>|&~$#@]|(?<![^\W_])_|_(?![^\W_])|:(?=\S)|(?<=www)\."
    return re.sub(signs, r"\\\g<0>", one_line(text))


def latex(text: str) -> str:
    return "".join(map(_latex_character, unicodedata.normalize("NFC", one_line(text))))


def _latex_character(character: str) -> str:
    if character in _LATEX or character.isascii():
        return _LATEX.get(character, character)
    parts = unicodedata.normalize("NFD", character)
    if parts[0].isascii() and parts[0].isalpha() and parts[1:] in _ACCENTS:
        return f"\\{_ACCENTS[parts[1]]}{{{parts[0]}}}"
    # XeLaTeX and LuaLaTeX take any character. pdfLaTeX would stop at it, so there it shows as its number.
    return f"{{\\ifdefined\\Umathcode {character}\\else(U+{ord(character):04X})\\fi}}"
