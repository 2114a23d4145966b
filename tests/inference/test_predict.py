import csv
import io
import subprocess
import sys

import numpy as np
import pytest
from PIL import Image

from orchestrator import UserError, load_model
from orchestrator.data.sources.files import is_own_output
from orchestrator.ledger.standings import in_order, ranking
from orchestrator.ledger.store import open_ledger
from tests.data.pictures import picture, write
from tests.inference.models import CLASSES, save, untrained


def test_each_arm_predicts_what_its_trial_did(study):
    with open_ledger(study) as ledger:
        record = ledger.read()
        files = ledger.images(record.data.fingerprint).files
        for arm in in_order(ranking(record)):
            tested = ledger.predictions(arm.model)
            found = load_model(study, arm.arm.name).predict(files[row] for row in tested.rows)
            assert list(found.label) == [record.data.classes[label] for label in tested.predicted]
            np.testing.assert_allclose(found.confidence, tested.confidence, atol=1e-4)


def test_every_form_of_a_photo_gets_the_same_answer(model_folder, photos):
    model, file = load_model(model_folder), photos / "a" / "leaf.png"
    image = Image.open(file)
    forms = [
        file,
        str(file),
        file.parent,
        file.read_bytes(),
        image,
        np.asarray(image),
        np.asarray(image)[None],
    ]
    together = model.probabilities(forms)
    assert list(together.columns) == list(CLASSES)
    np.testing.assert_allclose(together.sum(axis=1), 1, atol=1e-6)
    np.testing.assert_allclose(together, np.vstack([model.probabilities(form) for form in forms]), atol=1e-6)
    np.testing.assert_allclose(together, together.iloc[[0] * len(forms)], atol=1e-6)
    assert model.predict([]).empty
    with pytest.raises(UserError, match="Cannot read int"):
        model.predict(3)


def test_many_photos_keep_their_order_around_a_bad_one(model_folder):
    model, images = load_model(model_folder), [picture(number) for number in range(70)]
    found = model.predict([*images[:40], np.zeros((8, 8, 3)), *images[40:]])
    assert list(np.flatnonzero(found.error != "")) == [40]
    assert "uint8" in found.error[40]
    np.testing.assert_allclose(
        found.confidence.drop(40), model.predict(images[::-1]).confidence[::-1], atol=1e-6
    )
    assert found.confidence.nunique() > 60


def test_unreadable_photos_are_reported_and_lose_no_others(model_folder, photos, orchestrate, tmp_path):
    picture("half", (200, 200)).save(photos / "a" / "half.jpg")
    (photos / "a" / "half.jpg").write_bytes((photos / "a" / "half.jpg").read_bytes()[:1500])
    (tmp_path / "empty").mkdir()
    done = orchestrate("predict", model_folder, photos, tmp_path / "gone.jpg", tmp_path / "empty")
    rows = list(csv.DictReader(io.StringIO(done.out)))
    assert done.status == 0
    assert list(rows[0]) == ["path", "label", "confidence", "familiar"]
    assert {row["familiar"] for row in rows} == {""}
    assert [row["path"] for row in rows] == [str(file) for file in sorted(photos.rglob("*.png"))]
    for report in (
        "half.jpg: image file is truncated",
        "gone.jpg: No such file",
        "holds no images",
        "3 of 6",
    ):
        assert report in done.err
    assert orchestrate("predict", model_folder, tmp_path / "gone.jpg").status == 2


def test_top_lists_the_next_classes_before_familiar(model_folder, photos, orchestrate):
    model = load_model(model_folder)
    found, probabilities = model.predict([photos, b"no image"], top=9), model.probabilities(photos)
    ranked = ["label_2", "confidence_2", "label_3", "confidence_3"]
    assert list(found) == ["path", "label", "confidence", "error", *ranked, "familiar"]
    assert found.iloc[3].drop("error").isna().all()
    for (_, row), (_, expected) in zip(found[:3].iterrows(), probabilities.iterrows(), strict=True):
        expected = expected.sort_values(ascending=False)
        assert [row.label, row.label_2, row.label_3] == list(expected.index)
        assert [row.confidence, row.confidence_2, row.confidence_3] == pytest.approx(list(expected))
    header, first, *_ = csv.reader(io.StringIO(orchestrate("predict", model_folder, photos, "--top", 2).out))
    assert header == ["path", "label", "confidence", "label_2", "confidence_2", "familiar"]
    assert (first[3].lstrip("'"), first[4]) == (found.label_2[0], f"{found.confidence_2[0]:.4f}")
    assert is_own_output("diagnoses.csv", header=header)
    assert orchestrate("predict", model_folder, photos, "--top", 0).status == 2
    with pytest.raises(UserError, match="1 or more"):
        model.predict(photos, top=0)


def test_names_stay_text_in_the_csv(tmp_path, orchestrate, monkeypatch):
    classes = ['=1+1,"a"', '=1+1,"a" ']
    save(tmp_path / "model", *untrained(classes), classes)
    write(tmp_path, ["leaf.png"])
    (tmp_path / "leaf.png").rename(name := tmp_path / "@leaf\x1b[2J\udcff.png")
    monkeypatch.chdir(tmp_path)
    (_, (path, label, *_)) = csv.reader(io.StringIO(orchestrate("predict", "model", name.name).out))
    assert (path, label.strip()) == ("'@leaf?[2J?.png", '\'=1+1,"a"')


@pytest.mark.slow
def test_predict_needs_no_ray_mlflow_or_network(study, photos):
    script = """
import atexit, sys
from orchestrator.cli import main
def refuse(event, arguments):
    assert event not in ("socket.connect", "socket.getaddrinfo", "pickle.find_class"), event
sys.addaudithook(refuse)
atexit.register(lambda: print("loaded:", *{"ray", "mlflow", "optuna", "torch"} & set(sys.modules)))
main()
"""
    done = subprocess.run(
        [sys.executable, "-c", script, "predict", study, photos], capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    assert done.stdout.splitlines()[4:] == ["loaded: torch"]
