"""MLflow stores absolute paths and has no call to change them, so a moved folder's store is mended in SQL."""

import sqlite3
from contextlib import closing
from pathlib import Path

STORE = "mlflow.db"
ARTIFACTS = "mlartifacts"
_PLACES = (
    ("runs", "artifact_uri"),
    ("logged_models", "artifact_location"),
    ("model_versions", "source"),
    ("model_versions", "storage_location"),
    ("experiments", "artifact_location"),
)


def relocate(folder: Path) -> None:
    """Point the folder's own store at the folder's own artifacts. Writes nothing if it already does."""
    here = (folder / ARTIFACTS).as_uri()
    with closing(sqlite3.connect(folder / STORE, timeout=60)) as db, db:
        query = "SELECT DISTINCT artifact_location FROM experiments WHERE artifact_location GLOB ?"
        for old in {place for (place,) in db.execute(query, (f"file:*/{ARTIFACTS}",))} - {here}:
            for table, column in _PLACES:
                db.execute(
                    f"UPDATE {table} SET {column} = :here || substr({column}, length(:old) + 1) "
                    f"WHERE instr({column} || '/', :old || '/') = 1",
                    {"here": here, "old": old},
                )
