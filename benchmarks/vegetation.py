"""The vegetation index as a transform of Pillow images, for the stock and expert scripts."""

import numpy as np
from PIL import Image


def ngbvi(image: Image.Image) -> Image.Image:
    """(G − B) / max(G − B), with negatives as 0, on three channels."""
    pixels = np.asarray(image, np.float32)
    excess = (pixels[..., 1] - pixels[..., 2]).clip(min=0)
    return Image.fromarray((255 * excess / max(excess.max(), 1)).round().astype(np.uint8)).convert("RGB")
