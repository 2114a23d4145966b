"""A saved model that diagnoses photos."""

import os
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from orchestrator.data.images import UnreadableImage
from orchestrator.data.parallel import in_parallel
from orchestrator.errors import UserError
from orchestrator.inference.locate import locate
from orchestrator.inference.photos import Photo, Photos, decoded, gather
from orchestrator.inference.predictor import Predictor
from orchestrator.inference.saved import SavedModel, read_model
from orchestrator.training import precision
from orchestrator.training.augment import as_input

if TYPE_CHECKING:
    import pandas as pd

BATCH_PIXELS = {"cpu": 4 * 224**2, "cuda": 16 * 224**2}
"""On a CPU, few enough that a batch's feature maps stay in the processor's cache."""
MOST_PER_BATCH = 32


@dataclass(frozen=True)
class Diagnosis:
    """Of one photo. If it could not be used, `error` says why, and the numbers are NaN."""

    photo: Photo
    label: str | None
    logits: np.ndarray
    probabilities: np.ndarray
    novelty: float
    """See `Predictor`. NaN if the model does not know its training images."""
    error: str = ""

    @property
    def path(self) -> str | None:
        return str(self.photo) if isinstance(self.photo, Path) else None

    @property
    def confidence(self) -> float:
        return float(self.probabilities.max())

    @property
    def familiar(self) -> bool | None:
        return None if np.isnan(self.novelty) else self.novelty <= 1


class Model:
    def __init__(self, saved: SavedModel) -> None:
        self.saved, self.classes = saved, saved.card.classes
        self._preprocess = saved.preprocessor()
        self._device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
        with single_threaded_layers():
            self._predictor = Predictor(saved).to(self._device)
        # Threads take turns on a GPU, so that its memory holds one batch at a time.
        self._turn = threading.Lock() if self._device.type == "cuda" else nullcontext()

    def __repr__(self) -> str:
        return f"<Model {self.saved.recipe.model}, arm {self.saved.card.arm!r}, {len(self.classes)} classes>"

    def predict(self, images: Photos, top: int = 1) -> pd.DataFrame:
        """A row per photo, in order: `path`, `label`, `confidence`, `error` if it could not be read, and `familiar`.

        The `top` likeliest classes go on as `label_2`, `confidence_2` and so on, before `familiar`.
        """
        import pandas as pd

        columns = ["path", *self.ranked_columns(top), "familiar"]
        columns.insert(3, "error")
        rows = [
            {"path": each.path, "error": each.error, "familiar": each.familiar} | self.ranked(each, top)
            for each in self.diagnose(gather(images))
        ]
        return pd.DataFrame(rows, columns=columns).astype({"familiar": "boolean"})

    def ranked_columns(self, top: int) -> list[str]:
        """The names of a label and a confidence for each of the `top` likeliest classes."""
        if not isinstance(top, int | np.integer) or top < 1:
            raise UserError(f"top is {top!r}. Give the number of classes to list, 1 or more.")
        suffixes = ["", *(f"_{rank}" for rank in range(2, min(top, len(self.classes)) + 1))]
        return [name + suffix for suffix in suffixes for name in ("label", "confidence")]

    def ranked(self, found: Diagnosis, top: int) -> dict[str, Any]:
        """The values of `ranked_columns`."""
        order = np.argsort(-found.logits, kind="stable")[:top]
        pairs = [(None if found.error else self.classes[at], float(found.probabilities[at])) for at in order]
        return dict(zip(self.ranked_columns(top), chain.from_iterable(pairs), strict=True))

    def probabilities(self, images: Photos) -> pd.DataFrame:
        """The rows of `predict`, with a calibrated probability for each class."""
        import pandas as pd

        rows = [each.probabilities for each in self.diagnose(gather(images))]
        return pd.DataFrame(rows, columns=self.classes)

    def pixels(self, photo: Photo) -> np.ndarray:
        """The photo as the network sees it."""
        return self._preprocess(decoded(photo, self.saved.size).square(self.saved.size))

    def diagnose(self, photos: Sequence[Photo]) -> Iterator[Diagnosis]:
        """Each core decodes and runs batches of its own, which beats sharing every small layer among them."""
        step = min(max(BATCH_PIXELS[self._device.type] // self.saved.size**2, 1), MOST_PER_BATCH)
        batches = [photos[start : start + step] for start in range(0, len(photos), step)]
        with single_threaded_layers():
            for found in in_parallel(self._diagnose, batches):
                yield from found

    @torch.inference_mode()
    def _diagnose(self, photos: Sequence[Photo]) -> list[Diagnosis]:
        pixels, errors = {}, {}
        for row, photo in enumerate(photos):
            try:
                pixels[row] = self.pixels(photo)
            except UserError as error:
                errors[row] = error.reason if isinstance(error, UnreadableImage) else str(error)
        probabilities, logits = np.full((2, len(photos), len(self.classes)), np.nan, np.float32)
        novelty, rows = np.full(len(photos), np.nan), list(pixels)
        if pixels:
            probabilities[rows], logits[rows], novelty[rows] = self._run(np.stack(list(pixels.values())))
        labels = {row: self.classes[logits[row].argmax()] for row in pixels}
        return [
            Diagnosis(
                photo,
                labels.get(row),
                logits[row],
                probabilities[row],
                novelty[row].item(),
                errors.get(row, ""),
            )
            for row, photo in enumerate(photos)
        ]

    def _run(self, pixels: np.ndarray) -> list[np.ndarray]:
        with self._turn, precision.full(self._device) if self._device.type == "cuda" else nullcontext():
            outputs = self._predictor(as_input(torch.from_numpy(pixels).to(self._device)))
            return [output.cpu().numpy() for output in outputs]


def load_model(folder: str | os.PathLike[str], arm: str | None = None, trust_code: bool = False) -> Model:
    return Model(read_model(locate(Path(folder).expanduser(), arm), trust_code))


@contextmanager
def single_threaded_layers() -> Iterator[None]:
    """Threads that share a layer wait for each other, and on a busy machine that takes seconds a photo."""
    before = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(before)
