import json
import math
import re
import shutil
import sqlite3
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from unittest import mock

import pytest
from hypothesis import given
from hypothesis import strategies as st

from orchestrator.ledger.store import read_study
from orchestrator.study.recipe import Recipe
from orchestrator.tracking import store
from orchestrator.tracking.logged_model import logged_models
from orchestrator.tracking.names import arm_names, metric_names
from orchestrator.tracking.tracker import MlflowClient, Tracker
from orchestrator.tracking.views import save_views
from tests.inference.models import orchestrate
from tests.report.made_up import MadeUp
from tests.tracking.mirrored import sweep_with_mlflow


def made_up(tmp_path, **settings):
    return read_study(MadeUp(**{"images": 90, "repeats": 2, "epochs": 2} | settings).write(tmp_path / "out"))


def synced(study):
    """The study's runs by name, as MLflow gives them after a sync."""
    (tracker := Tracker(study)).sync_study(study, live=False)
    return {run.info.run_name: run for run in tracker.client.search_runs([tracker.experiment])}


def test_names_keep_only_what_tells_arms_apart(tmp_path):
    compare = {"model": ["resnet18", "vgg16"], "freeze": [True, False], "head": ["dense"]}
    assert sorted(arm_names(made_up(tmp_path, compare=compare, repeats=1)).values()) == [
        f"{model}, freeze={freeze}" for model in ("resnet18", "vgg16") for freeze in ("false", "true")
    ]


@given(st.sets(st.text("ab_/%. é(", min_size=1, max_size=4).map("external_{}_accuracy".format)))
def test_every_metric_gets_its_own_name_that_mlflow_accepts(names):
    from mlflow.utils.validation import _validate_metric_name

    safe = metric_names(names)
    assert len(set(safe.values())) == len(names)
    for name in names:
        _validate_metric_name(safe[name])
        assert safe[name] == name or re.search("[/%(]", name)


def test_an_external_set_may_have_any_name(tmp_path):
    study = made_up(tmp_path, repeats=1)
    study.trials[0].scores["external_val_ (50%)"] = {"accuracy": 0.4}
    assert synced(study)["#1 repeat · default"].data.metrics["external_val_ _50___accuracy"] == 0.4


def test_a_superseded_arm_loses_its_rank_and_gets_it_back(tmp_path):
    scores = {"resnet18": 0.9, "vgg16": 0.7}
    study = made_up(tmp_path, compare={"model": list(scores)}, accuracy=lambda arm, _: scores[arm["model"]])
    first = synced(study)["resnet18"]
    runs = synced(replace(study, arms=study.arms[1:], superseded_arms=study.arms[:1]))
    assert {name.startswith("(old) ") == ("resnet18" in name) for name in runs} == {True}
    assert math.isnan(runs["(old) resnet18"].data.metrics["rank"])
    assert runs["vgg16"].data.metrics["rank"] == 1
    again = synced(study)["resnet18"]
    assert (again.info.run_id, again.data.metrics) == (first.info.run_id, first.data.metrics)


def test_an_arm_keeps_no_figure_that_has_lost_its_value(tmp_path):
    study = made_up(tmp_path)
    assert synced(study)["default"].data.metrics["test_accuracy_sd"] >= 0
    metrics = synced(replace(study, settings=study.settings.model_copy(update={"repeats": 1})))[
        "default"
    ].data.metrics
    assert metrics["n"] == 1 and math.isnan(metrics["test_accuracy_sd"])


def test_a_retried_trial_keeps_nothing_of_its_failure(tmp_path):
    study = made_up(tmp_path)
    failed = [replace(trial, status="failed", error="out of memory") for trial in study.trials]
    failed[1].recipe = failed[1].recipe.replace(micro_batch=2)
    assert synced(replace(study, trials=failed))["#1 repeat failed · default"].info.status == "FAILED"
    runs = synced(study)
    assert sorted(runs) == ["#1 repeat · default", "#2 repeat · default", "default"]
    assert not any("error" in run.data.tags or run.info.status != "FINISHED" for run in runs.values())
    assert runs["#2 repeat · default"].data.params["micro_batch"] == "32"


