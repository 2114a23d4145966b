"""No command loses what the user put in an output folder, another study's results, or the user's privacy."""

import shutil
from pathlib import Path

import pytest

from orchestrator.errors import UserError
from orchestrator.ledger.models import read_card
from orchestrator.study.writer import as_yaml
from tests.inference.models import orchestrate
from tests.scripted import by_dropout, scripted
from tests.toys import sweep_here, toy_study, write_images

MINE = (
    *(
        "model/notes.txt",
        "model/phone/leaf.onnx",
        "model/preprocess.py",
        "models/1/notes.txt",
        "models/2024/a.txt",
    ),
    *(
        "pictures/poster.png",
        "predictions/trial-notes.csv",
        "predictions/trial-999.csv",
        "checkpoints/mine.pt",
    ),
    *("tables/mine.csv", "figures/drafts/mine.png"),
)
SEARCH = {"dropout": {"low": 0.0, "high": 0.9}}


def test_files_in_the_products_folders_outlive_reruns_and_reports(toy_images, tmp_path, capsys):
    study = toy_study(toy_images, {"augment": "none"}, search=SEARCH, trials=1, pruner="none")
    sweep_here(study, tmp_path, scripted(lambda job, epoch: 0.5))
    for name in (*MINE, "tables/ranking.md"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text("mine")
    before = read_card(tmp_path / "model").trial
    sweep_here(study | {"trials": 2}, tmp_path, scripted(lambda job, epoch: 0.9))
    assert read_card(tmp_path / "model").trial != before
    assert orchestrate(capsys, "report", tmp_path).status == 0
    sweep_here(study | {"seed": 1}, tmp_path, scripted(lambda job, epoch: None))
    assert not (tmp_path / "model/model.json").exists()
    assert {(tmp_path / name).read_text() for name in (*MINE, "tables/ranking.yours-1.md")} == {"mine"}


@pytest.mark.parametrize("comment", ["", "# Why I chose this.\n"])
def test_a_study_file_in_the_output_folder_is_not_rewritten(toy_images, tmp_path, comment):
    sweep_here(toy_study(toy_images), tmp_path, by_dropout)
    (file := tmp_path / "study.yaml").write_text(text := comment + file.read_text())
    sweep_here(file, tmp_path, by_dropout, set=["repeats=2"])
    assert file.read_text() == text
    assert "repeats: 2" in (tmp_path / "study.resolved.yaml").read_text()
    sweep_here(toy_study(toy_images, repeats=3), tmp_path, by_dropout)
    assert file.read_text() == text


def test_two_studies_of_one_name_do_not_share_a_folder(toy_images, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for folder, epochs in (("a", 1), ("b", 2)):
        Path(folder).mkdir()
        Path(folder, "study.yaml").write_text(
            as_yaml(toy_study(toy_images, {"epochs": epochs}, name="study"))
        )
    sweep_here("a/study.yaml", None, by_dropout)
    with pytest.raises(UserError, match=r"holds another study of the same name, from .*a/study.yaml"):
        sweep_here("b/study.yaml", None, by_dropout)
    others = write_images(tmp_path / "others", ("x", "y"))
    for file in others.glob("*/*"):
        file.write_bytes(file.read_bytes() + b"another")
    with pytest.raises(UserError, match="holds another study"):
        sweep_here("a/study.yaml", None, by_dropout, data=others)
    assert read_card(Path("runs/study/model")).recipe.epochs == 1
    sweep_here("a/study.yaml", None, by_dropout, set=["train.epochs=3"])
    sweep_here("b/study.yaml", "runs/study", by_dropout)
    assert read_card(Path("runs/study/model")).recipe.epochs == 2


def test_sharing_a_baseline_does_not_make_two_studies_one(toy_images, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, dropouts in (("a", [0.1, 0.2]), ("b", [0.1, 0.9]), ("c", [0.1, 0.2, 0.3])):
        Path(f"{name}.yaml").write_text(as_yaml(toy_study(toy_images, compare={"dropout": dropouts})))
    sweep_here("a.yaml", None, by_dropout)
    with pytest.raises(UserError, match="holds another study"):
        sweep_here("b.yaml", None, by_dropout)
    assert len(sweep_here("c.yaml", None, by_dropout)[1]) == 1


def test_the_model_stays_until_an_interrupted_run_has_another(toy_images, tmp_path):
    def interrupted(job):
        raise KeyboardInterrupt

    sweep_here(toy_study(toy_images), tmp_path, by_dropout)
    before = read_card(tmp_path / "model")
    with pytest.raises(KeyboardInterrupt):
        sweep_here(toy_study(toy_images, seed=1), tmp_path, interrupted)
    assert read_card(tmp_path / "model") == before


def test_edits_and_namesakes_of_the_products_files_are_kept(toy_images, tmp_path, capsys):
    sweep_here(toy_study(toy_images, {"augment": "none"}), tmp_path, by_dropout)
    (tmp_path / "predictions").mkdir()
    for name in ("model/model-card.md", "study.yaml", "study.resolved.yaml", "predictions/trial-1.csv"):
        (tmp_path / name).write_text("mine")
    assert orchestrate(capsys, "report", tmp_path).status == 0
    assert (tmp_path / "model/model-card.md").read_text() == "mine"
    sweep_here(toy_study(toy_images, seed=1), tmp_path, by_dropout)
    kept = ("model/model-card.yours-1.md", "study.resolved.yours-1.yaml", "predictions/trial-1.yours-1.csv")
    assert {(tmp_path / name).read_text() for name in kept} == {"mine"}


@pytest.mark.parametrize("folder", [".", "tables"])
def test_a_tables_absolute_paths_name_no_home_and_count_once(toy_images, tmp_path, monkeypatch, folder):
    monkeypatch.setenv("HOME", str(home := tmp_path / "ann-smith"))
    files = shutil.copytree(toy_images, home / "photos").glob("*/*")
    (table := home / folder / "labels.csv").parent.mkdir(exist_ok=True)
    table.write_text("image,label\n" + "".join(f"{file},{file.parent.name}\n" for file in files))
    sweep_here(toy_study(table), tmp_path / "out", by_dropout)
    images = (tmp_path / "out/images.csv").read_text()
    assert "ann-smith" not in images and len(images.splitlines()) == 61


def test_asking_for_no_repeats_keeps_the_model(toy_images, tmp_path):
    study = toy_study(toy_images, search=SEARCH, trials=2)
    sweep_here(study, tmp_path, by_dropout)
    before = read_card(tmp_path / "model")
    assert not sweep_here(study, tmp_path, by_dropout, set=["repeats=0"])[1]
    assert read_card(tmp_path / "model") == before


def test_nothing_that_is_passed_on_names_the_home_folder(
    toy_images, toy_weights, tmp_path, monkeypatch, capsys
):
    monkeypatch.setenv("HOME", str(home := tmp_path / "ann-smith"))
    for folder in "ab":
        (home / folder).mkdir(parents=True)
        (home / folder / "index.py").write_text(f"def {folder}(image):\n    return image\nf = {folder}\n")
    train = {"init": "transfer", "weights": shutil.copy(toy_weights, home), "augment": "none"}
    compare = {"preprocess": ["~/a/index.py:f", "~/b/index.py:f"], "l1": [0, 1]}
    study = toy_study(shutil.copytree(toy_images, home / "photos"), train, compare=compare)
    results, _ = sweep_here(study, out := home / "out", by_dropout)
    assert orchestrate(capsys, "report", out).status == 0
    assert results.summary.arm[0] == "preprocess=a/index.py:f, l1=0"
    private = ("ledger.db", "sweep.log")
    files = [file for file in out.rglob("*") if file.is_file() and file.name not in private]
    assert [file for file in files if b"ann-smith" in file.read_bytes()] == []
    assert not sweep_here(out / "study.yaml", out, by_dropout)[1]
