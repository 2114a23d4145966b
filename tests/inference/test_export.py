import json
import sys

import numpy as np
import onnxruntime
import pytest

from orchestrator import load_model
from orchestrator.inference import export
from tests.data.pictures import picture
from tests.inference.models import CLASSES, save, untrained, with_code


def assert_same_answers(file, model):
    session, photos = onnxruntime.InferenceSession(file), [picture(seed) for seed in range(3)]
    images = np.stack([model.pixels(photo) for photo in photos]).transpose(0, 3, 1, 2) / np.float32(255)
    (found,) = session.run(["probabilities"], {"images": images})
    np.testing.assert_allclose(found, model.probabilities(photos), atol=1e-5)
    return session.get_modelmeta().custom_metadata_map


def test_the_file_stands_alone_and_agrees_with_predict(tmp_path, orchestrate):
    folder, marker = with_code(tmp_path)
    done = orchestrate("export", folder, "--onnx", file := tmp_path / "new" / "leaf.onnx")
    assert (done.status, done.out) == (0, "")
    assert "'preprocess.py:invert' is not in the file" in done.err
    assert not marker.exists()
    assert list(file.parent.iterdir()) == [file]
    assert b"site-packages" not in file.read_bytes()
    recorded = assert_same_answers(file, load_model(folder, trust_code=True))
    assert json.loads(recorded["classes"]) == list(CLASSES)
    assert (recorded["image_size"], recorded["preprocess"]) == ("64", "preprocess.py:invert")


@pytest.mark.slow
@pytest.mark.parametrize(
    "settings",
    [{"head": "dense"}, {"model": "test_efficientnet", "head": "batchnorm"}, {"model": "test_vit"}],
)
def test_other_networks_export(tmp_path, orchestrate, settings):
    folder = save(tmp_path / "model", *untrained(**settings))
    assert orchestrate("export", folder, "--onnx", tmp_path / "leaf.onnx").status == 0
    assert_same_answers(tmp_path / "leaf.onnx", load_model(folder))


@pytest.mark.slow
def test_a_file_that_disagrees_is_not_kept(model_folder, tmp_path, orchestrate, monkeypatch):
    write = export._write

    def write_then_drift(network, *rest):
        write(network, *rest)
        network.network.head[-1].bias += 0.1

    monkeypatch.setattr(export, "_write", write_then_drift)
    done = orchestrate("export", model_folder, "--onnx", tmp_path / "leaf.onnx")
    assert done.status == 2
    assert "other answers" in done.err
    assert not list(tmp_path.iterdir())


def test_a_bad_target_or_a_missing_extra_is_explained(model_folder, tmp_path, orchestrate, monkeypatch):
    assert "ends in .onnx" in orchestrate("export", model_folder, "--onnx", model_folder / "model.json").err
    assert (
        "Cannot write"
        in orchestrate("export", model_folder, "--onnx", model_folder / "model.json/a.onnx").err
    )
    monkeypatch.setitem(sys.modules, "onnxscript", None)
    done = orchestrate("export", model_folder, "--onnx", tmp_path / "leaf.onnx")
    assert done.status == 2
    assert "the onnx extra" in done.err
