"""MLflow's UI on one study, served from this process and on loopback only."""

import logging
import os
import socket
import sqlite3
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from urllib.parse import urlsplit

from orchestrator.errors import UserError
from orchestrator.ledger.records import StudyRecord
from orchestrator.terminal import say
from orchestrator.tracking.credentials import redact_logs, redacted
from orchestrator.tracking.relocation import ARTIFACTS, relocate
from orchestrator.tracking.tracker import tracking_uri
from orchestrator.tracking.views import ARMS_PAGE, save_views

# isort: split
# After `tracking`, which turns telemetry off.
from mlflow import MlflowClient
from mlflow.store.db.db_types import DATABASE_ENGINES
from mlflow.store.db.utils import create_sqlalchemy_engine

HOST = "127.0.0.1"
# The catalogue of language models is fetched from the internet, and the gateway forwards to it.
SWITCHED_OFF = {
    "MLFLOW_MODEL_CATALOG_URI": "",
    "MLFLOW_ENABLE_AI_GATEWAY": "false",
    "MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false",
}


def show(study: StudyRecord, port: int) -> None:
    """Prints the address of the study's page, and serves it until interrupted unless a server already does."""
    redact_logs()
    uri = tracking_uri(study.folder)
    if uri.lower().startswith(("http:", "https:")):
        page = _page(study, uri)
        server = urlsplit(uri)
        say("MLFLOW_TRACKING_URI names a server, which has its own UI. The study is at:")
        print(f"{server.scheme}://{server.netloc.rpartition('@')[2]}{server.path.rstrip('/')}{page}")
        return
    with _listening(port) as listener:
        if not os.environ.get("MLFLOW_TRACKING_URI"):
            _relocate(study)
        _serve(study, uri, listener)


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
    except Exception as error:  # Each kind of store has errors of its own.
        cause = redacted(f"{type(error).__name__}: {error}").splitlines()[0][:400]
        if not os.environ.get("MLFLOW_TRACKING_URI"):
            raise UserError(
                f"MLflow's store cannot be used ({cause}). Delete mlflow.db, and it is rebuilt."
            ) from None
        raise UserError(
            f"The store that MLFLOW_TRACKING_URI names cannot be used ({cause}). Check that it is running, "
            "and that special characters in the password are percent-encoded."
        ) from None


def _page(study: StudyRecord, uri: str) -> str:
    with _store_errors_explained():
        if uri.partition(":")[0].partition("+")[0] in DATABASE_ENGINES:
            # MLflow's client would try a database that is down, or refuses the password, for 100 seconds.
            create_sqlalchemy_engine(uri).connect().close()
        client = MlflowClient(uri)
        if experiment := client.get_experiment_by_name(study.name):
            save_views(client, experiment, study)  # A sweep that is still running has not yet.
    if not experiment:
        raise UserError(
            f"MLflow's store has no experiment '{study.name}'. Check MLFLOW_TRACKING_URI, or run the sweep's "
            "command again, which fills the store without training."
        )
    return f"/#/experiments/{experiment.experiment_id}/{ARMS_PAGE}"


def _serve(study: StudyRecord, uri: str, listener: socket.socket) -> None:
    """Serve MLflow's app. `mlflow ui` would add worker processes, a job runner, and an assistant that runs commands."""
    page, port = _page(study, uri), listener.getsockname()[1]
    # MLflow reads these as its server is imported. The first also turns on its checks of Host and Origin.
    os.environ["_MLFLOW_SERVER_FILE_STORE"] = uri
    os.environ.update(SWITCHED_OFF)
    from mlflow.server import app, handlers
    from werkzeug.serving import make_server

    with _store_errors_explained():
        handlers.initialize_backend_stores(uri, uri, (study.folder / ARTIFACTS).as_uri())
    logging.getLogger("werkzeug").setLevel(logging.ERROR)
    warnings.filterwarnings("ignore", module="mlflow")  # Its own deprecations, which no user can act on.
    server = make_server(HOST, port, app, threaded=True, fd=listener.fileno())
    say("MLflow is showing the study at this address. Ctrl-C ends it.")
    print(f"http://{HOST}:{port}{page}", flush=True)
    server.serve_forever()
    raise KeyboardInterrupt  # Werkzeug swallows it, and nothing else ends the loop.
