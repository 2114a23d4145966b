"""MLflow is down, mute or locked while a study runs. Run with -s to see the pace of the trials."""

import contextlib
import os
import signal
import sqlite3
import time

import pytest

from orchestrator.ledger.store import read_study
from orchestrator.tracking.ui import SWITCHED_OFF
from tests.sweeps.watching import (
    assert_mlflow_matches_the_table,
    family,
    finished,
    mlflow_runs,
    started,
    wait_for,
    workers,
)
from tests.toys import command, run, toy_study
from tests.tracking.mirrored import free_port, serving

pytestmark = pytest.mark.slow


class Server(contextlib.ExitStack):
    def __init__(self, store):
        super().__init__()
        self.store, self.port = store, free_port()
        self.uri = f"http://127.0.0.1:{self.port}"

    def start(self):
        places = ["--backend-store-uri", f"sqlite:///{self.store}/db", "--artifacts-destination", self.store]
        arguments = ["mlflow", "server", *places, "--workers", 1, "--port", self.port]
        arguments += ["--uvicorn-opts", "--no-access-log"]  # It would fill the pipe, which nobody reads.
        self.process = self.enter_context(serving(arguments, self.port, **SWITCHED_OFF))

    @contextlib.contextmanager
    def down(self):
        self.close()
        yield
        self.start()

    @contextlib.contextmanager
    def mute(self):
        os.killpg(self.process.pid, signal.SIGSTOP)
        yield
        os.killpg(self.process.pid, signal.SIGCONT)

    @contextlib.contextmanager
    def locked(self):
        with contextlib.closing(sqlite3.connect(self.store / "db", timeout=60)) as db:
            db.execute("BEGIN EXCLUSIVE")
            yield


def test_trials_go_on_and_mlflow_catches_up(toy_images, tmp_path, monkeypatch):
    study, out = toy_study(toy_images, {"epochs": 10, "image_size": 192}, repeats=1000), tmp_path / "out"

    def epochs_in(seconds, name):
        began = time.time()
        time.sleep(seconds)
        epochs = [epoch for trial in read_study(out).trials for epoch in trial.epochs]
        count = sum(began < epoch.ended < began + seconds - 3 for epoch in epochs)
        print(f"{name} for {seconds} s: {count / (seconds - 3):.2f} epochs a second")
        return count / (seconds - 3)

    def logged():
        return sum(run.info.status == "FINISHED" for run in mlflow_runs(out)[1])

    with Server(tmp_path / "server") as server:
        server.start()
        monkeypatch.setenv("MLFLOW_TRACKING_URI", server.uri)
        with started(command(study, tmp_path)) as sweep:
            wait_for(lambda: len(finished(out)) > 1, sweep)
            usual = epochs_in(20, "up")
            (gcs,) = [process for process in family(sweep) if process.name() == "gcs_server"]
            assert gcs.cpu_times().user < sum(worker.cpu_times().user for worker in workers(sweep)) / 5
            for outage, seconds in ((server.down, 60), (server.mute, 15), (server.locked, 15)):
                with outage():
                    before = len(finished(out))
                    assert epochs_in(seconds, outage.__name__) > usual / 3 and len(finished(out)) > before
            so_far = len(finished(out))
            wait_for(lambda: time.sleep(2) or logged() >= so_far, sweep)
            with server.down():
                sweep.terminate()
                assert sweep.wait(10) == 130
        done = run(command(study | {"repeats": len(read_study(out).trials)}, tmp_path))
        assert done.returncode == 0 and "MLflow is behind" not in done.stdout
        assert_mlflow_matches_the_table(out)
