"""What the sampler and the pruner make of the trials before."""

import math

import pytest

from orchestrator.driver.plan import make_plan
from orchestrator.search.optuna_search import Search
from tests.scripted import by_dropout, scripted
from tests.toys import sweep_here, toy_study


def test_tpe_keeps_away_from_rates_that_diverged(toy_images, tmp_path):
    diverging = scripted(
        lambda job, epoch: None if job.recipe.lr > 1e-3 else 0.9 - abs(math.log10(job.recipe.lr) + 4) / 10
    )
    search = {"lr": {"low": 1e-5, "high": 1.0, "log": True}}
    study = toy_study(toy_images, search=search, trials=40, repeats=0, pruner="none")
    results, _ = sweep_here(study, tmp_path, diverging)
    assert (
        results.trials.status[20:] == "failed"
    ).mean() < 0.5  # At random it is 0.6, and unaware of them 1.


def test_one_poor_epoch_does_not_end_the_leader(toy_images, tmp_path):
    def score(job, epoch):
        return 0.1 if job.recipe.dropout == 0.4 and epoch in (2, 4, 8) else job.recipe.dropout

    search = {"dropout": [0.2, 0.25, 0.3, 0.35, 0.4]}
    study = toy_study(toy_images, {"epochs": 10}, search=search, sampler="grid", repeats=0)
    trials = sweep_here(study, tmp_path, scripted(score))[0].trials
    assert trials.dropout[0] != 0.4 and (trials.status == "pruned").any()
    assert trials.status[trials.dropout == 0.4].item() == "complete"


@pytest.mark.parametrize("sampler", ["tpe", "random", "grid"])
@pytest.mark.parametrize(
    ("search", "recipes"),
    [
        ({"dropout": [0.1, 0.2, 0.3]}, 3),
        ({"dropout": {"low": 0.1, "high": 0.4, "step": 0.1}, "batch_size": {"low": 4, "high": 5}}, 8),
        ({"lr": [None, 3e-3], "patience": [None, 1, 50]}, 2),
        ({"dropout": {"low": 0, "high": 0.9, "step": 0.1}, "l1": [0, 1]}, 10),
    ],
)
def test_no_recipe_is_tried_twice(toy_images, tmp_path, sampler, search, recipes):
    study = toy_study(toy_images, search=search, sampler=sampler, repeats=0)
    sweep_here(study | {"trials": 2}, tmp_path, by_dropout)
    results, _ = sweep_here(study | {"trials": 10}, tmp_path, by_dropout)
    assert len(results.trials.drop_duplicates(list(search))) == len(results.trials) == recipes
    assert not results.summary.provisional[0]


def test_a_running_recipe_is_not_asked_for_again(toy_images):
    plan = make_plan(toy_study(toy_images, search={"dropout": [0.1, 0.2, 0.3]}))
    search = Search(plan.study, *plan.arms[0], [])
    assert sorted(search.ask(number)[0]["dropout"] for number in range(3)) == [0, 1, 2]


@pytest.mark.parametrize(
    ("search", "first"),
    [
        (
            {"lr": {"low": 1e-4, "high": 1e-2}, "optimizer": ["sgd", "adamw"]},
            {"lr": 3e-3, "optimizer": "adamw"},
        ),
        ({"dropout": {"low": 0, "high": 0.8, "step": 0.1}, "l1": [1, 2]}, {"dropout": 0.2}),
    ],
)
def test_the_first_trial_is_the_default_recipe_as_far_as_the_space_holds_it(
    toy_images, tmp_path, search, first
):
    _, jobs = sweep_here(toy_study(toy_images, search=search, trials=6, repeats=0), tmp_path, by_dropout)
    assert jobs[0][1].recipe.model_dump(include=set(first)) == first
    usual = "default" if len(first) == len(search) else "random"
    assert [trial.sampler for trial, _ in jobs][:5] == [usual, "random", "random", "random", "tpe"]


def test_workers_are_spread_over_the_arms_first(toy_images, tmp_path):
    """One arm is far ahead, and still gets its share of the workers, which leaves both samplers more to learn."""
    study = toy_study(
        toy_images, compare={"l1": [0, 1]}, search={"dropout": {"low": 0, "high": 0.9}}, repeats=0
    )
    sweep_here(study | {"compare": {"l1": [0]}, "trials": 6}, tmp_path, by_dropout)
    started = []

    def start_four(controller, *_):
        started.extend(controller.start()[1].recipe.l1 for _ in range(4))

    sweep_here(study | {"trials": 20}, tmp_path, scheduler=start_four)
    assert sorted(started) == [0, 0, 1, 1]
