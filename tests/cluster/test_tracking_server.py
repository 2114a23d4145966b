"""MLflow on PostgreSQL, set up from the Compose file, with only its addresses and folders replaced."""

import os
import shutil
import signal
import subprocess
import sys
import tempfile
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace
from urllib.parse import quote

import pandas as pd
import psutil
import pytest
import requests

import orchestrator
from orchestrator.tracking.tracker import MlflowClient
from tests.cluster.deployment import SECRETS, environment_of, services, tool
from tests.cluster.hosts import wait_for
from tests.inference.models import orchestrate
from tests.toys import command, run, toy_study
from tests.tracking.mirrored import free_port, mirrored_study, serving, sweep_with_mlflow
from tests.tracking.test_credentials import leaks

pytestmark = pytest.mark.cluster
PASSWORD = SECRETS["POSTGRES_PASSWORD"]


def healthy(service, *options, port=5000):
    program, *words = (word.replace(":5000", f":{port}") for word in service["healthcheck"]["test"][1:])
    return run([tool(program), *words, *options]).returncode == 0


@contextmanager
def postgres(service):
    """Does what the image's entry point does with the service's variables. Yields the port."""
    settings, port = service["environment"], str(free_port())
    user = settings["POSTGRES_USER"]
    # It refuses to run as root, and nobody else may enter pytest's folders.
    owner = {"user": "nobody", "cwd": "/"} if os.geteuid() == 0 else {}
    with tempfile.TemporaryDirectory() as folder:
        (secret := Path(folder, "password")).write_text(settings["POSTGRES_PASSWORD"])
        for path in (folder, secret) if owner else ():
            shutil.chown(path, "nobody")
        options = [f"--username={user}", f"--pwfile={secret}", "--auth=scram-sha-256", "--encoding=UTF8"]
        run([tool("initdb"), *options, "--no-locale", "--no-sync", f"{folder}/data"], check=True, **owner)
        start = [tool("postgres"), "-D", f"{folder}/data", "-h", "127.0.0.1", "-p", port, "-k", folder, "-F"]
        with subprocess.Popen(start, **owner) as server:
            try:
                wait_for(lambda: healthy(service, "--port", port), "PostgreSQL")
                login = {"PGHOST": "127.0.0.1", "PGPORT": port, "PGUSER": user, "PGPASSWORD": PASSWORD}
                run([tool("createdb"), settings["POSTGRES_DB"]], env=login, check=True)
                yield port
            finally:
                server.send_signal(signal.SIGQUIT)


@pytest.fixture(scope="module")
def stack(tmp_path_factory):
    compose, port, artifacts = services(), free_port(), tmp_path_factory.mktemp("artifacts")
    mlflow = compose["mlflow"]
    with postgres(compose["postgres"]) as database:
        here = {"0.0.0.0": "127.0.0.1", "5000": port, mlflow["volumes"][0]["target"]: artifacts}
        words = [
            here.get(w, w.replace("@postgres:5432", f"@127.0.0.1:{database}")) for w in mlflow["command"]
        ]
        assert "0.0.0.0" not in str(words) and "@postgres" not in str(words)
        with serving(words, port, **environment_of(mlflow)) as server:
            wait_for(lambda: healthy(mlflow, port=port), "MLflow")
            address = f"http://127.0.0.1:{port}"
            yield SimpleNamespace(
                compose=compose, address=address, pid=server.pid, database=database, artifacts=artifacts
            )


def titles(pid):
    """The command lines of a process and of all that it started."""
    found = set()
    try:
        family = [parent := psutil.Process(pid), *parent.children(recursive=True)]
        found.update(" ".join(process.cmdline()) for process in family)
    except psutil.NoSuchProcess:
        pass
    return found


