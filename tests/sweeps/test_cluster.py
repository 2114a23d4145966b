"""`--address` on a Ray of several nodes, all on loopback, that has been told of GPUs which it does not have."""

import contextlib
import os
import re
import secrets
import subprocess
import sys
import tempfile

import pandas as pd
import psutil
import pytest

from orchestrator.driver.plan import make_plan
from orchestrator.errors import UserError
from orchestrator.runtime.machine import this_machine
from tests.sweeps.watching import finished, injecting, started, wait_for
from tests.toys import command, run, toy_study

pytestmark = pytest.mark.slow

NODES = """
import os, sys
os.environ["RAY_TMPDIR"] = sys.argv[1]
from orchestrator.runtime import ray_internals
from ray.cluster_utils import Cluster

with ray_internals.without_unwanted_services():
    small = {"object_store_memory": 80 * 2**20, "include_dashboard": False}
    cluster = Cluster(True, head_node_args=small | {"num_cpus": 0})
    print("ready", cluster.address, flush=True)
    for number, line in enumerate(sys.stdin):
        cpus, gpus = map(int, line.split())
        os.environ["ORCHESTRATE_CACHE"] = f"{sys.argv[1]}/cache{number}"
        cluster.add_node(num_cpus=cpus, num_gpus=gpus, **small)
        print("ready", flush=True)
    cluster.shutdown()
"""
DEMAND = """
import sys, time
from orchestrator.runtime.local_ray import ray
ray.init(sys.argv[1])
for _ in range(200):
    if pending := [g["bundles"][0] for g in ray.util.placement_group_table().values() if g["state"] == "PENDING"]:
        print("demand", pending[0]["GPU"])
        break
    time.sleep(0.1)
"""


@contextlib.contextmanager
def ray_cluster(fake_gpus=True):
    """Yields the head's address, and a function that adds a node with a cache of its own."""
    with pytest.MonkeyPatch.context() as patch, tempfile.TemporaryDirectory(dir="/tmp") as scratch:
        patch.setenv("RAY_AUTH_MODE", "token")
        patch.setenv("RAY_AUTH_TOKEN", secrets.token_hex(16))
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        env = os.environ | (injecting("fake_gpus") if fake_gpus else {})
        with subprocess.Popen([sys.executable, "-c", NODES, scratch], env=env, **pipes) as nodes:

            def ready():
                return next(line for line in nodes.stdout if line.startswith("ready")).split()[-1]

            def add(cpus, gpus=0):
                print(cpus, gpus, file=nodes.stdin, flush=True)
                ready()

            yield ready(), add, psutil.Process(nodes.pid)


@pytest.fixture(scope="module")
def two_gpus():
    with ray_cluster() as (address, add, process):
        add(cpus=4, gpus=2)
        yield address, process


def placements(out):
    return sorted(re.findall(r"Worker \d+ is on node \S+ with GPUs (.*)", (out / "sweep.log").read_text()))


@pytest.mark.parametrize(
    ("resources", "plan", "gpus"),
    [
        ({}, "2 workers with 1 GPU each", ["[0]", "[1]"]),
        ({"gpus": 0.5}, "4 workers with 0.5 GPU each", ["[0]", "[0]", "[1]", "[1]"]),
        ({"gpus": 2}, "1 worker with 2 GPUs", ["[0]", "[1]"]),
    ],
)
def test_whole_shared_and_several_gpus(two_gpus, toy_images, tmp_path, resources, plan, gpus):
    arguments = command(
        toy_study(toy_images, repeats=500, resources=resources), tmp_path, "--address", two_gpus[0]
    )
    with started(arguments, tmp_path / "said") as sweep:
        wait_for(lambda: finished(tmp_path / "out") and len(placements(tmp_path / "out")) >= len(gpus), sweep)
        sweep.terminate()
        assert sweep.wait() == 130
    assert plan in (tmp_path / "said").read_text()
    assert placements(tmp_path / "out") == gpus
    seen = re.findall(r"sees GPUs (\S+) and trains on cpu:(\d)", (tmp_path / "out/sweep.log").read_text())
    assert sorted(seen) == ([("0,1", "0"), ("0,1", "1")] if resources == {"gpus": 2} else [])


