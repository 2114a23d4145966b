import numpy as np
import pytest
import torch
from PIL import ExifTags, Image

from orchestrator import UserError
from orchestrator.inference.gradcam import GradCam
from orchestrator.inference.saved import read_model
from tests.data.pictures import picture
from tests.inference.models import save, untrained

SLOW = pytest.mark.slow


@pytest.mark.parametrize(
    ("settings", "side"),
    [
        ({"head": "original"}, 3),
        ({"head": "batchnorm"}, 3),
        ({"head": "dense", "freeze": True}, 3),
        ({"model": "test_vit"}, 6),
        ({"model": "test_vit", "head": "dense"}, 6),
        ({"head": "multiscale", "freeze": True}, 3),
        ({"model": "test_efficientnet", "head": "multiscale"}, 3),
        ({"model": "test_vit", "head": "multiscale"}, 6),
        ({"model": "test_vit + test_resnet", "head": "multiscale", "freeze": True}, 3),
        pytest.param({"model": "vgg11", "head": "dense"}, 3, marks=SLOW),
        pytest.param({"model": "vgg11"}, 3, marks=SLOW),
        pytest.param({"model": "swin_tiny_patch4_window7_224"}, 3, marks=SLOW),
    ],
)
def test_each_kind_of_network_has_a_map_that_follows_the_photo(tmp_path, settings, side):
    cam = GradCam(read_model(save(tmp_path / "model", *untrained(image_size=96, **settings))))
    maps = np.stack([cam.heat(np.array(picture(seed, (96, 96)))) for seed in range(3)])
    assert maps.shape == (3, side, side)
    assert maps.min() >= 0
    assert maps.max() == 1
    assert maps.std(0).max() > 0.01


@pytest.mark.parametrize("place", [(0, 3), (3, 1)])
def test_the_heat_lies_where_the_head_reads(tmp_path, place):
    recipe, network = untrained(head="dense", image_size=128)
    with torch.no_grad():
        only_there = torch.zeros(network.backbone.shape)
        only_there[:, *place] = 1
        network.head[1].weight *= only_there.flatten()
        for layer in network.head:
            if isinstance(layer, torch.nn.Linear):
                layer.bias.zero_()
    heat = GradCam(read_model(save(tmp_path / "model", recipe, network))).heat(
        np.array(picture(0, (128, 128)))
    )
    assert np.argwhere(heat).tolist() == [list(place)]


def test_a_map_of_one_position_is_refused(tmp_path):
    with pytest.raises(UserError, match="larger image_size"):
        GradCam(read_model(save(tmp_path / "model", *untrained(image_size=32))))


def test_overlays_overwrite_neither_each_other_nor_the_photos(model_folder, photos, orchestrate):
    picture(1).save(photos / "a" / "leaf.jpg")
    before = {file: file.read_bytes() for file in photos.rglob("*.*")}
    plain = orchestrate("predict", model_folder, photos)
    for _ in range(2):
        assert orchestrate("predict", model_folder, photos, "--explain", photos / "a").out == plain.out
        assert len(list(photos.rglob("*.gradcam.jpg"))) == len(before) == 4
    assert before == {file: file.read_bytes() for file in before}


def test_a_users_file_with_an_overlays_name_is_kept(model_folder, photos, orchestrate, tmp_path):
    explain = ("predict", model_folder, photos / "a", "--explain", tmp_path / "out")
    orchestrate(*explain)
    (taken,) = (tmp_path / "out").iterdir()
    picture(5).save(taken)
    mine = taken.read_bytes()
    for _ in range(2):
        assert orchestrate(*explain).status == 0
    assert taken.read_bytes() == mine
    assert len(list((tmp_path / "out").glob("*.gradcam.jpg"))) == 2


def test_an_overlay_shows_the_photo_upright_and_in_proportion(model_folder, tmp_path, orchestrate):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    picture(0, (200, 100)).save(tmp_path / "turned.jpg", exif=exif)
    orchestrate("predict", model_folder, tmp_path / "turned.jpg", "--explain", tmp_path / "out")
    (overlay,) = (tmp_path / "out").iterdir()
    assert Image.open(overlay).size == (2 * 224, 448)
    refused = orchestrate("predict", model_folder, tmp_path / "turned.jpg", "--explain", overlay)
    assert (refused.status, refused.out) == (2, "")
