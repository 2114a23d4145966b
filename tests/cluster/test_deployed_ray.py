"""The Ray commands of the Compose file and the Slurm script, run on a test host without Docker or Slurm."""

import re
import sys

import pandas as pd
import psutil
import pytest

from orchestrator.study.writer import as_yaml
from tests.cluster.deployment import CHECKOUT, environment_of, services, tool
from tests.cluster.hosts import HOME, Network, wait_for
from tests.toys import toy_study, write_images

pytestmark = pytest.mark.cluster
# Runs the step here, once, in place of on the other nodes.
SRUN = """#!/bin/bash
while [[ $1 == --* ]]; do shift; done
exec "$@"
"""
# Ray's switch for loopback only also forbids a second node, which this lifts.
RAY = f"""#!{sys.executable}
from ray._private import ray_constants, services
from ray.scripts.scripts import main
ray_constants.ENABLE_RAY_CLUSTER = True
services.get_node_ip_address = lambda address=None: "127.0.0.1"
main()
"""


@pytest.fixture
def host(tmp_path):
    with Network(tmp_path / "hosts") as network:
        host = network.add("node")
        (host.disk / "etc/hosts").write_text("127.0.0.1 localhost node head\n")
        host.environment["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"
        host.environment["PATH"] = f"{HOME}/bin:{host.environment['PATH']}"
        (host.home / "bin").mkdir()
        for name, script in {"ray": RAY, "srun": SRUN}.items():
            (host.home / "bin" / name).write_text(script)
            (host.home / "bin" / name).chmod(0o755)
        write_images(host.home / "my images")
        (host.home / "my study.yaml").write_text(as_yaml(toy_study("my images", repeats=2)))
        yield host


def traced(*command):
    calls = "--trace=connect,sendto,sendmmsg"
    return [tool("strace"), "--follow-forks", "--seccomp-bpf", calls, "--output=calls.txt", *command]


def assert_complete_and_nobody_contacted(host):
    assert list(pd.read_csv(host.home / "out/trials.csv").status) == ["complete"] * 2
    calls = (host.home / "calls.txt").read_text()
    addresses = set(re.findall(r'(?:inet_addr\(|inet_pton\(AF_INET6, )"([^"]+)"', calls))
    assert "127.0.0.1" in {address.removeprefix("::ffff:") for address in addresses} <= {"127.0.0.1", "::1"}
    assert "htons(53)" not in calls


def test_composes_head_and_worker_run_a_study_and_want_the_token(host):
    head, worker = services()["head"], services()["worker"]
    inside = environment_of(head) | {"MLFLOW_TRACKING_URI": ""}
    (host.home / "ray_bootstrap_config.yaml").write_text("{}")  # As in the image.
    host.start(*traced(*head["command"]), env=inside)
    check = head["healthcheck"]["test"][1:]
    wait_for(lambda: host.run(*check, env=inside, check=False).returncode == 0, "the head")
    wait_for((started := host.path("/tmp/ray/ray_current_cluster")).exists, "the head's own node")
    started.unlink()  # The worker's container has a /tmp of its own.
    host.start(*worker["command"], env=environment_of(worker))
    wait_for(lambda: host.run(*worker["healthcheck"]["test"][1:], check=False).returncode == 0, "the worker")
    host.run("orchestrate", "sweep", "my study.yaml", "--address", "auto", "--out", "out", env=inside)
    assert_complete_and_nobody_contacted(host)
    assert "Usage reporting is disabled" in next(host.path("/tmp/ray").rglob("dashboard.log")).read_text()
    assert host.run(*check, env=inside | {"RAY_AUTH_TOKEN": "another"}, check=False).returncode


def test_the_slurm_script_stops_at_its_signal_and_leaves_the_folder_to_the_next_job(host):
    job = {
        "SLURM_JOB_ID": "7",
        "SLURM_JOB_NUM_NODES": "2",
        "SLURM_CPUS_PER_TASK": "1",
        "SLURMD_NODENAME": "node",
        "SLURM_MEM_PER_NODE": "8000",
    }
    script = [CHECKOUT / "cluster/slurm.sh", "my study.yaml", "--out", "out"]

    def named(word):
        return [process for process in host.processes() if word in process.name()]

    def training():
        return (host.home / "out/mlflow.db").exists() and len(named("raylet")) == 2

    first = host.start(*script, "--set", "train.epochs=100000", env=job)
    wait_for(lambda: training() or first.poll() is not None, "both nodes")
    assert first.poll() is None
    (batch,) = psutil.Process(first.pid).children()
    batch.terminate()
    assert first.wait(60) == 130
    wait_for(lambda: not named("ray") and not named("gcs"), "Ray to end", 30)

    host.run(*traced(*script), env=job)
    assert_complete_and_nobody_contacted(host)
    assert not list(host.path("/tmp").glob("ray.*"))
