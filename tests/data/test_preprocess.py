import os
from concurrent.futures import ThreadPoolExecutor

import cv2
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from benchmarks.segmentation import load_pairs, overlap
from orchestrator.data.preprocess import BUILT_IN, preprocess_key, preprocessor
from orchestrator.data.sources.demo import draw_leaf
from orchestrator.errors import UserError

GREEN, BROWN, GREY = (70, 130, 50), (120, 75, 40), (150, 145, 155)


def row(*pixels):
    return np.array([pixels], np.uint8)


def flat(colour, size=64):
    return np.full((size, size, 3), colour, np.uint8)


def write_function(folder, body, name="mine.py"):
    path = folder / name
    path.write_text(f"import numpy as np\n\ndef change(image):\n    {body}\n")
    return f"{path}:change"


@pytest.mark.parametrize("name", BUILT_IN)
@given(image=arrays(np.uint8, st.tuples(st.integers(1, 48), st.integers(1, 48), st.just(3))))
def test_built_ins_keep_shape_and_type_and_leave_their_input_alone(name, image):
    before = image.copy()
    result = preprocessor(name)(image)
    assert (result.shape, result.dtype) == (before.shape, np.uint8)
    assert np.array_equal(image, before)


@pytest.mark.parametrize("name", BUILT_IN)
def test_built_ins_take_read_only_views_from_several_threads(name):
    image = draw_leaf("blight", seed=0)[::-1, 8:]
    image.flags.writeable = False
    expected = preprocessor(name)(image.copy())
    with ThreadPoolExecutor(4) as pool:
        assert all(np.array_equal(result, expected) for result in pool.map(preprocessor(name), [image] * 8))


@pytest.mark.parametrize(("name", "levels"), [("nrbvi", [255, 68, 0]), ("ngbvi", [71, 255, 0])])
def test_vegetation_indices_give_the_known_answers(name, levels):
    result = preprocessor(name)(row((200, 100, 50), (60, 200, 20), (10, 20, 90)))
    assert result.tolist() == [[[level] * 3 for level in levels]]


@pytest.mark.parametrize("name", ["nrbvi", "ngbvi"])
def test_an_index_is_zero_where_nothing_exceeds_blue(name):
    assert not preprocessor(name)(row((10, 20, 90), (50, 50, 50))).any()


@pytest.mark.parametrize(("name", "channel"), [("nrbvi_jet", 0), ("ngbvi_jet", 1)])
def test_jet_has_sixteen_equal_solid_bands_from_blue_to_red(name, channel):
    ramp = np.zeros((1, 256, 3), np.uint8)
    ramp[0, :, channel] = np.arange(256)
    bands = preprocessor(name)(ramp).reshape(16, 16, 3)
    assert (bands == bands[:, :1]).all()
    assert len(np.unique(bands[:, 0], axis=0)) == 16
    assert (bands[0, 0].tolist(), bands[-1, 0].tolist()) == ([0, 0, 128], [128, 0, 0])


def test_color_changes_nothing_and_grayscale_is_luma():
    primaries = row((255, 0, 0), (0, 255, 0), (0, 0, 255))
    assert np.array_equal(preprocessor("color")(primaries), primaries)
    assert preprocessor("grayscale")(primaries).tolist() == [[[76] * 3, [150] * 3, [29] * 3]]


def test_green_yellow_raises_saturation_by_half_and_clips_it():
    result = preprocessor("green_yellow")(row((120, 200, 120), (200, 200, 120), (20, 200, 20)))
    assert np.allclose(result, row((80, 200, 80), (200, 200, 80), (0, 200, 0)), atol=1)


def test_green_yellow_leaves_every_other_pixel_exactly_as_it_was():
    image = np.random.default_rng(0).integers(0, 256, (200, 200, 3), np.uint8)
    hue, saturation, value = cv2.split(cv2.cvtColor(image, cv2.COLOR_RGB2HSV))
    chosen = (hue >= 20) & (hue <= 85) & (saturation >= 40) & (value >= 40)
    changed = (preprocessor("green_yellow")(image) != image).any(axis=2)
    assert not changed[~chosen].any()
    assert changed[chosen & (saturation < 240)].all()


