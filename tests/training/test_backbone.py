from dataclasses import replace

import numpy as np
import pytest
import safetensors.torch
import scipy.linalg
import timm
import torch

from orchestrator.errors import UnusableSetting
from orchestrator.study.overrides import picks
from orchestrator.study.recipe import TEXTURE_CHANNELS, Recipe
from orchestrator.study.schema import Override
from orchestrator.training import features
from orchestrator.training.backbone import texture
from orchestrator.training.job import ANY_SCORE
from orchestrator.training.model import build
from orchestrator.training.model_spec import model_spec
from orchestrator.training.trial import start
from tests.toys import CPU, finish, toy_job

PROBE = {"init": "transfer", "freeze": True, "head": "multiscale", "epochs": 1}
BOTH = "test_resnet + test_efficientnet"


def test_texture_is_the_root_of_the_covariance():
    maps = torch.randn(2, 6, 12, 12, generator=torch.Generator().manual_seed(0)) * 3 + 5
    for found, each in zip(texture(maps), maps.flatten(2).numpy(), strict=True):
        root = scipy.linalg.sqrtm(np.cov(each, bias=True))
        np.testing.assert_allclose(found, root[np.triu_indices(6)], atol=0.01)


@pytest.mark.parametrize("side", [1, 4])
def test_a_blank_map_has_no_texture_and_a_finite_gradient(side):
    found = texture(maps := torch.ones(2, 200, side, side, requires_grad=True))
    assert found.shape == (2, TEXTURE_CHANNELS * (TEXTURE_CHANNELS + 1) // 2) and not found.any()
    assert torch.autograd.grad(found.sum(), maps)[0].isfinite().all()


@pytest.mark.parametrize("augment", ["none", "standard"])
def test_joined_backbones_read_the_features_that_each_has_stored(tmp_path, toy_weights, monkeypatch, augment):
    safetensors.torch.save_file(
        timm.create_model("test_efficientnet").state_dict(), other := tmp_path / "e.safetensors"
    )
    settings = PROBE | {"model": BOTH, "augment": augment, "views": 2}
    weights, keys = (toy_weights, str(other)), ("resnet", f"efficientnet {augment}")
    job = toy_job(
        tmp_path, settings, weights=weights, weights_key=" + ".join(keys), send_model_above=ANY_SCORE
    )
    alone = [
        start(replace(job, recipe=job.recipe.replace(model=name), weights=(file,), weights_key=key), CPU)[
            1
        ].inputs
        for name, file, key in zip(job.recipe.backbones, weights, keys, strict=True)
    ]
    monkeypatch.setattr(features, "fold_batch_norms", None)  # Nothing may be computed again.
    joined = start(job, CPU)[1].inputs
    draws = np.random.default_rng(0).random((len(job.train), 1))
    assert torch.equal(
        joined.batch(job.train, draws), torch.cat([each.batch(job.train, draws) for each in alone], 1)
    )

    outcome, saved = finish(job)[1], build(job.recipe, 3).eval()
    saved.load_state_dict(safetensors.torch.load(outcome.model))
    images = torch.from_numpy(np.load(job.pixels)[job.test]).permute(0, 3, 1, 2) / 255
    assert saved(images).argmax(1).tolist() == outcome.predictions["test"].predicted.tolist()


def test_a_joined_name_has_one_spelling():
    assert Recipe(model="EfficientNet-B0+ ResNet18").backbones == ["efficientnet_b0", "resnet18"]
    assert Recipe(model="a + b.py:net").backbones == ["a + b.py:net"]
    for name in ("resnet18+", "auto + resnet18", "resnet18 + ResNet18"):
        with pytest.raises(ValueError, match="joins different timm names"):
            Recipe(model=name)


@pytest.mark.parametrize("change", [{"freeze": False}, {"head": "original"}, {"weights": "mine.pth"}])
def test_only_frozen_multiscale_backbones_can_be_joined(change):
    with pytest.raises(UnusableSetting, match="joined by"):
        model_spec(Recipe(model=BOTH, **PROBE | change))


@pytest.mark.parametrize(
    ("when", "model", "picked"),
    [
        ("a", "a.x + b", False),
        ("a + b", "a.x + b.y", True),
        ("a.x + b", "a.x + b.y", True),
        ("a + b", "a.x", False),
    ],
)
def test_an_override_picks_a_joined_model_by_all_its_names(when, model, picked):
    assert picks(Override(when={"model": [when]}, skip=True), {"model": model}) == picked
