"""Reads labels and parts from the folders that images are filed in."""

import json
import re
import shlex
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator
from contextlib import suppress
from dataclasses import dataclass, field

from orchestrator.data.sources.listing import (
    NO_LABEL,
    Entry,
    Excluded,
    Listing,
    decoded,
    folded,
    is_legacy,
    part_named,
)
from orchestrator.data.sources.selection import matching_classes
from orchestrator.errors import UserError
from orchestrator.study.source import DataSpec
from orchestrator.terminal import some

# PlantVillage holds each photo three times over. Those folders are no classes.
RENDERINGS = {"color", "grayscale", "segmented"}
# Nor are train and test folders that hold images directly.
UNLABELLED_PARTS = ({"train", "test"}, {"train", "validation"}, {"train", "validation", "test"})
# Words for what lies beside a data set's classes.
BESIDE_WORDS = (
    r"doc|documentation|fig|figure|plot|chart|graph|result|output|prediction|report|notebook|code|script|asset"
    r"|mask|annotation|labels|thumb|thumbnail|preview|screenshot|sample|example|unlabell?ed|unsorted|readme|logo"
    r"|image|img|photo|picture|pic|jpe?g|png|data|dataset|part|original|augmented|resized|backup"
)
# Words for when, where and how the photos of a class were taken.
BATCH_WORDS = (
    r"day|week|month|year|date|season|batch|set|session|run|round|visit|trial|rep|folder|new|old|more|extra|copy"
    r"|field|lab|greenhouse|site|farm|block|row|plant|tree|leaf|pot|north|south|east|west|camera|cam|phone|dcim"
    r"|raw|aug|front|back|top|bottom|upper|lower|side|morning|afternoon|evening|[a-z]"
    r"|jan(uary)?|feb(ruary)?|mar(ch)?|apr(il)?|may|june?|july?|august|sep(t|tember)?|oct(ober)?|(nov|dec)(ember)?"
)
BESIDE = re.compile(rf"({BESIDE_WORDS})s?")
BATCH = re.compile(rf"({BESIDE_WORDS}|{BATCH_WORDS})s?")
DERIVED = re.compile(r"(?i)(?:^|[\W_])(mask|annotation|thumb|thumbnail)s?$")
HEALTHY = re.compile(r"(?<![a-z])healthy")
MOST_READINGS = 6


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
    """The likeliest reading of the images under a folder called `name`. `doubt` says if there are others."""
    top = _tree(paths, name)
    top = _colour_folder(top) or top
    entries = list(_entries(_unwrapped(top)))
    return _listing([entry for entry in entries if not _is_derived(entry)] or entries, list(top.everything()))


def _is_derived(entry: Entry) -> bool:
    """Whether it lies in a folder such as `rust/masks` or `train_masks/rust`, and so is no photo of its own."""
    return any(DERIVED.search(step) for step in entry.path.split("/")[:-1] if step != entry.label)


def read_layout(paths: list[str], layout: str, encoding: str | None = None) -> Listing:
    """Reads paths by a pattern of folders, such as `leaves/PART/ANY/CLASS`. Several `CLASS` make one name."""
    wanted, entries = layout.strip("/").split("/"), []
    for folder, images in _by_parent(paths).items():
        steps = [decoded(step, encoding) for step in folder.split("/") if step]
        pairs = list(zip(wanted, steps, strict=False))
        reached = "CLASS" in wanted[: len(steps)] and "PART" not in wanted[len(steps) :]
        if reached and all(_fits(*pair) for pair in pairs):
            label = "/".join(step for word, step in pairs if word == "CLASS")
            part = next((part_named(step) for word, step in pairs if word == "PART"), "")
            entries += [Entry(path, label, part) for path in images]
    return _listing(entries, paths)


def doubt(listing: Listing, paths: list[str], spec: DataSpec) -> str:
    """A message that names the ways to read the folders and how to choose, or "" if there is one way."""
    labels = sorted({entry.label for entry in listing.entries})
    with suppress(UserError):
        if spec.classes and matching_classes(labels, spec.classes):
            return ""
    if layouts := _rival_layouts(listing) or _other_data_sets(listing):
        readings = {layout: read_layout(paths, layout) for layout in layouts}
        lines = [
            f"  --set data.layout={shlex.quote(layout)}  gives {class_counts(found.entries)}"
            + (f", and leaves out {len(found.excluded):,}" if found.excluded else "")
            for layout, found in readings.items()
            if len({entry.label for entry in found.entries}) > 1
        ]
        heading = f"More than one level of folders in {spec.source} could be the classes."
        return "\n".join([f"{heading} Choose one, here or as layout under data in the study file:", *lines])
    if beside := [label for label in labels if _is_beside(label)]:
        rest = [label for label in labels if label not in beside]
        others = shlex.quote(json.dumps(rest, ensure_ascii=False))
        return (
            f"It is not clear whether these folders in {spec.source} are classes: {some(beside, 10)}. "
            f"--set data.layout={layout_of(listing)} takes every folder: {class_counts(listing.entries)}. "
            + (f"--set data.classes={others} takes only the others." if len(rest) > 1 else "Or give a table.")
        )
    return ""


def layout_of(listing: Listing) -> str:
    """The value of `layout` that gives this reading, quoted for a shell."""
    return shlex.quote(_own_layout(listing))


def _own_layout(listing: Listing) -> str:
    first = _class_folders(listing.entries[:1])[0]
    return _layout(first.name.split("/")[:-1], "CLASS", _deepest(first), "")


