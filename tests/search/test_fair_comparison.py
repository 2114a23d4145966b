"""The rules of a fair comparison in docs/study-file.md."""

import shutil
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from PIL import Image

from orchestrator.driver.progress import View
from orchestrator.errors import UserError
from orchestrator.hashing import seed_of
from orchestrator.ledger.models import WEIGHTS, read_card
from orchestrator.terminal import say
from orchestrator.training.inputs import Images
from tests.scripted import by_dropout, scripted
from tests.toys import finish, numbers, sweep_here, toy_job, toy_study

DROPOUT = {"dropout": {"low": 0.0, "high": 0.9}}


def test_only_repeats_are_given_the_test_images(toy_images, tmp_path):
    results, jobs = sweep_here(
        toy_study(toy_images, search=DROPOUT, trials=3, repeats=2), tmp_path, by_dropout
    )
    assert [job.test is not None for _, job in jobs] == [False] * 3 + [True] * 2
    assert all(not {*job.train, *job.validation} & {*jobs[-1][1].test} for _, job in jobs)
    assert results.trials.test_accuracy.notna().tolist() == [False] * 3 + [True] * 2


def test_test_images_are_read_once_at_the_end_and_sway_nothing(tmp_path, monkeypatch):
    read, fetch = [], Images.fetch
    monkeypatch.setattr(
        Images, "fetch", lambda self, rows, *rest: read.extend(rows) or fetch(self, rows, *rest)
    )
    job = toy_job(tmp_path, {"epochs": 3})
    epochs, _ = finish(job)
    assert read[-9:] == list(job.test)
    assert not set(read[:-9]) & set(job.test)
    relabelled = np.where(np.isin(np.arange(48), job.test), 0, job.labels)
    assert numbers(finish(replace(job, labels=relabelled))[0]) == numbers(epochs)


def test_and_2_the_winner_leads_the_first_cohort_on_validation(toy_images, tmp_path):
    worker = scripted(
        lambda job, epoch: job.recipe.dropout + 0.3 * (job.recipe.split == "80/20"),
        test=lambda job: 1 - job.recipe.dropout,
    )
    study = toy_study(toy_images, compare={"dropout": [0.1, 0.6], "split": ["60/40", "80/20"]}, repeats=2)
    results, jobs = sweep_here(study, tmp_path, worker)
    ranked = results.summary[["split", "dropout", "rank"]].values.tolist()
    assert ranked == [["60/40", 0.6, 1], ["60/40", 0.1, 2], ["80/20", 0.6, 1], ["80/20", 0.1, 2]]
    assert read_card(tmp_path / "model").arm == results.winner == "dropout=0.6, split=60/40"
    first_seed = next(trial.seed for trial, _ in jobs if trial.number == 0)
    assert (tmp_path / "model" / WEIGHTS).read_bytes() == b"%d" % first_seed
    assert len(list((tmp_path / "models").iterdir())) == 4


def test_ties_go_to_the_lower_loss(toy_images, tmp_path):
    worker = scripted(lambda job, epoch: 1.0, loss=lambda job: 1 - job.recipe.dropout)
    study = toy_study(toy_images, compare={"dropout": [0.1, 0.6, 0.3]})
    assert sweep_here(study, tmp_path, worker)[0].winner == "dropout=0.6"


def test_a_cohort_has_one_test_set_and_test_sets_nest(toy_images, tmp_path):
    study = toy_study(
        toy_images, compare={"dropout": [0.1, 0.6], "split": ["80/20", "70/30", "60/40"]}, repeats=2
    )
    tests = {(job.recipe.split, frozenset(job.test)) for _, job in sweep_here(study, tmp_path, by_dropout)[1]}
    large, middle, small = (rows for _, rows in sorted(tests))
    assert small < middle < large


