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

from orchestrator.ledger.store import read_study
from orchestrator.tracking.tracker import Tracker
from tests.inference.models import finished_study


def mirrored_study(tmp_path_factory):
    """Made once: copy it before changing it."""
    folder = tmp_path_factory.getbasetemp() / "mirrored study"
    if not folder.exists():
        shutil.copytree(finished_study(tmp_path_factory), folder)
        (folder / "report.html").write_text("<h1>The report</h1>")
        (folder / "figures").mkdir()
        (folder / "figures" / "ranking.png").write_bytes(b"a figure")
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
