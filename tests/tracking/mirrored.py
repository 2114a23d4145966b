"""A toy study that is in MLflow, and servers to show it."""

import os
import shutil
import signal
import socket
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from pathlib import Path
from unittest import mock

import orchestrator
from orchestrator.ledger.store import read_study
from orchestrator.report.writer import write_report
from orchestrator.tracking.mirror import Mirror
from orchestrator.tracking.tracker import Tracker
from tests.inference.models import finished_study
from tests.scripted import scripted
from tests.toys import sweep_here, toy_study


def mirrored_study(tmp_path_factory):
    """Made once: copy it before changing it."""
    folder = tmp_path_factory.getbasetemp() / "mirrored study"
    if not folder.exists():
        shutil.copytree(finished_study(tmp_path_factory), folder)
        (folder / "report.html").write_text("<h1>The report</h1>")
        (folder / "figures").mkdir()
        (folder / "figures" / "ranking.png").write_bytes(b"a figure")
        (folder / ".report.json").write_text('{"files": ["report.html", "figures/ranking.png"]}')
        Tracker(study := read_study(folder)).sync_study(study, live=False)
    return folder


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def listens(port):
    with socket.socket() as client:
        return client.connect_ex(("127.0.0.1", port)) == 0


@contextmanager
def serving(arguments, port, **environment):
    """Runs a Python module until the block ends, and yields once it listens."""
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    server = subprocess.Popen(
        [sys.executable, "-m", *map(str, arguments)],
        env=os.environ | {"PATH": path} | environment,
        stdout=subprocess.PIPE,
        text=True,
        start_new_session=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # A background job ignores it.
    )
    try:
        while not listens(port):
            assert server.poll() is None, "the server ended before it listened"
            time.sleep(0.2)
        yield server
    finally:
        with suppress(ProcessLookupError):
            os.killpg(server.pid, signal.SIGKILL)
        server.communicate()


@contextmanager
def ui(folder):
    """Runs `orchestrate ui`. Yields its process, its root address and the address that it printed."""
    port = free_port()
    with serving(["orchestrator", "ui", folder, "--port", port], port) as server:
        yield server, f"http://127.0.0.1:{port}", server.stdout.readline().strip()


def sweep_with_mlflow(study, out, *worker, report=True):
    """`sweep_here`, with the real mirror and the real report."""
    real = orchestrator.sweep
    unmocked = {"Mirror": Mirror} | ({"write_report": write_report} if report else {})

    def sweep(*arguments, **options):
        with mock.patch.multiple("orchestrator.driver.sweep", **unmocked):
            return real(*arguments, **options)

    with mock.patch("orchestrator.sweep", sweep):
        return sweep_here(study, out, *worker)


def run_twice(images, out, report=True):
    """A study whose first winner, `grayscale`, gave way to `nrbvi`. It has pruned and failed trials."""
    level = {"grayscale": 0.9, "nrbvi": 0.8, "color": 0.7}

    def score(job, epoch):
        if job.recipe.dropout == 0.9:
            return None
        return (level[job.recipe.preprocess] - job.recipe.dropout / 2) * (1 - 0.5**epoch)

    worker = scripted(score, test=lambda job: level[job.recipe.preprocess] - job.seed % 3 / 10)
    search = {"dropout": [0.1, 0.3, 0.5, 0.9], "lr": [0.001, 0.01]}
    for other in ("grayscale", "nrbvi"):
        compare = {"preprocess": ["color", other]}
        study = toy_study(
            images, {"epochs": 6}, compare=compare, search=search, sampler="grid", pruner="halving", repeats=2
        )
        sweep_with_mlflow(study | {"final_fit": True}, out, worker, report=report and other == "nrbvi")
    return out
