"""What notebooks pass to `predict`."""

import io

import numpy as np
import pandas as pd
import pytest
import torch

from orchestrator.data.images import UnreadableImage
from orchestrator.errors import UserError
from orchestrator.inference.photos import decoded, gather
from tests.data.pictures import picture, save


def test_every_form_of_a_photo_gives_its_pixels(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    path, pixels = save(picture(0), tmp_path / "photos" / "a.png"), np.array(picture(0))
    tensor = torch.from_numpy(pixels)
    with path.open("rb") as file:
        forms = [
            "~/photos",
            "~/photos/a.png",
            file,
            io.BytesIO(path.read_bytes()),
            memoryview(path.read_bytes()),
        ]
        forms += [pd.Series([str(path)]), tensor, tensor.permute(2, 0, 1), tensor.permute(2, 0, 1)[None]]
        photos = gather(forms)
    assert len(photos) == len(forms)
    assert all(np.array_equal(decoded(photo, 48).square(48), pixels) for photo in photos)


@pytest.mark.parametrize(
    ("value", "message"),
    [
        (torch.zeros(3, 8, 8), "tensor of torch.float32.*uint8"),
        (torch.tensor(1), "Cannot read Tensor"),
        (pd.DataFrame({"path": ["a.jpg"]}), "Give the column"),
        ({"image": "a.jpg"}, "Give the column or value"),
        (io.StringIO("a"), "Cannot read StringIO"),
        (None, "Cannot read NoneType"),
    ],
)
def test_anything_else_is_refused_by_name(value, message):
    with pytest.raises(UserError, match=message):
        gather(value)


def test_an_overlay_is_no_photo_even_when_a_shell_names_it(tmp_path):
    overlay = save(picture(0), tmp_path / "a.gradcam.jpg")
    with pytest.raises(UnreadableImage, match="overlay"):
        decoded(*gather(overlay), 32)
