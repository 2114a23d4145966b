"""From the rows of one table, or of several, to a listing."""

import json
import posixpath
import re
import shlex
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, replace
from itertools import combinations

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
from orchestrator.data.sources.table import (
    ImageIndex,
    Table,
    UnclearColumn,
    image_column,
    label_headings,
    one_hot_columns,
    part_columns,
    parts,
    plain,
    yes_or_no,
)
from orchestrator.errors import UserError
from orchestrator.study.source import DataSpec
from orchestrator.terminal import counted, some

# What spreadsheets, R and pandas write where nothing is known. As a group it would join unrelated plants.
UNKNOWN_GROUP = re.compile(r"|na|#?n/a|nan|none|null|-|\?|#[a-z/0]+[!?]")
UNLABELLED = {"unlabeled", "unlabelled"}
# Up to this share of rows, a second label or part is a slip. Past it, the tables mean something else.
MAX_SLIPS = 0.05


@dataclass(frozen=True)
class Rows:
    """What one table says."""

    name: str
    found: list[Entry]
    """The label or the part is empty where the table gives none."""
    missing: list[Excluded]
    notes: list[str]
    guessed: bool
    """Whether the labels come from a column only because it was the last one left."""
    unclear: UnclearColumn | None
    """Why it gives no labels, if it has no column for them."""


def read_tables(
    tables: list[Table], index: ImageIndex, spec: DataSpec, filed: Mapping[str, str] | None = None
) -> Listing:
    """Joins the tables by image. `filed` has the labels by folder, for tables that only list the parts."""
    read = [_rows(table, index, spec, len(tables) > 1) for table in tables]
    for key in spec.given("group_column", "part_column"):
        if (heading := getattr(spec, key)) != "none" and not any(_has(table, heading) for table in tables):
            tables[0].named(key, heading)
    read = _without_stray_columns(read)
    labelled = any(entry.label for rows in read for entry in rows.found)
    if read[0].unclear and not labelled and (spec.label_column or not filed):
        raise read[0].unclear
    _refuse_disagreement(read)
    entries = _joined(read, {} if labelled else filed or {})
    _refuse_some_without_part(read, entries)
    names = some([rows.name for rows in read])
    named, notes = (
        {entry.path for rows in read for entry in rows.found},
        [n for rows in read for n in rows.notes],
    )
    excluded = [item for rows in read if not (rows.unclear and labelled) for item in rows.missing]
    excluded += [Excluded(path, "", NO_LABEL) for path in sorted(named - {entry.path for entry in entries})]
    if len(read) > 1:
        notes.append(f"Read the labels from {some([rows.name for rows in read], 10)}.")
    if unlisted := sorted(index.paths - named):
        notes.append(f"Left out {counted(len(unlisted), 'image')} with no row in {names}: {some(unlisted)}.")
        excluded += [Excluded(path, "", NO_ROW) for path in unlisted]
    return Listing(
        entries,
        excluded,
        notes,
        tables=tuple(rows.name for rows in read),
        guessed=all(rows.guessed for rows in read),
    )


def _is_remark(cell: str, index: ImageIndex) -> bool:
    """Whether a last row begins with a word such as `Total`, and not with the name of a missing image."""
    return not (is_image(cell) or index.find(cell) or re.search(r"\d", cell))


def _leaves(cells: list[str]) -> tuple[str, ...]:
    """The groups that the cells name. pandas writes 12 as 12.0 in a column that has blanks."""
    known = [folded(cell) for cell in cells if not UNKNOWN_GROUP.fullmatch(cell.lower())]
    return tuple(f"column {cell.removesuffix('.0')}" for cell in known)


def _has(table: Table, heading: str) -> bool:
    return plain(heading) in map(plain, table.header)


