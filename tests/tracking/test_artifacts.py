import base64
import os
import shutil
import subprocess
import sys
from dataclasses import replace
from importlib.metadata import packages_distributions
from pathlib import Path
from unittest import mock

import grimp
import pandas as pd
import pytest

from orchestrator import UserError, load_model
from orchestrator.ledger.models import copy_model, model_folder, read_card
from orchestrator.ledger.standings import in_order, ranking
from orchestrator.ledger.store import read_study
from orchestrator.tracking.artifacts import attach
from orchestrator.tracking.logged_model import REQUIREMENTS, logged_models
from orchestrator.tracking.tracker import Tracker
from tests.inference.models import with_code
from tests.tracking.mirrored import free_port, mirrored_study, serving
from tests.tracking.test_credentials import leaks

# isort: split
import mlflow.pyfunc
import requests


@pytest.fixture
def study(tmp_path_factory, tmp_path, monkeypatch):
    """A copy in a new place, of a study that is in MLflow but has nothing attached yet."""
    folder = shutil.copytree(mirrored_study(tmp_path_factory), tmp_path / "50% of b")
    (tmp_path / "working").mkdir()
    monkeypatch.chdir(tmp_path / "working")
    monkeypatch.setattr(sys, "path", list(sys.path))
    yield read_study(folder)
    assert not list(Path.cwd().iterdir())
    assert not (mirrored_study(tmp_path_factory) / "mlartifacts").exists()


@pytest.fixture
def photo(tmp_path_factory):
    return next((mirrored_study(tmp_path_factory).parent / "finished study").rglob("leaf0_0.png"))


def attached(study):
    attach(tracker := Tracker(study), study)
    return tracker


def files_by_arm(tracker):
    return {
        arm.name: {item.path for item in tracker.client.list_artifacts(tracker.arm_run(arm).id)}
        - {"data.json", "attached.json"}
        for arm in tracker.study.arms
    }


def loaded(tracker, **options):
    (model,) = [model for model in logged_models(tracker) if model.tags["superseded"] == "false"]
    assert model.status == "READY"
    return mlflow.pyfunc.load_model(model.artifact_location, suppress_warnings=True, **options)


def snapshot(folder):
    return {file: file.stat().st_mtime_ns for file in folder.rglob("*")}


def test_the_winner_carries_the_report_and_every_arm_the_data(study):
    tracker, (best, other) = attached(study), in_order(ranking(study))
    tables = {"summary.csv", "trials.csv", "images.csv"}
    assert files_by_arm(tracker) == {
        best.arm.name: {"report.html", "figures"} | tables,
        other.arm.name: set(),
    }
    assert [item.path for item in tracker.client.list_artifacts(tracker.arm_run(best.arm).id, "figures")] == [
        "figures/ranking.png"
    ]
    for arm in study.arms:
        (used,) = tracker.client.get_run(tracker.arm_run(arm).id).inputs.dataset_inputs
        assert (used.dataset.name, used.dataset.digest) == (study.data.name, study.data.fingerprint)
    before = snapshot(study.folder)
    attached(study)
    assert snapshot(study.folder) == before


def test_the_logged_model_predicts_after_the_folder_has_moved(study, photo, tmp_path_factory):
    attached(study)
    moved = study.folder.rename(study.folder.with_name("b%20c é #1"))
    # MLflow's loader would take the %20 for a space, unless it first copies the model elsewhere.
    model = loaded(attached(read_study(moved)), dst_path=str(tmp_path_factory.mktemp("download")))
    found = model.predict(pd.DataFrame({"image": [photo.read_bytes(), b"no image"]}))
    expected = load_model(moved).predict(photo)
    assert list(found.label) == [expected.label[0], ""]
    assert found.confidence[0] == pytest.approx(expected.confidence[0])
    assert list(found.error) == ["", "empty, or not an image"]
    assert model.metadata.signature.inputs.input_names() == ["image"]
    assert not study.folder.exists()
    with pytest.raises(Exception, match=r"string argument|Failed to enforce schema"):
        model.predict(pd.DataFrame({"image": [str(photo)]}))


def test_a_new_winner_supersedes_the_old(study):
    attached(study)
    old, new = in_order(ranking(study))
    copy_model(model_folder(study.folder, new.model), study.folder / "model")
    shutil.rmtree(study.folder / "figures")
    tracker = attached(replace(study, arms=[new.arm], superseded_arms=[old.arm]))
    states = {model.tags["arm"]: model.tags["superseded"] for model in logged_models(tracker)}
    assert states == {old.arm.name: "true", new.arm.name: "false"}
    files = files_by_arm(Tracker(study))
    assert not files[old.arm.name]
    assert "report.html" in files[new.arm.name]
    assert "figures" not in files[new.arm.name]


def test_a_kill_after_any_step_is_made_good(study):
    """Each try is cut short one step later than the last."""
    for steps in range(100):
        tracker = Tracker(study)
        tracker.heartbeat = mock.Mock(side_effect=[None] * steps + [KeyboardInterrupt])
        with (
            mock.patch.object(tracker.client, "finalize_logged_model", side_effect=KeyboardInterrupt) as last,
            pytest.raises(KeyboardInterrupt),
        ):
            attach(tracker, study)
        if last.called:
            break
    tracker = attached(study)
    (model,) = logged_models(tracker)
    run = tracker.client.get_run(model.source_run_id)
    assert (len(run.outputs.model_outputs), len(run.inputs.dataset_inputs)) == (1, 1)
    assert "report.html" in files_by_arm(tracker)[model.tags["arm"]]
    assert loaded(tracker).metadata.model_id == model.model_id


