"""Reads labels and parts from the folders that images are filed in."""

from collections import defaultdict
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field

from orchestrator.data.sources.listing import NO_LABEL, Entry, Excluded, Listing, part_named

# PlantVillage holds each photo three times over. Those folders are no classes.
RENDERINGS = {"color", "grayscale", "segmented"}
# Nor are train and test folders that hold images directly.
UNLABELLED_PARTS = ({"train", "test"}, {"train", "validation"}, {"train", "validation", "test"})


@dataclass
class Folder:
    name: str
    images: list[str] = field(default_factory=list)
    children: dict[str, "Folder"] = field(default_factory=dict)

    def everything(self) -> Iterator[str]:
        yield from self.images
        for child in self.children.values():
            yield from child.everything()


def read_folders(paths: list[str], name: str) -> Listing:
    """`paths` are the images under a folder called `name`."""
    top = _tree(paths, name)
    colour = _colour_folder(top)
    entries = list(_entries(_unwrapped(colour or top)))
    labelled = {entry.path for entry in entries}
    loose = [path for path in (colour or top).everything() if path not in labelled]
    return Listing(entries, [Excluded(path, "", NO_LABEL) for path in loose])


def _tree(paths: list[str], name: str) -> Folder:
    by_parent = defaultdict(list)
    for path in paths:
        by_parent[path.rpartition("/")[0]].append(path)
    top = Folder(name)
    for parent, images in by_parent.items():
        folder = top
        for step in filter(None, parent.split("/")):
            folder = folder.children.setdefault(step, Folder(step))
        folder.images = images
    return top


def _colour_folder(folder: Folder) -> Folder | None:
    if (
        "color" in folder.children
        and folder.children["color"].children
        and set(folder.children) <= RENDERINGS
    ):
        return folder.children["color"]
    if "raw" in folder.children:
        return _colour_folder(folder.children["raw"])
    return _colour_folder(*folder.children.values()) if len(folder.children) == 1 else None


def _unwrapped(folder: Folder, classes: Collection[str] = ()) -> Folder:
    """Step through folders that hold just one other, down to where the classes or parts are."""
    while len(folder.children) == 1:
        (child,) = folder.children.values()
        if not child.children or child.name.casefold() in classes:
            break
        folder = child
    return folder


def _entries(top: Folder) -> Iterator[Entry]:
    folders = list(top.children.values())
    if not folders:
        yield from (Entry(path, top.name) for path in top.images)
    elif parts := _parts(top):
        yield from _parts_of_classes(parts)
    elif {part_named(folder.name) for folder in folders} in UNLABELLED_PARTS:
        return
    elif all(_parts(folder, of_classes=False) and not folder.images for folder in folders):
        for folder in folders:
            for part in folder.children.values():
                if name := part_named(part.name):
                    yield from (Entry(path, folder.name, name) for path in part.everything())
    elif len(divided := [inner for inner in map(_unwrapped, folders) if _holds_training(inner)]) == 1:
        yield from _entries(divided[0])  # As Kaggle ships it, beside a folder of photos without labels.
    else:
        yield from (Entry(path, folder.name) for folder in folders for path in folder.everything())


def _parts(top: Folder, of_classes: bool = True) -> list[Folder]:
    """The train, validation and test folders directly under `top`, if that is how it is divided."""
    parts = [folder for folder in top.children.values() if part_named(folder.name)]
    if of_classes:
        parts = [folder for folder in parts if folder.children]
    has_train = any(part_named(folder.name) == "train" for folder in parts)
    return parts if has_train or len(parts) == len(top.children) else []


def _holds_training(folder: Folder) -> bool:
    return any(part_named(part.name) == "train" and len(part.children) > 1 for part in _parts(folder))


def _parts_of_classes(parts: list[Folder]) -> Iterator[Entry]:
    classes: set[str] = set()
    for part in sorted(parts, key=lambda folder: part_named(folder.name) != "train"):
        inside = list(_unwrapped(part, classes).children.values())
        # `test/test/1.jpg` and `test/images/1.jpg` are how competitions ship photos without labels.
        if classes and len(inside) == 1 and inside[0].name.casefold() not in classes:
            continue
        for folder in inside:
            classes.add(folder.name.casefold())
            yield from (Entry(path, folder.name, part_named(part.name)) for path in folder.everything())
