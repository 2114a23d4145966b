"""Lists and unpacks a zip. Its names and sizes are checked before a byte is unpacked."""

import os
import re
import shutil
import zipfile
import zlib
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from orchestrator.data.inspection import MAX_FILE_BYTES
from orchestrator.data.sources.files import MAX_FILES, is_junk, is_own_output
from orchestrator.data.sources.listing import decoded, is_legacy
from orchestrator.errors import UserError
from orchestrator.terminal import track

MAX_UNPACKED_BYTES = 500 * 10**9
SAYS_UTF8 = 0x800
LATIN = re.compile(r"[ -~À-ÖØ-öø-ÿ]*")


class Archive:
    """The files of an open zip that `walk` would find, by their relative paths with forward slashes."""

    def __init__(self, file: zipfile.ZipFile, encoding: str | None = None) -> None:
        self.file, self.encoding = file, encoding
        self.has_legacy_names = False
        self.members: dict[str, zipfile.ZipInfo] = {}
        inside, files = defaultdict(set), []
        for member in file.infolist():
            name = self._name(member).replace("\\", "/")
            steps = tuple(step for step in name.split("/") if step not in ("", "."))
            if ".." in steps or re.match(r"/.|[A-Za-z]:/", name):
                raise self._refusal(f"its entry '{member.filename}' points outside the archive")
            for depth, step in enumerate(steps):
                inside[steps[:depth]].add(step)
            if steps and not name.endswith("/") and not any(map(is_junk, steps)):
                files.append((steps, member))
        ours = {folder for folder, names in inside.items() if is_own_output("", names)}
        for steps, member in files:
            if not is_own_output(steps[-1]) and ours.isdisjoint(steps[:at] for at in range(len(steps))):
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

    def _name(self, member: zipfile.ZipInfo) -> str:
        """The entry's name. A folder's that cannot be told stays in bytes, as it would on a disk."""
        name = member.filename
        if name.isascii() or member.flag_bits & SAYS_UTF8 or name != member.orig_filename:
            return name
        raw = name.encode("cp437")
        if not is_legacy(utf8 := raw.decode(errors="surrogateescape")):
            return utf8  # macOS writes UTF-8 without saying so.
        self.has_legacy_names = True
        if self.encoding:
            return decoded(utf8, self.encoding)
        # The format prescribes code page 437, but Windows writes in that of its own language.
        *folders, file = re.split(r"[/\\]", name)
        sure = [step if LATIN.fullmatch(step) else os.fsdecode(step.encode("cp437")) for step in folders]
        return "/".join([*sure, file])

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
def open_archive(path: Path, encoding: str | None = None) -> Iterator[Archive]:
    try:
        with _zip(path) as file:
            yield Archive(file, encoding)
    except (zipfile.BadZipFile, zlib.error, EOFError, NotImplementedError) as error:
        raise UserError(
            f"{path} cannot be unpacked ({error}). Fetch it again, or unpack it and give the folder."
        ) from None


def _zip(path: Path) -> zipfile.ZipFile:
    try:
        return zipfile.ZipFile(path)
    except UnicodeDecodeError:
        raise zipfile.BadZipFile("it marks names as UTF-8 that are not") from None
    except OSError as error:
        raise UserError(f"{path} cannot be read: {error.strerror}.") from None
