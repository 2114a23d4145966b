"""Reads labels, groups and parts from a CSV file. Every cell stays text, so `01` and `NA` are labels."""

import csv
import io
import posixpath
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import islice

from orchestrator.data.sources.files import is_image
from orchestrator.data.sources.listing import (
    NO_LABEL,
    NO_ROW,
    NOT_FOUND,
    Entry,
    Excluded,
    Listing,
    folded,
    part_named,
)
from orchestrator.errors import UserError, did_you_mean
from orchestrator.study.source import DataSpec
from orchestrator.terminal import counted, some

USUAL_NAMES = {
    "image_column": re.compile(r"(image|img|photo|picture|file)?(file)?(s|name|path|id)?"),
    "label_column": re.compile(r"(label|class|category|disease|diagnosis|target)(s|es|name|label|id)?"),
    "group_column": re.compile(r"(group|leaf|plant|tree|plot|field)(id|no|number)?"),
    "part": re.compile(r"split|set|subset|part|partition|dataset"),
}
# What spreadsheets, R and pandas write where nothing is known. As a group it would join unrelated plants.
UNKNOWN_GROUP = {"", "na", "n/a", "#n/a", "nan", "none", "null", "-", "?"}
ROWS_SAMPLED = 2000


class ImageIndex:
    """Finds the file that a cell names: by path or bare name, with or without extension, in any case."""

    def __init__(self, paths: list[str], exists: Callable[[str], bool]) -> None:
        self.paths, self.exists = set(paths), exists
        self.by_name = defaultdict(list)
        for path in paths:
            for spelling in (folded(path), folded(path).rpartition(".")[0]):
                self.by_name[spelling.rpartition("/")[2]].append((f"/{spelling}", path))

    def find(self, cell: str) -> list[str]:
        wanted = posixpath.normpath(cell.replace("\\", "/"))
        if wanted in self.paths:
            return [wanted]
        if wanted.startswith(("../", "/")) and is_image(wanted) and self.exists(wanted):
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
        found = found or [at for at, name in enumerate(self.header) if _plain(name) == _plain(wanted)]
        if len(found) != 1:
            problem = "more than one column" if found else "no column"
            advice = "" if found else did_you_mean(wanted, self.header)
            raise UserError(f"{key}: {self.name} has {problem} '{wanted}'. {advice}".strip())
        return found[0]

    def usual(self, key: str, among: list[int]) -> list[int]:
        return [at for at in among if self.header[at] and USUAL_NAMES[key].fullmatch(_plain(self.header[at]))]

    def only(self, key: str, columns: list[int]) -> int:
        if len(columns) == 1:
            return columns[0]
        raise UserError(
            f"It is not clear which column of {self.name} holds the {key.removesuffix('_column')}. "
            f"Its columns are: {some([name for name in self.header if name], 40)}. "
            f"Name one with --set data.{key}=NAME, or as {key} under data in the study file."
        )


def read_table(name: str, content: bytes, index: ImageIndex, spec: DataSpec) -> Listing:
    table = _parse(name, content, index, spec)
    image, label, group, part = _columns(table, index, spec)
    entries, excluded = [], []
    for row in table.rows:
        found = index.find(row[image]) if row[image] else []
        if len(found) > 1:
            raise UserError(
                f"'{row[image]}' in {name} could be {some(found)}. "
                "Write the paths in full, or name the folder of the images as `images`."
            )
        if found and row[label]:
            leaves = () if group is None or row[group].lower() in UNKNOWN_GROUP else (_group(row[group]),)
            entries.append(Entry(found[0], row[label], "" if part is None else part_named(row[part]), leaves))
        elif row[image]:
            excluded.append(
                Excluded(found[0], "", NO_LABEL) if found else Excluded(row[image], row[label], NOT_FOUND)
            )
    notes = []
    if group is not None and not spec.group_column:
        notes.append(f"Images that share a '{table.header[group]}' in {name} stay in one part.")
    if unlisted := sorted(index.paths - {item.path for item in entries} - {item.path for item in excluded}):
        notes.append(f"Left out {counted(len(unlisted), 'image')} with no row in {name}: {some(unlisted)}.")
        excluded += [Excluded(path, "", NO_ROW) for path in unlisted]
    return Listing(sorted(set(entries)), excluded, notes)