def _other_data_sets(listing: Listing) -> list[str]:
    """If class folders were passed over for a data set with parts in another folder: the layouts of both."""
    own = _own_layout(listing)
    home = re.split("PART|CLASS|ANY", own)[0]
    outside = [path for path, *_ in listing.excluded if not path.startswith(home)]
    rest = read_folders(outside, "")
    if len({label for _, label, *_ in rest.entries if not _is_beside(label)}) < 2:
        return []
    return [own, *(_rival_layouts(rest)[3:] or [_own_layout(rest)])]


def is_batch(name: str) -> bool:
    """Whether the folder is named for when, where or how its photos were taken."""
    return _only(BATCH, f"date {name}" if re.search(r"\d{4}", name) else name)


def _is_beside(name: str) -> bool:
    """Whether the folder is named like something other than a class, such as `masks` or `test_images`."""
    return _only(BESIDE, name, but=bool(part_named(name)))


def _rival_layouts(listing: Listing) -> list[str]:
    """If classes have subfolders that could be classes too: the upper level, the lower, both, and each alone."""
    classes = _class_folders(listing.entries)
    nested = [folder for folder in classes if len(_subclasses(folder)) > 1]
    if not nested or _divided_by_health(classes, nested):
        return []
    levels = [(nested[0], "CLASS", ""), (nested[0], "ANY", "CLASS"), (nested[0], "CLASS", "CLASS")]
    levels += [(folder, folder.name.rpartition("/")[2], "CLASS") for folder in nested]
    layouts = [
        _layout(folder.name.split("/")[:-1], upper, next(iter(_subclasses(folder).values())), lower)
        for folder, upper, lower in levels
    ]
    return list(dict.fromkeys(layouts))[:MOST_READINGS]


def class_counts(entries: list[Entry]) -> str:
    counts = Counter(entry.label for entry in entries)
    return some([f"{label} {count:,}" for label, count in sorted(counts.items())], 12)


def _listing(entries: list[Entry], paths: list[str]) -> Listing:
    labelled = {entry.path for entry in entries}
    return Listing(entries, [Excluded(path, "", NO_LABEL) for path in paths if path not in labelled])


def _fits(word: str, step: str) -> bool:
    return word in ("CLASS", "ANY") or bool(
        part_named(step) if word == "PART" else folded(word) == folded(step)
    )


def _class_folders(entries: list[Entry]) -> list[Folder]:
    """The folder of each class in each part, named by its whole path."""
    found: dict[str, list[str]] = defaultdict(list)
    for path, label, *_ in entries:
        if (at := f"/{path}".find(f"/{label}/")) >= 0:
            found[path[: at + len(label)]].append(path[at + len(label) + 1 :])
    return [_tree(paths, name) for name, paths in found.items()]


def _subclasses(folder: Folder, own: str = "") -> dict[str, list[str]]:
    """The subfolders that could be classes, each with the steps that lead to it and on to its images."""
    own = own or folded(folder.name.rpartition("/")[2])
    if len(folder.images) * 4 >= sum(1 for _ in folder.everything()):
        return {}
    found: dict[str, list[str]] = {}
    for name, child in folder.children.items():
        plain = folded(name) == own or part_named(name) or is_batch(name)
        inner = _subclasses(child, own)
        if plain or (len(inner) > 1 and len(folder.children) == 1):
            found |= {key: [name, *steps] for key, steps in inner.items()}
        else:
            found[folded(name)] = ["CLASS", *_deepest(child)]
    return found


def _deepest(folder: Folder) -> list[str]:
    """The steps from a folder to its first images."""
    first = next(iter(folder.children.values()), None)
    return [] if folder.images or first is None else [first.name, *_deepest(first)]


def _divided_by_health(classes: list[Folder], nested: list[Folder]) -> bool:
    """Whether `healthy` is among the upper folders, and split like the others, as by crop or by place."""
    names = {folder.name: folded(folder.name.rpartition("/")[2]) for folder in classes}
    below = {name for folder in nested for name in _subclasses(folder)}
    healthy = {key for folder in classes if HEALTHY.search(names[folder.name]) for key in _subclasses(folder)}
    return not any(map(HEALTHY.search, below)) and all(healthy & set(_subclasses(each)) for each in nested)


def _layout(above: list[str], upper: str, below: list[str], lower: str) -> str:
    """The pattern for a path in which `upper` stands for the class folder and `lower` for a subclass."""
    words = [
        *("PART" if part_named(step) else "ANY" if is_legacy(step) else step for step in above),
        upper,
        *("PART" if part_named(step) else lower if step == "CLASS" and lower else "ANY" for step in below),
    ]
    while words[-1] == "ANY":
        words.pop()
    return "/".join(words)


def _only(words: re.Pattern[str], name: str, but: int = 0) -> bool:
    """Whether the name is made of these words and numbers, but for so many. `A` or `c1` can be a class."""
    found = [word.lower() for word in re.findall(r"[A-Z]+(?![a-z])|[^\W\d_][^\W\d_A-Z]*", name)]
    return any(len(word) > 1 for word in found) and sum(not words.fullmatch(word) for word in found) <= but


def _by_parent(paths: list[str]) -> dict[str, list[str]]:
    by_parent = defaultdict(list)
    for path in paths:
        by_parent[path.rpartition("/")[0]].append(path)
    return by_parent


def _tree(paths: list[str], name: str) -> Folder:
    top = Folder(name)
    for parent, images in _by_parent(paths).items():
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
        if not child.children or folded(child.name) in classes:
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
        if classes and len(inside) == 1 and folded(inside[0].name) not in classes:
            continue
        for folder in inside:
            classes.add(folded(folder.name))
            yield from (Entry(path, folder.name, part_named(part.name)) for path in folder.everything())
