"""A cached row of facts per image, so that adding photos costs only the new ones."""

import hashlib
import os
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path

import numpy as np

from orchestrator.cache import cache_dir, cached, is_cached, write_array
from orchestrator.data.parallel import in_parallel
from orchestrator.hashing import key_of

BATCH = 2048

MakeRow = Callable[[int, Path], np.ndarray]


class RowCache:
    """The rows for a list of keys. They lie in batches, each a cache entry that lists its own keys."""

    def __init__(self, kind: str, version: object, dtype: np.dtype, keys: Sequence[str]) -> None:
        self.kind, self.prefix, self.dtype = kind, key_of(version, str(dtype)), dtype
        hashes = b"".join(hashlib.blake2b(os.fsencode(key), digest_size=8).digest() for key in keys)
        self._keys, self._first, self._slot = np.unique(
            np.frombuffer(hashes, np.uint64), return_index=True, return_inverse=True
        )
        self.folders: list[Path] = []
        self._batch, self._place = np.full((2, len(self._keys)), -1)
        for folder in sorted((cache_dir() / kind).glob(f"{self.prefix}-*")):
            with suppress(OSError, ValueError):  # Damaged, or evicted meanwhile.
                if len(self._wanted(folder)[0]) and is_cached(kind, folder.name):
                    self._adopt(cached(kind, folder.name, build=os.stat))

    @property
    def missing(self) -> int:
        return int(np.sum(self._batch < 0))

    def read(self, make: MakeRow, progress: Iterable[int]) -> np.ndarray:
        """A row per key. For each missing one, `make` gets the key's index and a folder for files of its own."""
        missing = np.flatnonzero(self._batch < 0)
        missing = missing[np.argsort(self._first[missing])]
        for start in range(0, len(missing), BATCH):
            slots = missing[start : start + BATCH]
            name = f"{self.prefix}-{key_of(self._keys[slots].tolist())}"
            build = partial(self._write, slots, make, progress)
            self._adopt(cached(self.kind, name, build, len(slots) * self.dtype.itemsize))
        rows, batches = np.empty(len(self._slot), self.dtype), self._batch[self._slot]
        for batch, folder in enumerate(self.folders):
            here = batches == batch
            rows[here] = np.load(folder / "rows.npy", mmap_mode="r")[self._place[self._slot[here]]]
        return rows

    def _wanted(self, folder: Path) -> tuple[np.ndarray, np.ndarray]:
        """The slots that are still empty and that this batch can fill, and their places in it."""
        held = np.frombuffer((folder / "keys").read_bytes(), np.uint64)
        slots = np.searchsorted(self._keys, held)
        places = np.flatnonzero(slots < len(self._keys))
        places = places[(self._keys[slots[places]] == held[places]) & (self._batch[slots[places]] < 0)]
        return slots[places], places

    def _adopt(self, folder: Path) -> None:
        slots, places = self._wanted(folder)
        self._batch[slots], self._place[slots] = len(self.folders), places
        self.folders.append(folder)

    def _write(self, slots: np.ndarray, make: MakeRow, progress: Iterable[int], folder: Path) -> None:
        folder.mkdir()
        (folder / "keys").write_bytes(self._keys[slots].tobytes())
        rows = in_parallel(lambda index: make(index, folder), self._first[slots].tolist())
        ticked = (row for row, _ in zip(rows, progress, strict=False))
        write_array(folder / "rows.npy", (len(slots),), self.dtype, ticked)
