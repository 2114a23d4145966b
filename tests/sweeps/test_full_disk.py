"""The output folder is on a small file system, in a mount namespace of the test's own."""

import contextlib
import re
import shutil
import subprocess
from pathlib import Path

import pandas as pd
import pytest

from tests.sweeps.watching import (
    OFTEN,
    assert_mlflow_matches_the_table,
    assert_nothing_is_left,
    assert_tidy,
    started,
    wait_for,
)
from tests.toys import command, toy_study

pytestmark = pytest.mark.slow
MOUNT = 'mount -t tmpfs -o size=64m tmpfs "$1" && echo ready && exec cat'


@pytest.fixture
def small_disk(tmp_path):
    """The words that run a command where `tmp_path/disk` is small, and that folder as seen from outside."""
    (disk := tmp_path / "disk").mkdir()
    arguments = ["unshare", "--map-root-user", "--mount", "sh", "-c", MOUNT, "sh", disk]
    with subprocess.Popen(arguments, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder:
        assert holder.stdout.readline() == b"ready\n", "This test needs user namespaces"
        enter = ["nsenter", f"--target={holder.pid}", "--user", "--mount", "--preserve-credentials"]
        yield enter, Path(f"/proc/{holder.pid}/root{disk}")


def fill(disk):
    with contextlib.suppress(OSError), (disk / "ballast").open("ab", buffering=0) as ballast:
        while ballast.write(bytes(2**16)):
            pass


def test_a_full_disk_stops_the_sweep_and_room_lets_it_go_on(toy_images, tmp_path, small_disk):
    enter, disk = small_disk
    study, said = toy_study(toy_images, {"epochs": 6}, repeats=30), tmp_path / "said"
    arguments = [*enter, *command(study, tmp_path)[:-1], tmp_path / "disk/out"]

    def ended():
        return re.findall(r"^Trial (\d+) .*: complete", said.read_text(), re.MULTILINE)

    for midway in (True, False):
        with started(arguments, said, OFTEN) as sweep:
            if midway:
                wait_for(lambda: len(ended()) > 3, sweep)
            while sweep.poll() is None:  # A failed write gives back what it had taken.
                fill(disk)
                with contextlib.suppress(subprocess.TimeoutExpired):
                    sweep.wait(0.1)
        assert_nothing_is_left(sweep)
        last = said.read_text().splitlines()[-1]
        assert sweep.returncode == 2 and "is full" in last and "run the same command" in last
    assert len(ended()) < 30
    (disk / "ballast").unlink()
    with started(arguments, said) as sweep:
        assert sweep.wait() == 0
    assert "Traceback" not in said.read_text() and len(ended()) == len(set(ended()))
    out = shutil.copytree(disk / "out", tmp_path / "copy")
    assert pd.read_csv(out / "trials.csv").status.tolist() == ["complete"] * 30
    assert_mlflow_matches_the_table(out)
    assert_tidy(out)
