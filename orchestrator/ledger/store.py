"""The ledger on disk: one SQLite file, in which each change is one transaction."""

import io
import json
import sqlite3
import uuid
import zlib
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import asdict, astuple, fields
from pathlib import Path
from typing import Any

import numpy as np

from orchestrator.errors import UserError
from orchestrator.files import replacing
from orchestrator.ledger.records import ArmRecord, DataRecord, ImageRecords, StudyRecord, Trial
from orchestrator.training.job import Epoch, Predictions

FORMAT_VERSION = 1
FILE = "ledger.db"
_EPOCH_COLUMNS = [field.name for field in fields(Epoch)]
_SCHEMA = f"""
CREATE TABLE study (key TEXT PRIMARY KEY, value TEXT NOT NULL);
CREATE TABLE arms (id TEXT PRIMARY KEY, record TEXT NOT NULL);
CREATE TABLE images (fingerprint TEXT PRIMARY KEY, record BLOB NOT NULL);
CREATE TABLE trials (id INTEGER PRIMARY KEY, record TEXT NOT NULL);
CREATE TABLE epochs (trial INTEGER, {", ".join(_EPOCH_COLUMNS)}, PRIMARY KEY (trial, epoch)) WITHOUT ROWID;
CREATE TABLE predictions (trial INTEGER PRIMARY KEY, arrays BLOB NOT NULL);
PRAGMA user_version = {FORMAT_VERSION};
"""


class Ledger:
    def __init__(self, folder: Path, connection: sqlite3.Connection) -> None:
        self.folder, self._db = folder, connection

    def describe(
        self,
        settings: dict[str, Any],
        environment: dict[str, Any],
        data: DataRecord,
        images: ImageRecords,
        arms: list[ArmRecord],
    ) -> None:
        """Make this the current study. Arms that it no longer has stay stored."""
        current = {"settings": settings, "environment": environment, "data": asdict(data)}
        with self._db:
            for key, value in (current | {"arms": [arm.id for arm in arms]}).items():
                self._db.execute("REPLACE INTO study VALUES (?, ?)", (key, json.dumps(value)))
            packed = zlib.compress(json.dumps(vars(images)).encode(), 1)
            self._db.execute("REPLACE INTO images VALUES (?, ?)", (data.fingerprint, packed))
            self._db.executemany(
                "REPLACE INTO arms VALUES (?, ?)", [(a.id, json.dumps(vars(a))) for a in arms]
            )

    def save(self, trial: Trial, new_epochs: int = 0, predictions: Predictions | None = None) -> None:
        """Store the trial as it now is: with its last `new_epochs` added, and without any that it has lost."""
        record = json.dumps({key: value for key, value in vars(trial).items() if key not in ("id", "epochs")})
        kept = len(trial.epochs) - new_epochs
        with self._db:
            trial.id = (
                self._db.execute("REPLACE INTO trials VALUES (?, ?)", (trial.id or None, record)).lastrowid
                or 0
            )
            self._db.execute("DELETE FROM epochs WHERE trial = ? AND epoch > ?", (trial.id, kept))
            self._db.executemany(
                f"INSERT INTO epochs VALUES (?{', ?' * len(_EPOCH_COLUMNS)})",
                [(trial.id, *astuple(epoch)) for epoch in trial.epochs[kept:]],
            )
            if predictions:
                arrays = io.BytesIO()
                np.savez(arrays, **vars(predictions))
                self._db.execute("REPLACE INTO predictions VALUES (?, ?)", (trial.id, arrays.getvalue()))

    def arms(self) -> dict[str, ArmRecord]:
        rows = self._db.execute("SELECT id, record FROM arms ORDER BY rowid")
        return {key: ArmRecord(**json.loads(record)) for key, record in rows}

    def current_arms(self) -> list[ArmRecord]:
        arms = self.arms()
        return [arms[key] for key in self._values().get("arms", [])]

    def trials(self) -> list[Trial]:
        records = self._db.execute("SELECT id, record FROM trials ORDER BY id")
        trials = {key: Trial(id=key, **json.loads(record)) for key, record in records}
        for key, *columns in self._db.execute("SELECT * FROM epochs ORDER BY trial, epoch"):
            trials[key].epochs.append(Epoch(*columns))
        return list(trials.values())

    def read(self) -> StudyRecord:
        with self._db:
            self._db.execute("BEGIN")  # One consistent view, even while a sweep writes.
            values, arms, trials = self._values(), self.arms(), self.trials()
        if "settings" not in values:
            raise UserError(f"The study in {self.folder} has not got as far as its first trial.")
        return StudyRecord(
            folder=self.folder,
            id=values["id"],
            settings=values["settings"],
            environment=values["environment"],
            data=DataRecord(**values["data"]),
            arms=[arms.pop(key) for key in values["arms"]],
            superseded_arms=list(arms.values()),
            trials=trials,
        )

    def images(self, fingerprint: str) -> ImageRecords:
        (packed,) = self._db.execute(
            "SELECT record FROM images WHERE fingerprint = ?", (fingerprint,)
        ).fetchone()
        return ImageRecords(**json.loads(zlib.decompress(packed)))

    def predictions(self, trial: Trial) -> Predictions:
        (arrays,) = self._db.execute("SELECT arrays FROM predictions WHERE trial = ?", (trial.id,)).fetchone()
        return Predictions(**np.load(io.BytesIO(arrays)))

    def _values(self) -> dict[str, Any]:
        return {key: json.loads(value) for key, value in self._db.execute("SELECT * FROM study")}


@contextmanager
def open_ledger(folder: Path, create: bool = False) -> Iterator[Ledger]:
    file = folder / FILE
    if not file.exists():
        if not create:
            raise UserError(f"{folder} holds no study: it has no {FILE}. Give the output folder of a sweep.")
        with replacing(file) as scratch, closing(sqlite3.connect(scratch)) as db, db:
            db.executescript(f"PRAGMA journal_mode = OFF; {_SCHEMA}")
            db.execute("INSERT INTO study VALUES ('id', ?)", (json.dumps(uuid.uuid4().hex),))
    # SQLite's default journal, not WAL: the ledger stays one file, and works on network disks.
    with closing(sqlite3.connect(file, timeout=60)) as db:
        _check_version(db, file)
        yield Ledger(folder, db)


def read_study(folder: Path) -> StudyRecord:
    with open_ledger(folder) as ledger:
        return ledger.read()


def _check_version(db: sqlite3.Connection, file: Path) -> None:
    try:
        (version,) = db.execute("PRAGMA user_version").fetchone()
    except sqlite3.OperationalError as error:  # The file is sound, but cannot be reached or rolled back.
        raise UserError(
            f"{file} cannot be opened ({error}). Check that its disk has room and can be written to."
        ) from None
    except sqlite3.DatabaseError as error:
        raise UserError(
            f"{file} cannot be read ({error}). Restore it from a copy, or use another --out."
        ) from None
    if version > FORMAT_VERSION:
        raise UserError(
            f"{file.parent} has format version {version}, and this release reads up to {FORMAT_VERSION}. "
            "Upgrade orchestrate to open it."
        )
    if version < 1:
        raise UserError(f"{file} is not a ledger. Restore it from a copy, or use another --out.")
