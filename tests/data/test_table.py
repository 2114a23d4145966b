from collections import Counter

import pytest

from orchestrator.errors import UserError
from tests.data.pictures import grouped_names, read, write, zipped

LABELS = ("01", "1", "NA")
ROWS = [(f"photos/{number}.jpg", LABELS[number % 3]) for number in range(24)]
CLEAN = "image,label\n" + "".join(f"{path},{label}\n" for path, label in ROWS)


@pytest.fixture
def table(tmp_path):
    write(tmp_path / "data", [path for path, _ in ROWS])

    def saved(text, encoding="utf-8"):
        (tmp_path / "data" / "labels.csv").write_bytes(text.encode(encoding))
        return tmp_path / "data" / "labels.csv"

    return saved


def with_column(name, value):
    return f"image,label,{name}\n" + "".join(
        f"{path},{label},{value(at)}\n" for at, (path, label) in enumerate(ROWS)
    )


FORMS = {
    "clean": CLEAN,
    "semicolons": CLEAN.replace(",", ";"),
    "tabs": CLEAN.replace(",", "\t"),
    "bom": "\ufeff" + CLEAN,
    "crlf": CLEAN.replace("\n", "\r\n"),
    "cr": CLEAN.replace("\n", "\r"),
    "blank rows": "\n" + CLEAN.replace("\n", "\n\n,\n"),
    "header case": CLEAN.replace("image,label", "File Name,LABEL"),
    "other headings": CLEAN.replace("image,label", "foto,enfermedad"),
    "no header": CLEAN.partition("\n")[2],
    "title": "Survey of 2024, north field\n\n" + CLEAN,
    "sep line": "sep=;\n" + CLEAN.replace(",", ";"),
    "bare ids": CLEAN.replace("photos/", "").replace(".jpg", ""),
    "backslashes": CLEAN.replace("/", "\\"),
    "another machine": CLEAN.replace("photos/", "C:\\Users\\me\\photos\\"),
    "extension case": CLEAN.replace(".jpg", ".JPG"),
    "spaces and quotes": CLEAN.replace(",", ' , "').replace("\n", '"\n'),
    "pandas index": ",image,label\n" + "".join(f"{at},{a},{b}\n" for at, (a, b) in enumerate(ROWS[::-1])),
    "label spelling": CLEAN.replace("NA", "na.", 1).replace("NA", "\uff2e\uff21", 1),
    "row twice": CLEAN + "photos/0.jpg,01\n",
    "extra column": with_column("severity", lambda at: at % 4),
}


@pytest.mark.parametrize("form", FORMS)
def test_a_table_as_people_save_it_reads_like_the_clean_one(table, form):
    found = read(table(FORMS[form]))
    assert sorted(zip(found.paths, [found.classes[label] for label in found.labels], strict=True)) == sorted(
        ROWS
    )
    assert (found.excluded, found.given, len(found.notes)) == ([], None, 2 * (form == "label spelling"))


def test_a_table_is_found_in_a_folder_or_a_zip_and_may_lie_apart_from_its_images(table, tmp_path):
    path = table(CLEAN)
    expected = read(path).fingerprint
    assert read(path.parent).fingerprint == expected
    assert read(zipped(path.parent, tmp_path / "a.zip", "wrapper/")).fingerprint == expected
    (tmp_path / "meta").mkdir()
    apart = path.rename(tmp_path / "meta" / "labels.csv")
    with pytest.raises(UserError, match="`images`"):
        read(apart)
    assert read(apart, images=str(tmp_path / "data" / "photos")).fingerprint == expected
    apart.write_text(CLEAN.replace("photos/", "../data/photos/"))
    assert read(apart).fingerprint == expected


def test_ambiguous_columns_are_listed(table):
    path = table(with_column("severity", lambda at: at % 2).replace("label", "stress"))
    with pytest.raises(UserError, match=r"image, stress, severity\. Name one with --set data.label_column="):
        read(path)
    with pytest.raises(UserError, match="Did you mean 'stress'"):
        read(path, label_column="stres")
    assert read(path, label_column="STRESS").classes == LABELS


def test_an_empty_label_column_is_not_replaced_by_another(table):
    with pytest.raises(UserError, match="no labelled images"):
        read(table("image,label,date\n" + "".join(f"{path},,{label}\n" for path, label in ROWS)))


def test_an_unquoted_comma_does_not_cut_a_label_short(table):
    with pytest.raises(UserError, match=r"more cells than its header: photos/2\.jpg,Pepper,_bell"):
        read(table(CLEAN.replace("NA", "Pepper,_bell")))
    assert "Pepper,_bell" in read(table(CLEAN.replace("NA", '"Pepper,_bell"'))).classes


def test_an_id_that_fits_two_files_is_not_guessed(table, tmp_path):
    write(tmp_path / "data", ["masks/3.png"])
    with pytest.raises(UserError, match=r"'3' in labels\.csv could be masks/3\.png, photos/3\.jpg"):
        read(table(FORMS["bare ids"]))


def test_a_group_column_keeps_its_images_together_and_blanks_join_nothing(table):
    text = with_column("Plant ID", lambda at: "p1" if at < 3 else ("", "NA")[at % 2])
    found = read(table(text))
    assert grouped_names(found) == [{"0.jpg", "1.jpg", "2.jpg"}]
    assert found.known_leaf_share == 3 / 24
    assert grouped_names(read(table(text), group_column="none")) == []
    assert read(table(text.replace("Plant ID", "pot")), group_column="pot").fingerprint == found.fingerprint


def test_a_column_of_parts_is_the_given_split(table):
    text = with_column("split", lambda at: "Test" if at < 6 else "train")
    assert Counter(read(table(text)).given) == {"train": 18, "test": 6}
    with pytest.raises(UserError, match="'tset'"):
        read(table(text.replace("Test", "tset", 1)))


def test_a_total_below_the_rows_is_no_row_without_a_part(table):
    text = with_column("split", lambda at: "\uff54est" if at < 6 else "train") + "Total,24,\n"
    found = read(table(text))
    assert (Counter(found.given), found.excluded) == ({"train": 18, "test": 6}, [])


def test_groups_as_spreadsheets_and_pandas_write_them(table):
    text = with_column("plant", lambda at: ("12", "12.0")[at] if at < 2 else "#DIV/0!")
    assert grouped_names(read(table(text))) == [{"0.jpg", "1.jpg"}]


def test_missing_unlabelled_and_twice_labelled_images_are_left_out(table):
    found = read(table(CLEAN.replace("photos/0.jpg,01", "photos/0.jpg,") + "gone.jpg,1\nphotos/1.jpg,NA\n"))
    assert found.excluded == [
        ("gone.jpg", "1", "unreadable: no such file"),
        ("photos/0.jpg", "", "no label"),
        ("photos/1.jpg", "1", "found under two labels"),
        ("photos/1.jpg", "NA", "found under two labels"),
    ]


@pytest.mark.parametrize(("encoding", "line"), [("cp1252", 4), ("utf-16", 1)])
def test_another_encoding_is_named(table, encoding, line):
    with pytest.raises(UserError, match=f"line {line}, is not UTF-8"):
        read(table(CLEAN.replace("NA", "mildiú"), encoding))


@pytest.mark.parametrize("text", ["", "image,label\n"])
def test_an_empty_table(table, text):
    with pytest.raises(UserError, match="No row"):
        read(table(text))
