"""What a worker is given, and what it sends back. Importing this needs no torch."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

import numpy as np

from orchestrator.study.recipe import Recipe
from orchestrator.study.schema import Metric
from orchestrator.training.metrics import selection_key

SelectionKey = tuple[float, float]
ANY_SCORE = (-np.inf, -np.inf)
CHECKPOINT_SECONDS = 60.0
# Errors that begin so may be the machine's fault, so the next run tries those trials again.
OUT_OF_MEMORY, WORKER_DIED = "out of GPU memory", "its worker died"


@dataclass(frozen=True)
class Job:
    recipe: Recipe
    """With nothing left open: rates, image size and micro batch are all numbers."""
    seed: int
    classes: int
    labels: np.ndarray
    pixels: Path
    train: np.ndarray
    validation: np.ndarray
    test: np.ndarray | None = None
    """Search trials are not told which the test images are."""
    metric: Metric = "accuracy"
    weights: str | None = None
    weights_key: str = ""
    checkpoint: bytes | None = None
    checkpoint_seconds: float = CHECKPOINT_SECONDS
    send_model_above: SelectionKey | None = None
    """The model is sent back only if its best epoch beats this."""
    judged_from: int | None = None
    """From this epoch on, the worker waits after each one to hear whether it is pruned."""
    deadline: float | None = None
    resident_bytes: float = 0


@dataclass(frozen=True)
class Epoch:
    epoch: int
    train_loss: float
    train_accuracy: float
    val_loss: float
    val_accuracy: float
    val_macro_f1: float
    lr: float
    seconds: float
    ended: float

    def selection_key(self, metric: str) -> SelectionKey:
        return selection_key(metric, self.val_accuracy, self.val_macro_f1, self.val_loss)


@dataclass(frozen=True)
class Predictions:
    """One entry per test image."""

    rows: np.ndarray
    predicted: np.ndarray
    confidence: np.ndarray
    """Of the predicted class, after calibration."""
    loss: np.ndarray


@dataclass(frozen=True)
class Outcome:
    status: Literal["complete", "failed", "out of time"]
    error: str = ""
    details: str = ""
    parameters: int | None = None
    temperature: float = 1.0
    predictions: Predictions | None = None
    model: bytes | None = None


@dataclass
class Update:
    """What happened since the last update."""

    epochs: list[Epoch] = field(default_factory=list)
    images: int = 0
    seconds: float = 0
    checkpoint: bytes | None = None
    """The state after the last of `epochs`."""
    outcome: Outcome | None = None
