"""A picture of some groups, one to a row, by which a person can check them."""

from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw

from orchestrator.cache import cached
from orchestrator.data.images import DECODER_VERSION
from orchestrator.data.inspection import Photos
from orchestrator.hashing import key_of
from orchestrator.terminal import printable, some

ROWS, COLUMNS = 24, 12
TILE, GAP, CAPTION = 128, 4, 22


def contact_sheet(photos: Photos, groups: np.ndarray, paths: list[str]) -> Path:
    """A PNG file in the cache, of groups from the largest to the smallest."""
    order = np.lexsort((photos.digests, groups))
    every = np.split(order, np.flatnonzero(np.diff(groups[order])) + 1)
    every.sort(key=lambda rows: (-len(rows), photos.digests[rows[0]]))
    shown = [every[at] for at in np.linspace(0, len(every) - 1, min(ROWS, len(every))).round().astype(int)]
    captions = [printable(f"{len(rows)} images: {some([paths[row] for row in rows], 2)}") for rows in shown]

    def draw(path: Path) -> None:
        sheet = Image.new("RGB", (COLUMNS * (TILE + GAP) + GAP, len(shown) * (TILE + CAPTION) + GAP), "white")
        for line, (rows, caption) in enumerate(zip(shown, captions, strict=True)):
            top = line * (TILE + CAPTION) + CAPTION
            ImageDraw.Draw(sheet).text((GAP, top - 16), caption, "black", font_size=13)
            for column, row in enumerate(rows[:COLUMNS]):
                tile = Image.fromarray(photos.picture(row, TILE).square(TILE))
                sheet.paste(tile, (GAP + column * (TILE + GAP), top))
        sheet.save(path, compress_level=1)

    content = photos.digests[np.concatenate(shown)].astype(str).tolist()
    return cached("contact-sheets", key_of(DECODER_VERSION, content, captions) + ".png", draw)
