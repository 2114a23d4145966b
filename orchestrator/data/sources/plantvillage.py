"""PlantVillage: the official download, and the map that says which photos show one leaf."""

import json
import os
import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import lru_cache
from pathlib import Path

from orchestrator.cache import cache_dir, cached, is_cached
from orchestrator.data.sources.archive import open_archive
from orchestrator.data.sources.files import is_image, read_file
from orchestrator.data.sources.listing import Entry, Listing
from orchestrator.errors import UserError
from orchestrator.files import DISK_FULL
from orchestrator.hashing import file_digest
from orchestrator.terminal import say

CREDIT = "PlantVillage, by Hughes, Salathé and Mohanty (CC BY-SA 3.0)"
IMAGES = 54_305
LEAF_MAPS = ("leaf_grouping/leaf-map.json", "leaf-map.json")
# The map lies two folders above `raw/color`, which is what many users name.
MAPS_ABOVE = [f"{up}{name}" for up in ("../", "../../") for name in LEAF_MAPS]
# Every mirror keeps the photos' names: a UUID, three underscores, and the photographer's own.
PHOTO_NAME = re.compile(r"[0-9a-f]{4}-[0-9a-f]{12}___[^/]+$")
CLASS_IN_LEAF_MAP = {"applefrogeyespot": "appleblackrot"}
CONDITIONS = {
    "Apple": "Apple_scab|Black_rot|Cedar_apple_rust|healthy",
    "Blueberry": "healthy",
    "Cherry_(including_sour)": "Powdery_mildew|healthy",
    "Corn_(maize)": "Cercospora_leaf_spot Gray_leaf_spot|Common_rust_|Northern_Leaf_Blight|healthy",
    "Grape": "Black_rot|Esca_(Black_Measles)|Leaf_blight_(Isariopsis_Leaf_Spot)|healthy",
    "Orange": "Haunglongbing_(Citrus_greening)",
    "Peach": "Bacterial_spot|healthy",
    "Pepper,_bell": "Bacterial_spot|healthy",
    "Potato": "Early_blight|Late_blight|healthy",
    "Raspberry": "healthy",
    "Soybean": "healthy",
    "Squash": "Powdery_mildew",
    "Strawberry": "Leaf_scorch|healthy",
    "Tomato": "Bacterial_spot|Early_blight|Late_blight|Leaf_Mold|Septoria_leaf_spot"
    "|Spider_mites Two-spotted_spider_mite|Target_Spot|Tomato_Yellow_Leaf_Curl_Virus"
    "|Tomato_mosaic_virus|healthy",
}
CLASSES = tuple(f"{crop}___{name}" for crop, names in CONDITIONS.items() for name in names.split("|"))


class DownloadFailed(UserError):
    """The server could not be reached, or did not send the file."""


@dataclass(frozen=True)
class Release:
    repository: str
    revision: str
    archive_bytes: int
    archive_sha256: str
    leaf_map_sha256: str


RELEASE = Release(
    repository="mohanty/PlantVillage",
    revision="9e97599868962bd0079b8db4b7f1efa9185fa1e7",
    archive_bytes=2_184_723_441,
    archive_sha256="fba30c6a7965e49be94b47a62f8aff6cfb1c35c27f475f22092b56db41745e84",
    leaf_map_sha256="3b4b253683c6911744959a3870a92509b1faa1ee34e9f8585e21d0fe6337a25b",
)


def is_downloaded() -> bool:
    return is_cached("plantvillage", RELEASE.revision)