def _rows(table: Table, index: ImageIndex, spec: DataSpec, one_of_several: bool) -> Rows:
    def asked(key: str) -> list[int]:
        heading = getattr(spec, key)
        return [table.named(key, heading)] if heading and heading != "none" and _has(table, heading) else []

    group, part, notes = asked("group_column"), asked("part_column"), list[str]()
    named = [at for at, name in enumerate(table.header) if plain(name) in map(plain, label_headings(spec))]
    if spec.image_column:
        image = table.named("image_column", spec.image_column)
    else:
        taken = named + group + part
        image = image_column(table, index, [at for at in range(len(table.header)) if at not in taken])
    rows = [row for row in table.rows if row[image]]
    while rows and _is_remark(rows[-1][image], index):
        rows.pop()
    table = replace(table, rows=rows)
    if not spec.part_column:
        part = part_columns(table, table.others([image, *named, *group]))
    rest, unclear = table.others([image, *group, *part]), None
    try:
        columns, labels, guessed = _labels(table, rest, spec, notes)
    except UnclearColumn as error:
        columns, labels, guessed, unclear = [], [""] * len(table.rows), False, error
        if len(table.usual("label_column", rest)) > 1 and not spec.label_column:
            raise
    filled = [at for at in rest if at not in columns and any(table.values(at))]
    if not spec.group_column and (usual := table.usual("group_column", filled)):
        group = [table.only("group_column", usual)]
        notes.append(f"Images that share a '{table.header[group[0]]}' in {table.name} stay in one part.")
    by_name = _part_of(table.name) if spec.part_column != "none" else ""
    given = parts(table, part) if part else [by_name if one_of_several else ""] * len(table.rows)
    found, missing, folder = [], [], posixpath.dirname(table.name)
    for row, label, its_part in zip(table.rows, labels, given, strict=True):
        paths = index.find(row[image], folder)
        if len(paths) > 1:
            paths = _narrowed(paths, folder, its_part or by_name, [label, *row])
        if len(paths) > 1:
            raise UserError(
                f"'{row[image]}' in {table.name} could be {some(paths)}. "
                "Write the paths in full, or name the folder of the images as `images`."
            )
        if paths:
            found.append(Entry(paths[0], label, its_part, _leaves([row[at] for at in group])))
        else:
            missing.append(Excluded(row[image], label, NOT_FOUND))
    return Rows(table.name, found, missing, notes, guessed, unclear)


def _labels(
    table: Table, among: list[int], spec: DataSpec, notes: list[str]
) -> tuple[list[int], list[str], bool]:
    """The columns that hold the labels, each row's label, and whether only elimination points to them."""
    columns = [table.named("label_column", heading) for heading in label_headings(spec)]
    if len(columns) > 1:
        flags = set(filter(table.is_flag, columns))
        return columns, [_combined(table, row, columns, flags) for row in table.rows], False
    if not columns and (columns := one_hot_columns(table, among)):
        return columns, _one_hot(table, columns, notes), False
    usual = columns or table.usual("label_column", among)
    column = table.only("label_column", usual or among)
    if not usual and table.usual("group_column", [column]):
        notes.append(
            f"Read '{table.header[column]}' as the labels, since {table.name} has no other column for them."
        )
    return [column], [row[column] for row in table.rows], not usual


def _combined(table: Table, row: list[str], columns: list[int], flags: set[int]) -> str:
    """One class for each combination: `tomato+rust` from columns of text, `rust+scab` or `none` from flags."""
    words = [table.header[at] * bool(yes_or_no(row[at])) if at in flags else row[at] for at in columns]
    return "+".join(filter(None, words)) or ("none" if any(row[at] for at in flags) else "")


def _one_hot(table: Table, columns: list[int], notes: list[str]) -> list[str]:
    ticks = [table.ticked(row, columns) for row in table.rows]
    odd = [
        len(ticked)
        for ticked, row in zip(ticks, table.rows, strict=True)
        if len(ticked) != 1 and any(row[at] for at in columns)
    ]
    counts = f"{odd.count(0):,} mark no class and {len(odd) - odd.count(0):,} mark several"
    if len(odd) > max(1, MAX_SLIPS * len(ticks)):
        every = json.dumps([table.header[at] for at in columns], ensure_ascii=False)
        raise UserError(
            f"{table.name} has a column for each class, but of its {counted(len(ticks), 'row')}, {counts}. "
            f"--set data.label_column={shlex.quote(every)} makes each combination a class, such as a+b or none, "
            "from which `classes` can choose. --set data.label_column=NAME tells one column's yes from its no."
        )
    if odd:
        notes.append(f"Of the rows of {table.name}, {counts}. They count as unlabelled.")
    return [ticked[0] if len(ticked) == 1 and plain(ticked[0]) not in UNLABELLED else "" for ticked in ticks]


