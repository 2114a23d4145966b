import json
import shutil

import pytest
from PIL import Image, ImageOps
from sklearn.metrics import accuracy_score, f1_score

from orchestrator import UserError, load_model
from orchestrator.inference.evaluation import evaluate, pair_classes
from orchestrator.inference.locate import SeenImages
from orchestrator.ledger.standings import ranking, winner
from orchestrator.ledger.store import open_ledger, read_study
from tests.data.pictures import picture, read, save, spec, write
from tests.toys import sweep_here, toy_study


def test_the_winners_test_images_give_the_winners_score(study, tmp_path, orchestrate):
    with open_ledger(study) as ledger:
        record = ledger.read()
        trial, images = winner(ranking(record)).model, ledger.images(record.data.fingerprint)
        for row in ledger.predictions(trial).rows:
            (tmp_path / images.paths[row]).parent.mkdir(exist_ok=True)
            shutil.copy(images.files[row], tmp_path / images.paths[row])
    scores = json.loads(orchestrate("evaluate", study, tmp_path, "--json").out)["scores"]
    assert scores == pytest.approx(trial.test, abs=1e-5)


def test_training_images_are_told_from_the_rest_wherever_they_are(study, tmp_path, orchestrate):
    moved = shutil.copytree(study.parent / "images", tmp_path / "moved")
    result = json.loads(orchestrate("evaluate", study, moved, "--json").out)
    trial = winner(ranking(read_study(study))).model
    assert (result["images"], result["seen"]) == (60, 48)
    assert result["unseen_scores"] == pytest.approx(trial.test, abs=1e-5)
    assert "on the 12 images that the model has not seen" in orchestrate("evaluate", study, moved).out


def test_mirror_images_of_training_photos_are_no_test(study, tmp_path, orchestrate):
    doubled = shutil.copytree(study.parent / "images", tmp_path / "doubled")
    for file in list(doubled.glob("*/*")):
        ImageOps.mirror(Image.open(file)).save(file.with_name(f"mirrored {file.stem}.png"))
    result = json.loads(orchestrate("evaluate", study, doubled, "--json").out)
    assert (result["images"], result["seen"]) == (120, 96)


def test_training_photos_that_were_saved_again_are_seen(study, tmp_path, orchestrate):
    for file in (study.parent / "images").glob("*/*"):
        save(Image.open(file).resize((80, 80)), tmp_path / file.parent.name / f"{file.stem}.jpg", quality=95)
    result = json.loads(orchestrate("evaluate", study, tmp_path, "--json").out)
    assert (result["images"], result["seen"]) == (60, 48)


@pytest.mark.parametrize(
    ("signed", "gone", "recognised"), [(True, True, 6), (False, False, 6), (False, True, 0)]
)
def test_copies_are_known_by_signature_or_else_by_the_files_that_remain(
    model_folder, tmp_path, signed, gone, recognised
):
    for number in range(10):
        photo = picture(number, (300, 200))
        save(photo.resize((120, 80)), tmp_path / "new" / "leaf_spot" / f"{number}.jpg", quality=60)
        if number < 6:
            save(photo, tmp_path / "old" / "ab"[number % 2] / f"{number}.png")
    old = read(tmp_path / "old")
    if gone:
        shutil.rmtree(tmp_path / "old")
    seen = SeenImages(set(old.digests), old.files, old.signatures if signed else None)
    result = evaluate(load_model(model_folder), spec(tmp_path / "new" / "leaf_spot"), seen=seen)
    assert result.seen == recognised
    assert any("6 training images could not be read" in note for note in result.notes) == (not recognised)


def test_classes_are_matched_by_name_and_the_rest_reported(study, tmp_path, orchestrate):
    images = study.parent / "images"
    for ours, theirs in {
        "Leaf_spot": "a leaf spot",
        "=1+1": "scab",
        'blight, "late" <b>': "BLIGHT late b",
    }.items():
        shutil.copytree(images / ours, tmp_path / theirs)
    (tmp_path / "a leaf spot" / "broken.png").write_bytes(b"")
    command = ("evaluate", study, tmp_path, "--match", "a leaf spot=leaf_spot")
    result = json.loads(orchestrate(*command, "--json").out)
    predicted = load_model(study).predict([images / "Leaf_spot", images / 'blight, "late" <b>']).label
    truth = ["Leaf_spot"] * 20 + ['blight, "late" <b>'] * 20
    assert result["scores"]["accuracy"] == accuracy_score(truth, predicted)
    macro_f1 = f1_score(truth, predicted, labels=sorted(set(truth)), average="macro")
    assert result["scores"]["macro_f1"] == pytest.approx(macro_f1)
    assert (result["only_in_data"], result["only_in_model"]) == ({"scab": 20}, ["=1+1"])
    text = orchestrate(*command).out
    for words in ("on 40 images", "scab (20 images)", "=1+1", "a leaf spot/broken.png"):
        assert words in text


def test_one_class_a_table_and_a_part_can_be_scored(model_folder, tmp_path, orchestrate):
    def scored(*source):
        return json.loads(orchestrate("evaluate", model_folder, *source, "--json").out)["images"]

    write(tmp_path / "set", ["train/leaf_spot/1.png", "train/leaf_spot/2.png", "test/leaf_spot/3.png"])
    (tmp_path / "labels.csv").write_text("image;label\nset/train/leaf_spot/1.png;=1+1\n")
    assert scored(tmp_path / "set" / "train" / "leaf_spot") == 2
    assert scored(tmp_path / "set", "--part", "test") == 1
    assert scored(tmp_path / "labels.csv") == 1
    assert "2 parts were scored together" in orchestrate("evaluate", model_folder, tmp_path / "set").out
    assert (
        "no validation part"
        in orchestrate("evaluate", model_folder, tmp_path / "set", "--part", "validation").err
    )


def test_a_loose_match_is_made_only_where_it_is_the_only_one():
    assert pair_classes(["A+", "a", "x=y"], ["a+", "a-", "=z"], ["x=y==z"]) == {"A+": "a+", "x=y": "=z"}
    with pytest.raises(UserError, match=r"\(scab\).*\(rust, mildew\).*--match"):
        pair_classes(["scab"], ["rust", "mildew"])
    with pytest.raises(UserError, match=r"the model has no class 'rsut'.*'rust'"):
        pair_classes(["scab"], ["rust", "mildew"], ["scab=rsut"])


def test_a_class_is_paired_once_but_two_may_become_one():
    with pytest.raises(
        UserError, match="--match scab=rust and --match Scab=mildew both pair the class 'scab'"
    ):
        pair_classes(["scab"], ["rust", "mildew"], ["scab=rust", "Scab=mildew"])
    assert pair_classes(["a", "b"], ["rust", "mildew"], ["a=rust", "b=rust"]) == {"a": "rust", "b": "rust"}


def test_a_head_trained_on_stored_features_keeps_its_test_score(
    toy_images, toy_weights, tmp_path, orchestrate
):
    train = {"init": "transfer", "weights": toy_weights, "freeze": True, "augment": "none"}
    sweep_here(toy_study(toy_images, train), tmp_path)
    (trial,) = read_study(tmp_path).trials
    result = json.loads(orchestrate("evaluate", tmp_path, toy_images, "--json").out)
    assert result["unseen_scores"] == pytest.approx(trial.test, abs=1e-5)
