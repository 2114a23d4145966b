"""The CPU benchmark's claims to fairness: the same pixels, and no time for a contender that did too little."""

import importlib
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from orchestrator.data.preprocess import ngbvi
from orchestrator.driver.plan import make_plan
from orchestrator.ledger.store import read_study
from orchestrator.search.optuna_search import Search
from tests.scripted import scripted
from tests.toys import sweep_here, toy_study


@pytest.fixture
def script(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[1] / "benchmarks")
    return importlib.import_module


@pytest.fixture
def work_done(script, tmp_path):
    """Of a task of two trials of three epochs."""

    def checked(trials, **allowed):
        task = script("workloads").Task(script("workloads").Row("", (), 2, 3), 0, [], {}, {}, tmp_path)
        task.out.mkdir()
        task.report_trials(trials)
        return script("contenders").work_done(task, **{"may_prune": False} | allowed)

    return checked


@pytest.mark.parametrize(
    ("trials", "allowed", "expected"),
    [
        ([(3, 0.5), (3, 0.7)], {}, (6, 0.7)),
        ([(3, 0.5), (1, 0.9)], {"may_prune": True}, (4, 0.5)),
        ([(3, 0.5), (1, 1.0)], {"stops_when_perfect": True}, (4, 1.0)),
    ],
)
def test_only_trials_that_ran_to_their_end_give_the_best_accuracy(work_done, trials, allowed, expected):
    assert work_done(trials, **allowed) == expected


@pytest.mark.parametrize(
    ("trials", "allowed"),
    [
        ([(3, 0.5)], {"may_prune": True}),
        ([(3, 0.5), (2, 1.0)], {}),
        ([(3, 0.5), (2, 0.9)], {"stops_when_perfect": True}),
        ([(2, 0.5), (2, 0.9)], {"may_prune": True}),
        ([(3, 0.5), (0, 0.0)], {"may_prune": True}),
    ],
)
def test_a_contender_that_did_too_little_fails(script, work_done, trials, allowed):
    with pytest.raises(script("contenders").Failed, match="should have run 2 trials of 3 epochs"):
        work_done(trials, **allowed)


def test_the_baselines_compute_the_same_vegetation_index(script):
    pixels = np.random.default_rng(0).integers(0, 256, (16, 16, 3), np.uint8)
    theirs = np.asarray(script("vegetation").ngbvi(Image.fromarray(pixels)), int)
    assert np.abs(theirs - ngbvi(pixels)).max() <= 1


@pytest.mark.parametrize(("pruner", "lost"), [("none", 0), ("halving", 0.3)])
def test_the_replay_counts_a_late_winner_that_was_pruned(script, toy_images, tmp_path, pruner, lost):
    study = toy_study(toy_images, {"epochs": 10}, search={"dropout": [0.1, 0.2]}, sampler="grid", repeats=0)
    curves = {0.1: lambda epoch: 0.6, 0.2: lambda epoch: 0.09 * epoch}
    worker = scripted(lambda job, epoch: curves[job.recipe.dropout](epoch))
    sweep_here(study | {"pruner": "none"}, tmp_path, worker)
    trials = sorted(read_study(tmp_path).trials, key=lambda trial: trial.recipe.dropout)
    plan = make_plan(study | {"pruner": pruner})
    found = script("pruners").replayed(Search(plan.study, *plan.arms[0], []), trials, workers=1)
    assert found == pytest.approx((0.65 if lost else 1, lost))
