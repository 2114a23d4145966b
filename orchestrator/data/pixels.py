"""A catalogue's images, decoded once into one array that every trial maps into memory."""

from collections.abc import Callable
from pathlib import Path

import numpy as np

from orchestrator.cache import Seal, cached, is_cached, write_array
from orchestrator.data.catalogue import Catalogue
from orchestrator.data.images import DECODER_VERSION
from orchestrator.data.inspection import read_again
from orchestrator.data.parallel import in_parallel
from orchestrator.data.preprocess import preprocess_key, preprocessor
from orchestrator.hashing import key_of
from orchestrator.terminal import counted, track


def pixels(catalogue: Catalogue, size: int, preprocess: str) -> Path:
    """An .npy file of N × size × size × 3 bytes, in the catalogue's order."""
    shape = (len(catalogue), size, size, 3)

    def build(path: Path) -> Seal:
        picture, process = _pictures(catalogue, size, preprocess), preprocessor(preprocess)
        rows = in_parallel(lambda row: process(picture(row)), range(len(catalogue)))
        description = f"Preparing {counted(len(catalogue), 'image')} at {size} px"
        if preprocess != "color":
            description += f" ({preprocess.rpartition('/')[2]})"
        return write_array(path, shape, np.uint8, track(rows, description, len(catalogue)))

    return cached("pixels", _name(catalogue, size, preprocess), build, len(catalogue) * size * size * 3)


def pixels_cached(catalogue: Catalogue, size: int, preprocess: str) -> bool:
    return is_cached("pixels", _name(catalogue, size, preprocess))


def _name(catalogue: Catalogue, size: int, preprocess: str) -> str:
    return key_of(DECODER_VERSION, catalogue.content_key, size, preprocess_key(preprocess)) + ".npy"


def _pictures(catalogue: Catalogue, size: int, preprocess: str) -> Callable[[int], np.ndarray]:
    if preprocess != "color" and pixels_cached(catalogue, size, "color"):
        decoded = np.load(pixels(catalogue, size, "color"), mmap_mode="r")
        return lambda row: np.array(decoded[row])
    return lambda row: read_again(
        catalogue.files[row], catalogue.digests[row], size, catalogue.reduced
    ).square(size)
