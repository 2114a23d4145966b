"""The stages that an arm's trials go through, in order. All that sets one apart from another is said here."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING

from orchestrator.study.arms import Arm
from orchestrator.study.schema import Study

if TYPE_CHECKING:
    from orchestrator.ledger.records import ArmRecord


@dataclass(frozen=True, eq=False, repr=False)
class Stage:
    name: str
    """It is stored, and with a trial's number it gives the trial's seed, so it never changes."""
    noun: str
    count: Callable[[Arm | ArmRecord, Study], int]
    """How many such trials an arm gets."""
    explores: bool = False
    """Each trial tries a recipe of its own, and only the best one's model is kept. In the other stages all train
    the recipe that was chosen, and the first one's model is kept."""
    probes: bool = False
    """Each trial trains a linear probe on one backbone, in place of the arm's own recipe."""
    trains_on: tuple[str, ...] = ("train",)
    """Parts of the split."""
    own_draw: bool = False
    """Each trial has validation images of its own, where the split names none."""
    pruned: bool = False
    tested: bool = False
    winner_only: bool = False
    """It waits until all arms have finished, and has no say in the ranking."""
    folder: str = "model"
    """Where the output folder offers the winner's model of this stage, unless a later stage has one for it."""

    @property
    def validated(self) -> bool:
        return "validation" not in self.trains_on

    def draw(self, number: int) -> int:
        """Which validation images the trial of this number gets."""
        return number + 1 if self.own_draw else 0

    def __repr__(self) -> str:
        return self.name


SCREEN = Stage("screen", "screening trial", lambda arm, _: arm.screened, explores=True, probes=True)
SEARCH = Stage("search", "search trial", lambda arm, _: arm.trials, explores=True, pruned=True)
REPEAT = Stage("repeat", "repeat", lambda _, study: study.repeats, own_draw=True, tested=True)
FINAL = Stage(
    "final",
    "final fit",
    lambda _, study: int(bool(study.repeats and study.final_fit)),
    trains_on=("train", "validation"),
    tested=True,
    winner_only=True,
)
ALL_IMAGES = Stage(
    "all images",
    "further fit",
    lambda _, study: int(bool(study.repeats) and study.final_fit == "all"),
    trains_on=("train", "validation", "test"),
    winner_only=True,
    folder="model-untested",
)
STAGES = {stage.name: stage for stage in (SCREEN, SEARCH, REPEAT, FINAL, ALL_IMAGES)}
