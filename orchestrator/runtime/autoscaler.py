"""Showing Ray's autoscaler what a study could use.

Demand is pending placement groups, which end with the driver. `request_resources` would outlive a killed one, and
keep paid machines up.
"""

import json
import time
from collections.abc import Callable
from typing import Any

import ray
from ray.autoscaler.v2.sdk import get_cluster_status
from ray.experimental.internal_kv import _internal_kv_get

from orchestrator.runtime.resources import TrialResources
from orchestrator.terminal import say

# The autoscaler publishes no list of its node types. It looks at the demand every five seconds.
VERDICT_SECONDS = 12
MOST_TRIALS_SHOWN = 128


class Demand:
    def __init__(self, shape: TrialResources) -> None:
        self.shape = shape
        self.groups: list[Any] = []

    def show(self, trials: int) -> None:
        while len(self.groups) > trials:
            ray.util.remove_placement_group(self.groups.pop())
        while len(self.groups) < min(trials, MOST_TRIALS_SHOWN):
            self.groups.append(ray.util.placement_group(self.shape.bundles))

    @property
    def granted(self) -> bool:
        return any(ray.util.placement_group_table(group)["state"] == "CREATED" for group in self.groups)


def summon(shape: TrialResources, arrived: Callable[[], bool]) -> bool:
    """Ask for room for one trial, and wait for as long as the cluster is scaling up. Returns whether it came."""
    demand, (_, failures_before) = Demand(shape), _launches()
    demand.show(1)
    try:
        last_sign, told = time.monotonic(), False
        while not arrived():
            launching, failures = _launches()
            if (
                launching or failures != failures_before
            ):  # A cloud that has no spot machine now may have one later.
                last_sign = time.monotonic()
                if not told:
                    told = True
                    say(
                        "Waiting for the cluster to start a node. `ray status` on its head shows the progress."
                    )
            elif time.monotonic() > last_sign + VERDICT_SECONDS:
                return False
            time.sleep(0.5)
        return True
    finally:
        demand.show(0)


def _launches() -> tuple[bool, object]:
    """Whether nodes are on their way, and the launches that failed. Ray has two generations of autoscaler."""
    new = get_cluster_status(ray.get_runtime_context().gcs_address)
    status = _internal_kv_get(ray._private.ray_constants.DEBUG_AUTOSCALING_STATUS)
    old = json.loads(status or "{}").get("autoscaler_report") or {}
    attempts = (old.get("node_availability_summary") or {}).get("node_availabilities", {}).values()
    failures = [new.failed_launches, [attempt for attempt in attempts if not attempt["is_available"]]]
    launching = (
        new.pending_launches or new.pending_nodes or old.get("pending_nodes") or old.get("pending_launches")
    )
    return bool(launching), failures