@pytest.mark.parametrize(("split", "draws"), [("80/20", 4), ("70/10/20", 1)])
def test_seeds_and_validation_draws_are_shared(toy_images, tmp_path, split, draws):
    study = toy_study(
        toy_images, {"split": split}, compare={"l1": [0, 1]}, search=DROPOUT, trials=2, repeats=3
    )
    _, jobs = sweep_here(study, tmp_path, by_dropout)
    repeats = {
        (trial.number, job.seed, tuple(job.validation)) for trial, job in jobs if trial.stage.name == "repeat"
    }
    searches = [job for trial, job in jobs if trial.stage.name == "search"]
    assert len(repeats) == len({seed for _, seed, _ in repeats} - {job.seed for job in searches}) == 3
    assert len({tuple(job.validation) for job in searches}) == 1
    assert len({tuple(job.validation) for _, job in jobs}) == draws


def test_splits_are_stratified_and_groups_stay_whole(toy_images, tmp_path):
    data = shutil.copytree(toy_images, tmp_path / "data")
    Image.open(data / "rust/leaf0_0.png").rotate(90).save(data / "rust/turned.png")
    shutil.copy(data / "rust/leaf9_19.png", data / "healthy/twice.png")
    study = toy_study({"source": str(data), "group_pattern": r"\w+/leaf\d+"}, repeats=3)
    _, jobs = sweep_here(study, tmp_path / "out", by_dropout)
    images = pd.read_csv(tmp_path / "out/images.csv")
    assert set(images.path[images.excluded.notna()]) == {"rust/leaf9_19.png", "healthy/twice.png"}
    used = images[images.excluded.isna()]
    leaves = used.path.str.replace("turned", "leaf0_").str.split("_").str[0]
    assert (used.groupby(leaves)["split 80/20"].nunique() == 1).all()
    assert used[used["split 80/20"] == "test"].label.value_counts().between(3, 5).tolist() == [True] * 3
    for _, job in jobs:
        assert sum(leaves.iloc[rows].nunique() for rows in (job.train, job.validation, job.test)) == 30


@pytest.mark.parametrize("pruner", ["halving", "median", "hyperband"])
def test_pruning_waits_at_first_spares_repeats_and_stays_within_the_arm(toy_images, tmp_path, pruner):
    # One arm is far worse throughout, and repeats score lowest of all.
    worker = scripted(lambda job, epoch: (job.recipe.dropout / 10 + job.recipe.l1) * (job.test is None))
    keys = {
        "compare": {"l1": [0.8, 0]},
        "search": DROPOUT,
        "trials": 12,
        "sampler": "random",
        "pruner": pruner,
    }
    trials = sweep_here(toy_study(toy_images, {"epochs": 20}, **keys), tmp_path, worker)[0].trials
    pruned = trials[trials.status == "pruned"]
    assert pruned.epochs_run.min() == 6
    assert set(pruned.stage) == {"search"}
    assert pruned.val_accuracy.isna().all()
    strong, weak = (arm.epochs_run.tolist() for _, arm in trials.groupby("arm"))
    assert strong == weak


def test_a_pruned_score_is_not_chosen(toy_images, tmp_path):
    # The third trial beats the first, but is pruned against the second, which fails in the end.
    levels, order = (0.5, 0.9, 0.8), {}

    def score(job, epoch):
        level = levels[order.setdefault(job.recipe.dropout, len(order))]
        return None if (level, epoch) == (0.9, 10) else level

    study = toy_study(toy_images, {"epochs": 10}, search=DROPOUT, trials=3, sampler="random")
    results, _ = sweep_here(study, tmp_path, scripted(score))
    assert results.trials.status.tolist() == ["complete", "failed", "pruned", "complete"]
    assert results.summary.dropout[0] == results.trials.dropout[0]


@pytest.mark.parametrize(
    "search", [{"split": ["80/20"]}, {"validation": {"low": 0.1, "high": 0.3}}, {"grouping": ["none"]}]
)
def test_cohort_settings_cannot_be_searched(toy_images, tmp_path, search):
    for keys in ({"search": search}, {"overrides": [{"when": {}, "search": search}]}):
        with pytest.raises(UserError, match="cannot be searched"):
            sweep_here(toy_study(toy_images, **keys), tmp_path)


