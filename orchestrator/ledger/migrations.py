"""The steps that bring a ledger from each released format to the next.

They work on rows and JSON, and hold their own copies of old values, so that no later change to the records or the
defaults can alter what they do. All run in one transaction, so a kill leaves the ledger as it was.
"""

import json
import sqlite3
import zlib
from collections.abc import Callable
from typing import Any

from orchestrator.study.writer import as_yaml

_DEFAULTS_1 = {
    "recipe": {
        "model": "efficientnet_b0", "init": "transfer", "weights": None, "freeze": False, "head": "original",
        "separable": False, "preprocess": "color", "augment": "standard", "views": 9, "image_size": None,
        "split": "80/20", "validation": 0.2, "grouping": "auto", "optimizer": "adamw", "schedule": "cosine",
        "epochs": 15, "batch_size": 32, "micro_batch": "auto", "lr": None, "head_lr_scale": None, "momentum": 0.9,
        "weight_decay": 0.01, "dropout": 0.2, "l1": 0.0, "l2": 0.0, "label_smoothing": 0.1, "average": True,
        "precision": "mixed", "patience": None, "class_weights": "none",
    },
    "keys": {"repeats": 3, "final_fit": False, "metric": "accuracy", "sampler": "tpe", "pruner": "halving", "seed": 0},
    "lr": {"transfer": 1e-3, "scratch": 3e-3, "no batch norm": 1e-4, "head": 1e-2, "wide head": 1e-4,
           "fitted head": 1e-5},
    "head_lr_scale": 10.0,
    "margin": 0,
    "unjudged": 0.2,
    "first_trial": False,
    "weight_decay": {"adamw": 0.01, "sgd": 0.01, "adam": 0.01},
}  # fmt: skip


def _to_format_2(db: sqlite3.Connection) -> None:
    values = {key: json.loads(value) for key, value in db.execute("SELECT * FROM study")}
    db.execute(
        "CREATE TABLE splits (dataset TEXT, seed TEXT, key TEXT, parts BLOB, UNIQUE (dataset, seed, key))"
    )
    db.execute("ALTER TABLE images ADD signatures BLOB")
    db.execute("ALTER TABLE predictions RENAME TO old")
    db.execute("CREATE TABLE predictions (trial INTEGER, name TEXT, arrays BLOB, PRIMARY KEY (trial, name))")
    db.execute("INSERT INTO predictions SELECT trial, 'test', arrays FROM old")
    db.execute("DROP TABLE old")
    _name_epoch_fields(db)
    arms = _rewrite(db, "arms", lambda arm: arm.update(recipe=arm.pop("fixed")))
    _note_samplers_and_sets(db, arms)
    if "settings" in values:
        _store_splits(db, values, [arms[key] for key in values["arms"]])
        settings = values["settings"]
        added = {"defaults": _DEFAULTS_1, "text": as_yaml(settings), "origin": None, "external": {}}
        added |= {"smoke": settings["name"].endswith("-smoke"), "settings": _DEFAULTS_1["keys"] | settings}
        db.executemany("REPLACE INTO study VALUES (?, ?)", [(k, json.dumps(v)) for k, v in added.items()])


def _rewrite(
    db: sqlite3.Connection, table: str, change: Callable[[dict[str, Any]], object]
) -> dict[Any, Any]:
    records = {key: json.loads(record) for key, record in db.execute(f"SELECT id, record FROM {table}")}
    for key, record in records.items():
        change(record)
        db.execute(f"UPDATE {table} SET record = ? WHERE id = ?", (json.dumps(record), key))
    return records


def _name_epoch_fields(db: sqlite3.Connection) -> None:
    rows = db.execute("SELECT * FROM epochs")
    names = [column[0] for column in rows.description]
    epochs = [dict(zip(names, row, strict=True)) for row in rows]
    db.execute("DROP TABLE epochs")
    db.execute("CREATE TABLE epochs (trial INTEGER, epoch INTEGER, record TEXT, PRIMARY KEY (trial, epoch))")
    for epoch in epochs:
        epoch["validation"] = {name[4:]: epoch.pop(name) for name in names if name.startswith("val_")}
        db.execute(
            "INSERT INTO epochs VALUES (?, ?, ?)", (epoch.pop("trial"), epoch["epoch"], json.dumps(epoch))
        )


def _note_samplers_and_sets(db: sqlite3.Connection, arms: dict[str, Any]) -> None:
    """TPE drew at random until four of the arm's search trials had ended."""
    ends: dict[str, list[float]] = {key: [] for key in arms}

    def change(trial: dict[str, Any]) -> None:
        trial["scores"] = {"test": test} if (test := trial.pop("test")) else {}
        if trial["stage"] == "search":
            sampler, ended = arms[trial["arm"]]["identity"]["sampler"], ends[trial["arm"]]
            unguided = sampler == "tpe" and sum(end <= trial["started"] for end in ended) < 4
            trial["sampler"] = "random" if unguided else sampler
            ended.append(trial["ended"] or float("inf"))

    _rewrite(db, "trials", change)


def _store_splits(db: sqlite3.Connection, values: dict[str, Any], arms: list[dict[str, Any]]) -> None:
    """Format 1 kept each cohort's first draw beside the images, and did not say for which seed older ones were."""
    cohorts = {arm["cohort"]: arm["recipe"] for arm in arms}
    for dataset, packed in db.execute("SELECT fingerprint, record FROM images").fetchall():
        images = json.loads(zlib.decompress(packed)) | {"content": dataset}
        columns = images.pop("parts")
        for label, column in columns.items() if dataset == values["data"]["fingerprint"] else ():
            cohort = {name: cohorts[label][name] for name in ("split", "validation", "grouping")}
            cohort |= {"validation": 0.2} if cohort["split"].count("/") == 2 else {}
            parts = zlib.compress(bytes(map(["train", "validation", "test"].index, column)))
            row = (dataset, str(values["settings"]["seed"]), json.dumps([cohort, 0]), parts)
            db.execute("INSERT INTO splits VALUES (?, ?, ?, ?)", row)
        packed = zlib.compress(json.dumps(images).encode(), 1)
        db.execute("UPDATE images SET record = ? WHERE fingerprint = ?", (packed, dataset))


MIGRATIONS = [_to_format_2]
FORMAT_VERSION = len(MIGRATIONS) + 1


def migrate(db: sqlite3.Connection, version: int) -> None:
    """Bring a ledger of an earlier `version` up to date."""
    with db:
        db.execute("BEGIN IMMEDIATE")
        for step in MIGRATIONS[version - 1 :]:
            step(db)
        db.execute(f"PRAGMA user_version = {FORMAT_VERSION}")