@pytest.mark.parametrize("started_again", [False, True])
def test_a_write_that_a_kill_cut_short_leaves_no_stray_point(tmp_path, started_again):
    study = made_up(tmp_path)
    trial, tracker = study.trials[0], Tracker(study)
    trial.safe_epochs = len(trial.epochs)
    log_batch = tracker.client.log_batch

    def without_tags(run, metrics, *_):
        log_batch(run, metrics)
        raise KeyboardInterrupt

    with mock.patch.object(tracker.client, "log_batch", without_tags), pytest.raises(KeyboardInterrupt):
        tracker.sync_trial(trial)
    if started_again:
        trial.epochs = [replace(epoch, ended=epoch.ended + 60, seconds=7.0) for epoch in trial.epochs]
    run = synced(study)["#1 repeat · default"].info.run_id
    points = sorted((point.step, point.value) for point in tracker.client.get_metric_history(run, "seconds"))
    assert points == [(epoch.epoch, epoch.seconds) for epoch in trial.epochs]
    assert (run != tracker.runs["trial 1"].id) == started_again


def test_ui_upgrades_a_store_of_the_first_release(tmp_path, capsys):
    shutil.unpack_archive(Path(__file__).parents[1] / "formats/v1.tar.xz", tmp_path, filter="data")
    out = tmp_path / "out"
    (logged,) = (out / "mlartifacts/models").iterdir()
    for folder in (logged / "artifacts/model", *out.glob("mlartifacts/*/artifacts/tables")):
        (folder / "notes.txt").write_text("private")
    with closing(sqlite3.connect(out / "mlflow.db")) as db:
        before = {run for (run,) in db.execute("SELECT run_uuid FROM runs")}
    with mock.patch("orchestrator.tracking.ui._serve"):
        assert orchestrate(capsys, "ui", out, "--port", 0).status == 0
    tracker = Tracker(read_study(out))
    assert before <= {run.id for run in tracker.runs.values()}
    pruned = tracker.client.get_run(tracker.runs["trial 4"].id).info
    assert (pruned.run_name, pruned.status) == ("#4 search pruned · default", "FINISHED")
    (model,) = logged_models(tracker)
    assert (model.model_id, model.name, model.tags["superseded"]) == (logged.name, "#6 · default", "false")
    assert "test_accuracy" in [score.key for score in model.metrics]
    assert not list(out.rglob("notes.txt"))
    (page,) = out.glob("mlartifacts/*/artifacts/report.html")
    assert "<code>tables/ranking.csv</code>" in page.read_text()


def test_a_sweep_upgrades_a_store_of_the_first_release(tmp_path):
    shutil.unpack_archive(Path(__file__).parents[1] / "formats/v1.tar.xz", tmp_path, filter="data")
    sweep_with_mlflow(tmp_path / "toy.yaml", out := tmp_path / "out", report=False)
    with closing(sqlite3.connect(out / "mlflow.db")) as db:
        statuses = dict(db.execute("SELECT name, status FROM runs"))
    assert statuses["#4 search pruned · default"] == "FINISHED"
    assert statuses["#2 search failed · default"] == "FAILED"
    assert "(old) #7 repeat · default" in statuses


def test_the_views_fit_in_mlflows_tags_however_much_is_searched(tmp_path):
    study = made_up(tmp_path, repeats=1)
    study = replace(study, arms=[replace(study.arms[0], search=dict.fromkeys(Recipe.model_fields))])
    client = (tracker := Tracker(study)).client
    save_views(client, client.get_experiment(tracker.experiment), study)
    view = json.loads(client.get_experiment(tracker.experiment).tags["mlflow.sharedViewState.trials"])
    assert "params.`class_weights`" in json.loads(view["state"])["selectedColumns"]


def layout(file):
    with closing(sqlite3.connect(file)) as db:
        # Alembic writes a table's constraints in no fixed order.
        return sorted(sorted(re.findall(r"\w+|'.*?'", statement)) for statement in db.iterdump())


@pytest.mark.parametrize("heading", [store._HEADING, "-- A later release"], ids=["same", "later"])
def test_a_new_store_is_the_one_that_mlflow_would_make(tmp_path, monkeypatch, heading):
    monkeypatch.setattr(store, "_HEADING", heading)
    store.create_store(tmp_path)
    if heading.startswith("-- What"):
        with closing(sqlite3.connect(tmp_path / "migrated.db")) as db:
            db.executescript(store.empty_store_sql())
        assert layout(tmp_path / store.STORE) == layout(tmp_path / "migrated.db")
    with mock.patch("mlflow.store.db.utils._upgrade_db", side_effect=AssertionError):
        assert MlflowClient(store.tracking_uri(tmp_path)).create_experiment("toy") == "1"
