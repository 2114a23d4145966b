"""Ctrl-C and SIGTERM at each stage. Run with -s to see how long each stop took."""

import contextlib
import os
import signal
import socket
import sys
import time

import pandas as pd
import psutil
import pytest

from tests.sweeps.moments import Moment
from tests.sweeps.watching import (
    assert_nothing_is_left,
    assert_stops,
    family,
    finished,
    mlflow_runs,
    started,
    wait_for,
)
from tests.toys import command, toy_study

pytestmark = pytest.mark.slow
SLOW_CODE = "import time\n\ndef slow(image):\n    time.sleep(0.3)\n    return image\n"
# One step of one trial ends as it does when Ray's memory monitor strikes.
OUT_OF_MEMORY = """
import orchestrator.cli, orchestrator.runtime.local_ray, ray
get, strikes = ray.get, [ray.exceptions.OutOfMemoryError("killed by the memory monitor")]
def striking(*arguments, **options):
    result = get(*arguments, **options)
    if isinstance(result, dict) and "report" in result and strikes:
        raise strikes.pop()
    return result
ray.get = striking
orchestrator.cli.main()
"""


def ctrl_c(sweep):
    os.killpg(sweep.pid, signal.SIGINT)


def ctrl_c_twice(sweep):
    ctrl_c(sweep)
    time.sleep(0.1)
    ctrl_c(sweep)


def sigterm(sweep):
    sweep.terminate()


def sigterm_to_all(sweep):
    """As systemd and Slurm send it."""
    for process in family(sweep):
        with contextlib.suppress(psutil.NoSuchProcess):
            process.terminate()


def named(sweep, name):
    found = []
    for process in family(sweep):
        with contextlib.suppress(psutil.NoSuchProcess):
            found += [process] * (process.name() == name)
    return found


@pytest.mark.parametrize(
    ("stage", "stop"),
    [
        ("decoding", ctrl_c),
        ("starting", sigterm),
        ("features", ctrl_c),
        ("features", ctrl_c_twice),
        ("training", sigterm_to_all),
        ("report", sigterm),
    ],
)
def test_a_sweep_stops_within_ten_seconds(toy_images, toy_weights, tmp_path, stage, stop):
    (tmp_path / "mine.py").write_text(SLOW_CODE)
    settings = {
        "decoding": {"preprocess": f"{tmp_path}/mine.py:slow"},
        "features": {
            "freeze": True,
            "init": "transfer",
            "weights": toy_weights,
            "image_size": 640,
            "views": 60,
        },
    }
    study = toy_study(toy_images, settings.get(stage, {}), repeats=1 if stage == "report" else 1000)
    out, env = tmp_path / "out", {"ORCHESTRATE_CACHE": str(tmp_path / "cache")}
    with socket.create_server(("127.0.0.1", 0)) as mute:
        if stage == "report":  # The last stage is the one that waits for MLflow.
            env["MLFLOW_TRACKING_URI"] = f"http://127.0.0.1:{mute.getsockname()[1]}"
        with started(command(study, tmp_path), tmp_path / "said", env) as sweep:
            reached = {
                "starting": lambda: named(sweep, "raylet"),
                "training": lambda: len(finished(out)) > 5,
            }
            wait_for(reached.get(stage, Moment(stage, tmp_path, 0).evidence), sweep)
            print(f"{stage}, {stop.__name__}: {assert_stops(sweep, lambda: stop(sweep)):.1f} s")
    said = (tmp_path / "said").read_text()
    assert said.endswith("Interrupted. The same command goes on from here.\n") and "Traceback" not in said
    if stage != "decoding" and stop is not ctrl_c_twice:
        assert len(pd.read_csv(out / "trials.csv")) == len(finished(out))
    if stage == "training":
        assert {run.info.status for runs in mlflow_runs(out)[1:] for run in runs} <= {"FINISHED", "SCHEDULED"}


@pytest.mark.parametrize("name", ["raylet", "gcs_server"])
def test_a_sweep_whose_ray_dies_ends_and_says_so(toy_images, tmp_path, name):
    out = tmp_path / "out"
    with started(command(toy_study(toy_images, repeats=1000), tmp_path), tmp_path / "said") as sweep:
        wait_for(lambda: finished(out), sweep)
        named(sweep, name)[0].kill()
        status = sweep.wait(120)
    assert_nothing_is_left(sweep)
    said = (tmp_path / "said").read_text()
    assert status and {trial.status for trial in finished(out)} == {"complete"}
    # Without its GCS, Ray may hold the driver in a call for a minute, and then end the process itself.
    assert ("the same command" if status == 2 else "GCS") in said and "Traceback" not in said


def test_workers_that_ray_kills_for_memory_are_replaced(toy_images, tmp_path):
    arguments = command(toy_study(toy_images, {"epochs": 20}, repeats=2), tmp_path)
    with started([sys.executable, "-c", OUT_OF_MEMORY, *arguments[3:]]) as sweep:
        assert sweep.wait() == 0
    assert "lost its worker" in (tmp_path / "out/sweep.log").read_text()
    assert [trial.status for trial in finished(tmp_path / "out")] == ["complete"] * 2
