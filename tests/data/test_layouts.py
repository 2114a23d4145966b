"""Data sets as they are published: each is read as meant, or refused with ways out that work."""

import json
import os
import re
import shlex
import sys
import zipfile
from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st

from orchestrator.cache import cached
from orchestrator.data.images import find_images
from orchestrator.data.sources.reader import list_source
from orchestrator.errors import UserError
from orchestrator.study.reader import data_spec
from tests.data.pictures import class_paths, spec, zipped

CLASSES = ("blight", "healthy", "rust")


def lay_out(root, paths, tables=None):
    """Listing opens no image, so empty files do."""
    for path, text in (dict.fromkeys(paths, "") | (tables or {})).items():
        (root / path).parent.mkdir(parents=True, exist_ok=True)
        (root / path).write_bytes(text if isinstance(text, bytes) else text.encode())
    return root


def rows(header, lines, mark=","):
    return "".join(mark.join(map(str, line)) + "\n" for line in ([header.split()] * bool(header) + lines))


def listed(source, **keys):
    return {entry[:3] for entry in list_source(spec(source, **keys), unpack=False).entries}


def classes(source, **keys):
    return Counter(label for _, label, _ in listed(source, **keys))


def ways_out(source):
    """The refusal, and the classes that each `--set` in it gives when pasted into a shell."""
    with pytest.raises(UserError) as refusal:
        listed(source)
    options = re.findall(r"--set (data\.\w+=(?:'[^']*'|\S+))", str(refusal.value))
    specs = [data_spec(str(source), shlex.split(option)) for option in options if "NAME" not in option]
    return str(refusal.value), [Counter(e.label for e in list_source(each, False).entries) for each in specs]


def label(number):
    return CLASSES[number % 3]


def one_hot(number):
    return [int(label(number) == name) for name in CLASSES]


PARTS = {"train": range(9), "validation": range(9, 15), "test": range(15, 18)}
PHOTOS = [f"images/{number}.jpg" for number in range(18)]
TRUTH = {(PHOTOS[number], label(number), part) for part, numbers in PARTS.items() for number in numbers}


def per_part(name, header, row, mark=","):
    return {
        name.format(part): rows(header, [row(n) for n in numbers], mark) for part, numbers in PARTS.items()
    }


def with_parts(header, cells):
    lines = [[n, label(n), *cells(part)] for part, numbers in PARTS.items() for n in numbers]
    return {"labels.csv": rows(f"image label {header}", lines)}


LABELLED = per_part("{}.csv", "image label", lambda n: [f"{n}.jpg", label(n)])
TABLES = {
    "a table per part": LABELLED,
    "a folder per part": per_part("splits/{}/labels.csv", "id class", lambda n: [n, label(n)]),
    "one-hot": per_part("{}_set.csv", "id blight healthy rust", lambda n: [n, *one_hot(n)]),
    "one-hot beside sizes": per_part("{}.csv", "id w blight healthy rust", lambda n: [n, 640, *one_hot(n)]),
    "true and false": per_part("{}.csv", "id blight healthy rust", lambda n: [n, *map(bool, one_hot(n))]),
    "text lists": per_part("{}.txt", "", lambda n: [PHOTOS[n], label(n)], " "),
    "json lines": per_part(
        "{}.jsonl", "", lambda n: [json.dumps({"file_name": PHOTOS[n], "label": label(n)})]
    ),
    "labels apart from parts": per_part("{}.txt", "", lambda n: [PHOTOS[n]])
    | {"labels.csv": rows("image label", [[n, label(n)] for n in range(18)])},
    "beside other tables": LABELLED
    | {
        "sample_submission.csv": rows("image label", [[n, "rust"] for n in PARTS["test"]]),
        "names.csv": "code,name\nB,blight\n",
        "sizes.csv": rows("image width", [[n, 640] for n in range(18)]),
        "guesses.csv": rows("path label confidence", [[path, "rust", 0.5] for path in PHOTOS]),
    },
    **{name: with_parts(name, lambda part: [part]) for name in ("Usage", "phase", "data_set", "group", "x")},
    "flags": with_parts("is_valid is_test", lambda part: [part == "validation", int(part == "test")]),
}


