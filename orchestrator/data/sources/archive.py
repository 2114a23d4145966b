"""Zip files: their names are checked before a byte is unpacked."""

import re
import shutil
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from orchestrator.data.inspection import MAX_FILE_BYTES
from orchestrator.data.sources.files import MAX_FILES, is_junk
from orchestrator.errors import UserError
from orchestrator.terminal import track

MAX_UNPACKED_BYTES = 500 * 10**9


class Archive:
    """The files of an open zip, junk aside, by their relative paths with forward slashes."""

    def __init__(self, file: zipfile.ZipFile) -> None:
        self.file = file
        self.members: dict[str, zipfile.ZipInfo] = {}
        for member in file.infolist():
            name = member.filename.replace("\\", "/")
            steps = [step for step in name.split("/") if step not in ("", ".")]
            if ".." in steps or re.match(r"/.|[A-Za-z]:/", name):
                raise self._refusal(f"its entry '{member.filename}' points outside the archive")
            if steps and not name.endswith("/") and not any(map(is_junk, steps)):
                self._add("/".join(steps), member)
        if len(self.members) > MAX_FILES:
            raise self._refusal(f"it holds more than the limit of {MAX_FILES:,} files")
        if self.size(list(self.members)) > MAX_UNPACKED_BYTES:
            raise self._refusal(f"it unpacks to more than the limit of {MAX_UNPACKED_BYTES // 10**9} GB")

    def size(self, paths: list[str]) -> int:
        return sum(self.members[path].file_size for path in paths)

    def read(self, path: str) -> bytes:
        return self.file.read(self._member(path))

    def unpack(self, paths: list[str], folder: Path) -> None:
        members = {path: self._member(path) for path in paths}
        for parent in {"", *(path.rpartition("/")[0] for path in paths)}:
            (folder / parent).mkdir(parents=True, exist_ok=True)
        for path in track(paths, f"Unpacking {Path(str(self.file.filename)).name}", len(paths)):
            with self.file.open(members[path]) as packed, (folder / path).open("wb") as unpacked:
                shutil.copyfileobj(packed, unpacked)

    def _add(self, path: str, member: zipfile.ZipInfo) -> None:
        if self.members.setdefault(path, member).CRC != member.CRC:
            raise self._refusal(f"it holds two different files called '{path}'")

    def _member(self, path: str) -> zipfile.ZipInfo:
        member = self.members[path]
        if member.flag_bits & 1:
            raise self._refusal("it is protected by a password")
        if member.file_size > MAX_FILE_BYTES:
            raise self._refusal(
                f"'{path}' unpacks to more than the limit of {MAX_FILE_BYTES // 10**9} GB a file"
            )
        return member

    def _refusal(self, reason: str) -> UserError:
        return UserError(f"{self.file.filename} is refused: {reason}. Give a folder of the images instead.")


@contextmanager
def open_archive(path: Path) -> Iterator[Archive]:
    try:
        with _zip(path) as file:
            yield Archive(file)
    except (zipfile.BadZipFile, zlib.error, EOFError, NotImplementedError) as error:
        raise UserError(
            f"{path} cannot be unpacked ({error}). Fetch it again, or unpack it and give the folder."
        ) from None


def _zip(path: Path) -> zipfile.ZipFile:
    try:  # macOS writes UTF-8 names without saying so, which would garble a class name with an accent.
        return zipfile.ZipFile(path, metadata_encoding="utf-8")
    except UnicodeDecodeError:
        return zipfile.ZipFile(path)
    except OSError as error:
        raise UserError(f"{path} cannot be read: {error.strerror}.") from None
