"""From an image file to the picture that a viewer shows. Training and prediction both read through here."""

import io
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from functools import cache, lru_cache
from pathlib import Path
from typing import BinaryIO, Self

import numpy as np
from PIL import ExifTags, Image, ImageCms, UnidentifiedImageError

from orchestrator.data import bands
from orchestrator.data.sources.files import is_image, walk
from orchestrator.errors import UserError

DECODER_VERSION = 3
MAX_PIXELS = 250_000_000
FORMATS = ("JPEG", "PNG", "WEBP", "TIFF", "BMP", "GIF", "HEIF", "AVIF", "PPM", "JPEG2000")
# An image is decoded at no less than this many times the size asked for, which leaves room to antialias.
HEADROOM = 1.5
UPRIGHT = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}


class UnreadableImage(UserError):
    def __init__(self, name: str, reason: str) -> None:
        super().__init__(name, reason)
        self.name, self.reason = name, reason

    def __str__(self) -> str:
        return f"{self.name} cannot be read: {self.reason}."


@dataclass(frozen=True)
class Picture:
    """A decoded image at 1/`scale` of its size, still to be turned and converted to sRGB."""

    image: Image.Image
    width: int
    height: int
    scale: int
    orientation: int
    profile: bytes

    def square(self, size: int, profiled: bool = True) -> np.ndarray:
        extent = (0, 0, self.width / self.scale, self.height / self.scale)
        small = self.image.resize((size, size), Image.Resampling.BILINEAR, extent)
        if (turn := UPRIGHT.get(self.orientation)) is not None:
            small = small.transpose(turn)
        if profiled and self.profile and (transform := _to_srgb(self.profile, small.mode)):
            small = transform.apply(small)
        return np.array(small if small.mode == "RGB" else small.convert("RGB"))

    def save(self, path: Path) -> None:
        facts = [self.width, self.height, self.scale, self.orientation]
        profile = np.frombuffer(self.profile, np.uint8)
        np.savez(path, pixels=np.asarray(self.image), mode=self.image.mode, facts=facts, profile=profile)

    @classmethod
    def load(cls, path: Path) -> Self:
        with np.load(path) as saved:
            pixels, (width, height, scale, orientation) = saved["pixels"], saved["facts"].tolist()
            image = Image.frombytes(str(saved["mode"]), pixels.shape[1::-1], pixels.tobytes())
            return cls(image, width, height, scale, orientation, saved["profile"].tobytes())


def find_images(folder: Path) -> list[Path]:
    return [folder / path for path in walk(folder) if is_image(path)]


def load_image(source: str | Path | BinaryIO | Image.Image | np.ndarray, size: int) -> np.ndarray:
    """The whole picture, squashed to `size` × `size` × 3 sRGB bytes."""
    return decode(source, size).square(size)


def decode(source: str | Path | BinaryIO | Image.Image | np.ndarray, size: int) -> Picture:
    """The picture, no larger than a square of `size` needs it."""
    with _reading(str(source) if isinstance(source, str | Path) else "The image"):
        if isinstance(source, Image.Image | np.ndarray):
            return _reduced(source if isinstance(source, Image.Image) else _from_array(source), size)
        # Given a path, Pillow maps an uncompressed TIFF into memory, and scrambles one that EXIF turns.
        stream = Path(source).open("rb") if isinstance(source, str | Path) else nullcontext(source)  # noqa: SIM115
        with stream as file:
            return _from_file(file, size)


