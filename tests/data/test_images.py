import io
import struct
import time
import zlib

import cv2
import numpy as np
import pillow_heif
import pytest
from PIL import Image, ImageCms, ImageOps, TiffImagePlugin

from orchestrator.data.images import UnreadableImage, find_images, load_image
from tests.data.pictures import picture, save, write

pillow_heif.register_heif_opener()
PHOTO = picture("photo", (192, 128))
GREY = PHOTO.convert("L")


def assert_shows(source, expected, tolerance=4):
    loaded = load_image(source, 32)
    assert (loaded.shape, loaded.dtype) == ((32, 32, 3), np.uint8)
    wanted = np.asarray(expected.convert("RGB").resize((32, 32), Image.Resampling.BILINEAR), int)
    assert np.abs(loaded - wanted).mean() < tolerance


@pytest.mark.parametrize(
    ("name", "image", "options", "expected"),
    [
        ("a.jpg", PHOTO, {"progressive": True}, PHOTO),
        ("a.jpg", PHOTO.convert("CMYK"), {}, PHOTO),
        ("a.tif", PHOTO.convert("CMYK"), {}, PHOTO),
        ("a.jpg", GREY, {}, GREY),
        ("a.png", Image.fromarray(np.asarray(GREY, np.uint16) * 257), {}, GREY),
        ("a.tif", Image.fromarray(np.asarray(GREY, np.uint16) * 257), {}, GREY),
        ("a.tif", Image.fromarray(np.asarray(GREY, np.float32) / 255), {}, GREY),
        ("a.png", PHOTO.quantize(256), {}, PHOTO),
        ("a.gif", PHOTO, {}, PHOTO),
        ("a.png", GREY.convert("1"), {}, GREY.convert("1")),
        ("a.webp", PHOTO, {}, PHOTO),
        ("a.heic", PHOTO, {}, PHOTO),
        ("a.bmp", PHOTO, {}, PHOTO),
        ("a.JPG", PHOTO, {"format": "PNG"}, PHOTO),
        ("a.jpg", PHOTO, {"icc_profile": b"not a profile"}, PHOTO),
        ("a.jpg", PHOTO, {"exif": b"Exif\0\0broken"}, PHOTO),
    ],
)
def test_every_format_gives_the_picture_that_a_viewer_shows(tmp_path, name, image, options, expected):
    assert_shows(save(image, tmp_path / name, **options), expected, 8 if image.mode == "1" else 4)


@pytest.mark.parametrize("suffix", ["jpg", "png", "tif", "webp", "heic"])
@pytest.mark.parametrize("orientation", [2, 3, 4, 5, 6, 7, 8])
def test_exif_rotation_is_applied_once(tmp_path, suffix, orientation):
    tagged = PHOTO.copy()
    tagged.getexif()[0x0112] = orientation
    path = save(PHOTO, tmp_path / f"a.{suffix}", exif=tagged.getexif().tobytes())
    assert_shows(path, ImageOps.exif_transpose(tagged))
    with Image.open(path) as opened:
        assert_shows(opened, ImageOps.exif_transpose(tagged))


def test_a_turned_grey_tiff(tmp_path):
    assert_shows(save(GREY, tmp_path / "a.tif", tiffinfo={0x0112: 6}), GREY.rotate(-90, expand=True))


@pytest.mark.parametrize("mode", ["RGBA", "LA", "P"])
def test_what_is_transparent_is_white(tmp_path, mode):
    image = Image.new("RGBA", (64, 64), (0, 0, 0, 0))
    image.paste((90, 90, 90, 255), (0, 0, 32, 64))
    loaded = load_image(save(image.convert(mode), tmp_path / "a.png"), 8)
    assert (loaded[:, :3] == 90).all() and (loaded[:, 5:] == 255).all()


def test_a_colour_profile_is_applied(tmp_path):
    profile = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    swapped = profile.replace(b"rXYZ", b"oo").replace(b"bXYZ", b"rXYZ").replace(b"oo", b"bXYZ")
    renamed = swapped.replace("sRGB".encode("utf-16-be"), "sBGR".encode("utf-16-be"))
    path = save(Image.new("RGB", (16, 16), (200, 100, 20)), tmp_path / "a.png", icc_profile=renamed)
    assert np.abs(load_image(path, 4)[0, 0] - np.array([20, 100, 200])).max() <= 2


def test_paths_streams_images_and_arrays_agree(tmp_path):
    path = save(PHOTO, tmp_path / "a.png")
    for source in (str(path), io.BytesIO(path.read_bytes()), PHOTO, np.asarray(PHOTO)):
        assert np.array_equal(load_image(source, 32), load_image(path, 32))


@pytest.mark.parametrize("size", [(1001, 777), (403, 1999), (50, 49), (1, 1)])
def test_reduced_decoding_keeps_the_whole_picture(tmp_path, size):
    photo = picture("large", size)
    assert_shows(save(photo, tmp_path / "a.jpg", quality=95), photo, 1.5)


def test_fine_patterns_are_averaged_not_sampled():
    stripes = np.tile(np.array([0, 255], np.uint8), (70, 35))
    assert np.abs(load_image(stripes, 24).astype(int) - 128).max() < 25