def test_a_study_without_a_report_or_a_model_is_attached_too(study):
    for name in ("model", "figures"):
        shutil.rmtree(study.folder / name)
    (study.folder / "report.html").unlink()
    tracker = attached(study)
    assert logged_models(tracker) == []
    assert set().union(*files_by_arm(tracker).values()) == {"summary.csv", "trials.csv", "images.csv"}


def test_a_model_stays_current_when_its_folder_is_taken_away(study):
    attached(study)
    shutil.rmtree(study.folder / "model")
    assert [model.tags["superseded"] for model in logged_models(attached(study))] == ["false"]


@pytest.mark.slow
def test_the_lines_in_the_models_description_load_it(study, photo):
    (model,) = logged_models(attached(study))
    assert {score.key: score.value for score in model.metrics}["test_accuracy"] == pytest.approx(
        read_card(study.folder / "model").test["accuracy"]
    )
    *lines, last = model.tags["mlflow.note.content"].split("```")[1].removeprefix("python").splitlines()
    shutil.copy(photo, study.folder / "photo.jpg")
    script = "\n".join([*lines, f"print({last}.label[0])"])
    printed = subprocess.check_output([sys.executable, "-c", script], cwd=study.folder, text=True)
    assert printed.strip() == load_model(study.folder).predict(photo).label[0]


def test_users_own_files_are_neither_attached_nor_removed(study, tmp_path):
    (tmp_path / "outside.csv").write_text("private")
    (study.folder / ".report.json").write_text('{"files": ["figures/ranking.png", "../outside.csv"]}')
    for folder in ("figures", "model"):
        (study.folder / folder / "notes.txt").write_text("private")
    tracker = attached(study)
    artifacts = study.folder / "mlartifacts"
    assert not [file for file in artifacts.rglob("*") if file.name in ("notes.txt", "outside.csv")]
    holder = tracker.arm_run(in_order(ranking(study))[0].arm).id
    (artifacts / holder / "artifacts/figures/mine.txt").write_text("logged by the user")
    tracker.client.set_tag(holder, "mlflow.note.content", "My own words")
    (study.folder / "figures/ranking.png").unlink()
    assert attached(study).client.get_run(holder).data.tags["mlflow.note.content"] == "My own words"
    assert [file.name for file in artifacts.glob("*/artifacts/figures/*")] == ["mine.txt"]


def test_the_home_folder_is_named_nowhere(study, monkeypatch):
    monkeypatch.setenv("HOME", "/home/quoll")
    said = "No such file: /home/quoll/leaves/mask.py"
    for name in ("trials.csv", "report.html"):
        (study.folder / name).write_text(said)
    study.trials[0].error = said
    study = replace(study, data=replace(study.data, notes=[said], name="/home/quoll/leaves"))
    (tracker := Tracker(study)).sync_study(study, live=False)
    attach(tracker, study)
    assert tracker.runs[f"trial {study.trials[0].id}"].tags["error"] == "No such file: ~/leaves/mask.py"
    assert not leaks(["quoll"], study.folder / "mlartifacts")
    assert b"quoll" not in (study.folder / "mlflow.db").read_bytes()


def test_a_users_code_runs_under_mlflow_only_with_trust(study, monkeypatch):
    trial = read_card(folder := study.folder / "model").trial
    _, marker = with_code(study.folder)
    (folder / "model.json").write_text(
        read_card(folder).model_copy(update={"trial": trial}).model_dump_json()
    )
    tracker = attached(study)
    with pytest.raises(UserError, match="ORCHESTRATE_TRUST_CODE=1"):
        loaded(tracker)
    assert not marker.exists()
    monkeypatch.setenv("ORCHESTRATE_TRUST_CODE", "1")
    loaded(tracker)
    assert marker.exists()


@pytest.mark.slow
def test_the_requirements_cover_what_predicting_imports():
    graph = grimp.build_graph("orchestrator", include_external_packages=True, cache_dir=None)
    reached = graph.find_upstream_modules("orchestrator.inference.model") - sys.stdlib_module_names
    owners = packages_distributions()
    needed = {owners[name][0].lower().replace("_", "-") for name in reached if "." not in name}
    assert needed <= set(REQUIREMENTS)


@pytest.mark.slow
def test_attaching_imports_no_torch_and_starts_no_process(study):
    script = """
import pathlib, sys
from orchestrator.ledger.store import read_study
from orchestrator.tracking.artifacts import Tracker, attach
tracker, events = Tracker(study := read_study(pathlib.Path(sys.argv[1]))), set()
sys.addaudithook(lambda event, _: events.add(event))
attach(tracker, study)
print(sorted({"torch", "subprocess.Popen", "socket.connect", "socket.getaddrinfo"} & {*events, *sys.modules}))
"""
    environment = {
        key: value for key, value in os.environ.items() if key not in ("CI", "PYTEST_CURRENT_TEST")
    }
    environment.pop("MLFLOW_DISABLE_TELEMETRY")
    assert subprocess.check_output([sys.executable, "-c", script, study.folder], env=environment) == b"[]\n"


@pytest.mark.slow
def test_mlflow_serves_the_model(study, photo):
    (model,), port = logged_models(tracker := attached(study)), free_port()
    command = ["mlflow", "models", "serve", "-m", f"models:/{model.model_id}", "--env-manager", "local"]
    request = {"dataframe_records": [{"image": base64.b64encode(photo.read_bytes()).decode()}]}
    with serving([*command, "--port", port], port, MLFLOW_TRACKING_URI=tracker.client.tracking_uri):
        (answer,) = requests.post(f"http://127.0.0.1:{port}/invocations", json=request).json()["predictions"]
    expected = load_model(study.folder).predict(photo)
    assert answer == {
        "label": expected.label[0],
        "confidence": pytest.approx(expected.confidence[0]),
        "error": "",
    }