@pytest.mark.parametrize("size", [32, 128, 299, 600])
@pytest.mark.parametrize("backdrop", [GREY, (250, 250, 250), (5, 5, 5), (120, 170, 230)])
def test_segmented_keeps_lesions_and_drops_backdrop_and_shadow(size, backdrop):
    scene = flat(backdrop, 200)
    cv2.circle(scene, (100, 125), 60, [level // 2 for level in backdrop], cv2.FILLED)
    cv2.circle(scene, (100, 100), 60, GREEN, cv2.FILLED)
    cv2.circle(scene, (150, 100), 20, BROWN, cv2.FILLED)
    cv2.circle(scene, (85, 100), 15, backdrop, cv2.FILLED)
    image = cv2.resize(scene, (size, size), interpolation=cv2.INTER_AREA)
    result = preprocessor("segmented")(image)

    def at(x, y):
        return y * size // 200, x * size // 200

    for tissue in (at(100, 60), at(158, 100), at(85, 100)):
        assert np.array_equal(result[tissue], image[tissue])
    for behind in (at(10, 10), at(100, 177)):
        assert not result[behind].any()


@pytest.mark.parametrize("colour", [GREEN, BROWN, GREY])
def test_segmented_keeps_a_picture_in_which_no_leaf_stands_out(colour):
    assert np.array_equal(preprocessor("segmented")(flat(colour)), flat(colour))


def test_segmented_agrees_with_the_official_masks(real_images):
    pairs = load_pairs(real_images / "plantvillage" / "raw", 256)
    iou, kept = np.mean([overlap(*pair) for pair in pairs], axis=0)
    assert len(pairs) == 300
    assert iou >= 0.93
    assert kept >= 0.98


def test_built_ins_have_distinct_keys():
    assert len({preprocess_key(name) for name in BUILT_IN}) == len(BUILT_IN) == 8


@pytest.mark.parametrize("look_up", [preprocessor, preprocess_key])
def test_a_misspelt_name_gets_a_suggestion(look_up):
    with pytest.raises(UserError, match="Did you mean 'grayscale'"):
        look_up("greyscale")


def test_a_users_function_may_work_in_place_and_leaves_nothing_behind(tmp_path):
    image = flat(GREEN)
    image.flags.writeable = False
    name = write_function(tmp_path, "image += 1; return image", "with:colon.py")
    assert np.array_equal(preprocessor(name)(image), flat(GREEN) + 1)
    assert [path.name for path in tmp_path.iterdir()] == ["with:colon.py"]


def test_a_users_grey_result_is_repeated_on_three_channels(tmp_path):
    name = write_function(tmp_path, "return image[..., 1]")
    assert np.array_equal(preprocessor(name)(flat(GREEN)), flat(GREEN[1]))


def test_a_users_file_may_hold_dataclasses_and_a_main_block(tmp_path):
    path = tmp_path / "mine.py"
    path.write_text(
        "from __future__ import annotations\nfrom dataclasses import dataclass\n"
        "@dataclass\nclass Add:\n    step: int\n    def __call__(self, image): return image + self.step\n"
        "change = Add(3)\nif __name__ == '__main__': raise SystemExit(1)\n"
    )
    assert np.array_equal(preprocessor(f"{path}:change")(flat(0)), flat(3))


def test_an_edit_is_noticed_even_with_the_same_size_and_time(tmp_path):
    name = write_function(tmp_path, "return image + 1")
    first, first_key, stamp = preprocessor(name), preprocess_key(name), (tmp_path / "mine.py").stat()
    write_function(tmp_path, "return image + 2")
    os.utime(tmp_path / "mine.py", ns=(stamp.st_atime_ns, stamp.st_mtime_ns))
    assert (first(flat(0)).max(), preprocessor(name)(flat(0)).max()) == (1, 2)
    assert preprocess_key(name) != first_key


def test_a_users_key_follows_the_function_and_not_the_path(tmp_path):
    here, there = (write_function(tmp_path, "return image", name) for name in ("here.py", "there.py"))
    assert preprocess_key(here) == preprocess_key(there) != preprocess_key(f"{here}_more")


def test_a_key_does_not_run_the_users_file(tmp_path):
    (tmp_path / "mine.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w').close()")
    preprocess_key(f"{tmp_path / 'mine.py'}:change")
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("return (", r"cannot load .*SyntaxError.*line 4"),
        ("pass\nimport not_installed", r"cannot load .*No module named 'not_installed' \(mine.py, line 5\)"),
        ("pass\nraise SystemExit(3)", r"cannot load .*SystemExit: 3"),
        ("return 1 / 0", r"raised ZeroDivisionError.*\(mine.py, line 4\)"),
        ("pass", "returned NoneType, not an array"),
        ("return image / 255", r"returned float64 values.*astype"),
        ("return image[1:]", r"returned shape \(63, 64, 3\)\. Return shape \(64, 64, 3\)"),
        ("return image[..., :2]", r"returned shape \(64, 64, 2\)"),
    ],
)
def test_a_faulty_function_is_explained(tmp_path, body, message):
    with pytest.raises(UserError, match=message):
        preprocessor(write_function(tmp_path, body))(flat(GREEN))


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("absent.py:change", r"cannot read .*absent\.py"),
        ("mine.py:chnage", "has no function 'chnage'. Did you mean 'change'"),
        ("mine.py:np", "has no function 'np'"),
        ("mine.py:", r"file\.py:function"),
        ("mine.py", r"file\.py:function"),
    ],
)
def test_a_wrong_reference_is_explained(tmp_path, name, message):
    write_function(tmp_path, "return image")
    with pytest.raises(UserError, match=message):
        preprocessor(f"{tmp_path}/{name}")