@pytest.mark.parametrize("packed", [False, True])
@pytest.mark.parametrize("form", TABLES)
def test_labels_and_parts_from_tables(tmp_path, form, packed):
    root = lay_out(tmp_path / "data", PHOTOS, TABLES[form])
    assert listed(zipped(root, tmp_path / "a.zip") if packed else root) == TRUTH


def test_each_part_has_its_own_table_and_its_own_numbering(tmp_path):
    tables = {
        f"{part}/_classes.csv": rows(
            "filename blight healthy rust", [[f"{n}.jpg", *one_hot(n + at)] for n in range(3)], ", "
        )
        for at, part in enumerate(PARTS)
    }
    truth = {(f"{part}/{n}.jpg", label(n + at), part) for at, part in enumerate(PARTS) for n in range(3)}
    assert listed(lay_out(tmp_path, [path for path, *_ in truth], tables)) == truth


def test_a_competition_whose_test_table_has_no_labels(tmp_path):
    tables = {"train.csv": rows("id label", [[n, label(n)] for n in range(6)]), "test.csv": "id\n0\n1\n"}
    paths = [f"train_images/{n}.jpg" for n in range(6)] + ["test_images/0.jpg", "test_images/1.jpg"]
    found = list_source(spec(lay_out(tmp_path, paths, tables)))
    assert {entry[:3] for entry in found.entries} == {(paths[n], label(n), "") for n in range(6)}
    assert found.excluded == [(path, "", "no label") for path in paths[6:]]


def test_tables_that_disagree_are_not_mixed(tmp_path):
    root = lay_out(
        tmp_path, PHOTOS, LABELLED | {"crop.csv": rows("id label", [[n, n % 2] for n in range(18)])}
    )
    with pytest.raises(UserError, match=r"crop\.csv and test\.csv give different labels.*data\.tables"):
        listed(root)
    assert listed(root, tables=["t*.csv", "validation.csv"]) == TRUTH
    assert classes(root, tables="crop.csv") == {"0": 9, "1": 9}


def test_a_table_without_a_part_beside_those_with_one(tmp_path):
    root = lay_out(tmp_path, [*PHOTOS, "images/99.jpg"], LABELLED | {"extra.csv": "image,label\n99,rust\n"})
    message, (pooled,) = ways_out(root)
    assert "extra.csv gives none" in message and pooled.total() == 19


def test_parts_in_code_are_not_guessed(tmp_path):
    root = lay_out(tmp_path, PHOTOS, with_parts("split", lambda part: [list(PARTS).index(part)]))
    with pytest.raises(UserError, match="'0', '1', '2' among its parts"):
        listed(root)
    assert {part for *_, part in listed(root, part_column="none")} == {""}


