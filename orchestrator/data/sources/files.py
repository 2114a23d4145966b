"""Which files count."""

import os
from collections.abc import Iterator
from pathlib import Path

from orchestrator.errors import UserError

MAX_FILES = 5_000_000
IMAGE_SUFFIXES = (
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".webp", ".tif", ".tiff", ".bmp", ".gif"),
    *(".heic", ".heif", ".avif", ".ppm", ".pgm", ".jp2"),
)
TABLE_SUFFIXES = (".csv", ".tsv")
RAW_SUFFIXES = (".dng", ".cr2", ".cr3", ".nef", ".arw", ".orf", ".raf", ".rw2")
# A sweep that is started inside the data folder writes its figures there, and they are no class.
STUDY_OUTPUT = {"study.yaml", "images.csv"}
JUNK = {"__macosx", "__pycache__", "@eadir", "$recycle.bin", "system volume information", "lost+found"}


def is_image(path: str) -> bool:
    return path.lower().endswith(IMAGE_SUFFIXES)


def is_table(path: str) -> bool:
    return path.lower().endswith(TABLE_SUFFIXES)


def is_junk(name: str) -> bool:
    return name.startswith(".") or name.lower() in JUNK


def walk(folder: Path) -> list[str]:
    """Every file under `folder` but junk, as sorted relative paths with forward slashes."""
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
            entries = [entry for entry in listing if not is_junk(entry.name)]
    except OSError as error:
        raise UserError(f"The folder {folder} cannot be listed: {error.strerror}.") from None
    if prefix and {entry.name for entry in entries} >= STUDY_OUTPUT:
        return
    for entry in entries:
        if entry.is_dir():
            yield from _walk(entry.path, f"{prefix}{entry.name}/", (*above, real))
        else:
            yield prefix + entry.name
