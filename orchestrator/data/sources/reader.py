"""From the `data` key to a listing: a named set, a folder, a zip or a table."""

import os
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from orchestrator.cache import cached
from orchestrator.data.inspection import stamp
from orchestrator.data.sources import plantvillage
from orchestrator.data.sources.archive import open_archive
from orchestrator.data.sources.files import RAW_SUFFIXES, is_image, is_table, walk
from orchestrator.data.sources.folders import read_folders
from orchestrator.data.sources.listing import Excluded, Listing, part_named
from orchestrator.data.sources.selection import select
from orchestrator.data.sources.table import ImageIndex, read_table
from orchestrator.errors import UserError, did_you_mean
from orchestrator.hashing import key_of
from orchestrator.study.source import NAMED_SETS, DataSpec
from orchestrator.terminal import counted, some


def list_source(spec: DataSpec, unpack: bool = True) -> Listing:
    """The images that `spec` asks for. Without `unpack` they are only listed: no zip is unpacked, no map fetched."""
    if spec.source == "demo":
        listing = replace(_folder(_demo_folder(), spec), name="demo (synthetic leaves)", synthetic=True)
    elif spec.source == "plantvillage":
        listing = replace(_folder(plantvillage.download(), spec), name="plantvillage")
    else:
        listing = replace(_local(Path(spec.source), spec, unpack), name=_short_name(Path(spec.source)))
    if not listing.entries:
        raise UserError(
            f"{spec.source} holds no labelled images. Put them in a folder per class, or give a labels CSV."
        )
    return select(_with_official_map(listing) if unpack and spec.group_pattern != "none" else listing, spec)


def _demo_folder() -> Path:
    from orchestrator.data.sources.demo import DEMO_VERSION, write_demo

    def build(folder: Path) -> None:
        folder.mkdir()
        write_demo(folder)

    return cached("demo", f"version-{DEMO_VERSION}", build)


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
    """`coffee/labels.csv` and `plantvillage/raw/color` say more than their last step does."""
    steps = 3 if path.parent.name == "raw" else 2 if is_table(path.name) else 1
    return "/".join(path.parts[-steps:]).lstrip("/")


def _table(file: Path, spec: DataSpec) -> Listing:
    root = Path(spec.images) if spec.images else file.parent
    images = [path for path in walk(root) if is_image(path)]
    index = ImageIndex(images, lambda path: (root / path).is_file())
    return replace(read_table(file.name, _read(file), index, spec), root=root)


def _folder(root: Path, spec: DataSpec) -> Listing:
    paths = walk(root)
    listing = _by_folders(paths, root.name)
    if table := _table_among(paths, listing, spec):
        return _table(root / table, spec.model_copy(update={"images": spec.images or str(root)}))
    maps = paths + [path for path in plantvillage.MAPS_ABOVE if (root / path).is_file()]
    return replace(_with_leaf_map(listing, maps, lambda path: _read(root / path)), root=root)


def _zip(file: Path, spec: DataSpec, unpack: bool) -> Listing:
    with open_archive(file) as archive:
        paths = sorted(archive.members)
        listing = _by_folders(paths, file.stem)
        if table := _table_among(paths, listing, spec):
            inside = "" if not spec.images else Path(spec.images).name
            images = [path for path in paths if is_image(path) and (not inside or inside in path.split("/"))]
            listing = read_table(table, archive.read(table), ImageIndex(images, lambda path: False), spec)
        else:
            listing = _with_leaf_map(listing, paths, archive.read)
        if not unpack:
            return listing
        wanted = sorted({entry.path for entry in listing.entries})
        name = key_of(stamp(os.fspath(file)), wanted)
        root = cached("archives", name, lambda folder: archive.unpack(wanted, folder), archive.size(wanted))
    return replace(listing, root=root)


def _by_folders(paths: list[str], name: str) -> Listing:
    listing = read_folders([path for path in paths if is_image(path)], name)
    if raw := [path for path in paths if path.lower().endswith(RAW_SUFFIXES)]:
        listing.notes.append(
            f"Left out {counted(len(raw), 'camera raw file')}, a format not read: {some(raw)}."
        )
        listing.excluded.extend(Excluded(path, "", "a camera raw file") for path in raw)
    return listing


def _table_among(paths: list[str], by_folders: Listing, spec: DataSpec) -> str | None:
    """The table to read labels from, if the spec names columns or the folders give no classes."""
    asked = spec.image_column or spec.label_column or spec.group_column
    labels = {entry.label for entry in by_folders.entries}
    if not asked and len({label for label in labels if not part_named(label)}) > 1:
        return None
    tables = [path for path in paths if is_table(path)]
    if len(tables) > 1:
        raise UserError(
            f"{spec.source} holds several tables: {some(tables, 10)}. Give the one with the labels."
        )
    if asked and not tables:
        raise UserError(
            f"The column '{asked}' is named, but {spec.source} holds no .csv file. Give the table."
        )
    return tables[0] if tables else None


def _with_leaf_map(listing: Listing, paths: list[str], read: Callable[[str], bytes]) -> Listing:
    found = next((path for path in paths if path.endswith("leaf-map.json")), None)
    if found is None:
        return listing
    entries = plantvillage.with_leaves(listing.entries, found, read)
    official = any(entry.label in plantvillage.CLASSES for entry in entries)
    return replace(listing, entries=entries, credit=plantvillage.CREDIT if official else "", mapped=True)


def _with_official_map(listing: Listing) -> Listing:
    """Most copies of PlantVillage lack it, and would put photos of one leaf on both sides of a split."""
    if listing.mapped or not any(map(plantvillage.is_its_photo, listing.entries)):
        return listing
    if official := plantvillage.leaf_map():
        return _with_leaf_map(listing, ["leaf-map.json"], lambda _: _read(official))
    note = (
        "This copy of PlantVillage has no leaf-map.json, and the official one could not be downloaded, so photos of "
        "one leaf can fall on both sides of a split. Run once online, or put that file beside the class folders."
    )
    return replace(listing, notes=[*listing.notes, note])


def _read(file: Path) -> bytes:
    try:
        return file.read_bytes()
    except OSError as error:
        raise UserError(f"{file} cannot be read: {error.strerror}.") from None