def test_rows_with_several_marks_or_none(tmp_path):
    table = rows("id rust scab", [[n, n % 2, n // 2 % 2] for n in range(16)])
    message, readings = ways_out(lay_out(tmp_path, PHOTOS[:16], {"labels.csv": table}))
    assert "4 mark no class and 4 mark several" in message
    assert readings == [{"none": 4, "rust": 4, "scab": 4, "rust+scab": 4}]


def test_one_hot_cells_as_programs_and_people_write_them(tmp_path):
    table = rows("id blight healthy rust", [[n, *(f"{x:e}" for x in one_hot(n))] for n in range(18)])
    root = lay_out(tmp_path, PHOTOS, {"labels.csv": table + "Total,6,6,6\n"})
    assert classes(root) == dict.fromkeys(CLASSES, 6)
    with pytest.raises(UserError, match="'blight' holds 'n/a'"):
        listed(lay_out(root, [], {"labels.csv": table.replace(f"{1:e}", "n/a", 1)}))


def test_a_class_may_be_called_like_a_usual_column(tmp_path):
    table = rows("id target plant rust", [[n, *one_hot(n)] for n in range(18)])
    found = list_source(spec(lay_out(tmp_path, PHOTOS, {"labels.csv": table})))
    assert Counter((entry.label, entry.leaves) for entry in found.entries) == {
        (name, ()): 6 for name in ("target", "plant", "rust")
    }


def test_names_that_repeat_between_classes_and_parts(tmp_path):
    truth = {(f"{part}/{name}/1.jpg", name, part) for part in PARTS for name in CLASSES}
    table = rows("image label split", [["1.jpg", name.title(), part] for _, name, part in sorted(truth)])
    root = lay_out(tmp_path, [path for path, *_ in truth], {"labels.csv": table})
    assert (
        listed(root)
        == {(path, name.lower(), part) for path, name, part in listed(root / "labels.csv")}
        == truth
    )


def test_class_folders_beside_tables(tmp_path):
    paths = [f"{label(n)}/{n}.jpg" for n in range(18)]
    codes = {"labels.csv": rows("image label", [[n, n % 3] for n in range(18)])}
    assert classes(lay_out(tmp_path / "agree", paths, codes)) == dict.fromkeys(CLASSES, 6)
    truth = {(path.replace("images", name), name, part) for path, name, part in TRUTH}
    assert listed(lay_out(tmp_path / "parts", paths, LABELLED)) == truth
    assert listed(lay_out(tmp_path / "lists", paths, per_part("{}.txt", "", lambda n: [paths[n]]))) == truth
    other = {"labels.csv": rows("image label", [[n, "ab"[n % 2]] for n in range(18)])}
    assert ways_out(lay_out(tmp_path / "differ", paths, other))[1] == [
        dict.fromkeys(CLASSES, 6),
        {"a": 9, "b": 9},
    ]
    chunks = [f"images_part_{n % 2}/{n}.jpg" for n in range(18)]
    assert classes(lay_out(tmp_path / "chunks", chunks, codes)) == {"0": 6, "1": 6, "2": 6}


def test_a_table_with_an_unusual_heading_beside_folders(tmp_path):
    table = {"t.csv": rows("foto enfermedad", [[n, label(n)] for n in range(18)])}
    days = lay_out(tmp_path / "days", [f"day{n % 2}/{n}.jpg" for n in range(18)], table)
    assert ways_out(days)[1] == [{"day0": 9, "day1": 9}, dict.fromkeys(CLASSES, 6)]
    paths = [f"{label(n)}/{n}.jpg" for n in range(18)]
    sizes = {"t.csv": rows("image width", [[n, 600 + n] for n in range(18)])}
    assert classes(lay_out(tmp_path / "sizes", paths, sizes)) == dict.fromkeys(CLASSES, 6)


def test_class_folders_with_a_table_of_plants(tmp_path):
    paths = [f"{label(n)}/{n}.jpg" for n in range(6)]
    root = lay_out(tmp_path, paths, {"t.csv": rows("image pot", [[n, f"p{n // 2}"] for n in range(6)])})
    assert list_source(spec(root, group_column="pot")).entries == sorted(
        (paths[n], label(n), "", (f"column p{n // 2}",)) for n in range(6)
    )


@given(st.lists(st.tuples(st.sampled_from(CLASSES), st.sampled_from(list(PARTS))), max_size=12), st.data())
def test_each_table_may_have_a_form_of_its_own(tmp_path_factory, extra, data):
    marks = [(name, part) for name in CLASSES for part in PARTS] + extra
    tables = {}
    for part in PARTS:
        own = [(f"{n}.jpg", name) for n, (name, its) in enumerate(marks) if its == part]
        mark, hot = data.draw(st.sampled_from([",", ";", "\t", ", "])), data.draw(st.booleans())
        lines = [
            [file, *(int(name == other) for other in CLASSES)] if hot else [name, file] for file, name in own
        ]
        tables[f"{part}.csv"] = rows("file blight healthy rust" if hot else "Class Image", lines, mark)
    truth = {(f"images/{n}.jpg", *each) for n, each in enumerate(marks)}
    assert listed(lay_out(tmp_path_factory.mktemp("mixed"), [path for path, *_ in truth], tables)) == truth


@pytest.mark.parametrize("form", ["{}/", "wrapper/{}/", "train/{}/", "{}/train/", "{}/images/"])
@pytest.mark.parametrize("packed", [False, True])
def test_two_levels_that_could_be_the_classes(tmp_path, form, packed):
    paths = class_paths(form.format("Leaves")) + class_paths(form.format("Fruits"), numbers=range(4))
    root = lay_out(tmp_path / "data", paths)
    message, readings = ways_out(zipped(root, tmp_path / "a.zip") if packed else root)
    assert "Fruits 8, Leaves 12" in message and "healthy 10, rust 10" in message
    assert readings == [
        {"Fruits": 8, "Leaves": 12},
        {"healthy": 10, "rust": 10},
        {"Fruits/healthy": 4, "Fruits/rust": 4, "Leaves/healthy": 6, "Leaves/rust": 6},
        {"healthy": 4, "rust": 4},
        {"healthy": 6, "rust": 6},
    ]


def test_a_layout_keeps_the_given_parts(tmp_path):
    paths = [path for crop in "AB" for part in PARTS for path in class_paths(f"{crop}/{part}/", numbers=[1])]
    assert "ANY/PART/CLASS" in ways_out(lay_out(tmp_path, paths))[0]
    assert listed(tmp_path, layout="ANY/PART/CLASS") == {(path, *path.split("/")[2:0:-1]) for path in paths}


def test_a_data_set_with_parts_beside_one_without(tmp_path):
    paths = class_paths("original/") + class_paths("cut/train/", "ab") + class_paths("cut/test/", "ab", [9])
    assert ways_out(lay_out(tmp_path, paths))[1] == [{"a": 7, "b": 7}, {"healthy": 6, "rust": 6}]


def test_only_one_class_is_divided_further(tmp_path):
    paths = class_paths(classes=["healthy"]) + class_paths("diseased/", ["rust", "scab"])
    assert {"healthy": 6, "diseased/rust": 6, "diseased/scab": 6} in ways_out(lay_out(tmp_path, paths))[1]


@pytest.mark.parametrize(
    ("prefix", "others"),
    [
        ("beans/", ["paper/map.png"]),
        ("images/", class_paths("masks/")),
        ("", ["figures/map.png"]),
        ("", ["test/1.jpg"]),
    ],
)
def test_a_data_set_beside_other_folders(tmp_path, prefix, others):
    assert {"healthy": 6, "rust": 6} in ways_out(lay_out(tmp_path, class_paths(prefix) + others))[1]


@pytest.mark.parametrize(
    ("names", "subfolders"),
    [
        (("rust", "scab"), ("2024-05-01", "2024-05-09")),
        (("rust", "scab"), ("Field A", "greenhouse", "plant_03", "June")),
        (("healthy", "scab"), ("apple", "pear")),
    ],
)
def test_subfolders_that_are_no_classes(tmp_path, names, subfolders):
    paths = [f"{name}/{sub}/1.jpg" for name in names for sub in subfolders]
    assert classes(lay_out(tmp_path, paths)) == dict.fromkeys(names, len(subfolders))


def legacy_zip(target, names):
    """Names in raw bytes, without the mark that says UTF-8."""
    with zipfile.ZipFile(target, "w") as packed:
        for at, name in enumerate(names):
            packed.writestr(chr(ord("A") + at) * len(name), "")
    content = target.read_bytes()
    for at, name in enumerate(names):
        content = content.replace(bytes([ord("A") + at]) * len(name), name)
    target.write_bytes(content)
    return target


@pytest.mark.parametrize("packed", [False, True])
@pytest.mark.parametrize(("name", "encoding"), [("foncée", "cp1252"), ("锈病", "gbk"), ("ржавчина", "cp866")])
def test_a_class_name_in_another_encoding(tmp_path, name, encoding, packed):
    names = [f"{name}/{name}.jpg".encode(encoding), "saín/1.jpg".encode()]
    source = legacy_zip(tmp_path / "a.zip", names) if packed else lay_out(tmp_path, map(os.fsdecode, names))
    with pytest.raises(UserError, match=f"not UTF-8.*'{name}' in {encoding}.*data.encoding"):
        listed(source)
    assert set(classes(source, encoding=encoding)) == {name, "saín"}


def test_names_that_need_no_choice_of_encoding(tmp_path):
    assert set(classes(legacy_zip(tmp_path / "a.zip", ["foncée/1.jpg".encode("cp437"), b"b/1.jpg"]))) == {
        "foncée",
        "b",
    }
    paths = [os.fsdecode(f"é/{name}/é.jpg".encode("cp1252")) for name in CLASSES]
    assert set(classes(lay_out(tmp_path / "data", paths))) == set(CLASSES)


@pytest.mark.parametrize("saved_as", ["cp1252", "utf-8"])
def test_a_table_finds_files_named_in_another_encoding(tmp_path, saved_as):
    paths = [os.fsdecode(f"é{n}.jpg".encode("cp1252")) for n in (1, 2)]
    root = lay_out(tmp_path, paths, {"a.csv": "image,label\né1,foncée\né2,saine\n".encode(saved_as)})
    assert listed(root / "a.csv", encoding="cp1252") == {(paths[0], "foncée", ""), (paths[1], "saine", "")}


@pytest.mark.parametrize(
    "key", ["tables", "images", "image_column", "label_column", "group_column", "part_column", "encoding"]
)
def test_a_key_without_effect_on_class_folders_is_refused_by_name(tmp_path, key):
    root = lay_out(tmp_path / "data", class_paths(), {"counts.csv": "class,count\nrust,6\n"})
    value = {"images": str(root), "encoding": "gbk"}.get(key, "x")
    for source in (root, zipped(root, tmp_path / "a.zip"), "demo", "plantvillage"):
        with pytest.raises(UserError, match=rf"\b{key}( can have no effect|: 'x' matches no table)"):
            listed(source, **{key: value})


@pytest.mark.parametrize("keys", [{"layout": "CLASS"}, {"tables": "train.csv"}, {"encoding": "gbk"}])
def test_a_key_without_effect_on_a_table_is_refused_by_name(tmp_path, keys):
    with pytest.raises(UserError, match=f"data.{next(iter(keys))} can have no effect"):
        listed(lay_out(tmp_path, PHOTOS, LABELLED) / "train.csv", **keys)


@pytest.mark.skipif(sys.version_info < (3, 14), reason="GPU images need no ledger")
def test_our_own_output_is_never_data(tmp_path, monkeypatch):
    from orchestrator.ledger.store import open_ledger

    ours = [
        "overlays/rust-1-0a1b2c3d.gradcam.jpg",
        "rust/a.gradcam.jpg",
        "runs/a/pictures/1.png",
        "audit.html",
    ]
    guesses = rows("path label confidence", [[path, "rust", 0.5] for path in class_paths()])
    root = lay_out(tmp_path / "data", class_paths() + ours, {"guesses.csv": guesses})
    with open_ledger(root / "runs" / "a", create=True):
        monkeypatch.setenv("ORCHESTRATE_CACHE", str(root / "cache"))
        cached("archives", "a", lambda folder: lay_out(folder, class_paths()))
    for source in (root, zipped(root, tmp_path / "a.zip")):
        found = list_source(spec(source), unpack=False)
        assert ([entry.path for entry in found.entries], found.excluded, found.notes) == (
            class_paths(),
            [],
            [],
        )
    assert find_images(root) == [root / path for path in class_paths()]
    with pytest.raises(UserError, match="output folder"):
        listed(root / "runs" / "a")


def test_labels_in_a_format_that_is_not_read(tmp_path):
    with pytest.raises(UserError, match=r"labels\.xlsx cannot be read.*save a spreadsheet as CSV"):
        listed(lay_out(tmp_path, [*PHOTOS, "labels.xlsx"]))


@pytest.mark.parametrize(
    "places",
    [
        ["{}/images", "{}/masks"],
        ["train/{}", "train_masks/{}", "test/{}", "test_masks/{}"],
        ["{}", "{}/thumbnails"],
    ],
)
def test_masks_and_thumbnails_are_not_photos(tmp_path, places):
    paths = [f"{place.format(name)}/{number}.png" for place in places for name in CLASSES for number in "123"]
    photos = {path for path in paths if not re.search("mask|thumb", path)}
    assert {path for path, *_ in listed(lay_out(tmp_path, paths))} == photos


def test_a_year_or_a_count_in_a_diseases_name_does_not_make_it_a_batch(tmp_path):
    names = ("early_blight_1000", "late_blight_1000", "healthy_1591")
    lay_out(tmp_path, [f"{crop}/{name}/1.jpg" for crop in ("tomato", "potato") for name in names])
    assert Counter(dict.fromkeys(names, 2)) in ways_out(tmp_path)[1]


def test_a_part_with_one_class_may_spell_it_otherwise(tmp_path):
    lay_out(tmp_path, [*(f"train/{name}/1.jpg" for name in CLASSES), "test/Rust./2.jpg"])
    assert [path for path, _, part in listed(tmp_path) if part == "test"] == ["test/Rust./2.jpg"]
