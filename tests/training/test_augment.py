import numpy as np
import pytest
import torch

from orchestrator.study.recipe import AUGMENTATIONS, Augmentation
from orchestrator.training.augment import augment, draw

IMAGE = torch.rand(1, 3, 16, 16, generator=torch.Generator().manual_seed(0))


def copies(image, count=200, **ranges):
    return augment(
        image.expand(count, -1, -1, -1), Augmentation(**ranges), draw(np.random.default_rng(0), count)
    )


def spot_offsets(**ranges):
    """Where a spot 20 px right of the centre lands, as x + iy."""
    image = torch.zeros(1, 3, 101, 101)
    image[..., 49:52, 69:72] = 1
    moved, axis = copies(image, fill="black", **ranges)[:, 0], torch.arange(101) - 50
    return ((moved * (axis + 1j * axis[:, None])).sum((1, 2)) / moved.sum((1, 2))).numpy()


def test_none_changes_nothing():
    assert torch.equal(augment(IMAGE, AUGMENTATIONS["none"], draw(np.random.default_rng(0), 1)), IMAGE)


@pytest.mark.parametrize(
    ("ranges", "expected"),
    [
        ({"flip": "horizontal"}, [IMAGE, IMAGE.flip(3)]),
        ({"flip": "vertical"}, [IMAGE, IMAGE.flip(2)]),
        (
            {"flip": "both", "right_angles": True},
            [i.rot90(k, (2, 3)) for i in (IMAGE, IMAGE.flip(3)) for k in range(4)],
        ),
    ],
)
def test_flips_and_right_angles_lose_nothing(ranges, expected):
    matches = (copies(IMAGE, **ranges)[:, None] - torch.cat(expected)).abs().amax((2, 3, 4)) < 1e-4
    assert matches.any(1).all() and matches.any(0).all()


def test_each_range_is_filled_and_kept_to():
    assert np.abs(np.angle(spot_offsets(rotate=40), deg=True)).max() == pytest.approx(40, abs=1.5)
    assert np.abs(spot_offsets(shift=0.1).imag).max() == pytest.approx(10, abs=0.5)
    zoomed = np.abs(spot_offsets(zoom=0.2))
    assert [zoomed.min(), zoomed.max()] == pytest.approx([20 / 1.2, 20 / 0.8], abs=0.5)
    lit = copies(torch.ones(1, 3, 4, 4), brightness=(0.2, 1))
    assert [lit.min(), lit.max()] == pytest.approx([0.2, 1], abs=0.03)


def test_gaps_are_filled_as_asked():
    white = torch.ones(1, 3, 16, 16)
    assert copies(white, shift=0.3, fill="nearest").min() > 0.999
    assert copies(white, shift=0.3, fill="black").min() == 0
