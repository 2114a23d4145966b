import shutil
import signal
import socket
from unittest import mock

import psutil
import pytest
import requests

from orchestrator.ledger.standings import ranking, winner
from orchestrator.ledger.store import read_study
from orchestrator.tracking.artifacts import attach
from orchestrator.tracking.logged_model import logged_models
from orchestrator.tracking.tracker import Tracker
from tests.inference.models import orchestrate
from tests.tracking.mirrored import free_port, mirrored_study, serving, ui


@pytest.fixture
def folder(tmp_path_factory, tmp_path):
    return shutil.copytree(mirrored_study(tmp_path_factory), tmp_path / "first place")


def test_a_taken_port_and_a_wrong_folder_are_explained(folder, capsys):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        done = orchestrate(capsys, "ui", folder, "--port", taken.getsockname()[1])
    assert done.status == 2
    assert "already in use" in done.err
    assert "holds no study" in orchestrate(capsys, "ui", folder / "model").err


def test_a_damaged_store_is_explained_and_a_missing_one_rebuilt(folder, capsys):
    (folder / "mlflow.db").write_text("not a database")
    assert "delete it and it is rebuilt" in orchestrate(capsys, "ui", folder, "--port", 0).err
    (folder / "mlflow.db").unlink()
    with mock.patch("orchestrator.tracking.ui._serve"):
        assert orchestrate(capsys, "ui", folder, "--port", 0).status == 0
    tracker = Tracker(study := read_study(folder))
    assert len(tracker.runs) == len(study.arms) + len(study.trials)
    assert len(logged_models(tracker)) == 1


@pytest.mark.slow
def test_a_moved_study_is_served_by_one_process_on_loopback(folder, tmp_path):
    attach(tracker := Tracker(study := read_study(folder)), study)
    run = tracker.arm_run(winner(ranking(study)).arm).id
    with ui(folder.rename(tmp_path / "50% b%20c")) as (server, root, _):
        report = requests.get(f"{root}/get-artifact", {"path": "report.html", "run_uuid": run})
        assert report.text == "<h1>The report</h1>"
        assert requests.get(root, headers={"Host": "example.org"}).status_code == 403
        process = psutil.Process(server.pid)
        assert {link.laddr.ip for link in process.net_connections()} == {"127.0.0.1"}
        assert not process.children()
        server.send_signal(signal.SIGINT)
        assert server.wait(20) == 130


@pytest.mark.slow
def test_a_tracking_server_gets_the_artifacts_and_its_password_is_not_shown(
    folder, tmp_path, capsys, monkeypatch
):
    port, store = free_port(), tmp_path / "server"
    command = [
        "mlflow",
        "server",
        "--backend-store-uri",
        f"sqlite:///{store}/db",
        "--workers",
        1,
        "--port",
        port,
    ]
    with serving(
        [*command, "--artifacts-destination", store], port, MLFLOW_SERVER_ENABLE_JOB_EXECUTION="false"
    ):
        monkeypatch.setenv("MLFLOW_TRACKING_URI", f"http://me:hunter2@127.0.0.1:{port}")
        assert "has no experiment" in orchestrate(capsys, "ui", folder).err
        for text in ("first", "second"):
            (folder / "report.html").write_text(text)
            attach(Tracker(study := read_study(folder)), study)
        shown = orchestrate(capsys, "ui", folder)
    assert shown.out.startswith(f"http://127.0.0.1:{port}/#/experiments/1/runs")
    assert [file.read_text() for file in store.rglob("report.html")] == ["second"]
    assert len(list(store.rglob("MLmodel"))) == 1
    assert not any(b"hunter2" in file.read_bytes() for file in store.rglob("*") if file.is_file())
    down = orchestrate(capsys, "ui", folder)
    assert down.status == 2
    assert "hunter2" not in down.err + shown.err