def test_failures_are_counted_and_rank_last(toy_images, tmp_path):
    fates = iter([None, 0.9, 0.9])

    def validation(job, epoch):
        return {0.1: lambda: next(fates), 0.2: lambda: 0.5, 0.3: lambda: None}[job.recipe.dropout]()

    study = toy_study(toy_images, {"epochs": 1}, compare={"dropout": [0.3, 0.1, 0.2]}, repeats=3)
    results, _ = sweep_here(study, tmp_path, scripted(validation))
    assert results.summary[["dropout", "n", "failed"]].values.tolist() == [
        [0.2, 3, 0],
        [0.1, 2, 1],
        [0.3, 0, 3],
    ]
    assert results.failures == {"dropout=0.3": "diverged as scripted"}
    assert (results.trials.status == "failed").sum() == 4


def test_a_trial_that_diverges_late_never_wins(toy_images, tmp_path):
    worker = scripted(
        lambda job, epoch: None if (job.recipe.dropout, epoch) == (0.9, 2) else job.recipe.dropout
    )
    study = toy_study(toy_images, search={"dropout": [0.9, 0.2, 0.4]}, sampler="grid", pruner="none")
    summary = sweep_here(study, tmp_path, worker)[0].summary
    assert summary[["dropout", "search_failed"]].values.tolist() == [[0.4, 1]]


def test_the_same_study_gives_the_same_numbers(toy_images, tmp_path):
    study = toy_study(toy_images, search=DROPOUT, trials=6)
    first, second, other = (
        sweep_here(study | {"seed": seed}, tmp_path / name)[0].trials.drop(columns="seconds")
        for name, seed in (("a", 0), ("b", 0), ("c", 1))
    )
    pd.testing.assert_frame_equal(first, second, check_exact=True)
    assert first.val_loss.iloc[-1] != other.val_loss.iloc[-1]


def test_a_short_trial_is_not_judged_against_a_long_ones_later_epoch(toy_images, tmp_path):
    search = {"epochs": [5, 50], "dropout": [0.1, 0.2, 0.3]}
    study = toy_study(toy_images, search=search, sampler="grid", repeats=0)
    results, _ = sweep_here(study, tmp_path, scripted(lambda job, epoch: epoch / 100))
    assert set(results.trials.status) == {"complete"}


def test_arms_are_ranked_on_the_repeats_that_they_share(toy_images, tmp_path):
    scores = {0.1: [0.93], 0.2: [0.95, 0.88, 0.89]}

    def run(repeats, dropouts):
        seeds = [seed_of("repeat", 0, number) for number in range(3)]

        def score(job, epoch):
            if seeds.index(job.seed) >= len(scores[job.recipe.dropout]):
                raise KeyboardInterrupt
            return scores[job.recipe.dropout][seeds.index(job.seed)]

        sweep_here(
            toy_study(toy_images, compare={"dropout": dropouts}, repeats=repeats), tmp_path, scripted(score)
        )

    run(3, [0.2])
    with pytest.raises(KeyboardInterrupt):
        run(3, [0.1, 0.2])
    assert pd.read_csv(tmp_path / "summary.csv")[["dropout", "n"]].values.tolist() == [[0.2, 3], [0.1, 1]]
    assert read_card(tmp_path / "model").arm == "dropout=0.2"


def test_the_best_score_so_far_says_what_it_rests_on(toy_images, tmp_path, capsys, monkeypatch):
    hear = View.hear
    monkeypatch.setattr(View, "hear", lambda view, *news: hear(view, *news) or say(view._best()))
    worker = scripted(lambda job, epoch: 0.9 if job.test is None else 0.7)
    sweep_here(toy_study(toy_images, search=DROPOUT, trials=1, repeats=2), tmp_path, worker)
    said = capsys.readouterr().out
    assert "90.00% (its luckiest trial; repeats tend to score lower)" in said
    assert "70.00% (mean of 2 repeats)" in said
