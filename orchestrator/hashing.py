"""Stable identities for settings and files."""

import hashlib
import json
from functools import lru_cache
from pathlib import Path


def key_of(*parts: object) -> str:
    """The same 16 hex digits for equal JSON values, in any process and on any machine."""
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()[:16]


def seed_of(*parts: object) -> int:
    return int(key_of(*parts), 16) % 2**31


def file_digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def stored_digest(file: str) -> str:
    """For large files that are asked about often: each is read again only after it has changed."""
    stat = Path(file).stat()
    return _digest(file, stat.st_size, stat.st_ctime_ns)


@lru_cache
def _digest(file: str, *_state: int) -> str:
    return file_digest(Path(file))
