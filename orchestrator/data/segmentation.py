"""Which pixels of a photograph are leaf."""

import cv2
import numpy as np


def leaf_mask(image: np.ndarray) -> np.ndarray:
    """255 on the leaf, lesions included, and 0 elsewhere."""
    lab = cv2.cvtColor(image, cv2.COLOR_RGB2Lab)
    leafiness = cv2.addWeighted(lab[..., 2], 1, lab[..., 1], -1, 128)
    _, mask = cv2.threshold(leafiness, 0, 255, cv2.THRESH_BINARY | cv2.THRESH_OTSU)
    outlines, _ = cv2.findContours(mask, cv2.RETR_EXTERNAL, cv2.CHAIN_APPROX_SIMPLE)
    largest = sorted(outlines, key=cv2.contourArea)[-1:]
    return cv2.drawContours(np.zeros_like(mask), largest, -1, 255, cv2.FILLED)