def test_a_node_whose_gpus_torch_cannot_use_is_refused_unless_none_is_asked_for(toy_images, tmp_path):
    if this_machine().gpus:
        pytest.skip("needs a machine without GPUs")
    with ray_cluster(fake_gpus=False) as (address, add, _):
        add(cpus=1, gpus=1)
        arguments = command(toy_study(toy_images), tmp_path, "--address", address, "--dry-run")
        refused, planned = run(arguments), run([*arguments, "--set", "resources.gpus=0"])
    assert refused.returncode == 2 and re.search(
        r"GPUs of the node \S+ cannot be used\. torch", refused.stderr
    )
    assert "1 worker with 1 CPU core" in planned.stdout


def test_more_than_any_node_has_is_refused(two_gpus, toy_images, tmp_path):
    done = run(command(toy_study(toy_images, resources={"gpus": 3}), tmp_path, "--address", two_gpus[0]))
    assert done.returncode == 2
    assert "3 gpus, but no node of the cluster has more than 2" in done.stderr


def test_pruning_failure_and_a_death_end_all_ranks(two_gpus, toy_images, tmp_path):
    address, nodes = two_gpus
    search = {"lr": [1e-2, 1e-9, 2e-9, 3e-9, 1e6]}
    study = toy_study(
        toy_images, {"epochs": 5}, search=search, sampler="grid", repeats=4, resources={"workers": 2}
    )

    def ranks():
        return [child for child in nodes.children(recursive=True) if child.name().startswith("ray::Rank")]

    with started(command(study, tmp_path, "--address", address)) as sweep:
        wait_for(lambda: len(finished(tmp_path / "out")) > 5, sweep)
        ranks()[-1].kill()
        assert sweep.wait() == 0
    table = pd.read_csv(tmp_path / "out" / "trials.csv")
    assert set(table[table.stage == "search"].status) == {"complete", "pruned", "failed"}
    assert table[table.stage == "repeat"].status.tolist() == ["complete"] * 4
    assert set(zip(table.batch_size, table.micro_batch, strict=True)) == {(16, 8)}
    assert "lost its worker" in (tmp_path / "out" / "sweep.log").read_text()
    assert not psutil.wait_procs(ranks(), timeout=10)[1]


def test_a_cluster_without_nodes_shows_its_demand_and_features_travel_once(toy_images, toy_weights, tmp_path):
    train = {"init": "transfer", "weights": toy_weights, "freeze": True, "views": 2, "epochs": 300}
    with ray_cluster() as (address, add, _):
        environment = os.environ | {"ORCHESTRATE_CACHE": str(tmp_path / "cache")}
        arguments = command(toy_study(toy_images, train, repeats=200), tmp_path, "--address", address)
        with started(arguments, env=environment) as sweep:
            assert "demand 1.0" in run([sys.executable, "-c", DEMAND, address]).stdout
            add(cpus=1, gpus=1)
            wait_for(lambda: finished(tmp_path / "out"), sweep)
            assert "demand 1.0" in run([sys.executable, "-c", DEMAND, address]).stdout
            add(cpus=1, gpus=1)
            wait_for(lambda: len(placements(tmp_path / "out")) == 2, sweep)
            sweep.terminate()
            assert sweep.wait() == 130
    actions = re.findall(r"Node \S+ (\w+ \w+)/", (tmp_path / "out" / "sweep.log").read_text())
    expected = {"received pixels": 2, "received weights": 2, "computed features": 3, "received features": 3}
    assert pd.Series(actions).value_counts().to_dict() == expected
    assert len(list((tmp_path / "cache" / "features").glob("*.npy"))) == 3


@pytest.mark.parametrize("address", ["ray://localhost:10001", "nonsense", "local"])
def test_an_address_that_is_no_head_is_refused(toy_images, address):
    with pytest.raises(UserError, match="HOST:PORT"):
        make_plan(toy_study(toy_images), address=address)
