"""A cloud that has no machine to give, as each generation of Ray's autoscaler reports it."""

import json
from dataclasses import asdict
from types import SimpleNamespace

import pytest
from ray.autoscaler._private import node_provider_availability_tracker as tracker
from ray.autoscaler.v2.schema import ClusterStatus, LaunchRequest

from orchestrator.errors import UserError
from orchestrator.runtime import cluster, ray_internals, tune_adapter
from orchestrator.runtime.machine import TrialResources

QUOTA = "Quota 'PREEMPTIBLE_NVIDIA_L4_GPUS' exceeded. Limit: 0.0"
ONE_GPU = TrialResources(1, 1)


class Cloud:
    """With a clock that only sleeping moves. Its autoscaler first tries to launch a node after 5 seconds."""

    def __init__(self, generation):
        self.generation, self.now, self.refuses, self.node_at, self.groups = generation, 0, True, None, []

    def sleep(self, seconds):
        self.now += seconds

    def live_nodes(self):
        return {"node": (4, 1)} if self.node_at and self.now > self.node_at else {}

    def failed(self, generation):
        return self.refuses and self.now > 5 and generation == self.generation

    def new_status(self, _):
        failure = LaunchRequest("g2", "gpu", 1, LaunchRequest.Status.FAILED, 0, self.now // 5, QUOTA)
        return ClusterStatus(failed_launches=[failure] * self.failed("new"))

    def old_status(self, _):
        why = tracker.UnavailableNodeInformation("QUOTA_EXCEEDED", QUOTA) if self.failed("old") else None
        record = tracker.NodeAvailabilityRecord("gpu", not why, self.now // 5, why)
        summary = asdict(tracker.NodeAvailabilitySummary({"gpu": record}))
        return json.dumps({"autoscaler_report": {"node_availability_summary": summary}})


@pytest.fixture(params=["old", "new"])
def cloud(request, monkeypatch):
    cloud = Cloud(request.param)
    for module in (cluster, tune_adapter):
        monkeypatch.setattr(module, "time", SimpleNamespace(monotonic=lambda: cloud.now, sleep=cloud.sleep))
        monkeypatch.setattr(module, "live_nodes", cloud.live_nodes)
    monkeypatch.setattr("ray.autoscaler.v2.sdk.get_cluster_status", cloud.new_status)
    monkeypatch.setattr(ray_internals, "_internal_kv_get", cloud.old_status)
    monkeypatch.setattr("ray.get_runtime_context", lambda: SimpleNamespace(gcs_address=None))
    monkeypatch.setattr("ray.util.placement_group", cloud.groups.append)
    monkeypatch.setattr("ray.util.remove_placement_group", lambda _: cloud.groups.pop())
    monkeypatch.setattr("ray.util.placement_group_table", lambda _: {"state": "PENDING"})
    return cloud


def test_the_clouds_error_is_shown_once_and_the_wait_ends_at_the_stated_time(cloud, capsys):
    with pytest.raises(UserError, match=f"30 minutes.*{QUOTA}"):
        cluster.scale_up(ONE_GPU)
    said = capsys.readouterr().err
    assert said.count(QUOTA) == said.count("up to 30 minutes") == 1
    assert cloud.now == pytest.approx(1800, abs=1) and not cloud.groups


def test_a_node_that_comes_after_refusals_is_used(cloud):
    cloud.node_at = 600
    assert cluster.scale_up(ONE_GPU) and not cloud.groups


def test_a_cluster_that_does_not_scale_is_not_waited_for(cloud):
    cloud.refuses = False
    assert not cluster.scale_up(ONE_GPU) and cloud.now < 20


def test_a_running_sweep_gives_up_when_its_last_node_is_not_replaced(cloud):
    searcher = SimpleNamespace(taken={}, queue=SimpleNamespace(slots=1, startable=3))
    monitor, cloud.node_at = tune_adapter._ClusterMonitor(searcher, ONE_GPU), 1000
    with pytest.raises(tune_adapter._Leave) as leaving:
        while cloud.now < 10_000:
            cloud.node_at = None if cloud.now > 1500 else cloud.node_at
            monitor.on_step_end()
            cloud.sleep(1)
    assert QUOTA in str(leaving.value.__cause__)
    assert cloud.now == pytest.approx(1500 + 1800, abs=5)
