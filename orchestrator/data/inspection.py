"""One look at each file: its digest, its size, a thumbnail, and whether it decodes at all."""

import errno
import hashlib
import io
import os
import zlib
from collections import defaultdict
from collections.abc import Generator, Iterator
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import cast

import numpy as np
from PIL import Image

from orchestrator.cache import cached, is_cached, write_array
from orchestrator.data.images import DECODER_VERSION, Picture, UnreadableImage, decode
from orchestrator.data.parallel import in_parallel
from orchestrator.errors import UserError
from orchestrator.hashing import key_of
from orchestrator.terminal import counted, track

MAX_FILE_BYTES = 2 * 10**9
PASSING = (errno.EIO, errno.ESTALE, errno.ENOTCONN, errno.ETIMEDOUT, errno.EMFILE, errno.ENOMEM)
THUMBNAIL = 24
COLOUR_GRID = 8
SIGNATURE_BYTES = THUMBNAIL**2 + 2 * COLOUR_GRID**2
RECORD = np.dtype(
    [
        ("digest", "S64"),
        ("problem", "S80"),
        ("width", np.int32),
        ("height", np.int32),
        ("thumbnail", np.uint8, (THUMBNAIL, THUMBNAIL, 3)),
        ("signature", np.uint8, SIGNATURE_BYTES),
    ]
)
# Records are cached in shards, so that one new photo does not mean reading all the others again.
SHARDS = 16
SHARDED_FROM = 100
# A photo this large is kept as it was decoded, at 1/8 scale, so that preparing it needs no second decode.
KEPT_FROM_PIXELS = 4_000_000


def inspect(files: list[str]) -> tuple[np.ndarray, dict[str, Path]]:
    """A `RECORD` per file, with an empty `problem` if it is readable; and the kept pictures, by digest."""
    shards = _shards(files)
    unseen = sum(len(rows) for name, rows in shards.items() if not is_cached("inspections", name))
    records = np.empty(len(files), RECORD)
    reduced: dict[str, Path] = {}
    ticks = cast(Generator, track(range(unseen), f"Checking {counted(unseen, 'image')}", unseen))
    with closing(ticks):
        for name, rows in shards.items():
            build = partial(_write_records, [files[row] for row in rows], ticks)
            folder = cached("inspections", name, build, len(rows) * RECORD.itemsize)
            records[rows] = np.load(folder / "records.npy")
            reduced |= {path.stem: path for path in folder.glob("*.npz")}
    return records, reduced


def read_bytes(file: str) -> tuple[bytes, str]:
    """The file's content and its digest."""
    try:
        with open(file, "rb", buffering=0) as stream:  # noqa: PTH123 - a Path costs a tenth of a decode
            if os.fstat(stream.fileno()).st_size > MAX_FILE_BYTES:
                raise UnreadableImage(file, f"over the limit of {MAX_FILE_BYTES // 10**9} GB a file")
            content = stream.readall()
    except OSError as error:
        if error.errno in PASSING:  # Or the cache would hold the image as unreadable for good.
            raise UserError(f"{file} cannot be read now ({error.strerror}). Run the command again.") from None
        raise UnreadableImage(file, error.strerror or str(error)) from None
    return content, hashlib.sha256(content).hexdigest()


def _shards(files: list[str]) -> dict[str, list[int]]:
    """Rows of `files` by the name of their cache entry, which changes when one of them is touched."""
    count = SHARDS if len(files) >= SHARDED_FROM else 1
    shards = defaultdict(list)
    for row, file in enumerate(files):
        shards[zlib.crc32(os.fsencode(file)) % count].append(row)
    return {
        key_of(DECODER_VERSION, str(RECORD), [stamp(files[row]) for row in rows]): rows
        for rows in shards.values()
    }


def stamp(file: str) -> str:
    """Changes whenever the file does, even if a copying tool puts its size and date back."""
    try:
        stat = os.stat(file)  # noqa: PTH116 - Path objects would double the time
    except OSError:
        return file
    return f"{file} {stat.st_size} {stat.st_mtime_ns} {stat.st_ctime_ns}"


def _write_records(files: list[str], ticks: Iterator[int], folder: Path) -> None:
    def records() -> Iterator[np.ndarray]:
        for record, picture in in_parallel(_look_at, files):
            next(ticks, None)
            if picture:
                picture.save(folder / f"{record['digest'].item().decode()}.npz")
            yield record

    folder.mkdir()
    write_array(folder / "records.npy", (len(files),), RECORD, records())


def _look_at(file: str) -> tuple[np.ndarray, Picture | None]:
    try:
        content, digest = read_bytes(file)
        picture = decode(io.BytesIO(content), THUMBNAIL)
    except UnreadableImage as error:
        return np.array(("", error.reason.encode("ascii", "replace"), 0, 0, 0, 0), RECORD), None
    # Most tools drop the colour profile when they save a copy, and leave the numbers as they were.
    thumbnail = picture.square(THUMBNAIL, profiled=False)
    record = np.array((digest, "", picture.width, picture.height, thumbnail, _signature(thumbnail)), RECORD)
    return record, picture if picture.width * picture.height >= KEPT_FROM_PIXELS else None


def _signature(thumbnail: np.ndarray) -> np.ndarray:
    """The thumbnail's brightness in full, then its two colour planes on a coarser grid."""
    image = Image.fromarray(thumbnail).convert("YCbCr")
    colour = np.asarray(image.reduce(THUMBNAIL // COLOUR_GRID))[..., 1:]
    return np.concatenate([np.asarray(image)[..., 0], colour], axis=None)
