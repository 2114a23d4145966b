"""A checked study and the local files that it needs, laid out for the head."""

import os
from dataclasses import dataclass
from pathlib import Path

from orchestrator.data.sources import plantvillage
from orchestrator.data.sources.files import is_image, is_table, walk
from orchestrator.data.sources.listing import NO_ROW
from orchestrator.data.sources.reader import list_source
from orchestrator.driver.plan import CheckedStudy
from orchestrator.errors import UserError
from orchestrator.hashing import key_of
from orchestrator.launch.remote_paths import FILES, STUDY, anonymous, with_paths
from orchestrator.study.code import CodeRef
from orchestrator.study.source import NAMED_SETS, DataSpec
from orchestrator.study.writer import as_mapping, as_yaml, spelt_out


@dataclass(frozen=True)
class Upload:
    study_file: str
    files: dict[str, Path]
    """By their place among the inputs."""
    size: int
    key: str
    """Differs once the study or one of its files is edited."""

    def lay_out(self, folder: Path) -> None:
        """Put the study and links to its files in `folder`. The transfer follows the links."""
        (folder / STUDY).write_text(self.study_file, encoding="utf-8")
        for name, file in self.files.items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).symlink_to(file)


def prepare_upload(checked: CheckedStudy) -> Upload:
    """List a study's files. It is checked here, so that a mistake ends the launch before a machine is paid for."""
    study = spelt_out(checked.study, checked.defaults.for_data(checked.has_parts))
    files = {
        place: file
        for spec in (study.data, *study.external.values())
        for place, file in _data_files(spec).items()
    }

    def sent(key: str, value: str) -> str:
        if key == "weights":
            files[anonymous(value)] = Path(value)
        elif ref := CodeRef.parse(value):
            files.update({anonymous(file := ref.file.parent / name): file for name in ref.read().files})
        return FILES + anonymous(value)

    text = as_yaml(with_paths(as_mapping(study), sent))
    files = {FILES + place: file for place, file in sorted(files.items())}
    stats = {name: file.stat() for name, file in files.items()}
    key = key_of(text, [(name, stat.st_size, stat.st_mtime_ns) for name, stat in stats.items()])
    return Upload(text, files, sum(stat.st_size for stat in stats.values()), key)


def _data_files(spec: DataSpec) -> dict[str, Path]:
    """The data's files, by the absolute path under which the head will look for each."""
    source = Path(spec.source)
    if spec.source in NAMED_SETS:
        return {}
    if source.is_file() and source.suffix.lower() == ".zip":
        return {anonymous(source): source}
    # The head makes the selection itself, so that it means the same there.
    listing = list_source(spec.model_copy(update={"classes": None, "per_class": None}), unpack=False)
    # Of the folder around a table, only the images that it names are sent.
    named = [item.path for item in listing.excluded if item.reason != NO_ROW]
    paths = list(filter(is_image, [entry.path for entry in listing.entries] + named))
    # The head finds a table's absolute path by its end, among the images under the root.
    files = {
        os.path.normpath(f"{anonymous(listing.root)}/{_inside(path, listing.root)}"): listing.root / path
        for path in paths
    }
    if source.is_dir():
        if any(_inside(path, listing.root).startswith("/") for path in paths):
            raise UserError(
                f"The table in {source} names images outside that folder. Give the table as the data."
            )
        own = [
            path
            for path in walk(source)
            if is_image(path) or is_table(path) or path in listing.tables or path.endswith("leaf-map.json")
        ]
        files |= {
            os.path.normpath(f"{anonymous(source)}/{path}"): source / path
            for path in own + plantvillage.MAPS_ABOVE
        }
    else:
        files[anonymous(source)] = source
    return {place: file for place, file in files.items() if file.is_file()}


def _inside(path: str, root: Path) -> str:
    return path.removeprefix(f"{root}/")
