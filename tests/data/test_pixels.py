import os
import shutil
import subprocess
import sys

import numpy as np
import pytest
from PIL import Image

from orchestrator.data.images import load_image
from orchestrator.data.pixels import pixels, pixels_cached
from orchestrator.data.preprocess import preprocessor
from orchestrator.errors import UserError
from tests.data.pictures import class_paths, picture, read, save, write


@pytest.fixture
def root(tmp_path, monkeypatch):
    monkeypatch.setenv("ORCHESTRATE_CACHE", str(tmp_path / "cache"))
    return write(tmp_path / "data", class_paths(numbers=range(20)))


def expected(found, size, preprocess="color"):
    return np.stack([preprocessor(preprocess)(load_image(file, size)) for file in found.files])


@pytest.mark.parametrize("preprocess", ["color", "grayscale"])
def test_rows_are_what_predict_would_load(root, preprocess):
    found = read(root)
    assert not pixels_cached(found, 20, preprocess)
    assert np.array_equal(np.load(pixels(found, 20, preprocess)), expected(found, 20, preprocess))
    assert pixels_cached(found, 20, preprocess) and not pixels_cached(found, 24, preprocess)


def test_other_preprocessing_starts_from_the_decoded_colours(root):
    found = read(root)
    wanted = expected(found, 20, "nrbvi")
    pixels(found, 20, "color")
    shutil.rmtree(root)
    assert np.array_equal(np.load(pixels(found, 20, "nrbvi")), wanted)


@pytest.mark.parametrize(("name", "mode"), [("large.jpg", "RGB"), ("large.jpg", "CMYK"), ("large.tif", "L")])
def test_a_large_photo_is_decoded_once_with_the_same_result(root, name, mode):
    exif = Image.Exif()
    exif[0x0112] = 6
    large = save(picture("large", (2403, 1801)).convert(mode), root / "rust" / name, exif=exif)
    found = read(root)
    row = found.files.index(str(large))
    assert np.array_equal(np.load(pixels(found, 160, "color"))[row], load_image(large, 160))
    wanted = load_image(large, 64)
    large.unlink()
    assert np.array_equal(np.load(pixels(found, 64, "color"))[row], wanted)


def test_a_moved_folder_shares_its_pixels_and_a_changed_one_does_not(root, tmp_path):
    first = pixels(read(root), 16, "color")
    moved = root.rename(tmp_path / "moved")
    assert pixels(read(moved), 16, "color") == first
    stale = read(moved)
    save(picture("new"), moved / "rust" / "rust0.jpg")
    assert pixels(read(moved), 16, "color") != first
    with pytest.raises(UserError, match=r"rust0\.jpg changed"):
        pixels(stale, 20, "color")


def test_a_damaged_cache_is_made_again(root, tmp_path):
    pixels(read(root), 16, "color")
    for path in (tmp_path / "cache").rglob("*.npy"):
        os.truncate(path, 200)
    found = read(root)
    assert np.array_equal(np.load(pixels(found, 16, "color")), expected(found, 16))


def test_two_scripts_without_a_main_guard_share_one_cache(root, tmp_path):
    (tmp_path / "script.py").write_text(
        "from orchestrator.data.catalogue import catalogue\n"
        "from orchestrator.data.pixels import pixels\n"
        "from orchestrator.study.source import DataSpec\n"
        f"print(pixels(catalogue(DataSpec(source={str(root)!r})), 16, 'color'))\n"
    )
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    command = [sys.executable, tmp_path / "script.py"]
    runs = [subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env=environment) for _ in range(2)]
    (path,) = {run.communicate()[0].strip() for run in runs}
    assert np.array_equal(np.load(path), expected(read(root), 16))