@pytest.mark.parametrize("suffix", ["jpg", "png", "webp", "heic"])
@pytest.mark.parametrize("kept", [0, 0.5])
def test_half_a_file_is_unreadable(tmp_path, suffix, kept):
    path = save(picture(1, (400, 400)), tmp_path / f"leaf.{suffix}")
    path.write_bytes(path.read_bytes()[: int(path.stat().st_size * kept)])
    with pytest.raises(UnreadableImage, match=f"leaf.{suffix} cannot be read"):
        load_image(path, 32)


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
@pytest.mark.parametrize("side", [16_000, 32_000])
def test_a_billion_pixels_are_refused_quickly(side):
    def chunk(kind, body):
        return struct.pack(">I", len(body)) + kind + body + struct.pack(">I", zlib.crc32(kind + body))

    header = chunk(b"IHDR", struct.pack(">IIBBBBB", side, side, 8, 0, 0, 0, 0))
    started = time.process_time()
    with pytest.raises(UnreadableImage, match="limit of 250 megapixels"):
        load_image(io.BytesIO(b"\x89PNG\r\n\x1a\n" + header + chunk(b"IDAT", zlib.compress(bytes(side)))), 32)
    assert time.process_time() - started < 1


def test_an_array_of_floats_is_refused():
    with pytest.raises(UnreadableImage, match="uint8"):
        load_image(np.zeros((8, 8, 3)), 4)


def test_find_images_skips_junk_and_survives_a_link_loop(tmp_path):
    write(tmp_path, ["b/2.JPG", "a.png", "._a.png", "__MACOSX/3.jpg", "b/.ipynb_checkpoints/4.jpg"])
    (tmp_path / "notes.txt").write_text("")
    (tmp_path / "b" / "loop").symlink_to(tmp_path)
    assert find_images(tmp_path) == [tmp_path / "a.png", tmp_path / "b" / "2.JPG"]


def stored(samples, suffix):
    """A file that holds these samples as they are."""
    order = [2, 1, 0, 3][: samples.shape[2]] if samples.ndim == 3 else slice(None)
    options = [cv2.IMWRITE_TIFF_COMPRESSION, 1] if suffix == ".tif" and samples.dtype != np.uint16 else []
    return io.BytesIO(cv2.imencode(suffix, np.ascontiguousarray(samples[..., order]), options)[1].tobytes())


def tiff_of_bands(samples, photometric, planar=False):
    height, width, bands = samples.shape
    strips = [band.tobytes() for band in np.moveaxis(samples, 2, 0)] if planar else [samples.tobytes()]
    tags = TiffImagePlugin.ImageFileDirectory_v2()
    tags.update({256: width, 257: height, 258: (8 * samples.itemsize,) * bands, 259: 1, 262: photometric})
    tags.update({277: bands, 278: height, 279: tuple(map(len, strips)), 284: 1 + planar})
    tags[273] = tuple(at * len(strips[0]) for at in range(len(strips)))
    if extra := bands - (3 if photometric == 2 else 1):
        tags[338] = (0,) * extra
    return io.BytesIO(b"II*\0\x08\0\0\0" + tags.tobytes(8) + b"".join(strips))


@pytest.mark.parametrize("photo", [PHOTO, GREY])
@pytest.mark.parametrize(
    ("suffix", "dtype", "white"),
    [
        *((suffix, np.uint16, 2**bits - 1) for suffix in (".tif", ".png") for bits in (8, 10, 12, 14, 16)),
        *((".tif", np.float32, white) for white in (1, 255, 4095)),
        (".tif", np.float64, 1),
        (".tif", np.int16, 4095),
        (".tif", np.int32, 65535),
    ],
)
def test_any_bit_depth_is_as_bright_as_the_photo(photo, suffix, dtype, white):
    assert_shows(stored((np.asarray(photo) * (white / 255)).astype(dtype), suffix), photo, 1.5)


@pytest.mark.parametrize("photo", [PHOTO, GREY])
def test_a_dark_photo_widened_to_16_bits_stays_dark(photo):
    dark = np.asarray(photo) // 5
    assert_shows(stored(dark.astype(np.uint16) * 257, ".png"), Image.fromarray(dark), 0.5)


@pytest.mark.parametrize(("dtype", "white"), [(np.uint8, 255), (np.uint16, 4095), (np.uint16, 65535)])
@pytest.mark.parametrize("planar", [False, True])
@pytest.mark.parametrize("bands", [3, 4, 5, 8])
def test_bands_beyond_red_green_and_blue_are_left_aside(dtype, white, bands, planar):
    samples = (np.dstack([PHOTO, *[GREY] * (bands - 3)]) * (white / 255)).astype(dtype)
    if not planar and bands > (6 if dtype == np.uint8 else 4):
        with pytest.raises(UnreadableImage, match=f"{bands} bands.*save three as RGB"):
            load_image(tiff_of_bands(samples, 2), 32)
    else:
        assert_shows(tiff_of_bands(samples, 2, planar), PHOTO, 1.5)
    if bands == 4:
        assert_shows(stored(samples, ".tif"), PHOTO, 1.5)


@pytest.mark.parametrize("bands", [2, 3, 5])
def test_bands_without_colours_are_not_guessed(tmp_path, bands):
    with pytest.raises(UnreadableImage, match=f"{bands} bands.*save three as RGB"):
        load_image(tiff_of_bands(np.dstack([GREY] * bands), 1), 32)
    with pytest.raises(UnreadableImage, match="stack of bands"):
        load_image(save(GREY, tmp_path / "a.tif", save_all=True, append_images=[GREY] * (bands - 1)), 32)
