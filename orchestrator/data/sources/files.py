"""Which files count as data: images and tables, but no junk and nothing that this program wrote."""

import os
import re
from collections.abc import Collection, Iterator
from pathlib import Path

from orchestrator.errors import UserError

MAX_FILES = 5_000_000
IMAGE_SUFFIXES = (
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".webp", ".tif", ".tiff", ".bmp", ".gif"),
    *(".heic", ".heif", ".avif", ".ppm", ".pgm", ".jp2"),
)
TABLE_SUFFIXES = (".csv", ".tsv", ".jsonl")
# Of text files only these are taken for tables, since a data set can hold one of boxes for every photo.
PART_LIST = re.compile(r"(^|/)(train(ing)?|val(id|idation)?|test(ing)?)[_-]?(list|labels|set)?\.txt$")
RAW_SUFFIXES = (".dng", ".cr2", ".cr3", ".nef", ".arw", ".orf", ".raf", ".rw2")
JUNK = {"__macosx", "__pycache__", "@eadir", "$recycle.bin", "system volume information", "lost+found"}

OVERLAY_SUFFIX = ".gradcam.jpg"
PREDICTIONS_HEADER = ["path", "label", "confidence"]
# What marks a folder as one of ours.
OUTPUT_FOLDERS = (
    {"ledger.db"},  # A study's.
    {"study.yaml", "images.csv", "figures"},  # The same, passed on without its ledger.
    {"study.yaml", "images.csv", "pictures"},
    {".leases", ".evicting"},  # The cache.
)


def is_own_output(name: str, inside: Collection[str] = (), header: Collection[str] = ()) -> bool:
    """Whether this program wrote it: a file by its name, a folder by what is inside, a table by its header.

    Every reader of data asks here. Pages and models need no rule: they are neither images nor tables.
    """
    return (
        name.endswith(OVERLAY_SUFFIX)
        or (list(header)[:3] == PREDICTIONS_HEADER and list(header)[3:][-1:] in ([], ["familiar"]))
        or (bool(inside) and any(marks.issubset(inside) for marks in OUTPUT_FOLDERS))
    )


def is_image(path: str) -> bool:
    return path.lower().endswith(IMAGE_SUFFIXES)


def is_table(path: str) -> bool:
    return path.lower().endswith(TABLE_SUFFIXES) or (
        path.endswith(".txt") and bool(PART_LIST.search(path.lower()))
    )


def is_junk(name: str) -> bool:
    return name.startswith(".") or name.lower() in JUNK


def read_file(file: Path) -> bytes:
    try:
        return file.read_bytes()
    except OSError as error:
        raise UserError(f"{file} cannot be read: {error.strerror}.") from None


def walk(folder: Path) -> list[str]:
    """Every file under `folder` but junk and our own output, as sorted relative paths with forward slashes."""
    paths = []
    for path in _walk(str(folder), "", ()):
        paths.append(path)
        if len(paths) > MAX_FILES:
            raise UserError(
                f"{folder} holds more than the limit of {MAX_FILES:,} files. Name a smaller folder."
            )
    return sorted(paths)


def _walk(folder: str, prefix: str, above: tuple[str, ...]) -> Iterator[str]:
    real = os.path.realpath(folder)
    if real in above:  # A link back to a parent.
        return
    try:
        with os.scandir(folder) as listing:
            entries = {entry.name: entry for entry in listing}
    except OSError as error:
        raise UserError(f"The folder {folder} cannot be listed: {error.strerror}.") from None
    if is_own_output(folder, entries):
        return
    for name, entry in entries.items():
        if is_junk(name) or is_own_output(name):
            continue
        if entry.is_dir():
            yield from _walk(entry.path, f"{prefix}{entry.name}/", (*above, real))
        else:
            yield prefix + entry.name
