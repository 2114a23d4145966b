"""Folders that earlier releases wrote open whole, and those of later releases are refused."""

import itertools
import json
import os
import shutil
import signal
import sqlite3
import sys
from contextlib import closing
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from PIL import Image

import orchestrator
from orchestrator.ledger.migrations import FORMAT_VERSION, migrate
from orchestrator.ledger.store import open_ledger, read_study
from tests.inference.models import orchestrate
from tests.report.recomputed import check_every_number
from tests.scripted import by_dropout
from tests.sweeps.watching import assert_mlflow_matches_the_table, assert_tidy
from tests.toys import picture, run, sweep_here


@pytest.fixture(params=sorted(Path(__file__).parent.glob("v*.tar.xz")), ids=lambda file: file.name[:2])
def stored(request, tmp_path):
    shutil.unpack_archive(request.param, tmp_path, filter="data")
    return tmp_path


def test_it_predicts_as_it_did(stored):
    then = json.loads((stored / "predicted.json").read_text())
    for folder in (stored / "out", stored / "out/model"):
        now = orchestrator.load_model(folder).predict(stored / "images")
        assert now.label.tolist() == then["label"]
        assert now.confidence.tolist() == pytest.approx(then["confidence"], abs=1e-3)


def test_it_is_reported_on(stored, capsys):
    out = stored / "out"
    tables = {name: pd.read_csv(out / name) for name in ("trials.csv", "summary.csv", "images.csv")}
    for name in (*tables, "report.html"):
        (out / name).unlink()
    assert orchestrate(capsys, "report", out).status == 0
    for name, then in tables.items():
        pd.testing.assert_frame_equal(pd.read_csv(out / name)[then.columns], then)
    assert "provisional" in (out / "report.html").read_text().lower()


def test_it_is_resumed(stored):
    out = stored / "out"
    *ended, begun = read_study(out).trials
    assert begun.status == "running" and begun.safe_epochs
    arguments = ["sweep", stored / "toy.yaml", "--out", out, "--set", "repeats=2"]
    done = run([sys.executable, "-m", "orchestrator", *arguments])
    assert done.returncode == 0 and "afresh" not in done.stdout, done.stdout + done.stderr
    *kept, resumed = read_study(out).trials
    assert kept == ended
    assert resumed.status == "complete" and resumed.epochs[: begun.safe_epochs] == begun.epochs
    assert_mlflow_matches_the_table(out)
    assert_tidy(out)
    check_every_number(out)


def test_a_newer_folder_is_refused_and_left_alone(stored, capsys):
    out = stored / "out"
    with closing(sqlite3.connect(out / "ledger.db")) as db:
        db.execute(f"PRAGMA user_version = {FORMAT_VERSION + 1}")
    before = {file: file.read_bytes() for file in out.rglob("*") if file.is_file()}
    for command in (["sweep", stored / "toy.yaml", "--out"], ["status"], ["report"], ["ui"]):
        refused = orchestrate(capsys, *command, out)
        assert refused.status == 2
        assert f"format version {FORMAT_VERSION + 1}" in refused.err and "Upgrade" in refused.err
    assert all(file.read_bytes() == content for file, content in before.items())


def test_reading_changes_nothing_and_a_finished_study_trains_nothing(stored, capsys):
    before = (stored / "out/ledger.db").read_bytes()
    assert orchestrate(capsys, "status", stored / "out").status == 0
    assert (stored / "out/ledger.db").read_bytes() == before
    results, jobs = sweep_here(stored / "toy.yaml", stored / "out")
    assert not jobs and not results.summary.provisional.any()


def test_it_keeps_its_test_set_when_a_photo_is_added(stored):
    then = pd.read_csv(stored / "out/images.csv").set_index("path")["split 80/20"]
    Image.fromarray(picture(0, np.random.default_rng(9))).save(stored / "images/blight/new.png")
    sweep_here(stored / "toy.yaml", stored / "out", by_dropout)
    assert pd.read_csv(stored / "out/images.csv").set_index("path")["split 80/20"][then.index].equals(then)


def layout(folder):
    with open_ledger(folder, create=True) as ledger:
        tables = sorted(
            name for (name,) in ledger._db.execute("SELECT name FROM sqlite_master WHERE type = 'table'")
        )
        return {name: ledger._db.execute(f"PRAGMA table_info({name})").fetchall() for name in tables}


def test_a_migrated_ledger_is_laid_out_as_a_new_one(stored):
    assert layout(stored / "out") == layout(stored / "new")


@pytest.mark.filterwarnings("ignore:This process .* is multi-threaded")
def test_a_migration_that_is_killed_at_any_statement_loses_nothing(tmp_path):
    shutil.unpack_archive(Path(__file__).with_name("v1.tar.xz"), tmp_path, filter="data")
    whole, file = read_study(tmp_path / "out"), tmp_path / "out/ledger.db"
    for statements in itertools.count(1, 3):
        if not (child := os.fork()):
            db, left = sqlite3.connect(file), itertools.count(statements, -1)
            db.execute("PRAGMA cache_size = 1")  # So that changes reach the file before the commit.
            db.set_trace_callback(lambda _: next(left) or os.kill(os.getpid(), signal.SIGKILL))  # noqa: B023
            try:
                migrate(db, 1)
            finally:
                os._exit(0)
        killed = os.waitpid(child, 0)[1]
        assert read_study(tmp_path / "out") == whole
        if not killed:
            break
    assert statements > 50 and sqlite3.connect(file).execute("PRAGMA user_version").fetchone() == (
        FORMAT_VERSION,
    )
