"""The same command again does only what is missing."""

import itertools
import shutil
import sqlite3
import time
from contextlib import closing
from dataclasses import replace

import pytest
from PIL import Image

from orchestrator.errors import UserError
from orchestrator.ledger.models import read_card
from orchestrator.ledger.store import read_study
from orchestrator.runtime.capacity import Capacity
from orchestrator.study.defaults import Defaults
from orchestrator.study.recipe import Recipe
from orchestrator.training.job import OUT_OF_MEMORY, Outcome, Update
from orchestrator.training.loop import Trainer
from orchestrator.training.trial import run_trial
from tests.data.pictures import class_paths, write
from tests.scripted import by_dropout, scripted
from tests.toys import CPU, sweep_here, toy_study

SEARCH = {"search": {"dropout": {"low": 0.0, "high": 0.9}}}


def ran(study, out, worker=by_dropout, **options):
    return [(trial.stage.name, trial.number) for trial, _ in sweep_here(study, out, worker, **options)[1]]


def stopping_after(updates, worker):
    count = itertools.count()

    def stopping(job):
        for update in worker(job):
            if next(count) == updates:
                raise KeyboardInterrupt
            yield update

    return stopping


def test_only_what_is_new_is_run(toy_images, tmp_path):
    study = toy_study(toy_images, compare={"l1": [0]}, trials=2, **SEARCH)
    assert ran(study, tmp_path) == [("search", 0), ("search", 1), ("repeat", 0)]
    assert ran(study, tmp_path) == ran(tmp_path / "study.yaml", tmp_path) == []
    assert ran(study | {"repeats": 2}, tmp_path) == [("repeat", 1)]
    assert len(ran(study | {"compare": {"l1": [0, 1]}}, tmp_path)) == 3


def test_a_new_best_recipe_gets_new_repeats_and_the_old_ones_stay_stored(toy_images, tmp_path):
    study = toy_study(toy_images, trials=2, pruner="none", **SEARCH)
    ran(study, tmp_path, scripted(lambda job, epoch: 0.5))
    results, jobs = sweep_here(study | {"trials": 3}, tmp_path, scripted(lambda job, epoch: 0.9))
    assert [(trial.stage.name, trial.number) for trial, _ in jobs] == [("search", 2), ("repeat", 0)]
    assert results.trials.dropout[:3].nunique() == 3
    assert (len(results.trials), len(read_study(tmp_path).trials)) == (4, 5)
    assert ran(study, tmp_path) == []
    assert read_card(tmp_path / "model").trial == 3


@pytest.mark.parametrize(
    ("edit", "reason"),
    [
        ("train.epochs=3", "epochs"),
        ("seed=1", "seed"),
        ("metric=loss", "metric"),
        ("search.dropout.high=0.5", "dropout"),
    ],
)
def test_a_changed_arm_starts_afresh_and_says_why(toy_images, tmp_path, capsys, edit, reason):
    study = toy_study(toy_images, trials=1, **SEARCH)
    ran(study, tmp_path)
    assert len(ran(study, tmp_path, set=[edit])) == 2
    assert f"afresh, because of a change in {reason}." in capsys.readouterr().out


def test_content_counts_and_place_does_not(toy_images, tmp_path, capsys):
    data = shutil.copytree(toy_images, tmp_path / "data")
    (tmp_path / "index.py").write_text("def red(image):\n    return image[..., 0]\n")
    ran(toy_study(toy_images, {"preprocess": f"{tmp_path}/index.py:red"}), tmp_path / "out")
    out = (tmp_path / "out").rename(tmp_path / "moved")
    assert ran(out / "study.yaml", out, data=data) == []
    assert (out / "model/preprocess.py").read_text() == (tmp_path / "index.py").read_text()

    study = toy_study(data, {"preprocess": f"{tmp_path}/index.py:red"})
    (tmp_path / "index.py").write_text("def red(image):\n    return image[..., 1]\n")
    (_, edited), *_ = sweep_here(study, out, by_dropout)[1]
    Image.effect_noise((32, 32), 80).save(data / "rust/leaf0_0.png")
    (_, changed), *_ = sweep_here(study, out, by_dropout)[1]
    said = capsys.readouterr().out
    assert "change in preprocess" in said and "change in the images" in said
    assert edited.pixels != changed.pixels


@pytest.mark.parametrize("stop", [1, 7, 12, 17])
def test_an_interrupted_search_ends_as_an_uninterrupted_one(toy_images, tmp_path, stop):
    study = toy_study(toy_images, {"epochs": 5}, trials=8, repeats=2, **SEARCH)
    whole, _ = sweep_here(study, tmp_path / "whole", by_dropout)
    with pytest.raises(KeyboardInterrupt):
        ran(study, tmp_path / "cut", stopping_after(stop, by_dropout))
    assert (tmp_path / "cut/summary.csv").exists()
    assert sweep_here(study, tmp_path / "cut", by_dropout)[0].trials.equals(whole.trials)
    assert not list((tmp_path / "cut/checkpoints").iterdir())


