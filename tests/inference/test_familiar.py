import csv
import io
import json

import numpy as np
import pytest
import safetensors.torch
import torch
from PIL import Image

from orchestrator import UserError, load_model
from orchestrator.training.augment import as_input
from orchestrator.training.descriptors import Describing
from orchestrator.training.familiarity import fit_familiarity
from orchestrator.training.job import ANY_SCORE
from orchestrator.training.model import build
from tests.inference.models import CLASSES, crop, save, untrained
from tests.toys import finish, toy_job


@pytest.mark.parametrize("photos_of_a_leaf", [1, 5])
@pytest.mark.parametrize("width", [20, 200])
def test_about_95_in_100_new_leaves_pass_however_often_each_was_photographed(photos_of_a_leaf, width):
    random = np.random.default_rng(0)
    mixing = random.normal(size=(width, width)) / np.arange(1, width + 1)[:, None]
    leaves, new = (random.normal(size=(count, width)) @ mixing for count in (300, 3000))
    groups = np.arange(300).repeat(photos_of_a_leaf)
    fitted = fit_familiarity(leaves[groups], groups)
    assert 0.92 < np.mean(fitted.novelty(new) <= 1) < 0.99
    assert np.mean(fitted.novelty(random.permuted(new, axis=1)) <= 1) < 0.05


def test_too_few_leaves_or_identical_ones_give_no_answer():
    assert fit_familiarity(np.random.default_rng(0).random((40, 8)), np.arange(40) % 4) is None
    assert fit_familiarity(np.ones((40, 8)), np.arange(40)) is None


@pytest.mark.parametrize(
    "settings",
    [{}, {"head": "dense"}, {"model": "test_efficientnet", "head": "multiscale"}, {"model": "test_vit"}],
)
def test_a_model_tells_its_own_kind_of_photo_from_another(tmp_path, settings):
    model = load_model(save(tmp_path / "model", *untrained(**settings), familiar=crop(0, 100)))
    assert model.predict(crop(0, 60, seed=1)).familiar.mean() > 0.85
    assert not model.predict(crop(1, 20) // 3).familiar.any()


@pytest.mark.parametrize("model", ["test_resnet", "test_efficientnet", "test_convnext"])
def test_stored_multiscale_features_hold_the_descriptor_that_other_heads_compute(model):
    images = torch.rand(2, 3, 64, 64)
    read, computed = (
        Describing(untrained(model=model, head=head)[1].backbone, 64)(images)[1]
        for head in ("multiscale", "original")
    )
    assert read.shape == computed.shape
    if model == "test_convnext":  # The others' batch norms are drawn at random.
        torch.testing.assert_close(read, computed)


def test_the_command_prints_it_last_and_warns(tmp_path, orchestrate):
    folder = save(tmp_path / "model", *untrained(), familiar=crop(0, 60))
    Image.fromarray(crop(0, 1)[0]).save(leaf := tmp_path / "leaf.png")
    Image.new("RGB", (64, 64), "white").save(wall := tmp_path / "wall.png")
    done = orchestrate("predict", folder, leaf, wall)
    assert [row[-1] for row in csv.reader(io.StringIO(done.out))] == ["familiar", "true", "false"]
    assert "1 of 2 photos" in done.err
    (folder / "familiarity.safetensors").write_bytes((folder / "model.safetensors").read_bytes())
    with pytest.raises(UserError, match=r"familiarity\.safetensors does not hold"):
        load_model(folder)


def test_evaluate_scores_the_familiar_photos_and_the_rest_apart(tmp_path, orchestrate, model_folder):
    folder = save(tmp_path / "model", *untrained(), familiar=crop(0, 60))
    photos = [*crop(0, 12, seed=1), *crop(1, 4) // 3]
    said = load_model(folder).predict(photos)
    for number, (photo, row) in enumerate(zip(photos, said.itertuples(), strict=True)):
        label = row.label if row.familiar else next(name for name in CLASSES if name != row.label)
        (tmp_path / "data" / label).mkdir(parents=True, exist_ok=True)
        Image.fromarray(photo).save(tmp_path / "data" / label / f"{number}.png")
    found = json.loads(orchestrate("evaluate", folder, tmp_path / "data", "--json").out)
    assert 0.5 < found["familiar_share"] == found["scores"]["accuracy"] == said.familiar.mean() <= 0.75
    assert (found["familiar_accuracy"], found["unfamiliar_accuracy"]) == (1, 0)
    assert "100.00% on the familiar ones" in orchestrate("evaluate", folder, tmp_path / "data").out
    assert (
        json.loads(orchestrate("evaluate", model_folder, tmp_path / "data", "--json").out)["familiar_share"]
        is None
    )


@pytest.mark.parametrize("settings", [{}, {"freeze": True}, {"freeze": True, "head": "multiscale"}])
def test_a_trial_describes_its_training_images_as_its_saved_model_does(tmp_path, toy_weights, settings):
    settings = {"init": "transfer", "precision": "full"} | settings
    job = toy_job(tmp_path, settings, weights=(toy_weights,), send_model_above=ANY_SCORE)
    _, outcome = finish(job)
    assert list(outcome.trained_on.rows) == list(job.train)
    network = build(job.recipe, job.classes)
    network.load_state_dict(safetensors.torch.load(outcome.model))
    _, expected = Describing(network.backbone, 32)(as_input(torch.from_numpy(np.load(job.pixels)[job.train])))
    np.testing.assert_allclose(outcome.trained_on.descriptors, expected.detach(), atol=1e-4)


def test_a_sweeps_model_knows_its_own_images(study):
    model = load_model(study)
    assert model.predict(study.parent / "images").familiar.mean() > 0.85
    assert not model.predict(Image.new("RGB", (64, 64), "white")).familiar[0]
    assert "Test photos: accuracy" in (study / "model" / "model-card.md").read_text(encoding="utf-8")


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("head", ["original", "multiscale"])
def test_a_gpu_is_used_and_gives_the_cpus_answers(tmp_path, monkeypatch, head):
    folder = save(tmp_path / "model", *untrained(head=head), familiar=crop(0, 60))
    photos, before = [*crop(0, 70, seed=1), *crop(1, 5) // 3, b"no image"], torch.cuda.memory_allocated()
    model = load_model(folder)
    assert torch.cuda.memory_allocated() > before
    found = list(model.diagnose(photos))
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    for gpu, cpu in zip(found, load_model(folder).diagnose(photos), strict=True):
        np.testing.assert_allclose(gpu.probabilities, cpu.probabilities, atol=1e-4)
        np.testing.assert_allclose(gpu.novelty, cpu.novelty, rtol=1e-2)
