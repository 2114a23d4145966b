"""Files that are slow to make and safe to lose, shared by every study and process of one user.

An entry is a file or a folder at `<cache>/<kind>/<name>`. Its lock, its seal, the note of its last check and
its unfinished builds are in `<cache>/<kind>/.meta`. A process lists the entries that it was given in a lease,
which it keeps locked for as long as it lives, and no entry on a live lease is evicted.
"""

import errno
import io
import json
import logging
import os
import shutil
import time
import uuid
import zlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import Literal, NamedTuple, overload

import numpy as np
import numpy.typing as npt
import platformdirs
from filelock import FileLock, Timeout

from orchestrator.errors import UserError
from orchestrator.files import DISK_FULL, remove
from orchestrator.terminal import say

log = logging.getLogger(__name__)
DEFAULT_LIMIT_GB = 50
SPARE_BYTES = 16 * 2**20
REMEDY = "Free some space, or set ORCHESTRATE_CACHE to a folder on another disk."
TRUSTED_SECONDS = 24 * 3600
CLOCK_TICK_SECONDS = 1
LARGE_BYTES = 10**9

Build = Callable[[Path], object]


class Seal(NamedTuple):
    """A build that returns one spares its file a second reading."""

    size: int
    checksum: int


def cache_dir() -> Path:
    folder = os.environ.get("ORCHESTRATE_CACHE") or platformdirs.user_cache_dir("orchestrate")
    return Path(folder).expanduser().absolute()


def is_cached(kind: str, name: str) -> bool:
    return _intact(cache_dir() / kind / name)


@overload
def cached(kind: str, name: str, build: Build, size: int = 0, wait: Literal[True] = True) -> Path: ...
@overload
def cached(kind: str, name: str, build: Build, size: int = 0, wait: bool = True) -> Path | None: ...
def cached(kind: str, name: str, build: Build, size: int = 0, wait: bool = True) -> Path | None:
    """The entry's path. If it is missing or damaged, `build` first writes about `size` bytes to a new path.

    With `wait=False` the result is None while another process is building it.
    """
    entry = cache_dir() / kind / name
    with _disk_errors():
        _lease(cache_dir()).add(entry)
        if not _intact(entry) and not _made_in_turn(entry, build, size, wait=False):
            if not wait:
                return None
            say(f"Waiting for another process, which is putting the same {kind} in the cache ...")
            _made_in_turn(entry, build, size, wait=True)
        with suppress(FileNotFoundError):
            os.utime(_meta(entry, "seal"))
    return entry


def release_entries() -> None:
    """Let the entries that this process was given be evicted. For a process that outlives its sweep."""
    _lease(cache_dir()).clear()


def write_array(path: Path, shape: tuple[int, ...], dtype: npt.DTypeLike, rows: Iterable[np.ndarray]) -> Seal:
    """Stream `rows` into an .npy file. On a full disk this raises, where a memory map dies of SIGBUS."""
    dtype = np.dtype(dtype)
    header = {"descr": np.lib.format.dtype_to_descr(dtype), "fortran_order": False, "shape": shape}
    np.lib.format.write_array_header_1_0(start := io.BytesIO(), header)
    written, checksum = 0, zlib.crc32(start.getvalue())
    with path.open("wb") as file:
        file.write(start.getvalue())
        for row in rows:
            content = np.ascontiguousarray(row, dtype).data
            written, checksum = written + file.write(content), zlib.crc32(content, checksum)
    if written != np.prod(shape) * dtype.itemsize:
        raise ValueError(f"{written} bytes do not fill an array of shape {shape}")
    return Seal(start.tell() + written, checksum)


