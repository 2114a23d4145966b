"""Each use of Ray's private API does what it is there for, on one real local Ray."""

import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest

from orchestrator.runtime import ray_internals
from orchestrator.runtime.local_ray import local_ray, ray

CPUS, WORKERS = 6, 1


@pytest.fixture(scope="module")
def instance(tmp_path_factory):
    """Yields its scratch folder, and the SIGTERM handler from before it started."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("HOME", str(tmp_path_factory.mktemp("home")))
        handler = signal.getsignal(signal.SIGTERM)
        with local_ray(CPUS, 0, WORKERS) as scratch:
            yield scratch, handler


def processes(word):
    return [child for child in psutil.Process().children(recursive=True) if word in " ".join(child.cmdline())]


def eventually(condition):
    deadline = time.monotonic() + 60
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.1)
    return condition()


def test_only_the_wanted_processes_start_in_our_group_and_on_loopback(instance):
    assert not processes("dashboard.py") and not processes("monitor.py")
    (raylet,), (gcs,) = processes("raylet/raylet"), processes("gcs/gcs_server")
    assert os.getpgid(raylet.pid) == os.getpgid(gcs.pid) != os.getpgid(0)
    assert f"{ray_internals.PRESTART_OPTION}{WORKERS}" in raylet.cmdline()
    listening = {
        link.laddr.ip for p in (raylet, gcs) for link in p.net_connections() if link.status == "LISTEN"
    }
    assert listening and listening <= {"127.0.0.1", "::ffff:127.0.0.1"}
    assert list(instance[0].glob("session_*"))


def test_a_prestarted_worker_outlasts_the_reserving_of_all_cores(instance):
    assert eventually(lambda: processes("ray::IDLE"))
    (waiting,) = processes("ray::IDLE")
    group = ray.util.placement_group([{"CPU": CPUS}])
    assert group.wait(60)
    time.sleep(2)  # Ray looks for spare workers five times a second.
    strategy = ray.util.scheduling_strategies.PlacementGroupSchedulingStrategy(group)
    used = ray.get(ray.remote(lambda: os.getpid()).options(scheduling_strategy=strategy).remote())
    ray.util.remove_placement_group(group)
    assert used == waiting.pid


def test_the_callers_signal_handler_and_home_folder_are_left_alone(instance):
    assert signal.getsignal(signal.SIGTERM) is instance[1]
    assert not list(Path.home().rglob("auth_token"))
    assert not ray_internals.ray_constants.ENABLE_RAY_CLUSTER
    source = Path(ray._private.worker.__file__).read_text()
    assert "ray_constants.RAY_ENABLE_UV_RUN_RUNTIME_ENV" in source


def test_the_head_and_its_autoscaler_can_be_asked(instance):
    address = ray.get_runtime_context().gcs_address
    assert ray_internals.head_address(address) == address
    assert ray_internals.runs_a_node()
    assert ray_internals.launches() == ray_internals.Launches(pending=False, failures=[])


def test_a_worker_has_torch_before_its_first_task_and_its_death_is_seen(instance):
    @ray.remote
    class Actor:
        def describe(self):
            return ray.get_runtime_context().get_actor_id(), "timm" in sys.modules

    actor = Actor.remote()
    actor_id, preloaded = ray.get(actor.describe.remote())
    assert preloaded and not ray_internals.actor_is_dead(actor_id)
    ray.kill(actor)
    assert eventually(lambda: ray_internals.actor_is_dead(actor_id))


def test_tune_takes_plain_workers_survives_a_lost_result_and_forgets_ended_trials(instance, monkeypatch):
    from ray import tune

    kept, errors, plain, get = [], [], [], ray.get
    losses = [ray.exceptions.OutOfMemoryError("killed by the memory monitor")]

    class Done(tune.Trainable):
        def step(self):
            return {"done": True, "plain": not ray.get_runtime_context().runtime_env}

        def reset_config(self, config):
            return True

    class Forgetful(tune.schedulers.FIFOScheduler):
        def on_trial_add(self, tune_controller, trial):
            ray_internals.forget_ended_trials(tune_controller)
            kept.append(len(tune_controller.get_trials()))

        def on_trial_error(self, tune_controller, trial):
            errors.append(trial)

    def losing(*arguments, **options):
        result = get(*arguments, **options)
        if isinstance(result, dict) and result.get("done") and len(kept) == 8 and losses:
            raise losses.pop()
        if isinstance(result, dict) and "plain" in result:
            plain.append(result["plain"])
        return result

    monkeypatch.setattr(ray, "get", losing)
    monkeypatch.setenv("TUNE_DISABLE_AUTO_CALLBACK_LOGGERS", "1")
    options = {
        "num_samples": 8,
        "max_concurrent_trials": 1,
        "reuse_actors": True,
        "raise_on_failed_trial": False,
    }
    with ray_internals.lost_results_as_deaths(), ray_internals.using_prestarted_workers():
        tune.run(Done, scheduler=Forgetful(), storage_path=str(instance[0]), verbose=0, **options)
    assert plain and all(plain)
    assert len(errors) == 1 and len(kept) == 8 and max(kept) <= 2


KILLS_ITS_RAYLET = """
import os
from tests.runtime.test_ray_internals import eventually, local_ray, processes, ray_internals
with local_ray(1, 0):
    print(ray_internals.dead_processes(), flush=True)
    processes("raylet/raylet")[0].kill()
    print(eventually(ray_internals.dead_processes), flush=True)
    os._exit(0)
"""


def test_a_dead_process_is_named(tmp_path):
    """In a process of its own, which Ray may end once the raylet is gone."""
    (script := tmp_path / "script.py").write_text(KILLS_ITS_RAYLET)
    environment = os.environ | {"PYTHONPATH": str(Path(__file__).parents[2])}
    done = subprocess.run(
        [sys.executable, script], capture_output=True, text=True, env=environment, timeout=120
    )
    assert done.stdout.startswith("[]") and "['raylet']" in done.stdout, done.stderr
