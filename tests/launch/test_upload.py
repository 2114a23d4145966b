import csv
import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

from orchestrator.data.catalogue import catalogue
from orchestrator.driver.plan import check_study
from orchestrator.errors import UserError
from orchestrator.launch.provisioning import this_package
from orchestrator.launch.remote_paths import INPUTS, RemoteFolder, local_path
from orchestrator.launch.upload import prepare_upload
from orchestrator.study.code import CodeRef
from orchestrator.study.reader import bundled, open_study, read_study
from tests.toys import toy_study, write_images


def packed(study):
    written = open_study(study)
    return prepare_upload(check_study(written, Path("no output")))


def delivered(study, head):
    """The study as the head reads it."""
    (links := head.with_name("links")).mkdir()
    packed(study).lay_out(links)
    shutil.copytree(links, head)
    return read_study(open_study(head / "study.yaml"))


def table(file, photos, cell):
    file.parent.mkdir(exist_ok=True)
    with file.open("w") as text:
        csv.writer(text).writerows(
            [("image", "label"), *((cell(f), f.parent.name) for f in photos.glob("*/*"))]
        )
    return str(file)


def linked(photos):
    (photos / "rust").rename(photos.with_name("rust"))
    (photos / "rust").symlink_to(photos.with_name("rust"))
    return str(photos)


SOURCES = {
    "folder": lambda photos: str(photos),
    "selection": lambda photos: {"source": str(photos), "classes": ["rust", "blight"], "per_class": 4},
    "linked class": linked,
    "zip": lambda photos: shutil.make_archive(photos.with_name("all"), "zip", photos),
    "table above": lambda photos: table(photos.with_name("l.csv"), photos, lambda f: f.relative_to(photos)),
    "table beside": lambda photos: table(
        photos.parent / "t/l.csv", photos, lambda f: os.path.relpath(f, photos.parent / "t")
    ),
    "absolute, inside": lambda photos: table(photos.with_name("l.csv"), photos, str),
    "absolute, outside": lambda photos: table(photos.parent / "t/l.csv", photos, str),
    "images key": lambda photos: {
        "source": table(photos.parent / "t/l.csv", photos, lambda f: f.relative_to(photos)),
        "images": str(photos),
    },
}


@pytest.mark.parametrize("kind", SOURCES)
def test_the_head_sees_the_same_images_and_not_the_users_name(kind, tmp_path, monkeypatch):
    laptop = tmp_path / 'Ann\'s "laptop"'
    study = toy_study(SOURCES[kind](write_images(laptop / "leaf photos", per_class=6)))
    monkeypatch.setenv("HOME", str(laptop))
    data = read_study(open_study(study)).data
    here, source = catalogue(data), data.source
    there = delivered(study, tmp_path / "head")
    shutil.rmtree(laptop)
    assert catalogue(there.data).fingerprint == here.fingerprint
    assert "Ann" not in (tmp_path / "head/study.yaml").read_text()
    copy = f"/root/{RemoteFolder('toy') / INPUTS}/{Path(there.data.source).relative_to(tmp_path / 'head')}"
    assert local_path(copy, RemoteFolder("toy")) == source


def test_only_what_the_study_names_is_sent(tmp_path, toy_weights):
    photos = write_images(tmp_path / "laptop/photos", per_class=6)
    source = table(photos.with_name("l.csv"), photos, lambda file: file.relative_to(photos))
    shutil.copy(photos / "rust/leaf0_0.png", photos.with_name("passport.png"))
    (code := photos.with_name("my code.py")).write_text("def same(image):\n    return image\n")
    overrides = [
        {"when": {"preprocess": f"{code}:same"}, "train": {"init": "transfer", "weights": toy_weights}}
    ]
    study = toy_study(source, compare={"preprocess": ["color", f"{code}:same"]}, overrides=overrides)
    there = delivered(study, tmp_path / "head")
    assert Path(there.overrides[0].train["weights"]).is_relative_to(tmp_path / "head")
    assert there.overrides[0].when["preprocess"] == there.compare["preprocess"][1:]
    assert set((before := packed(study)).files.values()) == {
        *photos.glob("*/*"),
        Path(source),
        code,
        Path(toy_weights),
    }
    code.write_text("def same(image):\n    return image + 1\n")
    assert packed(study).key != before.key


def test_a_folder_whose_table_leads_out_of_it_is_refused(tmp_path):
    table(tmp_path / "t/l.csv", write_images(tmp_path / "photos", per_class=2), str)
    with pytest.raises(UserError, match="Give the table as the data"):
        packed(toy_study(tmp_path / "t"))


def test_an_installation_without_a_checkout_packs_the_same_wheel(tmp_path):
    package = this_package("local")
    package.write(tmp_path / "package")
    (wheel,), site = (tmp_path / "package").glob("*.whl"), tmp_path / "site"
    pip = [sys.executable, "-m", "pip", "install", "--no-index", "--no-deps", "--no-compile"]
    subprocess.run(
        [*pip, "--disable-pip-version-check", "--target", site, wheel], check=True, capture_output=True
    )
    code = "import orchestrator.launch.provisioning as p; print(p.__file__, p.this_package('local').key)"
    again = subprocess.check_output([sys.executable, "-P", "-c", code], env={"PYTHONPATH": site}, text=True)
    assert again == f"{site}/orchestrator/launch/provisioning.py {package.key}\n"
    assert (site / "bin/orchestrate").exists()
    assert {
        "orchestrator/searchspaces/demo.yaml",
        "orchestrator/report/templates/report.html.jinja",
    } < set(zipfile.ZipFile(wheel).namelist())


def test_the_head_gets_a_users_network_with_its_neighbours(tmp_path):
    idea = shutil.copytree(bundled()["attention"].with_suffix(""), tmp_path / "idea")
    arms = {"Plain": {}, "Mine": {"model": f"{idea}/mine.py:net", "model.backbone": "test_resnet"}}
    there = delivered(toy_study(write_images(tmp_path / "photos", per_class=6), arms=arms), tmp_path / "head")
    shutil.rmtree(idea)
    assert CodeRef.parse(there.arms["Mine"]["model"]).read().files.keys() == {"mine.py", "blocks.py"}
