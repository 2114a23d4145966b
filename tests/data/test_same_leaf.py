"""Other photos of one leaf, found from the pictures alone."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageDraw, ImageEnhance, ImageOps

from benchmarks.grouping import agreement, leaf_photo
from orchestrator.data.audit import audit, describe
from orchestrator.data.grouping import matching, same_leaf
from orchestrator.data.grouping.same_leaf import MIN_GROUPS, Joiner
from orchestrator.data.splits import split
from orchestrator.study.cohort import Cohort
from tests.data.pictures import grouped_names, read, save, spec

ROOT = Path(__file__).parents[2]


def shoot(root, leaves, shots, folder=lambda leaf, shot: "ab"[leaf % 2]):
    for leaf in leaves:
        for shot in shots:
            save(leaf_photo(leaf, shot, 128), root / folder(leaf, shot) / f"{leaf}-{shot}.jpg", quality=90)
    return root


def leaves_of(found):
    return [Path(path).name.partition("-")[0] for path in found.paths]


@pytest.fixture(scope="module")
def reshot(tmp_path_factory):
    return shoot(tmp_path_factory.mktemp("reshot"), range(16), range(3))


def test_leaves_that_were_shot_again_are_grouped_and_that_is_said(reshot):
    found = read(reshot)
    scores = agreement(found.groups, leaves_of(found))
    assert scores["recall"] > 0.95 and scores["precision"] > 0.9 and not found.excluded
    assert "48 images as probable photos of one leaf" in found.grouping and "seem to show" in found.notes[0]


def test_a_stamp_on_every_photo_does_not_chain_them(tmp_path):
    for leaf in range(24):
        photo = leaf_photo(leaf, 0)
        ImageDraw.Draw(photo).text(
            (4, 4), "Plot 7 K2\nBX 48", "white", font_size=34, stroke_width=2, stroke_fill=0
        )
        save(photo, tmp_path / "ab"[leaf % 2] / f"{leaf}.jpg")
    assert len(set(read(tmp_path).groups)) >= 22


def test_leaves_that_were_shot_once_stay_apart(tmp_path):
    found = read(shoot(tmp_path, range(40), [0]))
    assert grouped_names(found) == [] and "each is a group of its own" in found.grouping


@pytest.mark.parametrize(
    "change",
    [
        lambda photo: photo.rotate(37, Image.Resampling.BILINEAR),
        lambda photo: photo.crop((15, 30, 105, 110)),
        lambda photo: ImageEnhance.Brightness(photo).enhance(1.4),
        lambda photo: ImageOps.mirror(photo).rotate(200, Image.Resampling.BILINEAR),
        ImageOps.grayscale,
    ],
    ids=["turned", "cropped", "relit", "mirrored and turned", "grey"],
)
def test_an_edited_photo_joins_its_original(tmp_path, change):
    shoot(tmp_path, range(20), [0])
    save(change(leaf_photo(4, 0, 128)), tmp_path / "a" / "edited.jpg")
    assert grouped_names(read(tmp_path)) == [{"4-0.jpg", "edited.jpg"}]


def test_blank_and_oddly_shaped_pictures_are_no_trouble(tmp_path):
    for number, size in enumerate([(128, 128), (2000, 3), (1, 300), (64, 64)] * 2):
        save(Image.new("RGB", size, (0, 36 * number, 0)), tmp_path / "blank" / f"{number}.png")
        save(leaf_photo(number, 0).resize(size), tmp_path / "leaves" / f"{number}.png")
    assert len(set(read(tmp_path).groups)) == 16


def test_names_order_and_cache_do_not_change_the_groups(reshot, tmp_path, monkeypatch):
    before = read(reshot)
    for number, path in enumerate(np.random.default_rng(0).permutation(sorted(reshot.glob("*/*")))):
        (tmp_path / "data" / path.parent.name).mkdir(parents=True, exist_ok=True)
        shutil.copy(path, tmp_path / "data" / path.parent.name / f"{number}.jpg")
    monkeypatch.setenv("ORCHESTRATE_CACHE", str(tmp_path / "cache"))
    assert read(tmp_path / "data").groups.tolist() == before.groups.tolist()


def test_an_older_processor_describes_the_photos_alike(reshot, tmp_path):
    def descriptions(cache, **variables):
        code = f"from tests.data.pictures import read; read({str(reshot)!r}, per_class=6)"
        variables |= {"ORCHESTRATE_CACHE": str(tmp_path / cache)}
        subprocess.run([sys.executable, "-c", code], env=os.environ | variables, cwd=ROOT, check=True)
        return sorted(file.read_bytes() for file in (tmp_path / cache).glob("descriptions/*/rows.npy"))

    old = descriptions("old", OPENCV_CPU_DISABLE="AVX512-SKX,AVX2,FMA3,AVX", OPENCV_IPP="sse42")
    assert len(old) == 2 and old == descriptions("new")


def test_guesses_change_neither_the_fingerprint_nor_the_order(reshot, tmp_path, monkeypatch):
    found = read(reshot)
    monkeypatch.setenv("ORCHESTRATE_CACHE", str(tmp_path))
    monkeypatch.setattr(same_leaf, "MIN_SIDE", 1000)
    plain = read(reshot)
    assert len(set(found.groups)) < len(set(plain.groups)) == len(plain)
    assert (found.fingerprint, found.paths) == (plain.fingerprint, plain.paths)


def test_only_new_photos_are_described(reshot, tmp_path, monkeypatch):
    read(reshot)
    described, describe_one = [], matching.describe
    monkeypatch.setattr(matching, "describe", lambda picture: described.append(1) or describe_one(picture))
    found = read(shoot(shutil.copytree(reshot, tmp_path / "more"), [2], [77]))
    assert len(described) == 1
    assert any({"2-0.jpg", "2-77.jpg"} <= group for group in grouped_names(found))


def test_a_guess_across_given_parts_or_labels_leaves_nothing_out(tmp_path):
    shoot(tmp_path, range(16), range(3), lambda leaf, shot: f"{'train' if shot else 'test'}/{'ab'[leaf % 2]}")
    save(leaf_photo(0, 9, 128), tmp_path / "train" / "b" / "0-9.jpg")
    found = read(tmp_path)
    assert (len(found), found.excluded) == (49, [])
    assert "more than one given part" in found.notes[-1]
    assert len(split(found, Cohort("given"), 0, 0).test) == 16
    findings = audit(spec(tmp_path))
    assert len(findings["same_leaf_across_parts"]) == 16 and findings["straddling_groups"] == []


def test_leaf_ids_are_trusted_over_the_pictures(reshot):
    assert grouped_names(read(reshot, group_pattern=r"\d+-\d+")) == []


def test_leaves_photographed_endlessly_make_no_group_of_over_forty(tmp_path):
    found = read(shoot(shoot(tmp_path, [0, 2, 4], range(45)), [1], range(5)))
    assert 20 < np.bincount(found.groups).max() <= 40
    parts = split(found, Cohort(), 0, 0)
    assert all(set(found.labels[rows]) == {0, 1} for rows in (parts.train, parts.validation, parts.test))


def test_large_classes_are_searched_cell_by_cell(reshot, tmp_path, monkeypatch):
    monkeypatch.setenv("ORCHESTRATE_CACHE", str(tmp_path))
    monkeypatch.setattr(matching, "PHOTO_CELL", 12)
    found = read(reshot)
    assert agreement(found.groups, leaves_of(found))["recall"] > 0.9


@given(st.integers(0, 10**6))
def test_no_order_of_joins_passes_a_limit(seed):
    random = np.random.default_rng(seed)
    labels = np.sort(random.integers(0, 2, count := random.integers(6, 60)))
    groups = random.integers(0, count, count) * 2 + labels
    known, train = random.random(2 * count)[groups] < 0.2, random.random(count) < 0.5
    joiner = Joiner(labels, groups, known, train)
    for one, other in random.integers(0, count, (200, 2)):
        if labels[one] == labels[other]:
            joiner.join(one, other, 9, 1)
    for rows in [(labels == label) & chosen for label in (0, 1) for chosen in (True, train)]:
        assert len(set(joiner.groups[rows])) >= min(MIN_GROUPS, len(set(groups[rows])))
    for rows in (joiner.groups == group for group in set(joiner.groups)):
        assert rows.sum() <= 9 or len(set(groups[rows])) == 1
        assert len(set(groups[rows & known])) <= 1 and not np.isin(groups[~rows], groups[rows]).any()


def test_the_audit_draws_the_groups_outside_the_data(reshot):
    findings = audit(spec(reshot))
    sheet = Path(findings["contact_sheet"])
    assert str(sheet) in describe(findings) and not sheet.is_relative_to(reshot)
    with Image.open(sheet) as image:
        assert image.height // 150 == len(findings["same_leaf"]) == 16
