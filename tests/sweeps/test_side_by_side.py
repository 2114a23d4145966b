"""Two sweeps at once on one empty cache, which between them hold the awkward cases of training."""

import shutil
import signal
import sys
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pandas as pd
import pytest
import timm
import torch
from safetensors.torch import load_file

from orchestrator.errors import UserError
from orchestrator.ledger.store import read_study
from tests.sweeps.watching import assert_loopback_only, started, traced, wait_for
from tests.toys import command, sweep_here, toy_study

# As if ten images' activations filled the memory.
SHORT_OF_MEMORY = """
import psutil, orchestrator.cli, orchestrator.runtime.capacity as capacity
capacity._image_bytes = lambda net: psutil.virtual_memory().total / 10
orchestrator.cli.main()
"""


def hub_cache(folder, weights):
    """Hugging Face's cache as it is after one download of test_resnet."""
    name = timm.get_pretrained_cfg("test_resnet").hf_hub_id.replace("/", "--")
    repository, revision = folder / f"models--{name}", "0" * 40
    (repository / "snapshots" / revision).mkdir(parents=True)
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text(revision)
    shutil.copy(weights, repository / "snapshots" / revision / "model.safetensors")
    return str(folder)


@pytest.fixture(scope="module")
def pair(toy_images, toy_weights, tmp_path_factory):
    frozen, pieces, shared = map(tmp_path_factory.mktemp, ("frozen", "pieces", "shared"))
    env = {"ORCHESTRATE_CACHE": str(shared / "cache"), "HF_HUB_CACHE": hub_cache(shared, toy_weights)}
    # 39 training images leave a last batch of one at 19.
    settings = {"init": "transfer", "freeze": True, "head": "batchnorm", "views": 2}
    first = toy_study(toy_images, settings, compare={"batch_size": [19, 500]})
    second = toy_study(toy_images, {"batch_size": 32})
    arguments = [sys.executable, "-c", SHORT_OF_MEMORY, *command(second, pieces)[3:]]
    with ThreadPoolExecutor() as pool, started(arguments, pieces / "said", env) as sweep:
        done = pool.submit(traced, command(first, frozen), frozen, env)
        wait_for((pieces / "out/sweep.log").exists, sweep)
        sweep.send_signal(signal.SIGSTOP)
        with pytest.raises(UserError) as refusal:
            sweep_here(second, pieces / "out")
        sweep.send_signal(signal.SIGCONT)
        statuses = [sweep.wait(), done.result().returncode]
    said = (pieces / "said").read_text()
    assert statuses == [0, 0], said + done.result().stdout + done.result().stderr
    return SimpleNamespace(
        frozen=frozen / "out",
        pieces=pieces / "out",
        said=said,
        both_said=said + done.result().stdout,
        refusal=str(refusal.value),
    )


def test_one_decodes_for_both_and_a_third_on_a_taken_folder_is_refused(pair):
    assert pair.both_said.count("Preparing 60 images") == 1
    assert "Another sweep is running" in pair.refusal


def test_a_last_batch_of_one_and_a_batch_larger_than_the_data(pair):
    assert (pd.read_csv(pair.frozen / "images.csv")["split 80/20"] == "train").sum() % 19 == 1
    trials = read_study(pair.frozen).trials
    assert {t.recipe.batch_size: t.status for t in trials} == {19: "complete", 500: "complete"}


def test_a_frozen_backbone_is_saved_as_it_came(pair, toy_weights):
    saved, given = load_file(pair.frozen / "model/model.safetensors"), load_file(toy_weights)
    given = {name: value for name, value in given.items() if not name.startswith("fc.")}
    assert any("running_mean" in name for name in given)
    for name, value in given.items():
        kept = saved[min((key for key in saved if key.endswith(f".{name}")), key=len)]
        assert torch.equal(kept, value), name


def test_a_batch_too_large_for_memory_trains_in_pieces_and_says_so(pair):
    (trial,) = read_study(pair.pieces).trials
    assert trial.status == "complete" and trial.recipe.micro_batch < 10
    assert f"train in pieces of at most {trial.recipe.micro_batch} images" in pair.said


def test_cached_weights_are_used_without_asking_any_server(pair):
    assert_loopback_only(pair.frozen.parent)
