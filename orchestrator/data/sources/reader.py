"""From the `data` key to a listing: a named set, a folder, a zip or a table."""

import json
import os
import re
import shlex
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from pathlib import Path

from orchestrator.cache import cached
from orchestrator.data.inspection import stamp
from orchestrator.data.sources import folders, plantvillage
from orchestrator.data.sources.archive import open_archive
from orchestrator.data.sources.files import RAW_SUFFIXES, is_image, is_own_output, is_table, read_file, walk
from orchestrator.data.sources.labels import read_tables
from orchestrator.data.sources.listing import Excluded, Listing, folded, is_legacy, part_named
from orchestrator.data.sources.selection import select
from orchestrator.data.sources.table import ImageIndex, NamesNoImage, Table, parse
from orchestrator.errors import UserError, did_you_mean
from orchestrator.hashing import key_of
from orchestrator.study.source import NAMED_SETS, TABLE_KEYS, DataSpec
from orchestrator.terminal import counted, some

UNREAD_SUFFIXES = (
    ".xlsx",
    ".xls",
    ".ods",
    ".json",
    ".parquet",
    ".arrow",
    ".zip",
    ".rar",
    ".7z",
    ".tar",
    ".gz",
)

SUBMISSION = re.compile(r"(?i)(?:^|sample|[\W_])submission")


@dataclass(frozen=True)
class Contents:
    """The files of a folder or a zip."""

    name: str
    paths: list[str]
    read: Callable[[str], bytes]
    index: Callable[[], ImageIndex]
    """Of the images that its tables may name."""
    has_legacy_names: bool


def list_source(spec: DataSpec, unpack: bool = True) -> Listing:
    """The images that `spec` asks for. Without `unpack` they are only listed: no zip is unpacked, no map fetched."""
    if spec.source in NAMED_SETS:
        _refuse_keys(spec, (*TABLE_KEYS, "layout", "encoding"), f"{spec.source} comes with its own classes")
    if spec.source == "demo":
        listing = replace(_folder(_demo_folder(), spec), name="demo (synthetic leaves)", synthetic=True)
    elif spec.source == "plantvillage":
        listing = replace(_folder(plantvillage.download(), spec), name="plantvillage")
    else:
        listing = replace(_local(Path(spec.source), spec, unpack), name=_short_name(Path(spec.source)))
    if not listing.entries:
        raise UserError(
            f"{spec.source} holds no labelled images. Put them in a folder per class, or give a labels CSV. "
            + " ".join(listing.notes)
        )
    if unpack and spec.group_pattern != "none":
        listing = plantvillage.with_official_map(listing)
    return select(listing, spec)


def _refuse_keys(spec: DataSpec, keys: tuple[str, ...], reason: str) -> None:
    if given := spec.given(*keys):
        raise UserError(
            f"{', '.join(f'data.{key}' for key in given)} can have no effect: {reason}. Leave it out."
        )


def _refuse_idle_encoding(spec: DataSpec, texts: Iterable[str | bytes]) -> None:
    if spec.encoding and not any(map(is_legacy, texts)):
        _refuse_keys(spec, ("encoding",), f"all names and tables of {spec.source} are UTF-8")


def _demo_folder() -> Path:
    from orchestrator.data.sources.demo import DEMO_VERSION, write_demo

    return cached("demo", f"version-{DEMO_VERSION}", write_demo)


def _local(path: Path, spec: DataSpec, unpack: bool) -> Listing:
    if path.is_dir():
        return _folder(path, spec)
    if not path.exists():
        beside = [entry.name for entry in path.parent.iterdir()] if path.parent.is_dir() else []
        advice = did_you_mean(path.name, [*NAMED_SETS, *beside])
        raise UserError(
            f"The data source {path} does not exist. "
            + (advice if advice.startswith("Did") else "Give a folder, a .zip, a .csv, demo or plantvillage.")
        )
    if path.suffix.lower() == ".zip":
        return _zip(path, spec, unpack)
    if is_table(path.name) or path.suffix.lower() == ".txt":
        return _table(path, spec)
    raise UserError(
        f"{path} is not a folder, a .zip or a .csv. Unpack an archive; save a spreadsheet as CSV."
    )


