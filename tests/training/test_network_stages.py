import pytest
import safetensors.torch
import timm
import torch
from torch import nn

from orchestrator.study.recipe import Recipe
from orchestrator.training.job import ANY_SCORE
from orchestrator.training.model import build
from orchestrator.training.network_stages import freeze_early_stages
from orchestrator.training.trial import start
from tests.toys import CPU, finish, toy_job


@pytest.mark.parametrize(
    ("model", "stages", "first"),
    [
        ("resnet18", 1, "layer4.0."),
        ("resnet18", 2, "layer3.0."),
        ("mobilenetv2_100", 2, "blocks.3.0."),
        ("efficientnet_b0", 3, "blocks.2.0."),
        ("convnext_tiny", 2, "stages.2."),
        ("inception_v3", 2, "Mixed_6a."),
        ("vit_tiny_patch16_224", 2, "blocks.6."),
    ],
)
def test_all_before_the_last_stages_is_frozen(model, stages, first):
    with torch.device("meta"):
        net = build(Recipe(model=model, trained_stages=stages, image_size=224), 3).backbone.net
    names, trained = zip(*((name, each.requires_grad) for name, each in net.named_parameters()), strict=True)
    assert list(trained) == sorted(trained)
    assert names[trained.index(True)].startswith(first)


@pytest.mark.parametrize("average", [True, False])
def test_the_saved_model_has_the_early_stages_that_it_began_with(tmp_path, toy_weights, average):
    settings = {"init": "transfer", "trained_stages": 2, "average": average}
    _, outcome = finish(toy_job(tmp_path, settings, weights=(toy_weights,), send_model_above=ANY_SCORE))
    saved, given = safetensors.torch.load(outcome.model), safetensors.torch.load_file(toy_weights)
    changed = {
        name.partition(".")[0]
        for name, tensor in given.items()
        if not torch.equal(saved.get(f"backbone.net.{name}", tensor), tensor)
    }
    assert changed == {"layer3", "layer4"}


def test_random_layers_are_never_frozen(tmp_path):
    model, _ = start(toy_job(tmp_path, {"trained_stages": 1}), CPU)
    assert all(weight.requires_grad for weight in model.parameters())
    net = timm.create_model("test_resnet")
    pretrained = {f"0.{name}" for name in net.state_dict()}
    net.layer1.append(added := nn.Sequential(nn.PReLU(), nn.BatchNorm2d(32), nn.Conv2d(32, 32, 1)))
    frozen = freeze_early_stages(nn.Sequential(net), 2, pretrained)
    assert all(weight.requires_grad for weight in added.parameters()) and added[1] not in frozen
    assert not any(weight.requires_grad for weight in net.layer2.parameters()) and net.bn1 in frozen


def test_the_average_forgets_the_statistics_that_it_began_with(tmp_path):
    job = toy_job(tmp_path, {"epochs": 1, "augment": "none", "batch_size": 64, "precision": "full"})
    model, trainer = start(job, CPU)
    net, images = model.train().backbone.net, trainer.inputs.batch(job.train)
    expected = net.conv1((images - model.backbone.mean) / model.backbone.std).mean((0, 2, 3))
    list(trainer.run())
    torch.testing.assert_close(trainer.average.network.backbone.net.bn1.running_mean, expected)
