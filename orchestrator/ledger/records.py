"""What the ledger holds."""

from dataclasses import dataclass, field
from pathlib import Path
from statistics import fmean
from typing import Any, Literal

from orchestrator.ledger.stages import Stage
from orchestrator.metrics import Scores
from orchestrator.study.recipe import AUTO, Recipe, ResolvedRecipe
from orchestrator.study.schema import Study
from orchestrator.study.space import Point
from orchestrator.terminal import counted
from orchestrator.training.job import Epoch

Status = Literal["running", "complete", "pruned", "failed"]


@dataclass(frozen=True)
class ArmRecord:
    id: str
    name: str
    compared: dict[str, Any]
    recipe: Recipe
    """With the defaults that all its trials share filled in. Its values for searched settings mean nothing."""
    search: dict[str, Any]
    trials: int
    cohort: str
    micro_batch: int
    """The most images that fit in memory at once."""
    identity: dict[str, Any]
    """What a later run must match to go on with this arm."""

    @property
    def screened(self) -> int:
        """How many backbones `model: auto` tries."""
        return len(self.search["model"]) if self.recipe.model == AUTO else 0

    @property
    def fixed(self) -> dict[str, Any]:
        """Every setting that is not searched, as a study file writes it."""
        return self.recipe.model_dump(mode="json", exclude=set(self.search))


@dataclass
class Trial:
    arm: str
    stage: Stage
    number: int
    """Counts from 0 within its arm and stage."""
    seed: int
    point: Point
    recipe: ResolvedRecipe
    started: float
    sampler: str = ""
    """What really chose its point: `tpe`, `random`, `grid` or `default`. Empty if it took another trial's."""
    fold: int = 0
    """Under cross-validation each fold has stages of its own, and `number` counts within it."""
    id: int = 0
    status: Status = "running"
    """`running` also covers a trial that was interrupted and will go on."""
    error: str = ""
    seconds: float = 0
    ended: float | None = None
    parameters: int | None = None
    temperature: float | None = None
    best_epoch: int | None = None
    safe_epochs: int = 0
    """How many epochs a checkpoint holds. Later ones are run again after a crash."""
    scores: dict[str, Scores] = field(default_factory=dict)
    """Of a complete trial, by the set that it was evaluated on. The ledger has the predictions behind each."""
    externals: dict[str, str] = field(default_factory=dict)
    """The fingerprint of each external set among those, as it was then."""
    pooled: dict[str, dict[str, Scores]] = field(default_factory=dict)
    """On a repeat's first fold: `scores` over all of its folds together, by those trials' ids."""
    has_model: bool = False
    epochs: list[Epoch] = field(default_factory=list)

    @property
    def best(self) -> Epoch:
        assert self.best_epoch
        return self.epochs[self.best_epoch - 1]

    @property
    def preferred(self) -> bool:
        """Whether others must beat it by a margin. Joined backbones nearly always test better than the luckiest one."""
        return self.stage.probes and self.recipe.joined

    @property
    def test(self) -> Scores:
        return self.scores.get("test", {})

    @property
    def validation(self) -> Scores:
        return self.best.validation

    @property
    def label(self) -> str:
        """Such as `search 3`, or `repeat 0, fold 2`. Folds count from 1, as in `images.csv`."""
        return f"{self.stage.name} {self.number}" + f", fold {self.fold + 1}" * (self.recipe.cohort.folds > 1)


@dataclass
class PooledRepeat(Trial):
    """A repeat of a cross-validation, which has tested every image once. But for its scores, it is its first fold."""

    folds: list[Trial] = field(default_factory=list)

    @staticmethod
    def key(folds: list[Trial]) -> str:
        return " ".join(str(trial.id) for trial in folds)

    @property
    def validation(self) -> Scores:
        return {name: fmean(trial.validation[name] for trial in self.folds) for name in self.best.validation}


@dataclass(frozen=True)
class ExternalRecord:
    data: str
    fingerprint: str
    images: int
    classes: int
    notes: list[str]
    paths: list[str] = field(default_factory=list, repr=False)
    labels: list[int] = field(default_factory=list, repr=False)

    def __str__(self) -> str:
        size = f"{counted(self.images, 'image')} in {counted(self.classes, 'class')}"
        return " ".join([f"{self.data}: {size}.", *self.notes])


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
    """Identifies the images with their labels, groups and recorded parts."""
    grouping: str = ""
    """How the groups were found, in words. Format 1 did not say."""


@dataclass(frozen=True)
class ImageRecords:
    """Parallel lists in the catalogue's order, which is what splits and predictions count rows in."""

    classes: list[str]
    paths: list[str]
    files: list[str]
    """Where the images were at the last run. They may since have gone."""
    labels: list[int]
    groups: list[int]
    excluded: list[list[str]]
    """Path, label and reason."""
    digests: list[str]
    """Of each file's bytes."""
    content: str
    """The catalogue's own fingerprint, which knows nothing of recorded parts."""


@dataclass(frozen=True)
class Description:
    """The study as it was last run."""

    settings: Study
    text: str
    """What was written to the folder as the resolved study file."""
    origin: str | None
    """The study file that was run, if it was a file."""
    smoke: bool
    environment: dict[str, Any]
    data: DataRecord
    external: dict[str, ExternalRecord] = field(default_factory=dict, kw_only=True)
    """By the name that trials' scores have."""


@dataclass(frozen=True)
class StudyRecord(Description):
    """A study's description and arms, and every trial that its folder has ever seen."""

    folder: Path
    id: str
    arms: list[ArmRecord]
    superseded_arms: list[ArmRecord]
    trials: list[Trial]

    @property
    def name(self) -> str:
        return self.settings.name

    @property
    def metric(self) -> str:
        return str(self.settings.metric)
