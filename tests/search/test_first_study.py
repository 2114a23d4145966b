"""`sweep` on a folder of photos runs the study that `init` writes."""

from pathlib import Path

import pytest

from orchestrator.data.starter import starter_study
from orchestrator.driver.plan import make_plan
from orchestrator.errors import UserError
from orchestrator.study import backbones
from orchestrator.study.source import DataSpec
from tests.inference.models import orchestrate
from tests.toys import sweep_here


@pytest.fixture(autouse=True)
def offline(monkeypatch, toy_weights, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(backbones, "BACKBONES", [backbones.Backbone("test_resnet", 0.01)])
    monkeypatch.setattr("orchestrator.training.pretrained.fetch", lambda *_: toy_weights)


def test_it_is_saved_and_run_and_then_goes_on_as_edited(toy_images, capsys):
    results, _ = sweep_here(toy_images, None)
    assert results.trials.stage.unique().tolist() == ["screen", "repeat", "final"]
    assert results.summary.test_accuracy_mean[0] > 0.9
    assert orchestrate(capsys, "init", toy_images, "--out", "init.yaml").status == 0
    text = Path("study.yaml").read_text()
    assert text == Path("init.yaml").read_text()
    Path("study.yaml").write_text(text.replace("repeats: 3", "repeats: 4"))
    assert [trial.label for trial, _ in sweep_here(toy_images, None)[1]] == ["repeat 3"]


def test_another_study_file_is_left_alone_and_a_dry_run_writes_nothing(toy_images):
    Path("study.yaml").write_text("data: demo")
    assert make_plan(toy_images, dry_run=True).images == 60
    assert [file.name for file in Path().iterdir()] == ["study.yaml"]
    assert make_plan(toy_images).written.file.name.startswith("toy-images")
    assert Path("study.yaml").read_text() == "data: demo"


def test_with_a_gpu_it_also_fine_tunes(toy_images):
    Path("gpu.yaml").write_text(starter_study(DataSpec(source=str(toy_images)), Path("gpu.yaml"), 1, 8))
    assert [(arm.recipe.freeze, list(arm.tuning)) for arm, _ in make_plan("gpu.yaml").arms] == [
        (False, ["lr"]),
        (True, []),
    ]


def test_an_output_folder_is_not_taken_for_data(tmp_path):
    (tmp_path / "ledger.db").touch()
    with pytest.raises(UserError, match="is an output folder"):
        make_plan(tmp_path)
