"""What the ledger holds."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from orchestrator.training.job import Epoch

Stage = Literal["search", "repeat"]
Status = Literal["running", "complete", "pruned", "failed"]


@dataclass(frozen=True)
class ArmRecord:
    id: str
    name: str
    compared: dict[str, Any]
    fixed: dict[str, Any]
    """Every setting that is not searched."""
    search: dict[str, Any]
    trials: int
    cohort: str
    micro_batch: int
    """The most images that fit in memory at once."""
    identity: dict[str, Any]
    """What `id` is the hash of."""


@dataclass
class Trial:
    arm: str
    stage: Stage
    number: int
    """Counts from 0 within its arm and stage."""
    seed: int
    point: dict[str, float]
    """The place in the arm's search space: a number for a range, an index for a list."""
    recipe: dict[str, Any]
    started: float
    id: int = 0
    status: Status = "running"
    """`running` also covers a trial that was interrupted and will go on."""
    error: str = ""
    seconds: float = 0
    ended: float | None = None
    parameters: int | None = None
    best_epoch: int | None = None
    safe_epochs: int = 0
    """How many epochs a checkpoint holds. Later ones are run again after a crash."""
    test: dict[str, float] = field(default_factory=dict)
    """accuracy, loss, macro_precision, macro_recall and macro_f1, for a complete repeat."""
    has_model: bool = False
    epochs: list[Epoch] = field(default_factory=list)

    @property
    def best(self) -> Epoch:
        assert self.best_epoch
        return self.epochs[self.best_epoch - 1]


@dataclass(frozen=True)
class DataRecord:
    name: str
    synthetic: bool
    credit: str
    classes: list[str]
    images: int
    known_leaf_share: float
    notes: list[str]
    fingerprint: str


@dataclass(frozen=True)
class ImageRecords:
    """Parallel lists in the catalogue's order, which is what `Predictions.rows` counts in."""

    classes: list[str]
    paths: list[str]
    files: list[str]
    """Where the images were at the last run. They may since have gone."""
    labels: list[int]
    groups: list[int]
    parts: dict[str, list[str]]
    """For each cohort, `train`, `validation` or `test`, as the search trials saw it."""
    excluded: list[list[str]]
    """Path, label and reason."""
    digests: list[str]
    """Of each file's bytes."""


@dataclass(frozen=True)
class StudyRecord:
    """The study as it was last run, and every trial that the folder has ever seen."""

    folder: Path
    id: str
    settings: dict[str, Any]
    """The content of `study.yaml`."""
    environment: dict[str, Any]
    data: DataRecord
    arms: list[ArmRecord]
    superseded_arms: list[ArmRecord]
    trials: list[Trial]

    @property
    def name(self) -> str:
        return str(self.settings["name"])

    @property
    def metric(self) -> str:
        return str(self.settings["metric"])

    @property
    def repeats(self) -> int:
        return int(self.settings["repeats"])