class _Lease:
    """The entries that this process may be using."""

    def __init__(self, root: Path) -> None:
        self.root = root
        self.file = root / ".leases" / f"{uuid.uuid4().hex}.txt"
        self.lock = FileLock(self.file.with_suffix(".lock"), thread_local=False)
        self.entries: set[Path] = set()

    def add(self, entry: Path) -> None:
        if entry in self.entries:
            return
        self.file.parent.mkdir(parents=True, exist_ok=True)
        with _locked(self.root / ".evicting"):
            if not self.lock.is_locked:
                self.lock.acquire()
            with self.file.open("a", encoding="utf-8") as file:
                file.write(f"{entry.relative_to(self.root)}\n")
        self.entries.add(entry)

    def clear(self) -> None:
        self.entries.clear()
        self.file.unlink(missing_ok=True)


_lease = cache(_Lease)


def _leased(root: Path) -> set[Path]:
    """The entries on live leases. Those of dead processes are dropped on the way."""
    entries = set()
    for lock in root.glob(".leases/*.lock"):
        listed = lock.with_suffix(".txt")
        with _locked(lock, wait=False) as dead, suppress(FileNotFoundError):
            if dead:
                listed.unlink(missing_ok=True)
                lock.unlink()
            else:
                entries |= {root / line for line in listed.read_text(encoding="utf-8").splitlines()}
    return entries


def _made_in_turn(entry: Path, build: Build, size: int, wait: bool) -> bool:
    with _locked(_meta(entry, "lock"), wait) as held:
        if held and not _intact(entry):
            _make(entry, build, size)
        return held


def _make(entry: Path, build: Build, size: int) -> None:
    if entry.exists() and _recorded_seal(entry):
        log.warning("%s is damaged, and is made again.", entry)
    _evict(entry)
    _make_room(size)
    scratch = _meta(entry, "building")
    remove(scratch)
    scratch.mkdir()
    try:
        made = scratch / entry.name
        built = build(made)
        _meta(entry, "seal").touch()  # Eviction finds an entry by its seal, even if that is never filled in.
        made.rename(entry)
        stamp = _stamp(entry)
        _meta(entry, "seal").write_text(json.dumps(built if isinstance(built, Seal) else _seal(entry)))
        if isinstance(built, Seal) and built.size > LARGE_BYTES:
            # So that the check can be noted, which spares the next run a reading.
            time.sleep(CLOCK_TICK_SECONDS)
        _note_check(entry, stamp)
    finally:
        remove(scratch)


def _seal(entry: Path) -> list[int]:
    """The size, and a checksum of every name and every byte."""
    size = checksum = 0
    for name in _files_of(entry):
        checksum = zlib.crc32(os.fsencode(name.removeprefix(str(entry))), checksum)
        with open(name, "rb", buffering=0) as file:  # noqa: PTH123 - Paths double the time
            while block := file.read(2**18):
                size, checksum = size + len(block), zlib.crc32(block, checksum)
    return [size, checksum]


def _stamp(entry: Path) -> list[int]:
    """The time of the last change, and a checksum that any write alters, even one that puts the date back."""
    states = [(stat.st_ctime_ns, stat.st_size) for stat in map(os.stat, _files_of(entry))]
    return [max(states, default=(0, 0))[0], zlib.crc32(str(states).encode())]


def _note_check(entry: Path, stamp: list[int]) -> None:
    # A write within the same tick of the file system's clock would leave the stamp as it is.
    if time.time() - stamp[0] / 1e9 > CLOCK_TICK_SECONDS:
        with suppress(OSError):
            _meta(entry, "checked").write_text(json.dumps(stamp))


def _checked_lately(entry: Path, stamp: list[int]) -> bool:
    """A failing disk and a power cut leave the stamp as it is, so a check lasts for a day or until a reboot."""
    note = _meta(entry, "checked")
    try:
        age = time.time() - note.stat().st_mtime
        return (
            age < min(TRUSTED_SECONDS, time.monotonic()) and note.read_bytes() == json.dumps(stamp).encode()
        )
    except OSError:
        return False


def _files_of(entry: Path) -> list[str]:
    if entry.is_file():
        return [str(entry)]
    return sorted(f"{parent}{os.sep}{name}" for parent, _, names in os.walk(entry) for name in names)


