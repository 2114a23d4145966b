"""The running trials' checkpoints. Each carries a checksum, so that a damaged one is never loaded."""

import logging
import struct
import zlib
from pathlib import Path

from orchestrator.files import remove, write_durably
from orchestrator.ledger.records import Trial

log = logging.getLogger(__name__)
_HEADER = struct.Struct("<II")


class Checkpoints:
    def __init__(self, study_folder: Path) -> None:
        self.folder = study_folder / "checkpoints"

    def save(self, trial: Trial, state: bytes) -> None:
        epochs = len(trial.epochs)
        write_durably(self._file(trial), _HEADER.pack(epochs, zlib.crc32(state, epochs)), state)

    def load(self, trial: Trial) -> tuple[int, bytes | None]:
        """How many epochs it holds, and the state after them."""
        if not self._file(trial).exists():
            return 0, None
        with self._file(trial).open("rb") as file:
            epochs, checksum = _HEADER.unpack(file.read(_HEADER.size).ljust(_HEADER.size, b"\xff"))
            state = file.read()
        if zlib.crc32(state, epochs) == checksum and 0 < epochs <= len(trial.epochs):
            return epochs, state
        log.warning("The checkpoint of trial %s is damaged, so the trial starts again.", trial.id)
        self.discard(trial)
        return 0, None

    def discard(self, trial: Trial) -> None:
        remove(self._file(trial))

    def _file(self, trial: Trial) -> Path:
        return self.folder / f"{trial.id}.checkpoint"