def _from_file(file: BinaryIO, size: int) -> Picture:
    formats = _formats()
    if (image := bands.unusual_tiff(file, MAX_PIXELS)) is not None:
        return _reduced(image, size)
    with Image.open(file, formats=formats) as image:
        width, height = image.size
        if width * height > MAX_PIXELS:
            raise Image.DecompressionBombError
        if image.format not in ("JPEG", "MPO"):
            return _reduced(bands.with_all_bits(image, file), size)
        scale = scale_for(width, height, size)
        drafted = image.draft(None, (width // scale, height // scale))
        image.load()
        scale = round(width / drafted[1][2]) if drafted else 1
        return Picture(image, width, height, scale, _orientation(image), _profile(image))


def scale_for(width: int, height: int, size: int) -> int:
    """By how much to reduce the image while decoding. A JPEG decoder skips most of its work at these scales."""
    return next((scale for scale in (8, 4, 2) if min(width, height) >= scale * size * HEADROOM), 1)


def _reduced(image: Image.Image, size: int) -> Picture:
    image.load()  # Some decoders turn the image upright here, and change its size and EXIF to match.
    scale = scale_for(*image.size, size)
    return Picture(_opaque(image).reduce(scale), *image.size, scale, _orientation(image), _profile(image))


def _profile(image: Image.Image) -> bytes:
    profile = image.info.get("icc_profile")
    return profile if isinstance(profile, bytes) else b""


def _orientation(image: Image.Image) -> int:
    try:
        return int(image.getexif().get(ExifTags.Base.Orientation, 1))
    except Exception:  # Viewers show a photo with broken EXIF as it is stored.
        return 1


def _opaque(image: Image.Image) -> Image.Image:
    """Eight bits a channel, on white where the image is transparent."""
    if image.mode.startswith("I") or image.mode == "F":
        return bands.to_8_bits(np.asarray(image))
    if image.format == "TIFF" and image.mode == "RGBA":
        alpha = image.getchannel("A").histogram()
        if alpha[0] + alpha[255] < sum(alpha) / 2:  # No cut-out: a fourth band, such as near infrared.
            return image.convert("RGB")
    if image.has_transparency_data:
        white = Image.new("RGBA", image.size, "white")
        return Image.alpha_composite(white, image.convert("RGBA")).convert("RGB")
    return image if image.mode in ("RGB", "L", "CMYK") else image.convert("RGB")


@lru_cache(maxsize=32)
def _to_srgb(profile: bytes, mode: str) -> ImageCms.ImageCmsTransform | None:
    """The conversion from a profile to sRGB. None if it needs none, or is one that a viewer would ignore."""
    try:
        source = ImageCms.ImageCmsProfile(io.BytesIO(profile))
        if ImageCms.getProfileDescription(source).startswith("sRGB"):
            return None
        srgb = ImageCms.createProfile("sRGB")
        # Without its one-pixel cache a transform can be shared between threads.
        return ImageCms.buildTransform(source, srgb, mode, "RGB", flags=ImageCms.Flags.NOCACHE)
    except (OSError, ImageCms.PyCMSError):
        return None


def _from_array(array: np.ndarray) -> Image.Image:
    if array.ndim == 3 and array.shape[2] == 1:
        array = array[..., 0]
    if array.dtype != np.uint8 or array.ndim not in (2, 3) or array.shape[2:] not in ((), (3,), (4,)):
        raise ValueError(
            f"give a height × width × 3 array of uint8, not {array.dtype} of shape {array.shape}"
        )
    return Image.fromarray(array)


@cache
def _formats() -> list[str]:
    """Set Pillow up. Formats are listed because some of its others, such as EPS, run outside programs."""
    import pillow_heif

    pillow_heif.register_heif_opener()
    Image.init()
    if Image.MAX_IMAGE_PIXELS:
        Image.MAX_IMAGE_PIXELS = max(Image.MAX_IMAGE_PIXELS, MAX_PIXELS)
    warnings.filterwarnings("ignore", module=r"PIL\.(Image|TiffImagePlugin|JpegImagePlugin)$")
    return [name for name in FORMATS if name in Image.OPEN]


@contextmanager
def _reading(name: str) -> Iterator[None]:
    try:
        yield
    except Image.DecompressionBombError:
        raise UnreadableImage(name, f"over the limit of {MAX_PIXELS // 10**6} megapixels") from None
    except UnidentifiedImageError:
        raise UnreadableImage(name, "empty, or not an image") from None
    except MemoryError:
        raise
    except Exception as error:  # Decoders answer damaged bytes with a dozen types of exception.
        reason = getattr(error, "strerror", None) or str(error).strip() or type(error).__name__
        raise UnreadableImage(name, reason) from error
