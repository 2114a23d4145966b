"""What MLFLOW_TRACKING_URI holds in secret is in no message, log or file, whatever goes wrong."""

import base64
import contextlib
import http.server
import logging
import socket
import threading

import pytest

from orchestrator.driver.logfile import logging_to
from orchestrator.ledger.store import read_study
from orchestrator.tracking import credentials
from orchestrator.tracking.credentials import redacted
from orchestrator.tracking.mirror import Mirror
from tests.inference.models import orchestrate
from tests.toys import toy_study
from tests.tracking.mirrored import free_port, mirrored_study, sweep_with_mlflow

PIECES = ["quoll7", "zebra9", base64.b64encode(b"me:quoll7/zebra9").decode()]
PASSWORDS = [
    "quoll7zebra9",
    "quoll7%2Fzebra9",
    *(f"quoll7{mark}zebra9" for mark in [*"/@#?: &[%\\'ü℀", "[a]"]),
]
FORMS = [
    "http://me:{password}@{host}",
    "https://{password}@{host}/mlflow",
    "http://{host}/?token={password}",
    "postgresql://me:{password}@{host}/mlflow",
    "postgresql://me@{host}/mlflow?sslmode=disable&password={password}",
    "mssql+pyodbc:///?odbc_connect=Server%3D{host}%3BPwd%3D{password}",
    "postgres://me:{password}@{host}/mlflow",
    "http:/me:{password}@{host}",
    "me:{password}@{host}",
]


def leaks(secrets, *places):
    """The texts, and the files under the folders, that hold one of the secrets."""
    found = []
    for place in places:
        if isinstance(place, str):
            found += [place for secret in secrets if secret in place]
            continue
        for file in place.rglob("*"):
            content = bytes(file) + (file.read_bytes() if file.is_file() else b"")
            found += [file for secret in secrets if secret.encode() in content]
    return found


@pytest.fixture(autouse=True)
def contained(monkeypatch, tmp_path):
    """A URI that is cut in the wrong place names some other host, which must not be looked up."""
    look_up = socket.getaddrinfo

    def loopback_only(host, *arguments, **options):
        if host != "127.0.0.1":
            raise socket.gaierror(socket.EAI_NONAME, f"{host} is not known")
        return look_up(host, *arguments, **options)

    monkeypatch.setattr(socket, "getaddrinfo", loopback_only)
    monkeypatch.setenv("no_proxy", "*")
    monkeypatch.setenv("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "0")
    monkeypatch.setattr("mlflow.store.db.utils.MAX_RETRY_COUNT", 1)
    monkeypatch.setattr(credentials, "_secrets", set())
    monkeypatch.chdir(tmp_path)


@contextlib.contextmanager
def refusing_server():
    """It quotes the request in its answer, as error pages do."""

    class Refusal(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(401)
            self.end_headers()
            self.wfile.write(f"Not allowed: {self.path} {self.headers['Authorization']}".encode())

        def log_message(self, *_):
            pass

    with http.server.HTTPServer(("127.0.0.1", 0), Refusal) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        try:
            yield f"127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


def mirror_once(folder):
    mirror = Mirror(read_study(folder))
    mirror.finish()
    return mirror.wait()


@pytest.mark.parametrize("form", FORMS)
def test_a_store_that_is_down_or_misspelt_gives_nothing_away(
    form, tmp_path_factory, tmp_path, monkeypatch, capsys
):
    folder, host = mirrored_study(tmp_path_factory), f"127.0.0.1:{free_port()}"
    for password in PASSWORDS:
        credentials._secrets.clear()
        monkeypatch.setenv("MLFLOW_TRACKING_URI", form.format(password=password, host=host))
        done = orchestrate(capsys, "ui", folder, "--port", 0)
        assert done.status == 2
        assert "MLFLOW_TRACKING_URI names cannot be used" in done.err
        with logging_to(log := tmp_path / "sweep.log"):
            assert not mirror_once(folder)
        assert "MLflow is behind" in log.read_text()
        assert not leaks(PIECES, done.out, done.err, tmp_path), password
        log.unlink()


@pytest.mark.parametrize("form", [FORMS[0], FORMS[2]])
def test_a_server_that_refuses_and_quotes_the_request(form, tmp_path_factory, monkeypatch, capsys):
    folder = mirrored_study(tmp_path_factory)
    with refusing_server() as host:
        monkeypatch.setenv("MLFLOW_TRACKING_URI", form.format(password="quoll7%2Fzebra9", host=host))
        done = orchestrate(capsys, "ui", folder)
    assert done.status == 2
    assert "Not allowed" in done.err
    assert not leaks(PIECES, done.err)


def test_a_whole_sweep_keeps_them_out_of_its_output(toy_images, tmp_path, monkeypatch, capsys):
    with refusing_server() as host:
        monkeypatch.setenv("MLFLOW_TRACKING_URI", f"http://me:quoll7%2Fzebra9@{host}")
        sweep_with_mlflow(toy_study(toy_images), out := tmp_path / "out")
    printed = capsys.readouterr()
    assert "MLflow is behind" in printed.out
    assert "Not allowed" in (out / "sweep.log").read_text()
    assert (out / "report.html").exists()
    assert not leaks(PIECES, *printed, out)


def test_a_thread_that_outlives_the_log_file_gives_nothing_away(tmp_path, monkeypatch, caplog):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", uri := "http://me:quoll7/zebra9@127.0.0.1")
    with logging_to(tmp_path / "sweep.log"):
        monkeypatch.delenv("MLFLOW_TRACKING_URI")
    logging.getLogger("late").warning("No answer from %s", uri, exc_info=OSError(uri))
    assert caplog.text.count("http://***@127.0.0.1") == 2
    assert not leaks(PIECES, caplog.text)


@pytest.mark.parametrize(
    "uri",
    ["sqlite:////data/me@lab/mlflow.db", "postgresql://lab@db/mlflow?sslmode=require", "http://lab:5000"],
)
def test_an_address_without_secrets_stays_readable(uri, monkeypatch):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", uri)
    assert redacted(f"Cannot reach {uri}") == f"Cannot reach {uri}"


def test_mlflows_own_variables_are_secrets_too(monkeypatch):
    monkeypatch.setenv("MLFLOW_TRACKING_TOKEN", "quoll7.zebra9")
    assert redacted("Bearer quoll7.zebra9 has expired") == "Bearer *** has expired"