@pytest.mark.parametrize("damage", [b"", b"not a checkpoint"])
def test_a_damaged_checkpoint_is_not_used(toy_images, tmp_path, damage):
    study = toy_study(toy_images, {"epochs": 5})
    with pytest.raises(KeyboardInterrupt):
        ran(study, tmp_path, stopping_after(3, by_dropout))
    (tmp_path / "checkpoints/1.checkpoint").write_bytes(damage)
    assert sweep_here(study, tmp_path, by_dropout)[1][0][1].checkpoint is None
    assert [epoch.epoch for epoch in read_study(tmp_path).trials[0].epochs] == [1, 2, 3, 4, 5]


def test_the_piece_size_is_said_and_kept(toy_images, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(Capacity, "micro_batch", lambda *_: 6)
    ran(toy_study(toy_images), tmp_path)
    assert "pieces of at most 6 images" in capsys.readouterr().out
    monkeypatch.undo()
    assert sweep_here(toy_study(toy_images, repeats=2), tmp_path, by_dropout)[
        0
    ].trials.micro_batch.tolist() == [6, 6]


def test_a_grid_visits_each_point_once(toy_images, tmp_path):
    search = {"dropout": {"low": 0.2, "high": 0.8, "step": 0.3}, "optimizer": ["adamw", "sgd"]}
    study = toy_study(toy_images, search=search, sampler="grid", repeats=0)
    ran(study | {"trials": 2}, tmp_path)
    trials = sweep_here(study, tmp_path, by_dropout)[0].trials
    assert sorted(zip(trials.dropout, trials.optimizer, strict=True)) == list(
        itertools.product([0.2, 0.5, 0.8], ["adamw", "sgd"])
    )


def test_the_network_and_the_pixels_can_be_searched(toy_images, tmp_path):
    search = {
        "model": ["test_resnet", "test_byobnet"],
        "image_size": [32, 40],
        "preprocess": ["color", "ngbvi"],
    }
    results, jobs = sweep_here(toy_study(toy_images, {"epochs": 1}, search=search, sampler="grid"), tmp_path)
    assert results.trials.status.tolist() == ["complete"] * 9
    assert len({job.pixels for _, job in jobs}) == 4


def test_a_time_limit_leaves_a_tested_model(toy_images, tmp_path, monkeypatch):
    clock = [time.time()]
    monkeypatch.setattr(time, "time", lambda: clock[0])

    def slow(job):
        for update in by_dropout(job):
            clock[0] += update.seconds
            yield update

    study = toy_study(
        toy_images, compare={"l1": [0, 1]}, trials=100, repeats=3, time_limit="40s", pruner="none", **SEARCH
    )
    results, _ = sweep_here(study, tmp_path, slow)
    assert results.summary[["n", "provisional"]].values.tolist() == [[1, True]] * 2
    assert read_card(tmp_path / "model").stage == "repeat"
    assert not results.failures


def test_a_time_limit_inside_the_first_trial_leaves_its_best_epoch(toy_images, tmp_path, monkeypatch):
    def late(job):
        for update in run_trial(replace(job, checkpoint_seconds=0), CPU):
            if update.epochs:
                monkeypatch.setattr(time, "time", lambda: job.deadline + 1)
            yield update

    results, _ = sweep_here(toy_study(toy_images, {"epochs": 50}, time_limit="1h"), tmp_path, late)
    assert results.trials.empty
    assert read_card(tmp_path / "model").trial == 1


def test_smoke_runs_every_arm_through_both_stages_in_a_folder_of_its_own(toy_images, tmp_path):
    study = toy_study(
        toy_images, {"epochs": 40}, compare={"image_size": [128, 160]}, trials=9, repeats=9, **SEARCH
    )
    results, jobs = sweep_here(study, tmp_path / "out", smoke=True)
    assert sorted(results.trials.stage) == ["repeat"] * 2 + ["search"] * 2
    assert {(job.recipe.epochs, job.recipe.image_size, len(job.labels)) for _, job in jobs} == {(1, 64, 15)}
    assert [folder.name for folder in tmp_path.iterdir()] == ["out-smoke"]


def test_folders_that_are_not_ours_to_write_are_refused(toy_images, tmp_path):
    study = toy_study(toy_images)
    (tmp_path / "summary.csv").write_text("mine")
    with pytest.raises(UserError, match="not a study's"):
        ran(study, tmp_path)
    with pytest.raises(UserError, match="inside the data"):
        ran(study, toy_images / "runs")
    with pytest.raises(UserError, match="Another sweep"):
        ran(study, tmp_path / "out", lambda job: ran(study, tmp_path / "out"))
    sqlite3.connect(tmp_path / "out/ledger.db").execute("PRAGMA user_version = 99").close()
    with pytest.raises(UserError, match="format version 99"):
        ran(study, tmp_path / "out")


def test_an_arm_has_a_model_while_its_new_best_recipe_awaits_its_repeat(toy_images, tmp_path):
    study = toy_study(toy_images, trials=1, pruner="none", **SEARCH)
    ran(study, tmp_path, scripted(lambda job, epoch: 0.5))
    with pytest.raises(KeyboardInterrupt):
        ran(study | {"trials": 3}, tmp_path, stopping_after(4, scripted(lambda job, epoch: 0.9)))
    assert read_card(tmp_path / "model").trial == 3


def test_the_last_epoch_before_a_time_limit_is_kept(toy_images, tmp_path, monkeypatch):
    validate, clock = Trainer._validate, time.time

    def an_hour_long(*arguments):
        now = time.time()
        monkeypatch.setattr(time, "time", lambda: now + 3600)
        return validate(*arguments)

    monkeypatch.setattr(Trainer, "_validate", an_hour_long)
    for kept in (1, 2):
        monkeypatch.setattr(time, "time", clock)
        sweep_here(toy_study(toy_images, {"epochs": 3}, time_limit="30m"), tmp_path)
        assert [trial.safe_epochs for trial in read_study(tmp_path).trials] == [kept]


def test_a_trial_that_met_a_full_card_is_tried_again_and_a_diverged_one_is_not(toy_images, tmp_path):
    errors = ["diverged in epoch 1", f"{OUT_OF_MEMORY}; run again"]
    study = toy_study(toy_images, repeats=2)
    sweep_here(study, tmp_path, lambda job: [Update(outcome=Outcome("failed", errors.pop()))])
    results, jobs = sweep_here(study, tmp_path, by_dropout)
    assert len(jobs) == 1 and results.trials.status.tolist() == ["complete", "failed"]


@pytest.mark.parametrize(
    ("train", "used"), [({}, 40), ({"split": "80/20"}, 46), ({"split": "given", "grouping": "none"}, 46)]
)
def test_copies_across_given_parts_are_dropped_only_where_they_would_leak(tmp_path, train, used):
    write(
        tmp_path / "data",
        class_paths("train/", numbers=range(15)) + class_paths("test/", numbers=range(12, 20)),
    )
    _, [(_, job)] = sweep_here(toy_study(tmp_path / "data", train), tmp_path / "out", by_dropout)
    assert len(job.train) + len(job.validation) + len(job.test) == used


@pytest.mark.parametrize(
    "error",
    [
        "RuntimeError: cuDNN error: CUDNN_STATUS_ALLOC_FAILED",
        "DistBackendError: NCCL error",
        "RuntimeError: [enforce fail at alloc_cpu.cpp:127] DefaultCPUAllocator: can't allocate memory",
    ],
)
def test_a_failure_that_was_the_machines_is_tried_again(toy_images, tmp_path, error):
    sweep_here(toy_study(toy_images), tmp_path, lambda job: [Update(outcome=Outcome("failed", error))])
    assert ran(toy_study(toy_images), tmp_path) == [("repeat", 0)]


def test_a_release_with_other_defaults_leaves_stored_arms_as_they_are(toy_images, tmp_path, monkeypatch):
    study = toy_study(toy_images, compare={"l1": [0]})
    ran(study, tmp_path / "old")
    later = Defaults(recipe=Recipe(dropout=0.4), lr=dict.fromkeys(Defaults().lr, 0.5))
    for name in ("recipe", "lr"):
        monkeypatch.setattr(Defaults.model_fields[name], "default", getattr(later, name))
    Defaults.model_rebuild(force=True)
    try:
        results, jobs = sweep_here(study | {"compare": {"l1": [0, 1]}}, tmp_path / "old", by_dropout)
        fresh, _ = sweep_here(study, tmp_path / "new", by_dropout)
    finally:
        monkeypatch.undo()
        Defaults.model_rebuild(force=True)
    assert [job.recipe.l1 for _, job in jobs] == [1]
    assert results.trials[["dropout", "lr"]].values.tolist() == [[0.2, 3e-3]] * 2
    assert fresh.trials[["dropout", "lr"]].values.tolist() == [[0.4, 0.5]]


def test_a_setting_that_was_added_since_leaves_stored_arms_as_they_are(toy_images, tmp_path):
    ran(toy_study(toy_images), tmp_path)
    with closing(sqlite3.connect(tmp_path / "ledger.db")) as db, db:
        db.execute("UPDATE arms SET record = json_remove(record, '$.recipe.l2', '$.identity.l2')")
        db.execute("UPDATE trials SET record = json_remove(record, '$.recipe.l2')")
        db.execute("UPDATE study SET value = json_remove(value, '$.recipe.l2', '$.train.l2')")
    assert ran(toy_study(toy_images), tmp_path) == []
    assert ran(toy_study(toy_images, {"l2": 1}), tmp_path) == [("repeat", 0)]


def test_the_defaults_follow_the_size_that_the_data_had_at_first(
    toy_images, toy_weights, tmp_path, monkeypatch
):
    def chosen(out):
        study = toy_study(toy_images, {"init": "transfer", "weights": toy_weights})
        results, jobs = sweep_here(study, tmp_path / out, by_dropout)
        return *results.trials.loc[0, ["label_smoothing", "head_lr_scale"]], len(jobs)

    assert chosen("small") == (0, 1, 1)
    monkeypatch.setattr("orchestrator.study.defaults.MANY_IMAGES", 60)
    assert (chosen("small"), chosen("large")) == ((0, 1, 0), (0.1, 10, 1))
