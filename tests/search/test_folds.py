"""Cross-validation tests every image once in each repeat, and no image chooses anything for its own fold."""

import shutil

import numpy as np
import pandas as pd
import pytest
from PIL import Image

from orchestrator.errors import UserError
from orchestrator.ledger.standings import ranking, winner
from orchestrator.ledger.store import read_study
from tests.scripted import by_dropout, scripted
from tests.toys import picture, sweep_here, toy_study, write_images

SEARCH = {"search": {"dropout": [0.1, 0.2, 0.3]}, "pruner": "none"}


def test_each_image_is_tested_once_in_each_repeat_with_its_leaf(toy_images, tmp_path):
    data = {"source": str(toy_images), "group_pattern": r"\w+/leaf\d+"}
    worker = scripted(lambda job, _: 0.5, test=lambda job: 0.5 if 0 in job.test else 1)
    results, jobs = sweep_here(toy_study(data, {"split": "5 folds"}, repeats=2), tmp_path, worker)
    images = pd.read_csv(tmp_path / "images.csv")
    folds = images["split 5-fold"]
    assert (folds.groupby(images.group).nunique() == 1).all()
    assert pd.crosstab(folds, images.label).to_dict("split")["data"] == [[4, 4, 4]] * 5
    for trial, job in jobs:
        assert job.test.tolist() == np.flatnonzero(folds == trial.fold + 1).tolist()
        assert sorted([*job.train, *job.validation, *job.test]) == list(range(60))
    assert len(jobs) == 10 and results.summary[["n", "test_accuracy_mean"]].values.tolist() == [[2, 0.9]]
    assert len(list((tmp_path / "models").iterdir())) == 1
    assert not sweep_here(toy_study(data, {"split": "5-fold"}, repeats=2), tmp_path, worker)[1]


def test_no_test_image_reaches_the_choice_of_its_folds_recipe(toy_images, tmp_path):
    """Any trial that reads image 0 loves the highest dropout, so far that it would win a vote of all the folds."""

    def score(job, epoch):
        return 3 * job.recipe.dropout if 0 in (*job.train, *job.validation) else 0.2 - job.recipe.dropout / 10

    _, jobs = sweep_here(toy_study(toy_images, {"split": "3-fold"}, **SEARCH), tmp_path, scripted(score))
    repeats = {trial.fold: job for trial, job in jobs if job.test is not None}
    assert sorted((0 in job.test, job.recipe.dropout) for job in repeats.values()) == [
        (False, 0.3),
        (False, 0.3),
        (True, 0.1),
    ]
    for trial, job in jobs:
        assert not {*job.train, *job.validation} & {*repeats[trial.fold].test}


def test_with_shuffled_labels_a_searched_study_scores_at_chance(toy_weights, tmp_path):
    files = sorted(write_images(tmp_path / "data", per_class=60).glob("*/*"))
    for number, index in enumerate(np.random.default_rng(0).permutation(len(files))):
        files[index].rename(files[number].parent / f"{number * 7919 % 1000}.png")
    train = {"split": "5-fold", "init": "transfer", "weights": toy_weights, "freeze": True, "augment": "none"}
    study = toy_study(tmp_path / "data", train | {"head": "multiscale", "epochs": 6}, **SEARCH)
    summary = sweep_here(study, tmp_path / "out")[0].summary
    assert summary.test_accuracy_mean[0] == pytest.approx(1 / 3, abs=0.1)


def test_folds_are_pruned_and_resumed_like_other_trials(toy_images, tmp_path):
    study = toy_study(
        toy_images,
        {"split": "2-fold", "epochs": 5},
        search={"dropout": {"low": 0, "high": 0.9}},
        final_fit=True,
    )
    whole, jobs = sweep_here(study, tmp_path / "whole", by_dropout)
    assert {trial.fold for trial, _ in jobs if trial.status == "pruned"} == {0, 1}

    def stopping(job):
        if job.test is not None and 0 in job.test:
            raise KeyboardInterrupt
        return by_dropout(job)

    with pytest.raises(KeyboardInterrupt):
        sweep_here(study, tmp_path / "cut", stopping)
    assert not winner(ranking(read_study(tmp_path / "cut"))).complete
    assert sweep_here(study, tmp_path / "cut", by_dropout)[0].trials.equals(whole.trials)


def test_folds_stay_put_when_photos_are_added(toy_images, tmp_path):
    data = shutil.copytree(toy_images, tmp_path / "data")

    def folds():
        sweep_here(toy_study(data, {"split": "4-fold"}), tmp_path / "out", by_dropout)
        return pd.read_csv(tmp_path / "out/images.csv").set_index("path")["split 4-fold"]

    before, random = folds(), np.random.default_rng(5)
    for name in "abcdefgh":
        Image.fromarray(picture(2, random)).save(data / f"rust/{name}.png")
    after = folds()
    assert after[before.index].equals(before)
    assert after.filter(like="rust").value_counts().tolist() == [7] * 4


@pytest.mark.parametrize(
    ("split", "said"), [("1-fold", "from 2 to 100"), ("61-fold", "cannot fill 61 folds")]
)
def test_too_few_or_too_many_folds_are_refused(toy_images, tmp_path, split, said):
    with pytest.raises(UserError, match=said):
        sweep_here(toy_study(toy_images, {"split": split}), tmp_path)


def test_a_fold_may_test_a_single_class(tmp_path):
    data = write_images(tmp_path / "data", ("healthy", "rust"), per_class=30)
    for file in sorted(data.glob("rust/*"))[7:]:
        file.unlink()
    results, _ = sweep_here(toy_study(data, {"split": "10-fold"}), tmp_path / "out", by_dropout)
    assert results.trials.test_auc.isna().any() and results.summary.test_auc_mean.notna().all()
