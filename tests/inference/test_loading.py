import json
import shutil

import numpy as np
import pytest
import torch
from torch import nn

from orchestrator import UserError, load_model
from orchestrator.training.folding import fold_batch_norms
from tests.inference.models import untrained, with_code


def edit_card(folder, recipe=(), **fields):
    card = json.loads((folder / "model.json").read_text())
    (folder / "model.json").write_text(json.dumps(card | {"recipe": card["recipe"] | dict(recipe)} | fields))


def test_a_study_gives_its_winner_and_arm_picks_another(study):
    leader = json.loads((study / "model" / "model.json").read_text())["arm"]
    assert load_model(study).saved.card.arm == load_model(str(study / "model")).saved.card.arm == leader
    for name in ("preprocess=grayscale, head=original", "preprocess=grayscale"):
        assert load_model(study, arm=name).saved.recipe.preprocess == "grayscale"
    assert load_model(study, arm="preprocess=color").saved.recipe.preprocess == "color"


@pytest.mark.parametrize(
    ("inside", "arm", "message"),
    [
        (".", "preprocess=colour, head=original", "Did you mean 'preprocess=color, head=original'"),
        (".", "head=original", "fits 2 arms"),
        ("model", "head=dense", "holds only the arm"),
        ("models", None, "holds no model"),
        ("nowhere", None, "does not exist"),
    ],
)
def test_a_wrong_folder_or_arm_is_explained(study, inside, arm, message):
    with pytest.raises(UserError, match=message):
        load_model(study / inside, arm)


@pytest.mark.parametrize("left_behind", ["model", "models", "ledger.db"])
def test_a_study_with_a_part_missing_still_gives_its_winner(study, tmp_path, left_behind):
    copy = shutil.copytree(study, tmp_path / "copy", ignore=shutil.ignore_patterns(left_behind))
    assert load_model(copy).saved.card == load_model(study).saved.card


def test_code_runs_only_with_trust(tmp_path, photos, orchestrate):
    folder, marker = with_code(tmp_path)
    refused = orchestrate("predict", folder, photos)
    assert (refused.status, refused.out) == (2, "")
    assert "--trust-code" in refused.err
    assert not marker.exists()
    assert orchestrate("predict", folder, photos, "--trust-code").status == 0
    assert marker.exists()
    assert load_model(folder, trust_code=True).pixels(np.zeros((8, 8, 3), np.uint8)).min() == 255


@pytest.mark.parametrize("name", ["../mine.py", "{tmp}/mine.py", "link"])
def test_a_card_cannot_name_code_outside_its_folder(tmp_path, name):
    folder, marker = with_code(tmp_path)
    if name == "link":
        (folder / "preprocess.py").unlink()
        (folder / "preprocess.py").symlink_to(tmp_path / "mine.py")
    else:
        edit_card(folder, {"preprocess": name.format(tmp=tmp_path) + ":invert"})
    with pytest.raises(UserError, match="in its own folder"):
        load_model(folder, trust_code=True)
    assert not marker.exists()


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"recipe": {"model": "local-dir:elsewhere"}}, "has no model"),
        ({"recipe": {"image_size": 10**6}}, "image_size"),
        ({"temperature": 0}, "temperature: Input should be greater"),
        ({"classes": "abc"}, "classes"),
        ({"classes": ["a", "b"]}, "does not hold the weights"),
        ({"format_version": 99}, "Upgrade"),
    ],
)
def test_a_bad_card_is_refused(model_folder, tmp_path, changes, message):
    edit_card(folder := shutil.copytree(model_folder, tmp_path / "model"), **changes)
    with pytest.raises(UserError, match=message):
        load_model(folder)


def test_weights_that_are_a_pickle_are_refused(model_folder, tmp_path):
    folder = shutil.copytree(model_folder, tmp_path / "model")
    torch.save(untrained()[1].state_dict(), folder / "model.safetensors")
    with pytest.raises(UserError, match="does not hold the weights"):
        load_model(folder)


def test_the_callers_seed_and_threads_are_left_alone(model_folder, photos):
    state, threads = torch.get_rng_state(), torch.get_num_threads()
    load_model(model_folder).predict(photos)
    assert torch.equal(torch.get_rng_state(), state)
    assert torch.get_num_threads() == threads


@pytest.mark.parametrize("model", ["test_resnet", "test_efficientnet", "test_byobnet"])
def test_folding_removes_the_batch_norms_and_keeps_the_answers(model):
    network, images = untrained(model=model)[1].requires_grad_(False), torch.rand(2, 3, 64, 64)
    before = network(images)
    fold_batch_norms(network, 64)
    assert not any(isinstance(layer, nn.BatchNorm2d) for layer in network.modules())
    torch.testing.assert_close(network(images), before, atol=1e-5, rtol=1e-4)


def test_a_convolution_that_also_feeds_a_shortcut_is_not_folded():
    class PreActivation(nn.Module):
        def __init__(self):
            super().__init__()
            self.conv, self.norm = nn.Conv2d(3, 4, 1), nn.BatchNorm2d(4)
            nn.init.constant_(self.norm.weight, 3)

        def forward(self, images):
            features = self.conv(images)
            return features + self.norm(features)

    network, images = PreActivation().eval(), torch.rand(2, 3, 8, 8)
    before = network(images)
    assert torch.equal(fold_batch_norms(network, 8)(images), before)
