import numpy as np
import pytest
from PIL import Image

from orchestrator.data.sources.demo import LESIONS, draw_leaf, write_demo


@pytest.fixture(scope="module")
def demo(tmp_path_factory):
    folder = tmp_path_factory.mktemp("demo") / "new"
    write_demo(folder)
    return folder


def test_there_are_five_equal_classes_of_small_jpegs(demo):
    counts = {folder.name: len(list(folder.iterdir())) for folder in demo.iterdir()}
    assert counts == dict.fromkeys(["healthy", "blight", "leaf_spot", "mildew", "rust"], 120)
    for path in demo.glob("*/*"):
        with Image.open(path) as image:
            assert (image.format, image.mode, image.size) == ("JPEG", "RGB", (96, 96))


def test_every_call_writes_the_same_bytes(demo, tmp_path):
    def content(folder):
        return {path.relative_to(folder): path.read_bytes() for path in folder.glob("*/*")}

    write_demo(tmp_path)
    assert content(tmp_path) == content(demo)


def test_no_two_images_pass_for_flipped_or_turned_copies(demo):
    small = [
        Image.open(path).convert("L").resize((16, 16), Image.Resampling.BOX) for path in demo.glob("*/*")
    ]
    thumbnails = np.array(small, float)
    thumbnails -= thumbnails.mean(axis=(1, 2), keepdims=True)
    thumbnails /= np.linalg.norm(thumbnails, axis=(1, 2), keepdims=True)
    for side in (thumbnails, thumbnails[:, ::-1]):
        for turns in range(4):
            correlations = np.tensordot(thumbnails, np.rot90(side, turns, (1, 2)), ((1, 2), (1, 2)))
            assert np.triu(correlations, 1).max() < 0.98


@pytest.mark.parametrize("label", [label for label in LESIONS if label != "healthy"])
def test_the_class_decides_the_lesions_and_nothing_else(label):
    for seed in range(20):
        difference = np.abs(draw_leaf(label, seed).astype(int) - draw_leaf("healthy", seed)).max(axis=2)
        assert (difference > 15).sum() >= 20
        assert (difference == 0).mean() > 0.5
