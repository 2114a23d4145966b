import json
import sys

import numpy as np
import onnx
import onnxruntime
import pytest
import torch

from orchestrator import UserError, load_model
from orchestrator.data.preprocess import BUILT_IN
from orchestrator.inference import export
from orchestrator.inference.graph_preprocess import OPERATIONS, in_graph
from orchestrator.inference.locate import Labelled
from orchestrator.inference.saved import read_model
from orchestrator.training.augment import as_input
from tests.data.pictures import picture
from tests.inference.models import CLASSES, crop, save, untrained, with_code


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
    [
        {"head": "dense"},
        {"model": "test_efficientnet", "head": "batchnorm"},
        {"model": "test_vit"},
        {"model": "test_resnet + test_vit", "head": "multiscale", "freeze": True},
    ],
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
        network.predictor.head[-1].bias += 0.1

    monkeypatch.setattr(export, "_write", write_then_drift)
    done = orchestrate("export", model_folder, "--onnx", tmp_path / "leaf.onnx")
    assert done.status == 2
    assert "other answers" in done.err
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("name", OPERATIONS)
def test_each_preprocessing_in_the_graph_gives_opencvs_pixels(name):
    random = np.random.default_rng(0)
    images = np.stack([random.integers(0, top, (64, 64, 3), np.uint8) for top in (256, 100, 1)])
    found = in_graph(name, as_input(torch.from_numpy(images))).permute(0, 2, 3, 1).numpy() * 255
    expected = np.stack([BUILT_IN[name](image) for image in images])
    np.testing.assert_allclose(found, expected, atol=1.001 if name == "green_yellow" else 0.001)
    assert set(BUILT_IN) - set(OPERATIONS) == {"color", "segmented"}


@pytest.mark.parametrize("name", ["ngbvi_jet", pytest.param("green_yellow", marks=pytest.mark.slow)])
def test_an_app_only_resizes_and_learns_what_is_familiar(tmp_path, orchestrate, name):
    known = np.stack([BUILT_IN[name](image) for image in crop(1, 60)])
    folder = save(tmp_path / "model", *untrained(preprocess=name, head="multiscale"), familiar=known)
    done = orchestrate("export", folder, "--onnx", file := tmp_path / "leaf.onnx")
    assert "not in the file" not in done.err
    photos = np.concatenate([crop(1, 6, seed=1), np.full((1, 64, 64, 3), (90, 160, 20), np.uint8)])
    session, model = onnxruntime.InferenceSession(file), load_model(folder)
    probabilities, _, familiar = session.run(None, {"images": photos.transpose(0, 3, 1, 2) / np.float32(255)})
    np.testing.assert_allclose(probabilities, model.probabilities(photos), atol=5e-3)
    assert list(familiar) == list(model.predict(photos).familiar)
    assert set(familiar) == {True, False}
    assert session.get_modelmeta().custom_metadata_map["preprocess"] == "color"


def test_only_an_earlier_export_is_replaced(model_folder, tmp_path, orchestrate):
    file, other = tmp_path / "leaf.onnx", onnx.helper.make_model(onnx.GraphProto(name="mine"))
    for mine in (b"my notes", other.SerializeToString()):
        file.write_bytes(mine)
        assert "another name" in orchestrate("export", model_folder, "--onnx", file).err
        assert file.read_bytes() == mine
    onnx.helper.set_model_props(other, export.metadata(read_model(model_folder)))
    onnx.save(other, file)
    export.check_target(file)


def test_int8_is_smaller_and_agrees(study, tmp_path, orchestrate):
    done = orchestrate(
        "export", study, "--arm", "preprocess=grayscale", "--onnx", tmp_path / "a.onnx", "--int8"
    )
    assert done.status == 0, done.err
    assert "validation images" in done.err
    assert (tmp_path / "a.onnx").stat().st_size < (study / "model/model.safetensors").stat().st_size / 2.5
    model, photos = load_model(study, "preprocess=grayscale"), crop(0, 12)[:, ::2, ::2]
    session = onnxruntime.InferenceSession(tmp_path / "a.onnx")
    (found,) = session.run(["probabilities"], {"images": photos.transpose(0, 3, 1, 2) / np.float32(255)})
    np.testing.assert_allclose(found, model.probabilities(photos), atol=0.05)
    assert (
        "study's output folder"
        in orchestrate("export", study / "model", "--onnx", tmp_path / "b.onnx", "--int8").err
    )


@pytest.mark.slow
def test_an_int8_file_that_loses_over_a_point_is_not_kept(tmp_path):
    recipe, network = untrained()
    with torch.no_grad():  # Two classes differ by far less than one step of int8.
        last = network.head[-1]
        last.weight.fill_(0.1)[:, 0] = 1
        last.weight[1, 1:] += 1e-4
        last.bias.copy_(torch.tensor([1e-4, 0, -9]))
    photos = Labelled(crop(0, 8), np.ones(8, int))
    with pytest.raises(UserError, match=r"falls from 100\.0% to 0\.0%"):
        export.export_onnx(
            read_model(save(tmp_path / "model", recipe, network)), tmp_path / "a.onnx", (photos, photos)
        )
    assert [path.name for path in tmp_path.iterdir()] == ["model"]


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
