"""Parses one table of labels and finds its columns. Every cell stays text, so `01` and `NA` are labels."""

import csv
import io
import json
import posixpath
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import lru_cache
from itertools import islice
from pathlib import Path

from orchestrator.data.sources.files import is_image, is_own_output
from orchestrator.data.sources.listing import PARTS, decoded, folded, is_legacy, part_named
from orchestrator.errors import UserError, did_you_mean
from orchestrator.study.source import DataSpec
from orchestrator.terminal import counted, some

USUAL_NAMES = {
    "image_column": re.compile(r"(image|img|photo|picture|file)?(file)?(s|name|path|id)?"),
    "label_column": re.compile(r"(label|class|category|disease|diagnosis|target)(s|es|name|label|id)?"),
    "group_column": re.compile(r"(group|leaf|plant|tree|plot|field)(id|no|number)?"),
    "part_column": re.compile(
        r"(data|dataset|traintest)?(split|set|subset|part|partition|dataset)(s|name|type)?"
    ),
}
# Headings that can mean nothing but the parts, whatever their column holds.
SURELY_PARTS = re.compile(r"(data|dataset|traintest)?(split|partition)")
PART_FLAG = re.compile(r"(?:is|in|for)?(train|val|test)(?:ing|id|idation)?(?:set|image)?")
PART_CELL = re.compile(r"(public|private)?(train|val|test|dev|eval|holdout)[a-z]{0,7}")
ANSWERS = dict.fromkeys(("true", "yes", "y", "x"), True) | dict.fromkeys(("false", "no", "n", ""), False)
ROWS_SAMPLED = 2000


class NamesNoImage(UserError):
    """The file is no list of the images that are there."""


class UnclearColumn(UserError):
    pass


class ImageIndex:
    """Finds the file that a cell names: by path or bare name, with or without extension, in any case."""

    def __init__(self, paths: list[str], root: Path | None, encoding: str | None = None) -> None:
        """`root` is the folder that the paths start from, unless they are in a zip."""
        self.paths, self.root = set(paths), root
        self.by_name = defaultdict(list)
        for path in paths:
            text = folded(decoded(path, encoding))
            for spelling in (text, text.rpartition(".")[0]):
                self.by_name[spelling.rpartition("/")[2]].append((f"/{spelling}", path))

    def find(self, cell: str, folder: str = "") -> list[str]:
        """The files that fit, looking first in `folder`, where the table lies."""
        wanted = posixpath.normpath(cell.replace("\\", "/"))
        wanted = wanted.removeprefix(f"{self.root}/") if self.root else wanted
        for path in (posixpath.normpath(posixpath.join(folder, wanted)), wanted) if folder else (wanted,):
            if path in self.paths:
                return [path]
        if (
            wanted.startswith(("../", "/"))
            and is_image(wanted)
            and not is_own_output(wanted)
            and self.root
            and (self.root / wanted).is_file()
        ):
            return [wanted]
        tail = "/" + folded(wanted).replace("../", "")
        named = self.by_name.get(tail.rpartition("/")[2], [])
        return (
            [path for spelling, path in named if spelling == tail]
            or [path for spelling, path in named if spelling.endswith(tail)]
            # A path from another machine: the file that shares the most of its end.
            or [path for end, path in sorted(named, key=lambda pair: -len(pair[0])) if tail.endswith(end)][:1]
        )


@dataclass(frozen=True)
class Table:
    name: str
    header: list[str]
    rows: list[list[str]]

    def named(self, key: str, wanted: str) -> int:
        found = [at for at, name in enumerate(self.header) if name == wanted]
        found = found or [at for at, name in enumerate(self.header) if plain(name) == plain(wanted)]
        if len(found) != 1:
            problem = "more than one column" if found else "no column"
            advice = "" if found else did_you_mean(wanted, self.header)
            raise UnclearColumn(f"{key}: {self.name} has {problem} '{wanted}'. {advice}".strip())
        return found[0]

    def usual(self, key: str, among: Iterable[int]) -> list[int]:
        return [at for at in among if self.header[at] and USUAL_NAMES[key].fullmatch(plain(self.header[at]))]

    def only(self, key: str, columns: list[int]) -> int:
        if len(columns) == 1:
            return columns[0]
        raise UnclearColumn(
            f"It is not clear which column of {self.name} holds the {key.removesuffix('_column')}. "
            f"Its columns are: {some([name for name in self.header if name], 40)}. "
            f"Name one with --set data.{key}=NAME, or as {key} under data in the study file."
        )

    def others(self, taken: Iterable[int]) -> list[int]:
        """The columns that have a heading and no role yet."""
        return sorted({at for at, name in enumerate(self.header) if name}.difference(taken))

    def values(self, column: int) -> set[str]:
        return {row[column] for row in self.rows}

    def is_flag(self, column: int) -> bool:
        """Whether the column holds only yes and no, such as 1 and 0."""
        values = self.values(column)
        return values != {""} and None not in map(yes_or_no, values)

    def ticked(self, row: list[str], columns: Iterable[int]) -> list[str]:
        return [self.header[at] for at in columns if yes_or_no(row[at])]


