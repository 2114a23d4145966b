"""What a worker is given, and what it sends back. Importing this needs no torch."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

import numpy as np

from orchestrator.metrics import Predictions, Scores, SelectionKey, selection_key
from orchestrator.study.code import Code
from orchestrator.study.recipe import ResolvedRecipe

ANY_SCORE = (-np.inf, -np.inf)
CHECKPOINT_SECONDS = 60.0
OUT_OF_MEMORY, WORKER_DIED = "out of GPU memory", "its worker died"
_MACHINE_FAULTS = re.compile(
    rf"^({OUT_OF_MEMORY}|{WORKER_DIED}|Dist(Backend|Network|Store)?Error)"
    r"|(CUDNN|CUBLAS|CUSOLVER|CUSPARSE)_STATUS_(ALLOC_FAILED|NOT_INITIALIZED|INTERNAL_ERROR|EXECUTION_FAILED)"
    r"|CUFFT_ALLOC_FAILED|CUDA error|NCCL (error|communicator)|gloo/transport"
    r"|can't allocate memory|not enough memory|bad_alloc",
    re.IGNORECASE,
)


def is_machine_fault(error: str) -> bool:
    """Whether a failure, given as `Type: message`, lies with the machine. Such a trial is tried again."""
    return bool(_MACHINE_FAULTS.search(error))


type Weights = tuple[str, ...]
"""A file of pretrained tensors for each backbone, or none from scratch."""


@dataclass(frozen=True)
class Job:
    recipe: ResolvedRecipe
    seed: int
    classes: int
    labels: np.ndarray
    pixels: Path
    train: np.ndarray
    validation: np.ndarray
    """Without any, the last epoch is the one that is kept, and `temperature` calibrates it."""
    test: np.ndarray | None = None
    """Search trials are not told which the test images are."""
    external: dict[str, np.ndarray] = field(default_factory=dict)
    """Further rows that are scored with the test images, by the name of their set."""
    metric: str = "accuracy"
    margin: float = 0
    """In standard errors of the metric. See `best_epoch`."""
    temperature: float = 1.0
    weights: Weights = ()
    weights_key: str = ""
    """Joined backbones' keys are joined as their names are."""
    code: dict[str, Code] = field(default_factory=dict)
    """The user's own `model` and `loss`, where the recipe names them."""
    checkpoint: bytes | None = None
    checkpoint_seconds: float = CHECKPOINT_SECONDS
    send_model_above: SelectionKey | None = None
    """The model is sent back only if its best epoch beats this."""
    judged_from: int | None = None
    """From this epoch on, the worker waits after each one to hear whether it is pruned."""
    deadline: float | None = None
    resident_bytes: float = 0
    threads: int | None = None
    """In place of the worker's own number."""


@dataclass(frozen=True, kw_only=True)
class Epoch:
    epoch: int
    train_loss: float
    train_accuracy: float
    validation: Scores
    """By metric. Empty where a trial has no validation images."""
    lr: float
    seconds: float
    ended: float
    margin: float = 0
    """How far the study's metric may fall short of an earlier epoch's, and still be put down to chance."""

    def selection_key(self, metric: str) -> SelectionKey:
        """Higher is better. Without validation images, that is the later epoch."""
        return selection_key(metric, self.validation) if self.validation else (self.epoch, 0)


def best_epoch(epochs: Sequence[Epoch], metric: str) -> Epoch:
    """The epoch whose weights are kept: the last that is the best so far, or within its margin of that.

    On a small validation set, the highest score is mostly the luckiest, and the end of a cosine tests better.
    """
    kept, top = epochs[0], epochs[0].selection_key(metric)
    for epoch in epochs[1:]:
        key = epoch.selection_key(metric)
        if key > top or key[0] + epoch.margin > top[0]:
            kept, top = epoch, max(top, key)
    return kept


@dataclass(frozen=True)
class TrainedOn:
    """What a model's folder records of its origins."""

    images: int
    rows: np.ndarray
    """A sample of the training images."""
    descriptors: np.ndarray
    licence: str
    """Of the pretrained weights."""


@dataclass(frozen=True)
class Outcome:
    status: Literal["complete", "failed", "out of time"]
    error: str = ""
    details: str = ""
    parameters: int | None = None
    temperature: float = 1.0
    predictions: dict[str, Predictions] = field(default_factory=dict)
    """Of a complete trial, by set: `validation`, `test`, and those of `Job.external`."""
    model: bytes | None = None
    micro_batch: int | None = None
    """What the recipe's was lowered to, if memory ran out."""
    trained_on: TrainedOn | None = None
    """It comes with `model`."""


@dataclass
class Update:
    """What happened since the last update."""

    epochs: list[Epoch] = field(default_factory=list)
    images: int = 0
    seconds: float = 0
    checkpoint: bytes | None = None
    """The state after the last of `epochs`."""
    outcome: Outcome | None = None
