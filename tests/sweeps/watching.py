"""Watching a sweep's process, its sockets and its MLflow store."""

import contextlib
import ipaddress
import os
import re
import shutil
import subprocess
import time

import pandas as pd
import psutil
import pytest

from orchestrator.errors import UserError
from orchestrator.ledger.store import read_study
from orchestrator.results.tracking import MlflowClient, tracking_uri
from tests.toys import run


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
def started(arguments, **options):
    with subprocess.Popen(arguments, **{"stdout": subprocess.DEVNULL} | options) as process:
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
