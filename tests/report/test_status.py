import sqlite3
import subprocess
import sys
from contextlib import closing

import pytest

from tests.report.made_up import MadeUp


def orchestrate(*arguments):
    command = [sys.executable, "-X", "importtime", "-m", "orchestrator", *arguments]
    return subprocess.run(command, capture_output=True, text=True)


def fate(arm, stage, number):
    if arm["init"] == "scratch":
        return "failed" if stage == "search" else None
    return {"search": ["complete", "pruned"], "repeat": ["complete", "running", None]}[stage][number]


@pytest.fixture
def half_done(tmp_path):
    return MadeUp({"init": ["scratch", "transfer"]}, trials=2, fate=fate).write(tmp_path / "study")


def test_status_shows_progress_and_standings_while_a_sweep_writes(half_done):
    with closing(sqlite3.connect(half_done / "ledger.db")) as sweep:
        sweep.execute("DELETE FROM epochs")  # Begun and never committed.
        run = orchestrate("status", half_done)
    assert run.returncode == 0
    for line in (
        "Arms: 1 of 2 finished.",
        "Search trials: 4 of 4 done (1 complete, 2 failed, 1 pruned).",
        "Repeats: 1 of 3 done (1 complete), 1 begun.",
        "Trial 6 (repeat, init=transfer): 1 of 4 epochs",
        "Leading: init=transfer",
        "The arm 'init=scratch' ended without a result. The first cause: diverged",
    ):
        assert line in run.stdout
    imported = {line.rpartition("|")[2].strip() for line in run.stderr.splitlines()}
    assert "numpy" in imported
    assert not imported & {"torch", "pandas", "matplotlib", "scipy", "mlflow", "ray"}


def test_report_writes_the_tables_and_names_the_page(half_done):
    run = orchestrate("report", half_done)
    assert (run.returncode, run.stdout) == (0, f"{half_done / 'report.html'}\n")
    assert (half_done / "summary.csv").exists()
    imported = {line.rpartition("|")[2].strip() for line in run.stderr.splitlines()}
    assert not imported & {"torch", "sklearn", "matplotlib.pyplot", "scipy.stats", "mlflow", "ray"}


@pytest.mark.parametrize("command", ["status", "report"])
def test_a_folder_without_a_study_is_bad_input(tmp_path, command):
    run = orchestrate(command, tmp_path)
    assert run.returncode == 2
    assert "holds no study" in run.stderr
    assert not list(tmp_path.iterdir())