def _short_name(path: Path) -> str:
    """The source's name in reports: `coffee/labels.csv` and `plantvillage/raw/color`, not just the last step."""
    steps = 3 if path.parent.name == "raw" else 2 if is_table(path.name) else 1
    return "/".join(path.parts[-steps:]).lstrip("/")


def _table(file: Path, spec: DataSpec) -> Listing:
    _refuse_keys(spec, ("layout", "tables"), f"the labels are read from {file.name}")
    root = Path(spec.images) if spec.images else file.parent
    paths, content = walk(root), read_file(file)
    _refuse_idle_encoding(spec, [content, *paths])
    index = _index(root, paths, spec)
    return replace(read_tables([parse(file.name, content, index, spec)], index, spec), root=root)


def _index(root: Path, paths: list[str], spec: DataSpec) -> ImageIndex:
    return ImageIndex(list(filter(is_image, paths)), root, spec.encoding)


def _folder(folder: Path, spec: DataSpec) -> Listing:
    paths, root = walk(folder), Path(spec.images or folder)
    if not paths and is_own_output("", [file.name for file in folder.iterdir()]):
        raise UserError(f"{folder} is a study's output folder or the cache. Give the folder of the photos.")
    contents = Contents(
        folder.name,
        paths + [path for path in plantvillage.MAPS_ABOVE if (folder / path).is_file()],
        lambda path: read_file(folder / path),
        lambda: _index(root, walk(root) if spec.images else paths, spec),
        any(map(is_legacy, paths)),
    )
    return replace(_read(contents, spec), root=root)


def _zip(file: Path, spec: DataSpec, unpack: bool) -> Listing:
    with open_archive(file, spec.encoding) as archive:
        paths, inside = sorted(archive.members), Path(spec.images or "").name
        images = [path for path in paths if is_image(path) and (not inside or inside in path.split("/"))]
        contents = Contents(
            file.stem,
            paths,
            archive.read,
            lambda: ImageIndex(images, None),
            archive.has_legacy_names,
        )
        listing = _read(contents, spec)
        if not unpack:
            return listing
        wanted = sorted({entry.path for entry in listing.entries})
        name = key_of(stamp(os.fspath(file)), wanted)
        root = cached("archives", name, lambda folder: archive.unpack(wanted, folder), archive.size(wanted))
    return replace(listing, root=root)


def _read(contents: Contents, spec: DataSpec) -> Listing:
    """Reads the labels from the tables or from the folders, and refuses to guess where both could be meant."""
    images = list(filter(is_image, contents.paths))
    if spec.encoding and not contents.has_legacy_names:
        _refuse_idle_encoding(spec, map(contents.read, filter(is_table, contents.paths)))
    if spec.layout:
        _refuse_keys(spec, TABLE_KEYS, "with `layout`, the labels are read from the folders")
        filed = folders.read_layout(images, spec.layout, spec.encoding)
        if images and not filed.entries:
            raise UserError(f"layout: '{spec.layout}' fits no image. The paths look like {images[0]}.")
        return _completed(filed, contents, spec)
    filed = folders.read_folders(images, contents.name)
    classes = {entry.label for entry in filed.entries if not part_named(entry.label)}
    doubt = folders.doubt(filed, images, spec) if len(classes) > 1 else ""
    labels = {entry.path: entry.label for entry in filed.entries} if len(classes) > 1 and not doubt else {}
    asked = spec.given(*TABLE_KEYS)
    try:
        tabled = _from_tables(contents, spec, labels)
    except UserError as error:
        if asked or len(classes) < 2:
            raise
        if doubt:
            raise UserError(f"{doubt}\nOr the labels are in a table. {error}") from None
        tabled = None
        filed.notes.append(f"Read the classes from the folders, and not the table beside them. {error}")
    if tabled is None:
        _refuse_keys(spec, TABLE_KEYS, f"{spec.source} holds no table that names its images")
    elif asked or len(classes) < 2:
        return tabled
    elif tabled.entries:
        agree = _same_classes(filed, tabled)
        if not agree and doubt and not tabled.guessed:
            return tabled
        # A column of no usual name can be anything, so it is no rival to folders that look like classes.
        if not agree and (doubt or not tabled.guessed or all(map(folders.is_batch, classes))):
            raise UserError(f"{doubt}\n{_folders_or_tables(filed, tabled, spec)}".strip())
        return _completed(_with_parts_of(tabled, filed), contents, spec)
    if doubt:
        raise UserError(doubt)
    return _completed(filed, contents, spec)


