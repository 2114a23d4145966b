"""The ledger on disk: one SQLite file, in which each change is one transaction."""

import io
import json
import sqlite3
import uuid
import zlib
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np

from orchestrator.data.splits import Split, SplitKey
from orchestrator.errors import UserError
from orchestrator.files import replacing
from orchestrator.ledger.migrations import FORMAT_VERSION, migrate
from orchestrator.ledger.records import (
    ArmRecord,
    DataRecord,
    Description,
    ExternalRecord,
    ImageRecords,
    PooledRepeat,
    StudyRecord,
    Trial,
)
from orchestrator.ledger.stages import STAGES
from orchestrator.metrics import Predictions
from orchestrator.study.cohort import Cohort
from orchestrator.study.defaults import Defaults
from orchestrator.study.recipe import Recipe, ResolvedRecipe
from orchestrator.study.schema import Study
from orchestrator.study.writer import as_mapping
from orchestrator.training.job import Epoch

FILE = "ledger.db"
_SCHEMA = f"""
CREATE TABLE study (key TEXT PRIMARY KEY, value TEXT NOT NULL);
CREATE TABLE arms (id TEXT PRIMARY KEY, record TEXT NOT NULL);
CREATE TABLE images (fingerprint TEXT PRIMARY KEY, record BLOB NOT NULL, signatures BLOB);
CREATE TABLE splits (dataset TEXT, seed TEXT, key TEXT, parts BLOB, UNIQUE (dataset, seed, key));
CREATE TABLE trials (id INTEGER PRIMARY KEY, record TEXT NOT NULL);
CREATE TABLE epochs (trial INTEGER, epoch INTEGER, record TEXT, PRIMARY KEY (trial, epoch));
CREATE TABLE predictions (trial INTEGER, name TEXT, arrays BLOB, PRIMARY KEY (trial, name));
PRAGMA user_version = {FORMAT_VERSION};
"""


