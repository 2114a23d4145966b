import json
import shutil

import pytest
from PIL import Image
from ruamel.yaml import YAML

from orchestrator.data.audit import audit, describe
from orchestrator.data.starter import starter_study
from orchestrator.errors import UserError
from orchestrator.study.arms import expand
from orchestrator.study.reader import open_study, read_study
from orchestrator.study.source import DataSpec
from tests.data.pictures import class_paths, grouped_names, picture, read, save, spec, write


def test_every_fault_is_found_and_named(tmp_path):
    write(tmp_path, class_paths("train/", numbers=range(4)) + class_paths("train/", ["rust"], range(10, 30)))
    write(tmp_path, [*class_paths("test/", numbers=[3, 4]), "train/healthy/rust0.jpg"])
    save(picture("wide", (90, 60)), tmp_path / "train" / "rust" / "wide.png")
    (tmp_path / "train" / "rust" / "empty.jpg").touch()
    findings = json.loads(json.dumps(audit(spec(tmp_path))))
    assert findings["classes"]["healthy"] == {"images": 7, "groups": 6, "train": 5, "test": 2}
    assert (findings["images"], findings["usable"], findings["imbalance"]) == (34, 30, 3.86)
    assert (findings["sizes"]["smallest"], findings["sizes"]["largest"]) == ([48, 48], [90, 60])
    assert findings["double_labels"] == [["train/healthy/rust0.jpg", "train/rust/rust0.jpg"]]
    assert findings["straddling_groups"][1] == ["test/rust/rust3.jpg", "train/rust/rust3.jpg"]
    assert (len(findings["copies"]), findings["refusals"], findings["group_hints"]) == (3, [], [])
    for words in ("empty.jpg", "rust0.jpg", "2 groups in more than one", "3.9 times", "would use 30"):
        assert words in describe(findings)


@pytest.mark.parametrize(
    ("good", "empty", "reason"),
    [
        (class_paths(classes=["rust"]), [], "one class only"),
        (class_paths(), ["rust/a.jpg"], "more than 5%"),
        ([], ["a/1.jpg", "b/2.jpg"], "2 of 2 images"),
        ([*class_paths(), "scab/1.jpg"], [], "'scab' has 1 image"),
    ],
)
def test_data_that_a_sweep_refuses_is_still_described(tmp_path, good, empty, reason):
    write(tmp_path, good + empty)
    for path in empty:
        (tmp_path / path).write_bytes(b"")
    findings = audit(spec(tmp_path))
    assert findings["images"] == len(good)
    assert reason in describe(findings)
    with pytest.raises(UserError, match=reason):
        starter_study(spec(tmp_path), tmp_path / "study.yaml", 0, 2)


@pytest.mark.parametrize("telling", [True, False])
def test_the_background_test_sees_only_the_border(tmp_path, telling):
    for label, colour in (("a", "red"), ("b", "blue")):
        for number in range(25):
            photo = Image.new("RGB", (48, 48), colour) if telling else picture((label, number))
            photo.paste(picture((label, number), (24, 24)) if telling else colour, (12, 12, 36, 36))
            save(photo, tmp_path / label / f"{number}.png")
    result = audit(spec(tmp_path))["background"]
    assert (result["chance"], result["above_chance"]) == (0.5, telling)


@pytest.mark.parametrize(
    "names",
    [
        ["rust/IMG_4575.JPG", "rust/IMG_4575_4.JPG", "rust/IMG_4575 (2).jpg", "rust/IMG_4575_crop.png"],
        ["rust/x_jpg.rf.0a.jpg", "rust/x_jpg.rf.1b.jpg"],
    ],
)
def test_variants_of_one_photo_are_a_group_unless_that_is_turned_off(tmp_path, names):
    write(tmp_path, [*class_paths(numbers=range(4)), *names, "rust/IMG_4576.JPG", "healthy/IMG_4575_5.JPG"])
    found = read(tmp_path)
    assert grouped_names(found) == [{name[5:] for name in names}] and not found.known_leaf_share
    assert "group_pattern: none" in found.notes[-1] and found.notes[-1] in describe(audit(spec(tmp_path)))
    assert grouped_names(read(tmp_path, group_pattern="none")) == []


