import json
from pathlib import Path

import numpy as np
import pytest

from orchestrator.inference import label_audit
from orchestrator.inference.label_audit import suspects
from tests.toys import write_images


def clusters(labels, seed=0, apart=1.0):
    random = np.random.default_rng(seed)
    return apart * random.normal(size=(labels.max() + 1, 60))[labels] + random.normal(size=(len(labels), 60))


@pytest.mark.parametrize("seed", range(3))
def test_swapped_labels_come_first_with_their_true_class(seed):
    truth = np.arange(400) % 4
    labels, swapped = truth.copy(), np.random.default_rng(seed).choice(400, 12, replace=False)
    labels[swapped] = (labels[swapped] + 1) % 4
    found = suspects(clusters(truth, seed), labels, np.arange(400))
    assert {each.row for each in found[:12]} == set(swapped)
    assert len(found) <= 24
    assert all(each.suggested == truth[each.row] for each in found[:12])
    assert not suspects(clusters(truth, seed), truth, np.arange(400))


def test_photos_of_one_leaf_cannot_vouch_for_each_other():
    truth, groups = np.arange(60) % 2, np.arange(60).repeat(8)
    labels = np.where(np.arange(60) == 0, 1, truth)
    found = suspects(clusters(truth)[groups], labels[groups], groups)
    assert {each.row for each in found} == set(range(8))


@pytest.mark.parametrize("labels", [[0, 1], [0] * 20 + [1], [0] * 20 + [1] * 20 + [2]])
def test_the_only_leaf_of_a_class_is_not_accused(labels):
    labels = np.array(labels)
    assert not suspects(clusters(labels), labels, np.arange(len(labels)))


def test_the_command_lists_a_misfiled_photo_and_changes_nothing(
    tmp_path, toy_weights, orchestrate, monkeypatch
):
    probe = label_audit.PROBE.replace(model="test_resnet", weights=toy_weights, image_size=32)
    monkeypatch.setattr(label_audit, "PROBE", probe)
    data = write_images(tmp_path / "data", ("<b>blight", "healthy", "rust"), per_class=40)
    (data / "healthy" / "leaf0_0.png").rename(data / "<b>blight" / "stray.png")
    before = {file: file.read_bytes() for file in tmp_path.rglob("*.*")}
    findings = json.loads(orchestrate("audit", data, "--labels", "--json").out)
    first = findings["suspect_labels"][0]
    assert (first["path"], first["label"], first["suggested"]) == (
        "<b>blight/stray.png",
        "<b>blight",
        "healthy",
    )
    page = Path(findings["suspect_labels_page"]).read_text(encoding="utf-8")
    assert page.count("<img") == len(findings["suspect_labels"])
    assert "&lt;b&gt;blight/stray.png" in page
    assert "<b>blight" not in page
    assert "stray.png: <b>blight, but looks like healthy" in orchestrate("audit", data, "--labels").out
    assert before == {file: file.read_bytes() for file in tmp_path.rglob("*.*")}
