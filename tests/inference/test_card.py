import pytest

from orchestrator import load_model
from orchestrator.ledger.models import TEXT, copy_model, remove_model
from tests.inference.models import crop, save, untrained, with_code


def test_the_card_says_what_a_stranger_needs_and_its_lines_run(tmp_path, photos, monkeypatch):
    classes = ["<b>rust</b>", "``x`` [a](b)\n# y"]
    about = {"test": {"accuracy": 0.9125}, "external": {"farm": {"accuracy": 0.5}}, "credit": "Ada; CC BY"}
    recipe, network = untrained(classes, init="transfer")
    folder = save(tmp_path / "model", recipe, network, classes, familiar=crop(0, 20), licence="mit", **about)
    text = (folder / TEXT).read_text(encoding="utf-8")
    for fact in (
        "- `<b>rust</b>`",
        "- ``` ``x`` [a](b) # y ```",
        "accuracy 91.25%",
        "`farm`: accuracy 50.00%",
    ):
        assert fact in text
    for fact in ("Ada; CC BY", "`mit`", "`familiar` is false", "- image_size: `64`"):
        assert fact in text
    (photos / "a" / "leaf.png").rename(folder / "photo.jpg")
    monkeypatch.chdir(folder)
    *lines, last = text.split("```python\n")[1].split("```")[0].splitlines()
    exec("\n".join(lines), names := {})
    assert eval(last, names).label[0] in classes


def test_no_home_path_goes_into_a_model_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    folder, _ = with_code(tmp_path)
    recipe, network = untrained(init="transfer", weights=str(tmp_path / "start.pth"))
    for file in (*folder.glob("model*"), *save(tmp_path / "other", recipe, network).iterdir()):
        assert bytes(tmp_path) not in file.read_bytes()
    assert "--trust-code" in (folder / TEXT).read_text(encoding="utf-8")


def test_a_smoke_runs_model_says_that_it_means_nothing(tmp_path, photos, orchestrate):
    folder = save(tmp_path / "model", *untrained(), smoke=True)
    assert "mean nothing" in (folder / TEXT).read_text(encoding="utf-8")
    assert "mean nothing" in orchestrate("predict", folder, photos).err


@pytest.mark.parametrize("card_is_lost", [False, True])
def test_a_copy_is_whole_and_removing_it_leaves_the_users_files(tmp_path, card_is_lost):
    source, target = save(tmp_path / "a", *untrained(), familiar=crop(0, 20)), tmp_path / "b"
    files = {file.name: file.read_bytes() for file in source.iterdir()}
    if card_is_lost:
        (source / TEXT).unlink()
    copy_model(source, target)
    assert {file.name: file.read_bytes() for file in target.iterdir()} == files
    assert load_model(target).predict(crop(0, 1)).familiar[0]
    (target / "README.md").write_text("mine")
    remove_model(target)
    assert [file.name for file in target.iterdir()] == ["README.md"]
