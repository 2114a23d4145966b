"""Trials that go on from their checkpoints, on the real stack."""

import os

import numpy as np
import pandas as pd
import psutil
import pytest
import torch
from PIL import Image

from orchestrator.ledger.checkpoints import Checkpoints
from orchestrator.ledger.store import read_study
from tests.sweeps.watching import (
    OFTEN,
    assert_mlflow_matches_the_table,
    assert_tidy,
    started,
    wait_for,
    workers,
)
from tests.toys import command, numbers, picture, run, sweep_here, toy_study, write_images


@pytest.fixture
def one_thread():
    before = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(before)


def damage(file):
    """One byte in the middle, with the size and the date as they were."""
    content, stat = bytearray(file.read_bytes()), file.stat()
    content[len(content) // 2 + 5000] ^= 0xFF
    file.write_bytes(content)
    os.utime(file, ns=(stat.st_atime_ns, stat.st_mtime_ns))


def test_kills_and_damage_change_no_number(toy_images, tmp_path, one_thread):
    if len(psutil.Process().cpu_affinity()) < 2:
        pytest.skip("needs two cores")
    study = toy_study(toy_images, {"epochs": 90, "dropout": 0.2}, repeats=2, resources={"cpus": 1})
    arguments, out = command(study, tmp_path), tmp_path / "out"
    env = OFTEN | {"ORCHESTRATE_CACHE": str(tmp_path / "cache")}

    def saved():
        return {t.id: t.epochs[: t.safe_epochs] for t in read_study(out).trials if t.safe_epochs}

    with started(arguments, env=env) as sweep:
        wait_for(lambda: len(saved()) == 2, sweep)
    first = saved()
    assert [trial.status for trial in read_study(out).trials] == ["running"] * 2
    (pixels,) = (tmp_path / "cache/pixels").glob("*.npy")
    sound = pixels.read_bytes()
    damage(pixels)
    damage(Checkpoints(out).folder / "2.checkpoint")
    with started(arguments, env=env) as sweep:
        wait_for(lambda: len(saved()[1]) > len(first[1]) + 3, sweep)
        second = saved()
        for worker in workers(sweep):
            worker.kill()
        assert sweep.wait() == 0
    log, trials = (out / "sweep.log").read_text(), read_study(out).trials
    assert "Trial 1 lost its worker" in log and "checkpoint of trial 2 is damaged" in log
    assert f"{pixels.name} is damaged" in log and pixels.read_bytes() == sound
    # Epochs carry the time at which they ended, so these were not run again, and those were.
    assert all(trials[0].epochs[: len(kept[1])] == kept[1] for kept in (first, second))
    assert trials[1].epochs[0] != first[2][0]
    assert_mlflow_matches_the_table(out)
    assert_tidy(out)

    sweep_here(study, tmp_path / "whole")
    whole = read_study(tmp_path / "whole").trials
    assert [(numbers(t.epochs), t.test) for t in trials] == [(numbers(t.epochs), t.test) for t in whole]
    weights = "model/model.safetensors"
    assert (out / weights).read_bytes() == (tmp_path / "whole" / weights).read_bytes()


@pytest.mark.slow
def test_nothing_stale_is_used_after_an_image_is_added_changed_or_removed(tmp_path):
    images, out = write_images(tmp_path / "images"), tmp_path / "out"
    arguments, added = command(toy_study(images), tmp_path), images / "rust/new.png"
    noise = np.random.default_rng(1)
    assert run(arguments).returncode == 0
    for edit in (
        lambda: Image.fromarray(picture(2, noise)).save(added),
        lambda: Image.fromarray(picture(0, noise)).save(added),
        (images / "rust/leaf0_0.png").unlink,
    ):
        edit()
        assert "afresh, because of a change in the images" in run(arguments).stdout
        assert len(pd.read_csv(out / "images.csv")) == len(list(images.rglob("*.png")))
    assert pd.read_csv(out / "trials.csv").trial.tolist() == [4]
    assert len({trial.epochs[-1].validation["loss"] for trial in read_study(out).trials}) == 4
