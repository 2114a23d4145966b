"""MLflow's UI on one study, served from this process and on loopback only."""

import logging
import os
import socket
import sqlite3
import warnings
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from mlflow import MlflowClient
from mlflow.store.db.db_types import DATABASE_ENGINES
from mlflow.store.db.utils import create_sqlalchemy_engine

from orchestrator.errors import UserError
from orchestrator.ledger.records import StudyRecord
from orchestrator.ledger.store import read_study
from orchestrator.terminal import say
from orchestrator.tracking.artifacts import attach
from orchestrator.tracking.credentials import redact_logs, redacted
from orchestrator.tracking.store import ARTIFACTS, STORE, relocate, tracking_uri, uses_own_store
from orchestrator.tracking.tracker import ARM_TAG, Tracker
from orchestrator.tracking.views import save_views, view_address

HOST = "127.0.0.1"
# The catalogue of language models is fetched from the internet, and the gateway forwards to it.
SWITCHED_OFF = {
    "MLFLOW_MODEL_CATALOG_URI": "",
    "MLFLOW_ENABLE_AI_GATEWAY": "false",
    "MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false",
}
# MLflow's page keeps these choices in the browser, and would begin with its assistant and its GenAI pages.
_FIRST_VISIT = """<script>
localStorage["mlflow.workflowType_v1"] ??= '"machine_learning"';
localStorage["mlflow.assistant.fab.autoOpenedOnFirstLoad_v1"] ??= "true";
</script>"""


def show(study: StudyRecord, port: int, locked: AbstractContextManager[bool]) -> None:
    """Print the address of the study's page, and serve it until interrupted unless a server already does.

    `locked` keeps sweeps out of the study's folder, and gives False if one is already at work there.
    """
    redact_logs()
    uri = tracking_uri(study.folder)
    if uri.lower().startswith(("http:", "https:")):
        page, server = _page(study, uri, locked), urlsplit(uri)
        say("MLFLOW_TRACKING_URI names a server, which has its own UI. The study is at:")
        print(f"{server.scheme}://{server.netloc.rpartition('@')[2]}{server.path.rstrip('/')}{page}")
        return
    with _listening(port) as listener:
        if uses_own_store() and (study.folder / STORE).exists():
            _relocate(study)
        _serve(study, uri, listener, _page(study, uri, locked))


def _listening(port: int) -> socket.socket:
    try:
        return socket.create_server((HOST, port))
    except OSError as error:
        raise UserError(
            f"Cannot listen on port {port}: {os.strerror(error.errno or 0).lower()}. "
            "Pass another as --port, or --port 0 for any free one."
        ) from None


def _relocate(study: StudyRecord) -> None:
    try:
        relocate(study.folder)
    except sqlite3.Error as error:
        raise UserError(
            f"MLflow's store in {study.folder} cannot be opened for writing ({error}). Copy the folder to a "
            "place of your own; if mlflow.db is damaged, delete it and it is rebuilt."
        ) from None


@contextmanager
def _store_errors_explained() -> Iterator[None]:
    try:
        yield
    except UserError:
        raise
    except Exception as error:  # Each kind of store has errors of its own.
        cause = redacted(f"{type(error).__name__}: {error}").splitlines()[0][:400]
        if uses_own_store():
            raise UserError(
                f"MLflow's store cannot be used ({cause}). Delete mlflow.db, and it is rebuilt."
            ) from None
        raise UserError(
            f"The store that MLFLOW_TRACKING_URI names cannot be used ({cause}). Check that it is running, "
            "and that special characters in the password are percent-encoded."
        ) from None


def _page(study: StudyRecord, uri: str, locked: AbstractContextManager[bool]) -> str:
    """Bring the store up to date, and return the address of the study's page from the `/` on."""
    with locked as idle, _store_errors_explained():
        if not uses_own_store():
            _check_named_store(study, uri)
        if idle:
            _update(read_study(study.folder))
        elif uses_own_store() and not (study.folder / STORE).exists():
            raise UserError(f"{study.folder} has no {STORE}, and is read-only or in use by a sweep.")
        client = MlflowClient(uri)
        save_views(client, experiment := _experiment(client, study), study)  # A running sweep has not yet.
    return f"/{view_address(experiment.experiment_id)}"


def _update(study: StudyRecord) -> None:
    """Write the ledger to the store. A named store may be ahead of this folder, and is only upgraded."""
    tracker = Tracker(study)
    outdated = any(ARM_TAG not in run.tags for run in tracker.runs.values())
    if outdated or (uses_own_store() and not tracker.runs):
        say("Rebuilding MLflow's store from the ledger ...")
    if outdated or uses_own_store():
        tracker.sync_study(study, live=False)
        attach(tracker, study)


def _check_named_store(study: StudyRecord, uri: str) -> None:
    if uri.partition(":")[0].partition("+")[0] in DATABASE_ENGINES:
        # MLflow's client would try a database that is down, or refuses the password, for 100 seconds.
        create_sqlalchemy_engine(uri).connect().close()
    _experiment(MlflowClient(uri), study)


def _experiment(client: MlflowClient, study: StudyRecord) -> Any:
    if not (experiment := client.get_experiment_by_name(study.name)):
        raise UserError(
            f"MLflow's store has no experiment '{study.name}'. Check MLFLOW_TRACKING_URI, or run the sweep's "
            "command again, which fills the store without training."
        )
    return experiment


def _serve(study: StudyRecord, uri: str, listener: socket.socket, page: str) -> None:
    """Serve MLflow's app. `mlflow ui` would add worker processes, a job runner, and an assistant that runs commands."""
    port = listener.getsockname()[1]
    # MLflow reads these as its server is imported. The first also turns on its checks of Host and Origin.
    os.environ["_MLFLOW_SERVER_FILE_STORE"] = uri
    os.environ.update(SWITCHED_OFF)
    from mlflow.server import app, handlers
    from werkzeug.serving import make_server

    with _store_errors_explained():
        handlers.initialize_backend_stores(uri, uri, (study.folder / ARTIFACTS).as_uri())
    index = Path(app.static_folder, "index.html").read_text(encoding="utf-8")
    app.view_functions["serve"] = lambda: index.replace("</head>", f"{_FIRST_VISIT}</head>", 1)
    logging.getLogger("werkzeug").setLevel(logging.ERROR)
    warnings.filterwarnings("ignore", module="mlflow")  # Its own deprecations, which no user can act on.
    server = make_server(HOST, port, app, threaded=True, fd=listener.fileno())
    say("MLflow is showing the study at this address. Ctrl-C ends it.")
    print(f"http://{HOST}:{port}{page}", flush=True)
    server.serve_forever()
    raise KeyboardInterrupt  # Werkzeug swallows it, and nothing else ends the loop.