class Ledger:
    def __init__(self, folder: Path, connection: sqlite3.Connection) -> None:
        self.folder, self._db = folder, connection

    def describe(
        self,
        study: Description,
        defaults: Defaults,
        arms: list[ArmRecord],
        images: ImageRecords,
        splits: Mapping[SplitKey, Split],
        signatures: np.ndarray | None = None,
    ) -> None:
        """Make this the current study. Arms, images and splits that it no longer has stay stored."""
        values = vars(study) | {"settings": as_mapping(study.settings), "data": asdict(study.data)}
        values["external"] = {name: asdict(record) for name, record in study.external.items()}
        values |= {"defaults": defaults.model_dump(mode="json"), "arms": [arm.id for arm in arms]}
        dataset, seed = study.data.fingerprint, str(study.settings.seed)
        with self._db:
            for key, value in values.items():
                self._replace("study", key, json.dumps(value))
            packed = zlib.compress(json.dumps(vars(images)).encode(), 1)
            self._replace("images", dataset, packed, _pack(signatures=signatures))
            for (cohort, *rest), split in splits.items():
                key = json.dumps([asdict(cohort), *rest])
                self._replace("splits", dataset, seed, key, zlib.compress(split.parts.tobytes()))
            for arm in arms:
                self._replace("arms", arm.id, _json(vars(arm)))

    def save(
        self, trial: Trial, new_epochs: int = 0, predictions: Mapping[str, Predictions] | None = None
    ) -> None:
        """Store the trial as it now is: with its last `new_epochs` added, and without any that it has lost."""
        record = {key: value for key, value in vars(trial).items() if key not in ("id", "epochs")}
        kept = len(trial.epochs) - new_epochs
        with self._db:
            trial.id = self._replace("trials", trial.id or None, _json(record | {"stage": trial.stage.name}))
            self._db.execute("DELETE FROM epochs WHERE trial = ? AND epoch > ?", (trial.id, kept))
            for epoch in trial.epochs[kept:]:
                self._replace("epochs", trial.id, epoch.epoch, json.dumps(vars(epoch)))
            for name, said in (predictions or {}).items():
                self._replace("predictions", trial.id, name, _pack(**vars(said)))

    def defaults(self) -> Defaults:
        """Those that the folder began with, or today's if it has not begun."""
        return Defaults.model_validate(self._values().get("defaults", {}))

    def description(self) -> Description | None:
        if "settings" not in (values := self._values()):
            return None
        plain = {key: values[key] for key in ("text", "origin", "smoke", "environment")}
        plain["external"] = {name: ExternalRecord(**record) for name, record in values["external"].items()}
        return Description(
            Study.model_validate(values["settings"]), data=DataRecord(**values["data"]), **plain
        )

    def arms(self) -> dict[str, ArmRecord]:
        records = [
            json.loads(record) for (record,) in self._db.execute("SELECT record FROM arms ORDER BY rowid")
        ]
        return {arm["id"]: ArmRecord(**arm | {"recipe": Recipe(**arm["recipe"])}) for arm in records}

    def current_arms(self) -> list[ArmRecord]:
        arms = self.arms()
        return [arms[key] for key in self._values().get("arms", [])]

    def trials(self) -> list[Trial]:
        trials = {}
        for key, text in self._db.execute("SELECT id, record FROM trials ORDER BY id"):
            record = json.loads(text)
            typed = {"stage": STAGES[record["stage"]], "recipe": ResolvedRecipe(**record["recipe"])}
            trials[key] = Trial(id=key, **record | typed)
        for key, text in self._db.execute("SELECT trial, record FROM epochs ORDER BY trial, epoch"):
            trials[key].epochs.append(Epoch(**json.loads(text)))
        return list(trials.values())

    def read(self) -> StudyRecord:
        with self._db:
            self._db.execute("BEGIN")  # One consistent view, even while a sweep writes.
            values, study, arms, trials = self._values(), self.description(), self.arms(), self.trials()
        if not study:
            raise UserError(f"The study in {self.folder} has not got as far as its first trial.")
        return StudyRecord(
            **vars(study),
            folder=self.folder,
            id=values["id"],
            arms=[arms.pop(key) for key in values["arms"]],
            superseded_arms=list(arms.values()),
            trials=trials,
        )

    def images(self, fingerprint: str) -> ImageRecords:
        packed = self._one("SELECT record FROM images WHERE fingerprint = ?", fingerprint)
        return ImageRecords(**json.loads(zlib.decompress(packed)))

    def signatures(self, fingerprint: str) -> np.ndarray | None:
        """What copies of each image can be found by. Format 1 did not store it."""
        packed = self._one("SELECT signatures FROM images WHERE fingerprint = ?", fingerprint)
        return np.load(io.BytesIO(packed)).get("signatures") if packed else None

    def splits(self, seed: int) -> dict[str, dict[SplitKey, Split]]:
        """All that were ever drawn with this seed, by their images' fingerprint. The latest images come last."""
        found: dict[str, dict[SplitKey, Split]] = {}
        query = "SELECT dataset, key, parts FROM splits WHERE seed = ? ORDER BY rowid"
        for dataset, key, parts in self._db.execute(query, (str(seed),)):
            cohort, *rest = json.loads(key)
            split = Split(np.frombuffer(zlib.decompress(parts), np.int8))
            found[dataset] = found.pop(dataset, {}) | {SplitKey(Cohort(**cohort), *rest): split}
        return found

    def parts(self, study: StudyRecord) -> dict[str, Split]:
        """Each of the study's cohorts by its label, with the split of its search trials in the first fold."""
        return {label: folds[0] for label, folds in self.folds(study).items()}

    def folds(self, study: StudyRecord) -> dict[str, list[Split]]:
        """As `parts`, for every fold."""
        splits = self.splits(study.settings.seed)[study.data.fingerprint]
        cohorts = {arm.cohort: arm.recipe.cohort for arm in study.arms}
        return {
            label: [splits[SplitKey(cohort, 0, fold)] for fold in range(cohort.folds)]
            for label, cohort in cohorts.items()
        }

    def predictions(self, trial: Trial, name: str = "test") -> Predictions:
        if isinstance(trial, PooledRepeat):
            folds = [vars(self.predictions(fold, name)) for fold in trial.folds]
            order = np.argsort(np.concatenate([fold["rows"] for fold in folds]), kind="stable")
            return Predictions(
                **{key: np.concatenate([fold[key] for fold in folds])[order] for key in folds[0]}
            )
        packed = self._one("SELECT arrays FROM predictions WHERE trial = ? AND name = ?", trial.id, name)
        return Predictions(**np.load(io.BytesIO(packed)))

    def _values(self) -> dict[str, Any]:
        return {key: json.loads(value) for key, value in self._db.execute("SELECT * FROM study")}

    def _one(self, query: str, *arguments: object) -> Any:
        return self._db.execute(query, arguments).fetchone()[0]

    def _replace(self, table: str, *row: object) -> int:
        return (
            self._db.execute(f"REPLACE INTO {table} VALUES ({', '.join('?' * len(row))})", row).lastrowid or 0
        )


def _json(record: dict[str, Any]) -> str:
    return json.dumps(record, default=lambda recipe: recipe.model_dump(mode="json"))


def _pack(**arrays: Any) -> bytes:
    np.savez(packed := io.BytesIO(), **{name: array for name, array in arrays.items() if array is not None})
    return packed.getvalue()


@contextmanager
def open_ledger(folder: Path, create: bool = False) -> Iterator[Ledger]:
    """`create` is for the process that holds the folder's lock. Any other migrates an old ledger in memory only."""
    file = folder / FILE
    if not file.exists():
        if not create:
            raise UserError(f"{folder} holds no study: it has no {FILE}. Give the output folder of a sweep.")
        with replacing(file) as scratch, closing(sqlite3.connect(scratch)) as db, db:
            db.executescript(f"PRAGMA journal_mode = OFF; {_SCHEMA}")
            db.execute("INSERT INTO study VALUES ('id', ?)", (json.dumps(uuid.uuid4().hex),))
    with ExitStack() as stack:
        # SQLite's default journal, not WAL: the ledger stays one file, and works on network disks.
        db = stack.enter_context(closing(sqlite3.connect(file, timeout=60)))
        if _version(db, file) < FORMAT_VERSION and not create:
            db.backup(db := stack.enter_context(closing(sqlite3.connect(":memory:"))))
        if (version := _version(db, file)) < FORMAT_VERSION:
            migrate(db, version)
        yield Ledger(folder, db)


def read_study(folder: Path) -> StudyRecord:
    with open_ledger(folder) as ledger:
        return ledger.read()


def _version(db: sqlite3.Connection, file: Path) -> int:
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
    return int(version)
