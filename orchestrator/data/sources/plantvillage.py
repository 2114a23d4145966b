"""PlantVillage: the official download, and the map that says which photos show one leaf."""

import json
import os
import re
import shutil
from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path

from orchestrator.cache import cache_dir, cached, is_cached
from orchestrator.data.sources.archive import open_archive
from orchestrator.data.sources.files import is_image
from orchestrator.data.sources.listing import Entry
from orchestrator.errors import UserError
from orchestrator.files import DISK_FULL
from orchestrator.hashing import file_digest
from orchestrator.terminal import say

CREDIT = "PlantVillage, by Hughes, Salathé and Mohanty (CC BY-SA 3.0)"
IMAGES = 54_305
LEAF_MAPS = ("leaf_grouping/leaf-map.json", "leaf-map.json")
# The map lies two folders above `raw/color`, which is what many users name.
MAPS_ABOVE = [f"{up}{name}" for up in ("../", "../../") for name in LEAF_MAPS]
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


def is_its_photo(entry: Entry) -> bool:
    """By its name, which every mirror keeps: a UUID, three underscores, and the photographer's own."""
    return "___" in entry.path and bool(PHOTO_NAME.search(entry.path))


def leaf_map() -> Path | None:
    """The official one, for a copy that has none. None if it cannot be had now."""

    def build(path: Path) -> None:
        from huggingface_hub import get_hf_file_metadata

        get_hf_file_metadata(_url(LEAF_MAPS[0]), timeout=5)  # The download would retry for half a minute.
        say("Downloading the map of PlantVillage's leaves, which this copy lacks ...")
        _fetch(LEAF_MAPS[0], RELEASE.leaf_map_sha256, path.parent).rename(path)

    try:
        return cached("plantvillage", f"{RELEASE.revision}.json", build)
    except Exception:  # The hub's errors and those of its HTTP library share no base.
        return None


def _build(folder: Path) -> None:
    say(f"Downloading {CREDIT}: {RELEASE.archive_bytes / 1e9:.1f} GB, once.")
    # Outside the entry, so that what an interrupted run fetched is still there for the next.
    downloads = cache_dir() / "plantvillage" / ".download"
    downloads.mkdir(exist_ok=True)
    leaves = _fetch(LEAF_MAPS[0], RELEASE.leaf_map_sha256, downloads)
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
    """A file of known `size` goes on from where the last run stopped, which `hf_hub_download` does not do."""
    from huggingface_hub.file_download import http_get

    path = folder / Path(name).name
    with path.open("ab" if size and path.exists() and path.stat().st_size <= size else "wb") as file:
        try:
            http_get(_url(name), file, resume_size=file.tell(), expected_size=size, displayed_filename=name)
        except Exception as error:  # The hub's errors and those of its HTTP library share no base.
            if isinstance(error, OSError) and error.errno in DISK_FULL:
                raise
            cause = str(error).strip().partition("\n")[0] or type(error).__name__
            raise UserError(
                f"PlantVillage could not be downloaded ({cause}). Run the command again when online, "
                "pass a local copy with --set data.source=FOLDER, or try generated leaves with --data demo."
            ) from error
    if file_digest(path) != sha256:
        path.unlink()
        raise UserError(
            f"The downloaded {name} fails its checksum, and was deleted. "
            "Run the command again, or pass a local copy with --set data.source=FOLDER."
        )
    return path


def with_leaves(entries: list[Entry], map_name: str, read: Callable[[str], bytes]) -> list[Entry]:
    """`entries`, each with the leaves that the leaf map gives for its file name and class."""
    try:
        known = json.loads(read(map_name))
        return [entry._replace(leaves=_leaves(entry, known)) for entry in entries]
    except (OSError, ValueError, AttributeError, TypeError) as error:
        raise UserError(f"The leaf map {map_name} cannot be read ({error}). Fetch it again.") from None


def _leaves(entry: Entry, known: dict[str, list[str]]) -> tuple[str, ...]:
    name = entry.path.rpartition("/")[2].rpartition(".")[0].replace("_final_masked", "")
    key = name.rpartition("___")[2].partition("copy")[0].lower().strip()
    label = _plain(entry.label)
    return tuple(f"leaf {leaf}" for leaf in known.get(key, ()) if _plain(leaf.partition(":::")[0]) == label)


@lru_cache(maxsize=256)
def _plain(label: str) -> str:
    """Mirrors differ in the commas and underscores of class names."""
    plain = re.sub(r"[\W_]", "", label.lower())
    return CLASS_IN_LEAF_MAP.get(plain, plain)