def parse(name: str, content: bytes, index: ImageIndex, spec: DataSpec) -> Table:
    rows = _cells(name, content, spec.encoding)
    width = max(map(len, rows), default=0)
    rows = [row + [""] * (width - len(row)) for row in rows if any(row)]
    first = next((at for at, row in enumerate(rows) if any(index.find(cell) for cell in row if cell)), None)
    if first is None:
        raise NamesNoImage(
            f"No row of {name} names an image that is there ({counted(len(index.paths), 'image')} found). "
            "It needs a column of file names and one of labels; name the folder of the images as `images`."
        )
    start = _header_row(rows[:first], spec)
    if start is None:
        return Table(name, [str(at + 1) if any(row[at] for row in rows) else "" for at in range(width)], rows)
    header, headed = rows[start], max(at + 1 for at, cell in enumerate(rows[start]) if cell)
    if overlong := next((row for row in rows[start:] if any(row[headed:])), None):
        raise UserError(
            f"A row of {name} has more cells than its header: {','.join(overlong)}. "
            "Give every column a heading, and put quotes around text that holds the separator."
        )
    return Table(name, header, [row for row in rows[start:] if row != header])


def _cells(name: str, content: bytes, encoding: str | None) -> list[list[str]]:
    encoding = encoding if encoding and is_legacy(content) else "UTF-8"
    try:
        text = content.decode(encoding).removeprefix("\ufeff")
        if name.lower().endswith(".jsonl"):
            records = [json.loads(line) for line in text.split("\n") if line.strip()]
            keys = list({key: None for record in records for key in record.keys()})  # noqa: SIM118
            return [keys, *([_text(record.get(key)) for key in keys] for record in records)]
        marks = ",;\t|" + " " * name.lower().endswith(".txt")
        delimiter = max(marks, key=lambda mark: _regularity(text, mark))
        return [[cell.strip() for cell in row] for row in _reader(text, delimiter)]
    except UnicodeDecodeError as error:
        line = content.count(b"\n", 0, error.start) + 1
        raise UserError(
            f"{name}, line {line}, is not {encoding} text. Save the file as 'CSV UTF-8', "
            "or name its encoding, as in --set data.encoding=cp1252."
        ) from None
    except (csv.Error, json.JSONDecodeError, AttributeError) as error:
        raise UserError(f"{name} is not a table ({error}). Save it as 'CSV UTF-8'.") from None


def _text(value: object) -> str:
    return "+".join(map(str, value)) if isinstance(value, list) else "" if value is None else str(value)


def _reader(text: str, delimiter: str) -> Iterator[list[str]]:
    return csv.reader(io.StringIO(text, newline=""), delimiter=delimiter, skipinitialspace=True)


def _regularity(text: str, delimiter: str) -> int:
    """How many of the first rows this delimiter cuts into the same number of cells, two or more."""
    widths = Counter(len(row) for row in islice(_reader(text[:100_000], delimiter), 200) if len(row) > 1)
    return max(widths.values(), default=0)


def _header_row(rows: list[list[str]], spec: DataSpec) -> int | None:
    """Of the rows above the first image, the one that looks most like a header. Titles may come before it."""
    names = (spec.image_column, *label_headings(spec), spec.group_column, spec.part_column)
    asked = {plain(name) for name in names if name}

    def likelihood(at: int) -> tuple[int, int]:
        cells = [plain(cell) for cell in rows[at] if plain(cell)]
        usual = sum(
            cell in asked or any(name.fullmatch(cell) for name in USUAL_NAMES.values()) for cell in cells
        )
        return usual, len(cells)

    return max(range(len(rows)), key=likelihood, default=None)


