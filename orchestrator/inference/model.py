"""A saved model that diagnoses photos."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import torch

from orchestrator.data.images import UnreadableImage
from orchestrator.data.parallel import in_parallel
from orchestrator.errors import UserError
from orchestrator.inference.locate import locate
from orchestrator.inference.photos import Photo, Photos, decoded, gather
from orchestrator.inference.saved import SavedModel, read_model
from orchestrator.training.augment import as_input
from orchestrator.training.folding import fold_batch_norms

if TYPE_CHECKING:
    import pandas as pd

BATCH_PIXELS = 4 * 224 * 224
"""Few enough that a batch's feature maps stay in the processor's cache."""
MOST_PER_BATCH = 32


@dataclass(frozen=True)
class Diagnosis:
    """Of one photo. If it could not be used, `error` says why, and the numbers are NaN."""

    photo: Photo
    label: str | None
    logits: np.ndarray
    probabilities: np.ndarray
    error: str = ""

    @property
    def path(self) -> str | None:
        return str(self.photo) if isinstance(self.photo, Path) else None

    @property
    def confidence(self) -> float:
        return float(self.probabilities.max())


class Model:
    def __init__(self, saved: SavedModel, trust_code: bool = False) -> None:
        self.saved, self.classes = saved, saved.card.classes
        self._preprocess = saved.preprocessor(trust_code)
        with _single_threaded_layers():
            self._network = fold_batch_norms(saved.network(), saved.size)

    def __repr__(self) -> str:
        return f"<Model {self.saved.recipe.model}, arm {self.saved.card.arm!r}, {len(self.classes)} classes>"

    def predict(self, images: Photos) -> pd.DataFrame:
        """A row per photo, in order: `path`, `label`, `confidence`, and `error` if it could not be read."""
        import pandas as pd

        rows = [
            (each.path, each.label, each.confidence, each.error) for each in self.diagnose(gather(images))
        ]
        return pd.DataFrame(rows, columns=["path", "label", "confidence", "error"])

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
        step = min(max(BATCH_PIXELS // self.saved.size**2, 1), MOST_PER_BATCH)
        batches = [photos[start : start + step] for start in range(0, len(photos), step)]
        with _single_threaded_layers():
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
        logits = torch.full((len(photos), len(self.classes)), torch.nan)
        if pixels:
            logits[list(pixels)] = self._network(as_input(torch.from_numpy(np.stack(list(pixels.values())))))
        probabilities = (logits / self.saved.card.temperature).softmax(1).numpy()
        labels = {row: self.classes[int(logits[row].argmax())] for row in pixels}
        return [
            Diagnosis(photo, labels.get(row), logits[row].numpy(), probabilities[row], errors.get(row, ""))
            for row, photo in enumerate(photos)
        ]


def load_model(folder: str | os.PathLike[str], arm: str | None = None, trust_code: bool = False) -> Model:
    return Model(read_model(locate(Path(folder).expanduser(), arm)), trust_code)


@contextmanager
def _single_threaded_layers() -> Iterator[None]:
    """Threads that share a layer wait for each other, and on a busy machine that takes seconds a photo."""
    before = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(before)
