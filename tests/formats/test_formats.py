"""Folders that earlier releases wrote open whole, and those of later releases are refused."""

import json
import shutil
import sqlite3
import sys
from contextlib import closing
from pathlib import Path

import pandas as pd
import pytest

import orchestrator
from orchestrator.ledger.store import FORMAT_VERSION, read_study
from tests.inference.models import orchestrate
from tests.report.recomputed import check_every_number
from tests.sweeps.watching import assert_mlflow_matches_the_table, assert_tidy
from tests.toys import run


@pytest.fixture(params=range(1, FORMAT_VERSION + 1))
def stored(request, tmp_path):
    shutil.unpack_archive(Path(__file__).with_name(f"v{request.param}.tar.xz"), tmp_path, filter="data")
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
