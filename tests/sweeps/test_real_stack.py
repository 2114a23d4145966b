"""The command as a process, with Ray, Optuna and MLflow, at toy size."""

import re
import signal
import sys

import pandas as pd
import pytest

from orchestrator.ledger.store import read_study
from tests.sweeps.watching import (
    assert_loopback_only,
    assert_mlflow_matches_the_table,
    assert_nothing_is_left,
    assert_stops,
    assert_tidy,
    finished,
    mlflow_runs,
    scratch_of,
    started,
    traced,
    wait_for,
    workers,
)
from tests.toys import command, toy_study, write_images
from tests.tracking.mirrored import free_port

HOSTILE = ("=1+1", "Pepper,_bell [hot] (é)", "<b>rust")


@pytest.fixture(scope="module")
def hopeless(tmp_path_factory):
    """A finished study of good and hopeless rates."""
    folder = tmp_path_factory.mktemp("a 100% real stack")
    study = toy_study(
        write_images(folder / "images", HOSTILE, per_class=40),
        {"epochs": 5},
        compare={"optimizer": ["adamw", "sgd"]},
        search={"lr": [1e-2, 5e-3, 1e-9, 2e-9, 3e-9, 4e-9, 5e-9, 1e6]},
        overrides=[{"when": {"optimizer": "sgd"}, "search": {"lr": [1e6, 1e7]}}],
        sampler="grid",
        repeats=2,
    )
    done = traced(command(study, folder), folder)
    return folder / "out", done


def test_optuna_mlflow_and_the_table_agree_on_what_was_pruned(hopeless):
    out, _ = hopeless
    table = pd.read_csv(out / "trials.csv")
    searches = table[table.stage == "search"]
    assert set(searches.status) == {"complete", "pruned", "failed"}
    assert table[table.stage == "repeat"].status.tolist() == ["complete"] * 2
    told = dict(re.findall(r"Optuna holds trial (\d+) as (\w+)", (out / "sweep.log").read_text()))
    states = searches.status.map({"complete": "COMPLETE", "pruned": "PRUNED", "failed": "FAIL"})
    assert told == dict(zip(searches.trial.astype(str), states, strict=True))
    assert_mlflow_matches_the_table(out)


def test_an_arm_without_a_result_exits_with_1_and_the_other_finishes(hopeless):
    out, done = hopeless
    assert done.returncode == 1
    assert "'optimizer=sgd' ended without a result. The first cause: diverged" in done.stdout
    best = pd.read_csv(out / "summary.csv").iloc[0]
    assert (best.arm, best.n) == ("optimizer=adamw", 2) and best.test_accuracy_mean > 0.7
    (parent,) = [run for run in mlflow_runs(out)[2] if run.info.run_name == "adamw"]
    assert parent.data.metrics["test_accuracy_mean"] == pytest.approx(best.test_accuracy_mean)


def test_the_output_is_plain_quiet_and_safe(hopeless):
    out, done = hopeless
    assert not re.search(r"\x1b|INFO|WARN|Warning|Traceback|\.cc:|pid=", done.stdout + done.stderr)
    assert set(pd.read_csv(out / "images.csv").label) == {"'=1+1", *HOSTILE[1:]}
    assert {"study.yaml", "model", "mlflow.db", "report.html"} <= {file.name for file in out.iterdir()}
    assert {file.name for file in out.parent.iterdir()} <= {"calls", "images", "out", "toy.yaml"}


def test_nothing_is_reached_or_offered_beyond_loopback(hopeless):
    assert_loopback_only(hopeless[0].parent)


def test_a_killed_worker_sigterm_and_kill_9_lose_nothing(toy_images, tmp_path):
    search = {"dropout": {"low": 0, "high": 0.5}}
    study = toy_study(
        toy_images, {"epochs": 8}, compare={"l1": [0, 1e-4]}, search=search, trials=8, repeats=4
    )
    arguments, out = command(study, tmp_path), tmp_path / "out"
    with started(arguments) as sweep:
        wait_for(lambda: len(finished(out)) >= 2, sweep)
        assert_stops(sweep, sweep.terminate)
    so_far = len(finished(out))
    assert len(pd.read_csv(out / "trials.csv")) == so_far
    with started(arguments) as sweep:
        wait_for(lambda: len(finished(out)) >= so_far + 4, sweep)
        scratch = scratch_of(sweep)
        sweep.send_signal(signal.SIGKILL)
    assert_nothing_is_left(sweep)
    assert not scratch.exists()
    before = finished(out)
    with started(arguments) as sweep:
        wait_for(lambda: len(finished(out)) > len(before), sweep)
        for worker in workers(sweep):
            worker.kill()
        assert sweep.wait() == 0
    assert "lost its worker" in (out / "sweep.log").read_text()
    after = {trial.id: trial for trial in read_study(out).trials}
    assert all(after[trial.id].epochs == trial.epochs for trial in before)
    assert len(after) == 24 and {trial.status for trial in after.values()} == {"complete", "pruned"}
    assert pd.read_csv(out / "trials.csv").groupby(["arm", "stage"]).size().tolist() == [4, 8, 4, 8]
    assert_tidy(out)
    assert_mlflow_matches_the_table(out)


def test_the_python_api_twice_in_one_process_and_a_second_store(toy_images, tmp_path):
    script = f"""
import os, shutil, ray, orchestrator
study = {toy_study(toy_images)!r}
second = orchestrator.sweep(study, out="a")
shutil.rmtree("a")
first = orchestrator.sweep(study, out="a")
assert first.trials.val_loss.tolist() == second.trials.val_loss.tolist() and first.summary.n[0] == 1
os.environ["MLFLOW_TRACKING_URI"] = "sqlite:///{tmp_path}/mlflow.db"
assert orchestrator.sweep(study, out="a").trials.equals(first.trials)
"""
    done = traced([sys.executable, "-c", script], tmp_path)
    assert done.returncode == 0, done.stderr
    for store in (tmp_path / "a", tmp_path):
        assert [run.data.tags["status"] for run in mlflow_runs(store)[1]] == ["complete"]
    assert_loopback_only(tmp_path)


def test_weights_that_are_out_of_reach_get_one_message_before_any_trial(toy_images, tmp_path):
    study = toy_study(toy_images, {"init": "transfer"}, compare={"l1": [0, 1e-4]})
    no_hub = {"HF_ENDPOINT": f"http://127.0.0.1:{free_port()}", "HF_HUB_CACHE": str(tmp_path / "hub")}
    done = traced(command(study, tmp_path), tmp_path, no_hub)
    assert done.returncode == 2 and "Trial " not in done.stdout
    assert done.stderr.count("Cannot fetch the pretrained weights of test_resnet") == 1
    assert "--set train.init=scratch" in done.stderr and "Traceback" not in done.stderr
    assert_loopback_only(tmp_path)