def _parse(name: str, content: bytes, index: ImageIndex, spec: DataSpec) -> Table:
    try:
        text = content.decode("utf-8-sig")
        delimiter = max(",;\t|", key=lambda mark: _regularity(text, mark))
        rows = [[cell.strip() for cell in row] for row in _reader(text, delimiter)]
    except UnicodeDecodeError as error:
        line = content.count(b"\n", 0, error.start) + 1
        raise UserError(f"{name}, line {line}, is not UTF-8 text. Save the file as 'CSV UTF-8'.") from None
    except csv.Error as error:
        raise UserError(f"{name} is not a CSV file ({error}). Save it as 'CSV UTF-8'.") from None
    width = max(map(len, rows), default=0)
    rows = [row + [""] * (width - len(row)) for row in rows if any(row)]
    first = next((at for at, row in enumerate(rows) if any(index.find(cell) for cell in row if cell)), None)
    if first is None:
        raise UserError(
            f"No row of {name} names an image that is there ({counted(len(index.paths), 'image')} found). "
            "It needs a column of file names and one of labels; name the folder of the images as `images`."
        )
    start = _header_row(rows[:first], spec)
    if start is None:
        return Table(name, [str(at + 1) if any(row[at] for row in rows) else "" for at in range(width)], rows)
    header, headed = rows[start], max(at + 1 for at, cell in enumerate(rows[start]) if cell)
    if overlong := next((row for row in rows[start:] if any(row[headed:])), None):
        raise UserError(
            f"A row of {name} has more cells than its header: {delimiter.join(overlong)}. "
            f"Give every column a heading, and put quotes around text that holds '{delimiter}'."
        )
    return Table(name, header, [row for row in rows[start:] if row != header])


def _reader(text: str, delimiter: str) -> Iterator[list[str]]:
    return csv.reader(io.StringIO(text, newline=""), delimiter=delimiter, skipinitialspace=True)


def _regularity(text: str, delimiter: str) -> int:
    """How many of the first rows this delimiter cuts into the same number of cells, two or more."""
    widths = Counter(len(row) for row in islice(_reader(text[:100_000], delimiter), 200) if len(row) > 1)
    return max(widths.values(), default=0)


def _header_row(rows: list[list[str]], spec: DataSpec) -> int | None:
    """Of the rows above the first image, the one that looks most like a header. Titles may come before it."""
    asked = {_plain(name) for name in (spec.image_column, spec.label_column, spec.group_column) if name}

    def likelihood(at: int) -> tuple[int, int]:
        cells = [_plain(cell) for cell in rows[at] if _plain(cell)]
        usual = sum(
            cell in asked or any(name.fullmatch(cell) for name in USUAL_NAMES.values()) for cell in cells
        )
        return usual, len(cells)

    return max(range(len(rows)), key=likelihood, default=None)


def _columns(table: Table, index: ImageIndex, spec: DataSpec) -> tuple[int, int, int | None, int | None]:
    """Where the image, the label, the group and the part are."""
    asked = {key: getattr(spec, key) for key in ("image_column", "label_column", "group_column")}
    found = {key: table.named(key, name) for key, name in asked.items() if name and name != "none"}

    def free() -> list[int]:
        filled = [at for at in range(len(table.header)) if any(row[at] for row in table.rows)]
        return [at for at in filled if at not in found.values()]

    if "image_column" not in found:
        found["image_column"] = table.only("image_column", _image_columns(table, index, free()))
    for at in table.usual("part", free()):
        if "part" not in found and _holds_parts(table, at, found["image_column"]):
            found["part"] = at
    if "label_column" not in found:
        rest = [at for at, name in enumerate(table.header) if name and at not in found.values()]
        found["label_column"] = table.only("label_column", table.usual("label_column", rest) or rest)
    if (
        "group_column" not in found
        and spec.group_column != "none"
        and (groups := table.usual("group_column", free()))
    ):
        found["group_column"] = table.only("group_column", groups)
    return found["image_column"], found["label_column"], found.get("group_column"), found.get("part")


def _image_columns(table: Table, index: ImageIndex, among: list[int]) -> list[int]:
    """A row counter can name `1.jpg` too, so a usual heading or an extension counts for more than matches."""
    rows = table.rows[:: 1 + len(table.rows) // ROWS_SAMPLED]
    hits = {at: len({row[at] for row in rows if row[at] and index.find(row[at])}) for at in among}
    likely = [at for at in among if hits[at] > max(hits.values()) / 2]
    with_extension = [at for at in likely if any(is_image(row[at]) for row in rows)]
    likely = with_extension or likely
    if len({tuple(tuple(index.find(row[at])) for row in rows) for at in likely}) == 1:
        return likely[:1]
    return table.usual("image_column", likely) or likely


def _holds_parts(table: Table, column: int, image: int) -> bool:
    values = {row[column] for row in table.rows if row[image]}
    odd = sorted(f"'{value}'" for value in values if not part_named(value))
    if odd and len(odd) < len(values):
        raise UserError(
            f"The column '{table.header[column]}' of {table.name} holds {some(odd)} among its parts. "
            "Write train, validation or test in every row."
        )
    return not odd


def _group(cell: str) -> str:
    return f"column {folded(cell)}"


def _plain(heading: str) -> str:
    return re.sub(r"[\W_]", "", folded(heading))
