"""Images from scientific cameras: more than 8 bits a sample, or more bands than red, green and blue."""

import io
from typing import BinaryIO

import numpy as np
from PIL import Image
from PIL.ExifTags import Base as Tag
from PIL.TiffImagePlugin import ImageFileDirectory_v2 as Tags

# Cameras store samples of these depths in 16 bits, and seldom say so.
SENSOR_BITS = (8, 10, 12, 14, 16)
GEOMETRY = (
    *(Tag.ImageWidth, Tag.ImageLength, Tag.RowsPerStrip, Tag.TileWidth, Tag.TileLength),
    *(Tag.Compression, Tag.Predictor),
)


def to_8_bits(samples: np.ndarray) -> Image.Image:
    """Scales grey or RGB samples from the smallest usual range that holds the brightest one."""
    values = np.nan_to_num(samples.astype(np.float32), posinf=0, neginf=0)
    peak = values.max()
    white = next((2**bits - 1 for bits in (*SENSOR_BITS, 24, 32) if peak < 2**bits), peak)
    if samples.dtype.kind == "f" and peak <= 2:  # Reflectance, in which a glint can pass 1.
        white = 1
    elif 255 < white < 65535 and not (values % 257).any():  # Eight bits that were widened to 16.
        white = 65535
    if white == 65535 and samples.ndim == 3:  # As Pillow reads such colours.
        return Image.fromarray((values.clip(0) // 256).astype(np.uint8))
    return Image.fromarray((values * (255 / white)).round().clip(0, 255).astype(np.uint8))


def with_all_bits(image: Image.Image, file: BinaryIO) -> Image.Image:
    """Decodes 16-bit colour again if it uses few of its upper 8 bits, which are all that Pillow keeps."""
    deep = image.mode in ("RGB", "RGBA") and any(";16" in str(tile[3]) for tile in getattr(image, "tile", ()))
    if not deep or np.asarray(image)[..., :3].max() >> (SENSOR_BITS[-2] - 8):
        return image
    if image.format not in ("PNG", "TIFF"):
        return image
    samples = _interleaved(file)
    whole = to_8_bits(samples[..., :3])
    if image.mode == "RGBA":
        whole.putalpha(to_8_bits(samples[..., -1]))
    whole.info, whole.format = image.info, image.format
    return whole


def unusual_tiff(file: BinaryIO, max_pixels: int) -> Image.Image | None:
    """Decodes a TIFF that Pillow would refuse or misread, and refuses one whose bands have no colours."""
    if not (pages := _first_pages(file)):
        return None
    tags = pages[0]
    (width, height), *others = [(page.get(Tag.ImageWidth, 0), page.get(Tag.ImageLength, 0)) for page in pages]
    if width * height > max_pixels:
        raise Image.DecompressionBombError
    bands, colours = tags.get(Tag.SamplesPerPixel, 1), tags.get(Tag.PhotometricInterpretation, 1)
    bits, kind = max(tags.get(Tag.BitsPerSample, (1,))), max(tags.get(Tag.SampleFormat, (1,)))
    alpha = tags.get(Tag.ExtraSamples) in ((1,), (2,))
    if colours < 2 and (bands > 1 + alpha or (width, height) in others):
        what = f"has {bands} bands" if bands > 1 else "is a stack of bands"
        raise ValueError(f"it {what}, and none is marked as a colour; save three as RGB")
    if colours == 2 and tags.get(Tag.PlanarConfiguration) == 2 and (bits > 8 or bands > 3 + alpha):
        image = to_8_bits(np.dstack([_plane(file, tags, band) for band in range(3)]))
        image.getexif()[Tag.Orientation] = tags.get(Tag.Orientation, 1)
        image.info["icc_profile"] = tags.get(Tag.InterColorProfile)
        return image
    if bands > (4 if colours == 2 and bits > 8 else 6):
        raise ValueError(f"it has {bands} bands of {bits} bits, too many to read; save three as RGB")
    if bits == 64 or (colours == 2 and bits > 8 and (bits, kind) != (16, 1)):
        samples = _interleaved(file)
        return to_8_bits(samples if samples.ndim == 2 else samples[..., :3])
    return None


def _first_pages(file: BinaryIO) -> list[Tags]:
    """The tags of a TIFF's first two pages. Empty for any other file."""
    file.seek(0)
    start = file.read(16)
    if start[:4] not in (b"II*\0", b"MM\0*", b"II+\0"):
        return []
    header = start if start[2:3] == b"+" else start[:8]
    pages, offset = list[Tags](), Tags(header).next
    while offset and len(pages) < 2:
        file.seek(offset)
        pages.append(Tags(header))
        pages[-1].load(file)
        offset = getattr(pages[-1], "next", 0)
    return pages


def _plane(file: BinaryIO, tags: Tags, band: int) -> np.ndarray:
    """One band of a TIFF that stores them apart, read by describing it to Pillow as a grey image."""
    grey = Tags(prefix=tags.prefix)
    grey.update({tag: tags[tag] for tag in GEOMETRY if tag in tags} | {Tag.PhotometricInterpretation: 1})
    for tag in (Tag.BitsPerSample, Tag.SampleFormat):
        grey[tag] = tags.get(tag, (1,))[:1]
    for tag in {Tag.StripOffsets, Tag.StripByteCounts, Tag.TileOffsets, Tag.TileByteCounts} & set(tags):
        count = len(tags[tag]) // tags[Tag.SamplesPerPixel]
        grey[tag] = tags[tag][band * count : (band + 1) * count]
    if Tag.TileOffsets in grey:  # Pillow moves strips past the new tags by itself, but not tiles.
        shift = grey.save(io.BytesIO())
        grey[Tag.TileOffsets] = tuple(offset + shift for offset in grey[Tag.TileOffsets])
    grey.save(view := io.BytesIO())
    file.seek(0)
    view.write(file.read())
    return np.asarray(Image.open(view, formats=["TIFF"]))


def _interleaved(file: BinaryIO) -> np.ndarray:
    """The samples as stored, of up to four bands."""
    import cv2

    file.seek(0)
    samples = cv2.imdecode(np.frombuffer(file.read(), np.uint8), cv2.IMREAD_UNCHANGED)
    if samples is None:
        raise ValueError("damaged, or of an unusual bit depth; save it as 8-bit or 16-bit RGB")
    return samples if samples.ndim == 2 else samples[..., [2, 1, 0, 3][: samples.shape[2]]]
