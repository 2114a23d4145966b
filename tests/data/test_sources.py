"""Folders and zips, as users have them."""

import errno
import shutil
import unicodedata
import zipfile
from collections import Counter

import pytest

from orchestrator.data.catalogue import count_images
from orchestrator.data.sources import archive, files
from orchestrator.errors import UserError
from tests.data.pictures import class_paths, read, spec, write, zipped

AWKWARD_NAMES = ("Pepper,_bell", "[bold]rot (late)", "mildiú", "<b>&", "=1+1")


@pytest.fixture(scope="module")
def clean(tmp_path_factory):
    return write(tmp_path_factory.mktemp("clean"), class_paths())


def with_parts(root, *prefixes):
    for at, prefix in enumerate(prefixes):
        write(root, class_paths(prefix, numbers=range(4 * at, 4 * at + 4 - at)))
    return root


@pytest.mark.parametrize("packed", [False, True])
def test_junk_is_ignored_and_never_a_class(tmp_path, clean, packed):
    root = shutil.copytree(clean, tmp_path / "data")
    write(root, [".ipynb_checkpoints/a.jpg", "rust/.ipynb_checkpoints/b.jpg", "__MACOSX/rust/c.jpg"])
    for name in (
        "rust/._leaf.jpg",
        ".DS_Store",
        "rust/notes.txt",
        "README.txt",
        "rust/svn-r6Yb5c",
        "counts.csv",
    ):
        (root / name).write_text("junk")
    (root / "empty").mkdir()
    found = read(zipped(root, tmp_path / "data.zip") if packed else root)
    assert (found.fingerprint, found.excluded, found.notes) == (read(clean).fingerprint, [], [])


def test_a_study_folder_inside_the_data_is_no_class(tmp_path, clean):
    root = write(shutil.copytree(clean, tmp_path / "data"), ["runs/first/figures/curves.png"])
    for name in ("study.yaml", "images.csv"):
        (root / "runs" / "first" / name).write_text("")
    assert read(root).fingerprint == read(clean).fingerprint


@pytest.mark.parametrize("prefix", ["wrapper/", "a/b/", "train/", "raw/color/"])
def test_wrapper_folders_are_stepped_through(tmp_path, clean, prefix):
    assert read(write(tmp_path / "data", class_paths(prefix))).fingerprint == read(clean).fingerprint
    assert read(zipped(clean, tmp_path / "data.zip", prefix)).fingerprint == read(clean).fingerprint


def test_divided_data_beside_photos_without_labels(tmp_path):
    root = write(
        with_parts(tmp_path, "set/set/train/", "set/set/valid/"), ["test/test/1.jpg", "test/test/2.jpg"]
    )
    found = read(root)
    assert (found.classes, len(found), set(found.given)) == (("healthy", "rust"), 14, {"train", "test"})
    assert [item.reason for item in found.excluded] == ["no label"] * 2


def test_a_passing_read_error_is_not_remembered(tmp_path, monkeypatch):
    def stale(*_, **__):
        raise OSError(errno.ESTALE, "Stale file handle")

    root = write(tmp_path, class_paths())
    with monkeypatch.context() as patch, pytest.raises(UserError, match="cannot be read now"):
        patch.setattr("orchestrator.data.inspection.open", stale, raising=False)
        read(root)
    assert len(read(root)) == 12


def test_subfolders_belong_to_their_class(tmp_path, clean):
    paths = [path.replace("/", f"/day{at % 2}/") for at, path in enumerate(class_paths())]
    assert read(write(tmp_path, paths)).fingerprint == read(clean).fingerprint


def test_plantvillage_renderings_are_no_classes(tmp_path, clean):
    write(tmp_path, class_paths("set/color/") + class_paths("set/segmented/", numbers=[7]))
    assert read(tmp_path).fingerprint == read(clean).fingerprint


def test_loose_images_and_raw_files_are_named(tmp_path):
    write(tmp_path, [*class_paths("data/"), "preview.png"])
    (tmp_path / "data" / "rust" / "1.CR2").write_text("")
    found = read(tmp_path)
    assert found.excluded == [("data/rust/1.CR2", "", "a camera raw file"), ("preview.png", "", "no label")]
    assert "1.CR2" in found.notes[0] and "preview.png" in found.notes[1]