def label_headings(spec: DataSpec) -> tuple[str, ...]:
    return (spec.label_column,) if isinstance(spec.label_column, str) else spec.label_column or ()


def image_column(table: Table, index: ImageIndex, among: list[int]) -> int:
    """The column that names images. A row counter can name `1.jpg` too, so headings and extensions count more."""
    rows = table.rows[:: 1 + len(table.rows) // ROWS_SAMPLED]
    hits = {at: len({row[at] for row in rows if row[at] and index.find(row[at])}) for at in among}
    likely = [at for at in among if hits[at] > max(hits.values()) / 2]
    likely = [at for at in likely if any(is_image(row[at]) for row in rows)] or likely
    if len({tuple(tuple(index.find(row[at])) for row in rows) for at in likely}) == 1:
        return likely[0]
    return table.only("image_column", table.usual("image_column", likely) or likely)


def part_columns(table: Table, among: list[int]) -> list[int]:
    """The column that names each row's part, under any heading; or flags such as `is_valid`."""
    usual = table.usual("part_column", among)
    found = []
    for at in among:
        values = table.values(at)
        if at in usual:
            coded = SURELY_PARTS.fullmatch(plain(table.header[at])) and len(values) in (2, 3)
            named = bool(coded) or any(map(part_named, values))
        else:
            named = (
                sum(bool(part_named(v) and PART_CELL.fullmatch(plain(v))) for v in values) > len(values) / 2
            )
        if named:
            found.append(at)
    if len({tuple(part_named(row[at]) for row in table.rows) for at in found}) > 1:
        return [table.only("part_column", [at for at in found if at in usual] or found)]
    return found or [at for at in among if PART_FLAG.fullmatch(plain(table.header[at])) and table.is_flag(at)]


def parts(table: Table, columns: list[int]) -> list[str]:
    """Each row's part. A row that no flag claims is a training row, or a test row if only those are flagged."""
    flagged = [PART_FLAG.fullmatch(plain(table.header[at])) for at in columns]
    if all(flagged) and all(map(table.is_flag, columns)):
        names = {
            table.header[at]: part_named(flag[1]) for at, flag in zip(columns, flagged, strict=True) if flag
        }
        rest = "test" if "train" in names.values() else "train"
        return [
            max(map(names.__getitem__, table.ticked(row, columns)), key=PARTS.index, default=rest)
            for row in table.rows
        ]
    if odd := sorted(f"'{value}'" for value in table.values(columns[0]) if not part_named(value)):
        raise UserError(
            f"The column '{table.header[columns[0]]}' of {table.name} holds {some(odd)} among its parts. "
            "Write train, validation or test in every row. --set data.part_column=none ignores it."
        )
    return [part_named(row[columns[0]]) for row in table.rows]


def one_hot_columns(table: Table, among: list[int]) -> list[int]:
    """The columns of yes and no that are one class each, if the table is of that kind."""
    flags = [at for at in among if table.is_flag(at)]
    usual = table.usual("label_column", among)
    if len(flags) < 2 or not set(usual) <= set(flags):
        return []
    if len(flags) == 2 and usual:
        return []
    exact = all(len(table.ticked(row, flags)) == 1 for row in table.rows)
    alone = len(flags) + len(table.usual("group_column", set(among) - set(flags))) == len(among)
    if exact or usual or alone:
        return flags if exact or not usual else []
    for at in sorted(set(among) - set(flags)):
        odd = [row[at] for row in table.rows if yes_or_no(row[at]) is None]
        if 0 < len(odd) <= max(1, len(table.rows) // 20):
            raise UnclearColumn(
                f"{table.name} seems to have a column for each class, but '{table.header[at]}' holds '{odd[0]}'. "
                "Write 0 or 1 there, or name the column of labels with --set data.label_column=NAME."
            )
    return []


@lru_cache(maxsize=256)
def yes_or_no(cell: str) -> bool | None:
    try:
        return {0.0: False, 1.0: True}.get(float(cell.replace(",", ".")))
    except ValueError:
        return ANSWERS.get(cell.lower())


def plain(heading: str) -> str:
    return re.sub(r"[\W_]", "", folded(heading))
