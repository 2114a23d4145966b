import numpy as np
import pytest
import torch

from orchestrator.errors import UserError
from orchestrator.study.arms import expand
from orchestrator.study.reader import open_study, read_study
from orchestrator.study.recipe import Recipe
from orchestrator.training.model_spec import checked_specs
from orchestrator.training.regularisers import draw_amounts, epoch_rows, regularise
from tests.toys import TINY, finish, numbers, toy_job

ALL = {
    "mixup": 0.4,
    "cutmix": 1,
    "color_jitter": 0.3,
    "random_crop": 0.5,
    "random_erasing": 0.5,
    "drop_path": 0.3,
}


def applied(images, **settings):
    recipe = Recipe(**settings)
    return regularise(
        images, recipe, torch.from_numpy(draw_amounts(recipe, np.random.default_rng(0), len(images)))
    )


@pytest.mark.parametrize("settings", [{"mixup": 1}, {"cutmix": 1}, {"mixup": 1, "cutmix": 1}])
def test_the_labels_share_is_the_pixels_share(settings):
    shades = torch.arange(400.0) % 2
    mixed, shares = applied(shades.view(-1, 1, 1, 1).expand(-1, 3, 16, 16), **settings)
    torch.testing.assert_close((mixed.mean((1, 2, 3)) - shades).abs(), shares)
    assert shares.mean() == pytest.approx(0.5, abs=0.05)
    pasted = (mixed == mixed.round()).flatten(1).all(1).float().mean()
    assert pasted == pytest.approx(("cutmix" in settings) / len(settings), abs=0.08)


def test_erasing_has_its_chance_and_its_area():
    areas = (applied(torch.zeros(400, 3, 48, 48), random_erasing=0.25)[0] > 0).float().mean((1, 2, 3))
    assert (areas > 0).float().mean() == pytest.approx(0.25, abs=0.06)
    assert 0.28 < areas.max() < 0.36


def test_a_crop_lies_inside_the_image_and_keeps_its_share():
    ramp = ((torch.arange(64) + 0.5) / 64).expand(64, 64)
    cropped, _ = applied(torch.stack([ramp, ramp.T, ramp]).expand(300, -1, -1, -1), random_crop=0.5)
    areas = (cropped.amax((2, 3)) - cropped.amin((2, 3)))[:, :2].prod(1) * (64 / 63) ** 2
    assert 0.49 < areas.min() < 0.53 and 0.95 < areas.max() <= 1.001


def test_jitter_keeps_grey_grey_and_within_its_range():
    jittered, _ = applied(torch.full((300, 3, 4, 4), 0.5), color_jitter=0.4)
    assert jittered.std((1, 2, 3)).max() < 1e-6
    assert (jittered.min().item(), jittered.max().item()) == pytest.approx((0.3, 0.7), abs=0.01)


def test_balanced_sampling_evens_the_classes_and_draws_training_images_only():
    labels, rows = np.repeat([0, 1, 3], [80, 15, 5]), np.arange(9, 100)
    drawn = epoch_rows(Recipe(sampling="balanced"), np.random.default_rng(0), rows, labels)
    assert sorted(np.bincount(labels[drawn])) == [0, 30, 30, 31]
    assert set(range(80, 100)) <= set(drawn) <= set(rows)


def test_each_changes_training_and_a_seed_repeats_it(tmp_path):
    def trained(settings):
        return tuple(numbers(finish(toy_job(tmp_path, settings | {"epochs": 1}))[0]))

    found = [trained(each) for each in ({}, ALL, *({name: value} for name, value in ALL.items()))]
    assert all(found) and len(set(found)) == len(found)
    assert trained(ALL) == found[1]


@pytest.mark.parametrize(
    ("train", "search", "message"),
    [
        ({"freeze": True, "init": "transfer"}, {"mixup": [0, 1]}, "mixup cannot apply under freeze"),
        ({"model": "densenet121"}, {"drop_path": [0, 0.1]}, "has no drop_path"),
        ({"sampling": "balanced", "class_weights": "balanced"}, {}, "twice"),
    ],
)
def test_those_that_cannot_apply_are_refused(train, search, message):
    written = open_study({"data": "demo", "train": TINY | train, "search": search})
    with pytest.raises(UserError, match=message):
        checked_specs(expand(read_study(written), written)[0], written)