@pytest.mark.parametrize(
    "prefixes",
    [
        ("Train/", "valid/", "TEST/"),
        ("x/training_set/", "x/Validation Data/", "x/testSet/"),
        ("Train/Train/", "Val/Val/", "Test/Test/"),
    ],
)
def test_parts_are_read_in_any_spelling(tmp_path, prefixes):
    found = read(with_parts(tmp_path, *prefixes))
    assert found.classes == ("healthy", "rust")
    assert Counter(found.given) == {"train": 8, "validation": 6, "test": 4}


def test_parts_inside_classes(tmp_path):
    write(tmp_path, [path.replace("/", "/test/" if "0" in path else "/train/") for path in class_paths()])
    assert Counter(read(tmp_path).given) == {"train": 10, "test": 2}


@pytest.mark.parametrize("unlabelled", [[], ["test/1.jpg"], ["test/test/1.jpg"]])
def test_of_two_labelled_parts_the_held_out_one_is_the_test_set(tmp_path, unlabelled):
    found = read(write(with_parts(tmp_path, "train/", "val/"), unlabelled))
    assert Counter(found.given) == {"train": 8, "test": 6}
    assert [item.path for item in found.excluded] == unlabelled


def test_train_and_test_are_never_taken_for_classes(tmp_path):
    with pytest.raises(UserError, match="no labelled images"):
        read(write(tmp_path, class_paths(classes=("train", "test"))))


def test_one_class_in_two_spellings(tmp_path):
    write(tmp_path, class_paths("train/") + class_paths("test/", ("Healthy", "RUST"), [9]))
    assert read(tmp_path).classes == ("healthy", "rust")


def test_awkward_class_names_stay_as_they_are(tmp_path):
    decomposed = [unicodedata.normalize("NFD", name) for name in AWKWARD_NAMES]
    root = write(tmp_path / "data", class_paths(classes=decomposed, numbers=[1]))
    assert (
        read(root).classes == read(zipped(root, tmp_path / "a.zip")).classes == tuple(sorted(AWKWARD_NAMES))
    )
    assert read(root, classes=AWKWARD_NAMES[:3]).classes == tuple(sorted(AWKWARD_NAMES[:3]))


def test_a_zip_from_windows_or_macos(tmp_path, clean):
    with zipfile.ZipFile(tmp_path / "a.zip", "w") as packed:
        for path in class_paths():
            packed.write(clean / path, path.replace("rust/", "rXXst/").replace("/", "\\"))
    (tmp_path / "a.zip").write_bytes((tmp_path / "a.zip").read_bytes().replace(b"rXXst", "rüst".encode()))
    assert read(tmp_path / "a.zip").classes == ("healthy", "rüst")


@pytest.mark.parametrize(
    "name", ["../out.jpg", "rust/../../out.jpg", "..\\out.jpg", "/out.jpg", "C:/out.jpg"]
)
def test_a_zip_entry_that_leaves_the_archive_is_refused(tmp_path, clean, name):
    with zipfile.ZipFile(zipped(clean, tmp_path / "a.zip"), "a") as packed:
        packed.writestr(name, "x")
    with pytest.raises(UserError, match="points outside"):
        read(tmp_path / "a.zip")


@pytest.mark.parametrize(
    ("module", "limit"),
    [
        (archive, "MAX_UNPACKED_BYTES"),
        (archive, "MAX_FILE_BYTES"),
        (archive, "MAX_FILES"),
        (files, "MAX_FILES"),
    ],
)
def test_limits_are_named(tmp_path, clean, monkeypatch, module, limit):
    monkeypatch.setattr(module, limit, 5)
    with pytest.raises(UserError, match="more than the limit"):
        read(clean if module is files else zipped(clean, tmp_path / "a.zip"))


def test_half_a_zip(tmp_path, clean):
    path = zipped(clean, tmp_path / "a.zip")
    path.write_bytes(path.read_bytes()[:5000])
    with pytest.raises(UserError, match=r"a\.zip cannot be unpacked"):
        read(path)


def test_a_misspelt_source_gets_the_nearest_name(tmp_path):
    with pytest.raises(UserError, match="Did you mean 'plantvillage'"):
        read(tmp_path / "plantvilage")


def test_counting_opens_no_image_and_fills_no_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("ORCHESTRATE_CACHE", str(tmp_path / "cache"))
    root = with_parts(tmp_path / "data", "train/", "test/")
    assert count_images(spec(root)) == count_images(spec(zipped(root, tmp_path / "a.zip"))) == (14, 2, True)
    assert count_images(spec("plantvillage")) == (54_305, 38, False)
    assert count_images(spec("plantvillage", classes=["Potato*", "Pepper*"], per_class=10)) == (50, 5, False)
    assert not (tmp_path / "cache").exists()
