"""One look at each file: its digest, its size, a thumbnail, and whether it decodes at all."""

import errno
import hashlib
import io
import os
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from PIL import Image

from orchestrator.data.images import DECODER_VERSION, Picture, UnreadableImage, decode, scale_for
from orchestrator.data.parallel import ticks
from orchestrator.data.row_cache import RowCache
from orchestrator.errors import UserError
from orchestrator.terminal import counted

MAX_FILE_BYTES = 2 * 10**9
TRANSIENT_ERRORS = (errno.EIO, errno.ESTALE, errno.ENOTCONN, errno.ETIMEDOUT, errno.EMFILE, errno.ENOMEM)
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
# A photo this large is kept as it was decoded, at 1/8 scale, so that preparing it needs no second decode.
KEPT_FROM_PIXELS = 4_000_000


@dataclass(frozen=True, eq=False)
class Photos:
    """Inspected files, which can be looked at more closely."""

    files: list[str]
    digests: np.ndarray
    sizes: np.ndarray
    reduced: dict[str, Path]

    def __getitem__(self, rows: np.ndarray) -> "Photos":
        return Photos([self.files[row] for row in rows], self.digests[rows], self.sizes[rows], self.reduced)

    def picture(self, row: int, size: int) -> Picture:
        return read_again(self.files[row], self.digests[row].decode(), size, self.reduced)


def inspect(files: list[str]) -> tuple[np.ndarray, dict[str, Path]]:
    """A `RECORD` per file, with an empty `problem` if it is readable; and the kept pictures, by digest."""
    cache = RowCache("inspections", DECODER_VERSION, RECORD, [stamp(file) for file in files])
    with closing(ticks(f"Checking {counted(cache.missing, 'image')}", cache.missing)) as progress:
        records = cache.read(lambda row, folder: _record(files[row], folder), progress)
    return records, {path.stem: path for folder in cache.folders for path in folder.glob("*.npz")}


def read_again(file: str, digest: str, size: int, reduced: dict[str, Path]) -> Picture:
    """An inspected file, decoded for a square of `size`. A picture that was kept at that scale spares the work."""
    if (kept := reduced.get(digest)) and kept.exists():
        picture = Picture.load(kept)
        if picture.scale == scale_for(picture.width, picture.height, size):
            return picture
    content, found = read_bytes(file)
    if found != digest:
        raise UserError(f"{file} changed while it was being read. Run the command again.")
    return decode(io.BytesIO(content), size)


def read_bytes(file: str) -> tuple[bytes, str]:
    """The file's content and its digest."""
    try:
        with open(file, "rb", buffering=0) as stream:  # noqa: PTH123 - a Path costs a tenth of a decode
            if os.fstat(stream.fileno()).st_size > MAX_FILE_BYTES:
                raise UnreadableImage(file, f"over the limit of {MAX_FILE_BYTES // 10**9} GB a file")
            content = stream.readall()
    except OSError as error:
        if error.errno in TRANSIENT_ERRORS:  # Or the cache would hold the image as unreadable for good.
            raise UserError(f"{file} cannot be read now ({error.strerror}). Run the command again.") from None
        raise UnreadableImage(file, error.strerror or str(error)) from None
    return content, hashlib.sha256(content).hexdigest()


def stamp(file: str) -> str:
    """A text that changes whenever the file does, even if a copying tool puts its size and date back."""
    try:
        stat = os.stat(file)  # noqa: PTH116 - Path objects would double the time
    except OSError:
        return file
    return f"{file} {stat.st_size} {stat.st_mtime_ns} {stat.st_ctime_ns}"


def _record(file: str, folder: Path) -> np.ndarray:
    try:
        content, digest = read_bytes(file)
        picture = decode(io.BytesIO(content), THUMBNAIL)
    except UnreadableImage as error:
        return np.array(("", error.reason.encode("ascii", "replace"), 0, 0, 0, 0), RECORD)
    if picture.width * picture.height >= KEPT_FROM_PIXELS:
        picture.save(folder / f"{digest}.npz")
    # Most tools drop the colour profile when they save a copy, and leave the numbers as they were.
    thumbnail = picture.square(THUMBNAIL, profiled=False)
    return np.array((digest, "", picture.width, picture.height, thumbnail, _signature(thumbnail)), RECORD)


def _signature(thumbnail: np.ndarray) -> np.ndarray:
    """The thumbnail's brightness in full, then its two colour planes on a coarser grid."""
    image = Image.fromarray(thumbnail).convert("YCbCr")
    colour = np.asarray(image.reduce(THUMBNAIL // COLOUR_GRID))[..., 1:]
    return np.concatenate([np.asarray(image)[..., 0], colour], axis=None)


def thumbnails_of(signatures: np.ndarray) -> np.ndarray:
    """The thumbnails that these signatures were made from, with their colours as coarse as they were stored."""
    brightness = signatures[:, : THUMBNAIL**2].reshape(-1, THUMBNAIL, 1)
    colour = signatures[:, THUMBNAIL**2 :].reshape(-1, COLOUR_GRID, 2)
    step = THUMBNAIL // COLOUR_GRID
    strip = np.concatenate([brightness, colour.repeat(step, 0).repeat(step, 1)], axis=2)
    image = Image.frombytes("YCbCr", (THUMBNAIL, len(strip)), strip.tobytes()).convert("RGB")
    return np.asarray(image).reshape(-1, THUMBNAIL, THUMBNAIL, 3)
