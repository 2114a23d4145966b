"""Data-parallel trials, on real gloo ranks that each have a process."""

import pickle
from dataclasses import replace

import numpy as np
import pytest
import safetensors.torch
import torch

from orchestrator.training.distributed import DistributedContext
from orchestrator.training.job import ANY_SCORE
from tests.toys import finish, numbers, toy_job
from tests.training.test_gpu import limit_memory

PLAIN_NET = {"model": "test_convnext", "dropout": 0, "optimizer": "sgd", "precision": "full"}


def rank_main(rank, folder):
    torch.set_num_threads(1)
    torch.distributed.init_process_group("gloo", f"file://{folder}/meeting", rank=rank, world_size=2)
    jobs = pickle.loads((folder / "jobs").read_bytes())
    results = {name: finish(job, ranks=DistributedContext(rank, 2)) for name, job in jobs.items()}
    with pytest.MonkeyPatch.context() as patch:
        limit_memory(patch, images=3 if rank else 99)
        results["one small GPU"] = finish(jobs["one small GPU"], ranks=DistributedContext(rank, 2))
    (folder / f"rank{rank}").write_bytes(pickle.dumps(results))


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    settings = {
        # 31 training images in batches of 16 and 15: the ranks' shares differ, and so do their micro-batches.
        "uneven": PLAIN_NET
        | {"augment": "affine", "l1": 1e-3, "class_weights": "balanced", "micro_batch": 7},
        "tiny batches": PLAIN_NET | {"batch_size": 3, "lr": 1e-3},
        "batch norm": {"head": "batchnorm"},
    }
    jobs = {name: toy_job(folder, s, count=49, send_model_above=ANY_SCORE) for name, s in settings.items()}
    jobs["one test image"] = replace(jobs["uneven"], test=jobs["uneven"].test[:1])
    jobs["one small GPU"] = jobs["uneven"]
    (folder / "jobs").write_bytes(pickle.dumps(jobs))
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("GLOO_SOCKET_IFNAME", "lo")
        torch.multiprocessing.spawn(rank_main, (folder,), nprocs=2)
    return jobs, [pickle.loads((folder / f"rank{rank}").read_bytes()) for rank in range(2)]


@pytest.mark.parametrize("name", ["uneven", "tiny batches", "one test image", "one small GPU"])
def test_two_ranks_match_one_worker_at_the_same_global_batch(trained, name):
    jobs, (first, _) = trained
    (epochs, outcome), (our_epochs, ours) = finish(jobs[name]), first[name]
    np.testing.assert_allclose(numbers(our_epochs), numbers(epochs), atol=1e-5)
    assert [epoch.train_accuracy for epoch in our_epochs] == [epoch.train_accuracy for epoch in epochs]
    weights = [safetensors.torch.load(result.model) for result in (ours, outcome)]
    torch.testing.assert_close(*weights, atol=1e-5, rtol=1e-4)
    assert ours.predictions["test"].rows.tolist() == jobs[name].test.tolist()
    np.testing.assert_allclose(ours.predictions["test"].loss, outcome.predictions["test"].loss, atol=1e-5)


def test_every_rank_scores_with_the_model_that_is_saved(trained):
    _, (first, second) = trained
    assert first["batch norm"][1].model == second["batch norm"][1].model


def test_every_rank_takes_the_micro_batch_that_fits_the_smallest_gpu(trained):
    assert [results["one small GPU"][1].micro_batch for results in trained[1]] == [2, 2]


def test_shares_hold_each_row_once():
    for size in range(1, 9):
        for count in range(30):
            rows = list(range(count))
            assert [
                row for rank in range(size) for row in rows[DistributedContext(rank, size).share(count)]
            ] == rows
