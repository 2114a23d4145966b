"""Small generated photos, and folders of them."""

import zipfile
import zlib
from pathlib import Path

import numpy as np
from PIL import Image

from orchestrator.data.catalogue import catalogue
from orchestrator.study.source import DataSpec


def picture(seed, size=(48, 48)):
    """Soft blotches, different for every seed."""
    rng = np.random.default_rng(zlib.crc32(str(seed).encode()))
    blotches = rng.integers(40, 200, (5, 5, 1)) + rng.integers(0, 40, (5, 5, 3))
    return Image.fromarray(blotches.astype(np.uint8)).resize(size, Image.Resampling.BICUBIC)


def save(image, path, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    image.save(path, **options)
    return path


def write(root, paths):
    """A picture at each path, decided by its file name alone."""
    for path in paths:
        save(picture(Path(path).name), root / path)
    return root


def class_paths(prefix="", classes=("healthy", "rust"), numbers=range(6)):
    return [f"{prefix}{label}/{label}{number}.jpg" for label in classes for number in numbers]


def zipped(folder, target, prefix=""):
    with zipfile.ZipFile(target, "w") as archive:
        for path in sorted(folder.rglob("*")):
            archive.write(path, prefix + path.relative_to(folder).as_posix())
    return target


def spec(source, **keys):
    return DataSpec(source=str(source), **keys)


def read(source, **keys):
    return catalogue(spec(source, **keys))


def grouped_names(found):
    """The groups of more than one image, as sets of file names."""
    groups = [
        {Path(found.paths[row]).name for row in np.flatnonzero(found.groups == group)}
        for group in set(found.groups)
    ]
    return sorted((group for group in groups if len(group) > 1), key=sorted)
