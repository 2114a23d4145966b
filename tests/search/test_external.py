"""Test sets from elsewhere are scored by every repeat, and choose nothing."""

import shutil

import numpy as np
import pandas as pd
import pytest
from PIL import Image

import orchestrator
from orchestrator.errors import UserError
from tests.inference.models import orchestrate
from tests.scripted import by_dropout, scripted
from tests.toys import picture, sweep_here, toy_study


@pytest.fixture
def field(tmp_path):
    """Five photos each of rust, of healthy leaves that look rusty, and of a class that the study lacks."""
    random = np.random.default_rng(7)
    for name in ("RUST", "Healthy", "mould"):
        (tmp_path / "field" / name).mkdir(parents=True)
        for letter in "abcde":
            Image.fromarray(picture(2, random)).save(tmp_path / "field" / name / f"{letter}.png")
    return tmp_path / "field"


def test_classes_are_matched_and_copies_left_out(toy_images, field, tmp_path, capsys):
    fresh = sorted([*field.glob("RUST/*"), *field.glob("Healthy/*")])
    shutil.copy(toy_images / "rust/leaf0_0.png", field / "RUST/same.png")
    Image.open(toy_images / "rust/leaf3_6.png").resize((64, 64)).save(field / "RUST/resaved.jpg", quality=95)
    study = toy_study(toy_images, {"epochs": 6}, external={"field": str(field)})
    results, [(_, job)] = sweep_here(study, tmp_path / "out")
    said = orchestrator.load_model(tmp_path / "out").predict(fresh).label
    right = np.mean([label == file.parent.name.lower() for label, file in zip(said, fresh, strict=True)])
    assert results.summary.external_field_accuracy_mean[0] == right < results.summary.test_accuracy_mean[0]
    assert max([*job.train, *job.validation, *job.test]) < min(job.external["external_field"])
    told = capsys.readouterr().out
    assert "10 images in 2 classes. Left out 2 images as copies" in told and "lacks (mould)" in told


@pytest.mark.parametrize("split", ["80/20", "2-fold"])
def test_adding_one_runs_only_the_tested_trials_again_and_removing_it_nothing(
    toy_images, field, tmp_path, split
):
    study = toy_study(toy_images, {"split": split}, search={"dropout": [0.1, 0.2]}, final_fit=True)
    before, _ = sweep_here(study, tmp_path / "out", by_dropout)
    results, jobs = sweep_here(study | {"external": {"field": str(field)}}, tmp_path / "out", by_dropout)
    assert {trial.stage.name for trial, _ in jobs} == {"repeat", "final"}
    assert results.summary.external_field_accuracy_mean[0] == 1
    assert not sweep_here(study | {"external": {"field": str(field)}}, tmp_path / "out", by_dropout)[1]
    after, jobs = sweep_here(study, tmp_path / "out", by_dropout)
    assert not jobs and after.summary.equals(before.summary)


def test_a_set_that_cannot_test_anything_is_refused(toy_images, field, tmp_path):
    for spec, said in (
        ({"source": str(field), "classes": "mould"}, "none of its classes"),
        (str(toy_images), "is a copy"),
    ):
        with pytest.raises(UserError, match=said):
            sweep_here(toy_study(toy_images, external={"field": spec}), tmp_path / "out")


def test_the_saved_predictions_give_every_score_even_after_a_trial_is_run_again(
    toy_images, field, tmp_path, capsys
):
    study, out = toy_study(toy_images, {"augment": "none"}), tmp_path / "out"
    sweep_here(study, out, scripted(lambda *_: 0.5, test=lambda job: 1))
    assert orchestrate(capsys, "report", out).status == 0
    summary = sweep_here(study | {"external": {"field": str(field)}}, out)[0].summary
    assert orchestrate(capsys, "report", out).status == 0
    for name, folder in (("test", "."), ("external_field", "external_field")):
        said = pd.read_csv(out / "predictions" / folder / "trial-1.csv")
        assert (said.label == said.predicted).mean() == summary[f"{name}_accuracy_mean"][0]
        assert said.loss.mean() == pytest.approx(summary[f"{name}_loss_mean"][0], abs=1e-4)
        assert said.path.str.lower().str.split("/").str[0].tolist() == said.label.tolist()