def _recorded_seal(entry: Path) -> list[int] | None:
    try:
        size, checksum = json.loads(_meta(entry, "seal").read_bytes())
        return [int(size), int(checksum)]
    except (OSError, ValueError, TypeError):
        return None


def _intact(entry: Path) -> bool:
    try:
        if not (entry.exists() and (seal := _recorded_seal(entry))):
            return False
        if not _checked_lately(entry, stamp := _stamp(entry)):
            if seal[0] > LARGE_BYTES:
                say(f"Checking {seal[0] / 1e9:,.0f} GB of cached {entry.parent.name} ...")
            if seal != _seal(entry):
                return False
            _note_check(entry, stamp)
        return True
    except OSError:
        return False


def _make_room(size: int) -> None:
    """Evict the least recently used entries until `size` more bytes fit the limit and the disk."""
    root = cache_dir()
    with _locked(root / ".evicting"):
        _drop_dead_builds(root)
        sizes, leased = _sizes_oldest_first(root), _leased(root)
        idle = [entry for entry in sizes if entry not in leased]
        free = shutil.disk_usage(root).free
        within_reach = free + sum(sizes[entry] for entry in idle)
        if size and size + SPARE_BYTES > within_reach:
            raise UserError(
                f"The cache needs {(size + SPARE_BYTES) / 1e9:,.2f} GB more in {root}, "
                f"which has room for {within_reach / 1e9:,.2f} GB. {REMEDY}"
            )
        excess = max(sum(sizes.values()) + size - _limit(), size + SPARE_BYTES - free)
        for entry in idle:
            if excess <= 0:
                break
            _evict(entry)
            excess -= sizes[entry]


def _limit() -> float:
    value = os.environ.get("ORCHESTRATE_CACHE_GB") or DEFAULT_LIMIT_GB
    try:
        return float(value) * 1e9
    except ValueError:
        raise UserError(f"ORCHESTRATE_CACHE_GB is '{value}'. Set it to a number, such as 50.") from None


def _sizes_oldest_first(root: Path) -> dict[Path, int]:
    found = []
    for seal in root.glob("*/.meta/*.seal"):
        entry = seal.parents[1] / seal.stem
        with suppress(FileNotFoundError):
            size, _ = _recorded_seal(entry) or (entry.stat().st_size, 0)
            found.append((seal.stat().st_mtime_ns, entry, size if entry.exists() else 0))
    return {entry: size for _, entry, size in sorted(found)}


def _drop_dead_builds(root: Path) -> None:
    for scratch in root.glob("*/.meta/*.building"):
        with _locked(scratch.with_suffix(".lock"), wait=False) as dead:
            if dead:
                remove(scratch)


def _evict(entry: Path) -> None:
    for path in (_meta(entry, "checked"), entry, _meta(entry, "seal")):
        remove(path)


def _meta(entry: Path, role: str) -> Path:
    return entry.parent / ".meta" / f"{entry.name}.{role}"


@contextmanager
def _locked(path: Path, wait: bool = True) -> Iterator[bool]:
    """Whether the lock is ours. The system frees it when its holder dies."""
    path.parent.mkdir(parents=True, exist_ok=True)
    lock = FileLock(path)
    with suppress(Timeout):
        lock.acquire(blocking=wait)
    try:
        yield lock.is_locked
    finally:
        lock.release()


@contextmanager
def _disk_errors() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        closed = error.errno in (errno.EACCES, errno.EROFS, errno.ENOTDIR, errno.EEXIST)
        if error.errno in DISK_FULL:
            raise UserError(f"The disk is full under the cache {cache_dir()}. {REMEDY}") from error
        if closed and str(error.filename).startswith(str(cache_dir())):
            raise UserError(
                f"The cache {cache_dir()} cannot be written ({error.strerror}). "
                "Set ORCHESTRATE_CACHE to a folder that can."
            ) from error
        raise
