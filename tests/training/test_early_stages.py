from dataclasses import replace

import numpy as np
import pytest
import safetensors.torch
import timm
import torch
from torch import nn

from orchestrator.metrics import Predictions
from orchestrator.training import precision, trial
from orchestrator.training.backbone import Backbone
from orchestrator.training.early_stages import split_off
from orchestrator.training.inputs import Features
from orchestrator.training.job import ANY_SCORE
from orchestrator.training.model import build
from orchestrator.training.network_stages import freeze_early_stages
from tests.toys import CPU, finish, numbers, toy_job


def frozen(net, head="original"):
    backbone = Backbone(net, head, 64).train()
    for layer in freeze_early_stages(net, 2, [name for name in net.state_dict() if "added" not in name]):
        layer.eval()
    return backbone


@pytest.mark.parametrize("trained", [1, 2, 3])
@pytest.mark.parametrize(
    ("settings", "stored"),
    [({"augment": "none"}, True), ({}, False), ({"augment": "none", "mixup": 0.2}, False)],
)
def test_a_trial_learns_the_same_with_its_early_stages_apart(
    tmp_path, toy_weights, monkeypatch, trained, settings, stored
):
    settings = settings | {
        "init": "transfer",
        "trained_stages": trained,
        "precision": "full",
        "optimizer": "sgd",
        "lr": 1e-3,
    }
    job = toy_job(tmp_path, settings, weights=(toy_weights,), weights_key="toy", send_model_above=ANY_SCORE)
    model, trainer = trial.start(job, CPU)
    assert model.backbone.early and isinstance(trainer.inputs, Features) == stored
    epochs, apart = finish(job)
    monkeypatch.setattr(trial, "skip_early_stages", lambda *_: None)
    whole_epochs, whole = finish(job)
    np.testing.assert_allclose(numbers(epochs), numbers(whole_epochs), atol=1e-4)
    np.testing.assert_allclose(
        apart.trained_on.descriptors, whole.trained_on.descriptors, atol=1e-3, rtol=1e-3
    )
    torch.testing.assert_close(
        *(safetensors.torch.load(each.model) for each in (apart, whole)), atol=1e-3, rtol=1e-3
    )


@pytest.mark.parametrize("name", ["mobilenetv2_035", "test_efficientnet", "test_convnext"])
def test_the_usual_families_are_split(name):
    early = split_off(frozen(timm.create_model(name, num_classes=0)), 2, 64)
    assert early(torch.zeros(5, 3, 64, 64)).shape == (5, *early.shape)


@pytest.mark.parametrize(
    "added", [nn.PReLU(), nn.Dropout(1e-9), nn.InstanceNorm2d(32, track_running_stats=True)]
)
def test_stages_that_learn_draw_or_keep_statistics_are_not(added):
    net = timm.create_model("test_resnet", num_classes=0)
    assert split_off(frozen(net), 2, 64)
    net.layer1.add_module("added", added)
    assert split_off(frozen(net), 2, 64) is None


def test_nor_are_those_that_a_head_reads():
    assert split_off(frozen(timm.create_model("test_resnet", num_classes=0), "multiscale"), 2, 64) is None


def test_nor_is_a_network_that_refuses_an_empty_batch():
    assert split_off(frozen(timm.create_model("test_vit", num_classes=0, img_size=64)), 2, 64) is None


@pytest.mark.parametrize("augment", ["none", "standard"])
def test_test_scores_are_the_saved_models_under_bfloat16(tmp_path, toy_weights, monkeypatch, augment):
    monkeypatch.setattr(precision, "half_type", lambda _, mode: torch.bfloat16 if mode == "mixed" else None)
    settings = {"init": "transfer", "trained_stages": 2, "augment": augment, "precision": "mixed"}
    job = toy_job(
        tmp_path, settings, weights=(toy_weights,), weights_key="bfloat16", send_model_above=ANY_SCORE
    )
    assert_the_saved_model_was_tested(job)


def test_a_seeded_layer_that_never_learns_is_the_trials_own(tmp_path, toy_weights):
    (tmp_path / "mine.py").write_text(
        "import timm, torch\n"
        "def net(classes, pretrained):\n"
        "    net = timm.create_model('test_resnet', num_classes=classes, zero_init_last=False)\n"
        "    for part in (net.conv1, net.bn1, net.layer1, net.layer2):\n"
        "        part.requires_grad_(False)\n"
        "    return net\n"
    )
    held = safetensors.torch.load_file(toy_weights)
    kept = {name: value for name, value in held.items() if not name.startswith(("conv1.0", "fc"))}
    safetensors.torch.save_file(kept, file := tmp_path / "all but the stem.safetensors")
    settings = {"model": f"{tmp_path}/mine.py:net", "init": "transfer", "trained_stages": 2}
    job = toy_job(tmp_path, settings, weights=(str(file),), send_model_above=ANY_SCORE)
    job = replace(job, code={"model": job.recipe.code["model"].read()})
    assert trial.start(job, CPU)[0].backbone.early
    assert_the_saved_model_was_tested(job)


def assert_the_saved_model_was_tested(job):
    outcome, saved = finish(job)[1], build(job.recipe, 3, code=job.code.get("model")).eval()
    saved.load_state_dict(safetensors.torch.load(outcome.model))
    logits = saved(torch.from_numpy(np.load(job.pixels)[job.test]).permute(0, 3, 1, 2) / 255).detach().numpy()
    expected = Predictions.from_logits(job.test, job.labels[job.test], logits, outcome.temperature)
    np.testing.assert_allclose(outcome.predictions["test"].confidence, expected.confidence, atol=2e-3)