def test_a_days_photos_are_no_variants_and_neither_they_nor_a_small_class_hide_those_that_are(tmp_path):
    day = [f"rust/20240501_{n}.jpg" for n in range(30)]
    crops, export = {"IMG_100.jpg", "IMG_100_1.jpg"}, {f"x_jpg.rf.{n}a.jpg" for n in range(25)}
    named = [f"rust/{name}" for name in crops | export]
    write(tmp_path, [*class_paths(numbers=range(4)), *day, *named, "rare/a.jpg"])
    assert sorted(grouped_names(read(tmp_path)), key=len) == [crops, export]


@pytest.mark.parametrize(
    ("held_out", "left_out"),
    [
        (["IMG_100_flipLR.jpg"], ["train/rust/IMG_100.jpg"]),
        (["IMG_100_flipLR.jpg", "IMG_101.jpg"], ["train/rust/IMG_101.jpg"]),  # As a copy.
        (["IMG_100_test.jpg"], []),
    ],
)
def test_variants_in_two_given_parts_straddle_unless_the_names_start_again(tmp_path, held_out, left_out):
    train = [f"train/{'rust' if n < 105 else 'healthy'}/IMG_{n}.jpg" for n in range(100, 110)]
    write(tmp_path, [*train, "test/healthy/a.jpg", *(f"test/rust/{name}" for name in held_out)])
    assert [item.path for item in read(tmp_path).excluded] == left_out


def test_a_class_that_a_given_part_lacks_is_noted(tmp_path):
    train = [f"train/{name}/{name}-{letter}.jpg" for name in ("healthy", "rust") for letter in "abcde"]
    write(tmp_path, [*train, "test/healthy/z.jpg"])
    assert (
        "The test part has no image of 'rust', which is therefore not tested."
        in audit(spec(tmp_path))["notes"]
    )


def test_a_shared_date_costs_no_image(tmp_path):
    days = [
        f"{name}/20240{month}0{day}" for month, name in enumerate(("rust", "healthy"), 4) for day in "12345"
    ]
    write(tmp_path, [f"{part}/{day}_0{n}.jpg" for day in days for n, part in enumerate(("train", "test"))])
    assert (len(found := read(tmp_path)), found.excluded) == (20, [])


def test_names_that_hint_at_groups_give_a_pattern_that_works(tmp_path):
    write(tmp_path, [*class_paths(numbers=range(4)), "rust/a_Plant-3.jpg", "rust/b_Plant-3.jpg"])
    pattern = audit(spec(tmp_path))["group_hints"][0]["group_pattern"]
    assert grouped_names(read(tmp_path, group_pattern=pattern)) == [{"a_Plant-3.jpg", "b_Plant-3.jpg"}]
    assert started(spec(tmp_path), tmp_path / "study.yaml")["data"] == {
        "source": ".",
        "group_pattern": pattern,
    }


def started(source, target, gpus=0):
    target.parent.mkdir(exist_ok=True)
    target.write_text(starter_study(source, target, gpus, 2), encoding="utf-8")
    written = open_study(target)
    study = read_study(written)
    assert (study.data.source, len(expand(study, written))) == (source.source, 1 + gpus)
    return YAML(typ="safe").load(target)


@pytest.mark.parametrize("name", ["my photos: #1", "2024", "demo", "true", "it's"])
def test_a_starter_study_names_its_data_from_its_own_folder(tmp_path, name):
    root = write(tmp_path / name, class_paths())
    for folder in (tmp_path, tmp_path / "studies"):
        study = started(spec(root), folder / "study.yaml")
        assert DataSpec.model_validate(study["data"]).anchored(folder) == spec(root)
        assert isinstance(study["name"], str)


def test_a_starter_study_suits_the_data_and_the_machine(tmp_path, monkeypatch):
    monkeypatch.setenv("ORCHESTRATE_CACHE", str(tmp_path / "cache"))
    root = write(tmp_path / "data", class_paths("train/") + class_paths("test/", numbers=[9]))
    shutil.copytree(
        write(tmp_path / "more", class_paths("train/", ["rust"], range(10, 30))), root, dirs_exist_ok=True
    )
    study = started(spec(root), tmp_path / "study.yaml")
    assert study["metric"] == "macro_f1"
    assert (study["train"]["split"], study["train"]["class_weights"]) == ("given", "balanced")
    cpu, gpu = (started(spec("plantvillage"), tmp_path / "study.yaml", gpus) for gpus in (0, 1))
    assert (cpu["data"], cpu["train"]["freeze"], gpu["train"]["image_size"]) == ("plantvillage", True, 224)
    assert "freeze" not in gpu["train"] and gpu["repeats"] > cpu["repeats"]
