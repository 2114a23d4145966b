import os
import shutil
from collections import Counter

import numpy as np
import pytest
from PIL import Image, ImageDraw, ImageOps

from orchestrator.data import inspection
from orchestrator.data.audit import audit
from orchestrator.data.pixels import pixels
from orchestrator.data.splits import split
from orchestrator.errors import UserError
from orchestrator.study.cohort import Cohort
from tests.data.pictures import class_paths, grouped_names, picture, read, save, spec, write


@pytest.fixture
def root(tmp_path):
    return write(tmp_path / "data", class_paths(numbers=range(20)))


@pytest.fixture
def opened(monkeypatch):
    """The files that get read."""
    files, read_bytes = [], inspection.read_bytes
    monkeypatch.setattr(inspection, "read_bytes", lambda file: files.append(file) or read_bytes(file))
    return files


def test_unreadable_files_are_left_out_counted_and_named(root):
    whole = save(picture("half", (300, 300)), root / "rust" / "half.jpg")
    whole.write_bytes(whole.read_bytes()[: whole.stat().st_size // 2])
    (root / "rust" / "empty.jpg").touch()
    found = read(root)
    assert len(found) == 40
    assert [item[:2] for item in found.excluded] == [("rust/empty.jpg", "rust"), ("rust/half.jpg", "rust")]
    assert all(part in found.notes[0] for part in ("2 unreadable files", "rust/empty.jpg", "rust/half.jpg"))
    (root / "rust" / "link.jpg").symlink_to("nowhere.jpg")
    with pytest.raises(UserError, match=r"3 of 43 images.*more than 5%.*rust/link\.jpg"):
        read(root)


def test_one_class_is_refused_by_name(root):
    with pytest.raises(UserError, match=r"one class only, 'rust'.*two or more"):
        read(root / "rust")
    shutil.rmtree(root / "rust")
    with pytest.raises(UserError, match="one class only, 'healthy'"):
        read(root)


def test_copies_of_every_kind_form_one_group(root):
    photo = picture("original", (320, 240))
    copies = {f"{turn.name}.jpg": photo.transpose(turn) for turn in Image.Transpose}
    copies |= {
        "a.jpg": photo,
        "same.jpg": photo,
        "a.png": photo,
        "a.webp": photo,
        "small.jpg": photo.resize((64, 64)),
    }
    for name, image in copies.items():
        save(image, root / "rust" / name)
    save(ImageOps.mirror(photo).resize((150, 113)), root / "rust" / "poor.jpg", quality=30)
    assert grouped_names(read(root)) == [{*copies, "poor.jpg"}]


def test_a_family_larger_than_the_neighbour_list_stays_whole(root):
    photo = picture("original", (96, 96))
    for number in range(40):
        save(photo, root / "rust" / f"copy{number}.jpg", quality=(30, 95)[number % 2], comment=str(number))
    assert [len(group) for group in grouped_names(read(root))] == [40]


def test_leaves_of_one_outline_and_plain_colours_are_not_copies(tmp_path):
    for number in range(8):
        leaf = Image.new("RGB", (128, 128), "white")
        ImageDraw.Draw(leaf).ellipse((10, 20, 118, 100), (70, 150, 60) if number else (170, 100, 50))
        if number > 1:
            ImageDraw.Draw(leaf).circle(
                (20 + 9 * number, 15 + 8 * number + 14 * (number < 5)), 5, (60, 40, 20)
            )
        save(leaf, tmp_path / "ab"[number % 2] / f"{number}.png")
        save(
            Image.new("RGB", (32, 32), (9 * number, 99, 0)),
            tmp_path / "ab"[number % 2] / f"plain{number}.png",
        )
    found = read(tmp_path)
    assert (len(found), grouped_names(found)) == (16, [])


def test_a_picture_under_two_labels_is_left_out_even_when_flipped(root):
    save(ImageOps.flip(picture("rust0.jpg")), root / "healthy" / "flipped.png")
    found = read(root)
    assert [item.path for item in found.excluded] == ["healthy/flipped.png", "rust/rust0.jpg"]
    assert len(found) == 39 and "rust/rust0.jpg" in found.notes[0]


def test_a_class_that_is_all_copies_of_another_is_refused(root):
    shutil.copytree(root / "rust", root / "rust copy")
    with pytest.raises(UserError, match=r"'rust' has no usable image.*two labels"):
        read(root)


def test_a_straddling_group_stays_in_its_most_held_out_part(tmp_path):
    for part, numbers in {"train": [0, 1, 2, 3], "val": [1, 2, 4], "test": [2, 3, 5]}.items():
        write(tmp_path, class_paths(f"{part}/", numbers=numbers))
    found = read(tmp_path)
    parts = {path[-5]: part for path, part in zip(found.paths, found.given, strict=True)}
    assert parts == {
        "0": "train",
        "1": "validation",
        "2": "test",
        "3": "test",
        "4": "validation",
        "5": "test",
    }
    assert (len(found), len(found.excluded)) == (12, 8)


def test_group_pattern_joins_with_copies_and_across_classes(root):
    write(root, ["rust/plant7_a.jpg", "healthy/plant7_b.jpg", "rust/plant8_a.jpg"])
    shutil.copy(root / "rust" / "plant7_a.jpg", root / "rust" / "copy.jpg")
    found = read(root, group_pattern=r"plant(\d+)_")
    assert grouped_names(found) == [{"plant7_a.jpg", "plant7_b.jpg", "copy.jpg"}]
    assert found.known_leaf_share == 3 / 44
    with pytest.raises(UserError, match="matches no path"):
        read(root, group_pattern="tree")


def test_classes_and_per_class_open_only_what_they_keep(root, opened):
    write(root, class_paths(classes=["scab"]))
    found = read(root, classes=["HEAL*", "rust"], per_class=5)
    assert (found.classes, np.bincount(found.labels).tolist()) == (("healthy", "rust"), [5, 5])
    assert sorted(opened) == sorted(found.files)
    assert set(found.paths) < set(read(root, per_class=6).paths)
    with pytest.raises(UserError, match="Did you mean 'scab'"):
        read(root, classes=["rust", "scabs"])


def test_per_class_and_sample_reach_every_given_part(tmp_path):
    write(tmp_path, class_paths("train/", numbers=range(20)) + class_paths("test/", numbers=range(20, 25)))
    assert Counter(read(tmp_path, per_class=10).given) == {"train": 16, "test": 4}
    sample = read(tmp_path).sample(4)
    assert Counter(sample.given) == {"train": 8, "test": 4}
    assert len(split(sample, Cohort("given"), 0, 0).validation) == 2


def test_names_and_places_do_not_change_the_catalogue(root, tmp_path):
    before = read(root)
    for number, path in enumerate(sorted(root.glob("*/*"), reverse=True)):
        path.rename(path.with_name(f"{number}.jpeg"))
    after = read(root.rename(tmp_path / "moved"))
    assert (after.fingerprint, after.digests) == (before.fingerprint, before.digests)


def test_every_change_to_the_data_changes_the_fingerprint(root):
    file, seen = root / "rust" / "a.bmp", [read(root).fingerprint]
    stat = save(picture("one"), file).stat()
    seen.append(read(root).fingerprint)
    save(picture("other"), file)
    os.utime(file, ns=(stat.st_atime_ns, stat.st_mtime_ns))
    seen.append(read(root).fingerprint)
    file.rename(root / "healthy" / "a.bmp")
    seen += [read(root).fingerprint, read(root, group_pattern="rust1").fingerprint]
    assert len(set(seen)) == 5


def test_a_second_run_reads_nothing_and_a_new_photo_only_itself(tmp_path, opened):
    read(write(tmp_path, class_paths(numbers=range(60))))
    opened.clear()
    read(tmp_path)
    assert opened == []
    read(write(tmp_path, ["rust/new.jpg"]))
    assert opened == [str(tmp_path / "rust" / "new.jpg")]


def test_the_data_folder_is_never_written_to(root):
    def state():
        return {path: (path.stat().st_mtime_ns, path.stat().st_ctime_ns) for path in root.parent.rglob("*")}

    for path in [root, *root.rglob("*")]:
        path.chmod(0o555)
    before = state()
    assert len(np.load(pixels(read(root), 16, "grayscale"))) == audit(spec(root))["usable"] == 40
    assert state() == before


def test_the_demo_is_called_synthetic():
    found = read("demo", per_class=4)
    assert (found.name, found.synthetic, len(found)) == (
        "demo (synthetic leaves)",
        True,
        4 * len(found.classes),
    )


def narrow_leaf(spot):
    """A blade across white paper. Its one lesion vanishes in a thumbnail."""
    leaf = Image.new("RGB", (512, 512), (244, 244, 244))
    ImageDraw.Draw(leaf).polygon([(0, 220), (512, 260), (512, 300), (0, 280)], (72, 98, 28))
    ImageDraw.Draw(leaf).circle((spot, 250 + spot // 17), 4, (200, 185, 140))
    return leaf.reduce(2)


def test_different_leaves_with_one_thumbnail_are_no_copies(root):
    for number, spot in enumerate(range(60, 460, 100)):
        save(narrow_leaf(spot), root / ("rust", "healthy")[number % 2] / f"blade{number}.jpg", quality=90)
    save(narrow_leaf(60).resize((200, 200)), root / "healthy" / "copy.jpg", quality=60)
    assert [item.path for item in read(root).excluded] == ["healthy/copy.jpg", "rust/blade0.jpg"]


@pytest.mark.parametrize(
    "places",
    [
        ["rust/{}.jpg", "healthy/{}.jpg"],
        ["rust/may/{}.jpg", "rust/june/{}.jpg", "healthy/{}.jpg"],
        ["train/rust/{}.jpg", "test/rust/{}.jpg", "train/healthy/{}.jpg", "test/healthy/{}.jpg"],
        ["train/rust/{}.jpg", "test/rust/{}.PNG", "train/healthy/{}.jpg", "test/healthy/{}.jpeg"],
    ],
)
def test_names_that_merely_repeat_join_and_drop_nothing(tmp_path, places):
    paths = [place.format(f"IMG_{number}") for place in places for number in range(100, 106)]
    for path in paths:
        save(picture(path), tmp_path / path)
    assert len(set(read(tmp_path).groups)) == len(paths)


def test_a_damaged_batch_of_records_is_made_again(root, tmp_path, monkeypatch):
    monkeypatch.setenv("ORCHESTRATE_CACHE", str(tmp_path / "cache"))
    before = read(root)
    for name in ("keys", "rows.npy"):
        (file,) = (tmp_path / "cache" / "inspections").glob(f"*/{name}")
        file.write_bytes(file.read_bytes()[:-3])
        assert read(root).fingerprint == before.fingerprint