def test_a_study_is_logged_and_its_model_downloads_and_predicts(stack, toy_images, tmp_path, monkeypatch):
    import mlflow
    import psycopg

    uri, seen = stack.address.replace("//", "//me:quoll7%2Fzebra9@"), set()
    monkeypatch.setenv("MLFLOW_TRACKING_URI", uri)
    study = toy_study(toy_images, compare={"preprocess": ["color", "grayscale"]})
    with (tmp_path / "terminal.txt").open("w") as terminal:
        sweep = subprocess.Popen(command(study, tmp_path), stdout=terminal, stderr=terminal)
        wait_for(lambda: seen.update(titles(sweep.pid)) or sweep.poll() is not None, "the sweep", 400)
    assert sweep.returncode == 0
    assert "MLflow is behind" not in (tmp_path / "terminal.txt").read_text()
    assert not (tmp_path / "out/mlflow.db").exists()
    assert any("raylet" in title for title in seen)
    assert not leaks(["quoll7", "zebra9"], *seen, tmp_path, stack.artifacts)

    login = {"host": "127.0.0.1", "port": stack.database, "user": "mlflow", "password": PASSWORD}
    with psycopg.connect(**login) as database:
        logged = database.execute("SELECT value FROM tags WHERE key = 'trial'").fetchall()
    assert sorted(int(trial) for (trial,) in logged) == sorted(pd.read_csv(tmp_path / "out/trials.csv").trial)
    dump = run([tool("pg_dump")], env={f"PG{key.upper()}": value for key, value in login.items()}, check=True)
    assert not leaks(["quoll7", "zebra9"], dump.stdout)

    client = MlflowClient(uri)
    (model,) = client.search_logged_models([client.get_experiment_by_name("toy").experiment_id])
    photos = sorted(toy_images.rglob("leaf0_*.png"))
    expected = orchestrator.load_model(tmp_path / "out").predict(photos)
    shutil.rmtree(tmp_path / "out")
    monkeypatch.setattr(sys, "path", list(sys.path))  # The model adds its own copy of the package.
    downloaded = mlflow.pyfunc.load_model(f"models:/{model.model_id}", dst_path=tmp_path)
    answers = downloaded.predict(pd.DataFrame({"image": [photo.read_bytes() for photo in photos]}))
    assert list(answers.label) == list(expected.label)
    assert list(answers.confidence) == pytest.approx(list(expected.confidence), abs=1e-5)


def test_the_server_answers_the_head_and_a_browser_but_no_other_name(stack):
    def status(host):
        search = f"{stack.address}/api/2.0/mlflow/experiments/search?max_results=1"
        return requests.get(search, headers={"Host": host}).status_code

    head = stack.compose["head"]["environment"]["MLFLOW_TRACKING_URI"].removeprefix("http://")
    assert [status(host) for host in (head, "localhost:5001", "example.org")] == [200, 200, 403]
    assert not leaks([PASSWORD, quote(PASSWORD, safe="")], *titles(stack.pid))


@pytest.mark.parametrize(
    "form", ["mlflow:{}@127.0.0.1:{}/mlflow", "mlflow@127.0.0.1:{1}/mlflow?password={0}"]
)
def test_a_database_that_refuses_the_password_does_not_give_it_away(
    stack, form, tmp_path_factory, monkeypatch, capsys
):
    folder = mirrored_study(tmp_path_factory)
    monkeypatch.setenv(
        "MLFLOW_TRACKING_URI", "postgresql://" + form.format("quoll7%2Fzebra9", stack.database)
    )
    done = orchestrate(capsys, "ui", folder, "--port", 0)
    assert done.status == 2
    assert "password authentication failed" in done.err
    assert not leaks(["quoll7", "zebra9"], done.out, done.err)


def test_a_sweep_and_the_ui_use_the_database_itself_and_keep_its_password(
    stack, toy_images, tmp_path, monkeypatch, capfd
):
    secrets = [PASSWORD, escaped := quote(PASSWORD, safe="")]
    monkeypatch.setenv(
        "MLFLOW_TRACKING_URI", f"postgresql://mlflow:{escaped}@127.0.0.1:{stack.database}/mlflow"
    )
    sweep_with_mlflow(toy_study(toy_images, name="direct"), tmp_path / "out")
    with serving(["orchestrator", "ui", tmp_path / "out", "--port", port := free_port()], port) as server:
        page = server.stdout.readline()
        query = {"experiment_ids": [page.split("/")[5]]}
        runs = requests.post(f"http://127.0.0.1:{port}/api/2.0/mlflow/runs/search", json=query)
        assert len(runs.json()["runs"]) == 2
        assert not leaks(secrets, page, runs.text, *titles(server.pid), *capfd.readouterr(), tmp_path)
