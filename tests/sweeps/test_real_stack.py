"""The command as a process, with Ray, Optuna and MLflow, at toy size."""

import contextlib
import ipaddress
import os
import re
import shutil
import signal
import subprocess
import sys
import time

import pandas as pd
import psutil
import pytest

from orchestrator.errors import UserError
from orchestrator.ledger.store import read_study
from orchestrator.results.tracking import MlflowClient, tracking_uri
from tests.toys import command, run, toy_study, write_images

HOSTILE = ("=1+1", "Pepper,_bell [hot] (é)", "<b>rust")


def mlflow_runs(out):
    client = MlflowClient(tracking_uri(out))
    runs = client.search_runs([client.get_experiment_by_name("toy").experiment_id])
    return (
        client,
        [run for run in runs if "trial" in run.data.tags],
        [r for r in runs if "trial" not in r.data.tags],
    )


def assert_mlflow_matches_the_table(out):
    table = pd.read_csv(out / "trials.csv").set_index("trial")
    client, trials, arms = mlflow_runs(out)
    assert sorted(int(run.data.tags["trial"]) for run in trials) == list(table.index)
    parents = {run.info.run_id: run.info.run_name for run in arms}
    for logged in trials:
        row, tags = table.loc[int(logged.data.tags["trial"])], logged.data.tags
        assert (tags["status"], tags["stage"], tags["arm"]) == (row.status, row.stage, row.arm)
        assert parents[tags["mlflow.parentRunId"]] == row.arm
        assert (
            logged.info.status == {"complete": "FINISHED", "pruned": "KILLED", "failed": "FAILED"}[row.status]
        )
        assert float(logged.data.params["lr"]) == pytest.approx(row.lr)
        steps = [point.step for point in client.get_metric_history(logged.info.run_id, "val_accuracy")]
        assert sorted(steps) == list(range(1, row.epochs_run + 1))
    assert all(run.info.status in ("FINISHED", "FAILED") for run in arms)


def wait_for(condition, process):
    while process.poll() is None:
        with contextlib.suppress(UserError):
            if condition():
                return
        time.sleep(0.05)
    pytest.fail("the sweep ended too soon")


def finished(out):
    return [trial for trial in read_study(out).trials if trial.status != "running"]


@contextlib.contextmanager
def started(arguments):
    with subprocess.Popen(arguments, stdout=subprocess.DEVNULL) as process:
        try:
            yield process
        finally:
            process.kill()


def workers(sweep):
    children = psutil.Process(sweep.pid).children(recursive=True)
    return [child for child in children if child.name().startswith("ray::Worker")]


def assert_all_end(processes):
    _, alive = psutil.wait_procs(processes, timeout=1)
    for _ in range(60):
        if alive := [p for p in alive if p.is_running() and p.status() != psutil.STATUS_ZOMBIE]:
            time.sleep(1)
    assert not alive


def traced(arguments, folder):
    """Run as outside a test, where telemetry would be on, and under strace where there is one."""
    tracing = ["strace", "-f", "--seccomp-bpf", "-e", "trace=connect,bind,sendto", "-o", folder / "calls"]
    environment = {
        key: value for key, value in os.environ.items() if not re.match("CI$|PYTEST|RAY_|MLFLOW_", key)
    }
    return run((tracing if shutil.which("strace") else []) + arguments, env=environment, cwd=folder)


def assert_loopback_only(folder):
    if not shutil.which("strace"):
        pytest.skip("needs strace")
    calls = (folder / "calls").read_text()
    found = {ipaddress.ip_address(a) for a in re.findall(r'(?:inet_addr\(|AF_INET6, )"([^"]+)"', calls)}
    assert found
    assert not [
        address for address in found if not (getattr(address, "ipv4_mapped", None) or address).is_loopback
    ]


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
    (parent,) = [run for run in mlflow_runs(out)[2] if run.info.run_name == best.arm]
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
        children = psutil.Process(sweep.pid).children(recursive=True)
        sweep.terminate()
        assert sweep.wait() == 130
    assert_all_end(children)
    so_far = len(finished(out))
    assert len(pd.read_csv(out / "trials.csv")) == so_far
    with started(arguments) as sweep:
        wait_for(lambda: len(finished(out)) >= so_far + 4, sweep)
        orphans = workers(sweep)
        sweep.send_signal(signal.SIGKILL)
    assert_all_end(orphans)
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
    assert_mlflow_matches_the_table(out)


def test_the_python_api_twice_in_one_process_and_a_second_store(toy_images, tmp_path):
    script = f"""
import os, ray, orchestrator
study = {toy_study(toy_images)!r}
first, second = (orchestrator.sweep(study, out=out) for out in "ab")
assert first.trials.val_loss.tolist() == second.trials.val_loss.tolist() and first.summary.n[0] == 1
os.environ["MLFLOW_TRACKING_URI"] = "sqlite:///{tmp_path}/mlflow.db"
assert orchestrator.sweep(study, out="a").trials.equals(first.trials)
"""
    done = traced([sys.executable, "-c", script], tmp_path)
    assert done.returncode == 0, done.stderr
    assert [run.data.tags["status"] for run in mlflow_runs(tmp_path)[1]] == ["complete"]
    assert_loopback_only(tmp_path)