def download() -> Path:
    """The folder that holds `raw/color` and the leaf map, fetched on first use."""
    return cached("plantvillage", RELEASE.revision, _build, size=RELEASE.archive_bytes * 3 // 2)


def with_official_map(listing: Listing) -> Listing:
    """Gives a copy without a leaf map the official one, or a note when offline. Most copies lack it."""
    if listing.mapped or not any("___" in path and PHOTO_NAME.search(path) for path, *_ in listing.entries):
        return listing
    try:
        file = leaf_map()
    except DownloadFailed:
        note = (
            "This copy of PlantVillage has no leaf-map.json, and the official one could not be downloaded, so "
            "photos of one leaf can fall on both sides of a split. Run once online, or put that file beside the "
            "class folders."
        )
        return replace(listing, notes=[*listing.notes, note])
    return with_map(listing, str(file), read_file(file))


def leaf_map() -> Path:
    """The official leaf map, fetched on first use."""

    def build(path: Path) -> None:
        from huggingface_hub import get_hf_file_metadata

        with _downloading():  # The download itself would retry for half a minute.
            get_hf_file_metadata(_url(LEAF_MAPS[0]), timeout=5)
        say("Downloading the map of PlantVillage's leaves ...")
        _fetch(LEAF_MAPS[0], RELEASE.leaf_map_sha256, path.parent).rename(path)

    return cached("plantvillage", f"{RELEASE.revision}.json", build)


def _build(folder: Path) -> None:
    leaves = leaf_map()
    say(f"Downloading {CREDIT}: {RELEASE.archive_bytes / 1e9:.1f} GB, once.")
    # Outside the entry, so that what an interrupted run fetched is still there for the next.
    downloads = cache_dir() / "plantvillage" / ".download"
    downloads.mkdir(exist_ok=True)
    packed = _fetch("data.zip", RELEASE.archive_sha256, downloads, RELEASE.archive_bytes)
    with open_archive(packed) as archive:
        archive.unpack([path for path in archive.members if "raw/color/" in path and is_image(path)], folder)
    shutil.copyfile(leaves, folder / LEAF_MAPS[1])
    shutil.rmtree(downloads)


def _url(name: str) -> str:
    from huggingface_hub import hf_hub_url

    endpoint = os.environ.get("HF_ENDPOINT")
    return hf_hub_url(
        RELEASE.repository, name, repo_type="dataset", revision=RELEASE.revision, endpoint=endpoint
    )


def _fetch(name: str, sha256: str, folder: Path, size: int | None = None) -> Path:
    """Downloads and checks a file. One of known `size` resumes, which `hf_hub_download` does not do."""
    from huggingface_hub.file_download import http_get

    path = folder / Path(name).name
    resumes = size and path.exists() and path.stat().st_size <= size
    with path.open("ab" if resumes else "wb") as file, _downloading():
        http_get(_url(name), file, resume_size=file.tell(), expected_size=size, displayed_filename=name)
    if file_digest(path) != sha256:
        path.unlink()
        raise UserError(
            f"The downloaded {name} fails its checksum, and was deleted. "
            "Run the command again, or pass a local copy with --set data.source=FOLDER."
        )
    return path


@contextmanager
def _downloading() -> Iterator[None]:
    try:
        yield
    except Exception as error:  # The hub's errors and those of its HTTP library share no base.
        if isinstance(error, OSError) and error.errno in DISK_FULL:
            raise
        cause = str(error).strip().partition("\n")[0] or type(error).__name__
        raise DownloadFailed(
            f"PlantVillage could not be downloaded ({cause}). Run the command again when online, "
            "pass a local copy with --set data.source=FOLDER, or try generated leaves with --data demo."
        ) from error


def with_map(listing: Listing, name: str, content: bytes) -> Listing:
    """Gives each entry the leaves that the leaf map in `content` has for its file name and class."""
    try:
        known = json.loads(content)
        entries = [entry._replace(leaves=_leaves(entry, known)) for entry in listing.entries]
    except (ValueError, AttributeError, TypeError) as error:
        raise UserError(f"The leaf map {name} cannot be read ({error}). Fetch it again.") from None
    official = any(entry.label in CLASSES for entry in entries)
    return replace(listing, entries=entries, credit=CREDIT if official else "", mapped=True)


def _leaves(entry: Entry, known: dict[str, list[str]]) -> tuple[str, ...]:
    name = entry.path.rpartition("/")[2].rpartition(".")[0].replace("_final_masked", "")
    key = name.rpartition("___")[2].partition("copy")[0].lower().strip()
    label = _plain(entry.label)
    return tuple(f"leaf {leaf}" for leaf in known.get(key, ()) if _plain(leaf.partition(":::")[0]) == label)


@lru_cache(maxsize=256)
def _plain(label: str) -> str:
    """The class name without the commas and underscores in which mirrors differ."""
    plain = re.sub(r"[\W_]", "", label.lower())
    return CLASS_IN_LEAF_MAP.get(plain, plain)
