"""Watching a sweep's process, its sockets and its MLflow store."""

import contextlib
import ipaddress
import os
import re
import shutil
import signal
import subprocess
import time
from pathlib import Path

import pandas as pd
import psutil
import pytest

from orchestrator.errors import UserError
from orchestrator.ledger.store import read_study
from orchestrator.report.rows import epoch_scores
from orchestrator.tracking.store import tracking_uri
from orchestrator.tracking.tracker import MlflowClient
from tests.toys import run

OFTEN = {"ORCHESTRATE_CHECKPOINT_SECONDS": "0"}


def injecting(module):
    """Variables that make Ray's workers import a module of tests/runtime/injection as they start."""
    folder = Path(__file__).parents[1] / "runtime/injection"
    return {"PYTHONPATH": str(folder), "RAY_preload_python_modules": module}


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
    epochs = {trial.id: trial.epochs for trial in read_study(out).trials}
    parents = {run.info.run_id: run.data.tags["arm"] for run in arms}
    for logged in trials:
        row, tags = table.loc[int(logged.data.tags["trial"])], logged.data.tags
        assert (tags["status"], tags["stage"], tags["arm"]) == (row.status, row.stage, row.arm)
        assert parents[tags["mlflow.parentRunId"]] == row.arm
        assert logged.info.status == ("FAILED" if row.status == "failed" else "FINISHED")
        assert ("error" in tags) == pd.notna(row.error)
        assert logged.info.run_name.startswith(f"#{row.name} {row.stage}")
        assert float(logged.data.params["lr"]) == pytest.approx(row.lr)
        assert len(epochs[row.name]) == row.epochs_run
        stored = [
            epoch_scores(epoch) | {"lr": epoch.lr, "seconds": epoch.seconds} for epoch in epochs[row.name]
        ]
        for curve in stored[0] if stored else ():
            points = sorted((p.step, p.value) for p in client.get_metric_history(logged.info.run_id, curve))
            assert points == [(number, each[curve]) for number, each in enumerate(stored, 1)]
        if row.status == "complete" and row.stage == "repeat":
            assert logged.data.metrics["test_accuracy"] == pytest.approx(row.test_accuracy, abs=1e-4)
    assert sorted(parents.values()) == sorted(set(table.arm))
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
def started(arguments, said=os.devnull, env=(), **options):
    """In a session of its own, by which all that it starts can be found. Its output is added to `said`."""
    with (
        Path(said).open("a") as output,
        subprocess.Popen(
            arguments,
            stdout=output,
            stderr=None if said == os.devnull else output,
            env=os.environ | dict(env),
            start_new_session=True,
            preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # A background job ignores it.
            **options,
        ) as process,
    ):
        try:
            yield process
        finally:
            process.kill()


def family(sweep):
    """The live processes that it started, orphans included."""
    found = []
    for process in psutil.process_iter():
        with contextlib.suppress(psutil.Error, OSError):
            if os.getsid(process.pid) == sweep.pid and process.status() != psutil.STATUS_ZOMBIE:
                found.append(process)
    return found


def scratch_of(sweep):
    (folder,) = {Path(p.cmdline()[-1]) for p in psutil.Process(sweep.pid).children() if p.name() == "sh"}
    return folder


def assert_nothing_is_left(sweep):
    deadline = time.monotonic() + 3
    while family(sweep) and time.monotonic() < deadline:
        time.sleep(0.05)
    assert not family(sweep)


def assert_stops(sweep, stop):
    """Returns the seconds that it took."""
    sent = time.monotonic()
    stop()
    assert sweep.wait(10) == 130
    seconds = time.monotonic() - sent
    assert_nothing_is_left(sweep)
    return seconds


def assert_tidy(out):
    """One model for each arm that has a result, and nothing that only a running trial needs."""
    assert len(list((out / "models").iterdir())) == (pd.read_csv(out / "summary.csv").n > 0).sum()
    assert not [*out.glob("checkpoints/*"), *out.rglob(".part-*")]


def workers(sweep):
    children = psutil.Process(sweep.pid).children(recursive=True)
    return [child for child in children if child.name().startswith("ray::Worker")]


def traced(arguments, folder, env=()):
    """Run as outside a test, where telemetry would be on, and under strace where there is one."""
    calls = "trace=connect,bind,sendto,sendmmsg"
    tracing = ["strace", "-f", "--seccomp-bpf", "-e", calls, "-o", folder / "calls"]
    # A proxy on loopback would hide where a request is going.
    cleared = re.compile("CI$|GITHUB_ACTIONS|DO_NOT_TRACK|PYTEST|RAY_|MLFLOW_|HF_|.*_proxy$", re.IGNORECASE)
    environment = {key: value for key, value in os.environ.items() if not cleared.match(key)} | dict(env)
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