def _from_tables(contents: Contents, spec: DataSpec, labels: dict[str, str]) -> Listing | None:
    """What the tables among the files say, or None if there is none that could hold labels."""
    names = [path for path in contents.paths if is_table(path) and not SUBMISSION.search(Path(path).name)]
    if spec.tables:
        names = sorted({name for pattern in spec.tables for name in _matching(contents.paths, pattern)})
    if not names:
        return None
    index, tables, errors = contents.index(), list[Table](), dict[str, UserError]()
    for name in names:
        try:
            table = parse(name, contents.read(name), index, spec)
        except NamesNoImage as error:
            errors[name] = error
        else:
            if spec.tables or not is_own_output(name, header=table.header):
                tables.append(table)
    if errors and (spec.tables or not (tables or labels)):
        raise next(iter(errors.values()))
    if not tables:
        return None
    listing = read_tables(tables, index, spec, labels)
    listing.notes.extend(f"Passed over {name}, which names no image that is there." for name in errors)
    return listing


def _matching(paths: list[str], pattern: str) -> list[str]:
    readable = [path for path in paths if is_table(path) or path.lower().endswith(".txt")]
    found = [path for path in readable if path == pattern]
    if found := found or [
        path for path in readable if fnmatchcase(f"/{folded(path)}", f"*/{folded(pattern)}")
    ]:
        return found
    raise UserError(f"tables: '{pattern}' matches no table. {did_you_mean(pattern, readable)}")


def _same_classes(filed: Listing, tabled: Listing) -> bool:
    """Whether the images that both label fall into the same classes, under whatever names."""
    labels = {entry.path: folded(entry.label) for entry in filed.entries}
    pairs = {(labels[path], folded(label)) for path, label, *_ in tabled.entries if path in labels}
    return bool(pairs) and len(pairs) == len(dict(pairs)) == len({label for _, label in pairs})


def _folders_or_tables(filed: Listing, tabled: Listing, spec: DataSpec) -> str:
    tables = shlex.quote(json.dumps(tabled.tables, ensure_ascii=False))
    return (
        f"The folders and the tables in {spec.source} give different labels. "
        f"--set data.layout={folders.layout_of(filed)} reads the folders: {folders.class_counts(filed.entries)}. "
        f"--set data.tables={tables} reads the tables: {folders.class_counts(tabled.entries)}."
    )


def _with_parts_of(tabled: Listing, filed: Listing) -> Listing:
    """The class folders, with the parts that only the tables beside them give."""
    labels = {entry.path: entry.label for entry in filed.entries}
    if not filed.entries[0].part and {entry.part for entry in tabled.entries} > {"train"}:
        entries = [entry._replace(label=labels.get(entry.path, "")) for entry in tabled.entries]
        return replace(tabled, entries=sorted({entry for entry in entries if entry.label}))
    if any(entry.leaves for entry in tabled.entries):
        note = f"{some(tabled.tables)} names groups, but only the folders were read. Name it as `tables` to use them."
        return replace(filed, notes=[*filed.notes, note])
    return filed


def _completed(filed: Listing, contents: Contents, spec: DataSpec) -> Listing:
    """A reading by folders, with the leaves of any leaf map, and a word on files in formats that are not read."""
    if raw := [path for path in contents.paths if path.lower().endswith(RAW_SUFFIXES)]:
        filed.notes.append(
            f"Left out {counted(len(raw), 'camera raw file')}, a format not read: {some(raw)}."
        )
        filed.excluded.extend(Excluded(path, "", "a camera raw file") for path in raw)
    if found := next((path for path in contents.paths if path.endswith("leaf-map.json")), None):
        return plantvillage.with_map(filed, found, contents.read(found))
    if len({entry.label for entry in filed.entries}) < 2 and (
        unread := [path for path in contents.paths if path.lower().endswith(UNREAD_SUFFIXES)]
    ):
        raise UserError(
            f"{spec.source} holds no class folders, and {some(unread)} cannot be read for labels or images. "
            "Unpack an archive, save a spreadsheet as CSV, or export the data set as a folder per class."
        )
    return filed