def _part_of(path: str) -> str:
    """The part that a file's name gives, or else the nearest folder above it."""
    return next(filter(None, map(part_named, reversed(path.split("/")))), "")


def _narrowed(paths: list[str], folder: str, part: str, cells: list[str]) -> list[str]:
    """Of files with one name, those under the table's folder, then in the row's part, then in its label's."""
    paths = [path for path in paths if path.startswith(f"{folder}/")] or paths
    paths = [path for path in paths if part and _part_of(posixpath.dirname(path)) == part] or paths
    for cell in filter(None, map(plain, cells[:1])):
        paths = [path for path in paths if cell in map(plain, path.split("/")[:-1])] or paths
    # A number in another column, such as a severity, could match a folder by chance.
    words = {plain(cell) for cell in cells[1:] if not cell.isdigit()} - {""}
    scores = [len(words.intersection(map(plain, path.split("/")[:-1]))) for path in paths]
    return [path for path, score in zip(paths, scores, strict=True) if score == max(scores)]


def _without_stray_columns(read: list[Rows]) -> list[Rows]:
    """Drops labels such as a width in `test.csv`, which no table with a real label column knows."""
    known = {folded(entry.label) for rows in read if not rows.guessed for entry in rows.found} - {""}
    return [
        replace(rows, found=[entry._replace(label="") for entry in rows.found])
        if known and rows.guessed and known.isdisjoint(folded(entry.label) for entry in rows.found)
        else rows
        for rows in read
    ]


def _refuse_disagreement(read: list[Rows]) -> None:
    for field in ("label", "part"):
        said = [
            (
                rows.name,
                {entry.path: value for entry in rows.found if (value := folded(getattr(entry, field)))},
            )
            for rows in read
        ]
        for (first, ours), (second, theirs) in combinations(said, 2):
            differ = sorted(path for path in ours.keys() & theirs.keys() if ours[path] != theirs[path])
            if len(differ) > max(1, MAX_SLIPS * min(len(ours), len(theirs))):
                raise UserError(
                    f"{first} and {second} give different {field}s to {counted(len(differ), 'image')}, such as "
                    f"{differ[0]}: '{ours[differ[0]]}' and '{theirs[differ[0]]}'. {_how_to_choose(read)}"
                )


def _refuse_some_without_part(read: list[Rows], entries: list[Entry]) -> None:
    without = {entry.path for entry in entries if not entry.part}
    if without and any(entry.part for entry in entries):
        names = [rows.name for rows in read if any(entry.path in without for entry in rows.found)]
        raise UserError(
            f"Some tables give a part, but {some(names)} gives none for {counted(len(without), 'image')}. "
            "Put train, validation or test in its name or in a column. "
            f"--set data.part_column=none pools all the tables. {_how_to_choose(read)}"
        )


def _how_to_choose(read: list[Rows]) -> str:
    return f"Choose from {some([rows.name for rows in read], 10)} with --set 'data.tables=[NAME, NAME]'."


def _joined(read: list[Rows], filed: Mapping[str, str]) -> list[Entry]:
    """An entry for each label and part that an image is given. The survey deals with those that have two."""
    said = defaultdict(list)
    for rows in read:
        for entry in rows.found:
            said[entry.path].append(entry)
    entries = set()
    for path, mentions in said.items():
        labels = {entry.label for entry in mentions if entry.label} or {filed.get(path, "")} - {""}
        given = {entry.part for entry in mentions if entry.part} or {""}
        leaves = tuple(sorted({leaf for entry in mentions for leaf in entry.leaves}))
        entries |= {Entry(path, label, part, leaves) for label in labels for part in given}
    return sorted(entries)
