"""The rows of the CPU benchmark, and the task that a contender is handed. The rivals' Pythons import this too."""

import argparse
import csv
import json
from collections.abc import Callable, Iterable
from dataclasses import asdict, dataclass, replace
from pathlib import Path

BATCH_SIZE = 32
LR = (1e-4, 1e-2)
DROPOUT = (0.2, 0.8)

PLANTVILLAGE = "plantvillage/raw/color"
SCRIPTS = ("ours", "stock", "expert", "expert+allocator")


@dataclass(frozen=True)
class Row:
    folder: str
    classes: tuple[str, ...]
    trials: int
    epochs: int
    contenders: tuple[str, ...] = SCRIPTS
    model: str = "mobilenetv2_100"
    image_size: int = 224
    augment: str = "none"
    preprocess: str = "color"
    freeze: bool = False
    prune: bool = False
    preset: str = ""
    """AutoGluon's own recipe of this name, within `time_limit` seconds, in place of the search."""
    time_limit: int = 0


FINE_TUNE = Row(
    PLANTVILLAGE, ("Pepper*", "Potato*"), 4, 2, (*SCRIPTS, "expert-float32", "limit", "ludwig", "autogluon")
)
# Three classes that are easily confused, so that trials differ and a wrongly pruned winner shows.
TOMATO_LESIONS = ("Tomato*Early_blight", "Tomato*Late_blight", "Tomato*Target_Spot")
ROWS = {
    "fine-tune": FINE_TUNE,
    "fine-tune-efficientnet": replace(FINE_TUNE, model="efficientnet_b0"),
    "phone-photos": Row("chilli", ("*",), 4, 5, (*SCRIPTS, "limit"), preprocess="ngbvi"),
    "head-only": Row("chilli", ("*",), 20, 10, augment="rotate_flip", freeze=True),
    "search": Row(PLANTVILLAGE, TOMATO_LESIONS, 20, 10, image_size=96, prune=True),
    "long": Row(PLANTVILLAGE, ("*",), 4, 5, ("ours", "limit")),
}


@dataclass(frozen=True)
class Task:
    row: Row
    seed: int
    classes: list[str]
    files: dict[str, list[str]]
    """By part: train, validation and test."""
    labels: dict[str, list[int]]
    folder: Path
    """Empty but for the task. The contender works here."""

    @property
    def out(self) -> Path:
        return self.folder / "out"

    def save(self) -> Path:
        path = self.folder / "task.json"
        path.write_text(json.dumps(asdict(self), default=str))
        return path

    @classmethod
    def load(cls, path: str) -> "Task":
        fields = json.loads(Path(path).read_text())
        return cls(**fields | {"row": Row(**fields["row"]), "folder": Path(fields["folder"])})

    def report_trials(self, trials: Iterable[tuple[int, float]]) -> None:
        """Each trial's number of epochs and best validation accuracy, as orchestrate's trials.csv has them."""
        with (self.out / "trials.csv").open("w", newline="") as file:
            csv.writer(file).writerows([("epochs_run", "val_accuracy"), *trials])

    def report_predictions(self, labels: Iterable[int]) -> None:
        """The winner's, for the test images in order."""
        (self.out / "predicted.json").write_text(json.dumps([int(label) for label in labels]))

    def reported_predictions(self) -> list[int]:
        return json.loads((self.out / "predicted.json").read_text())


def search_or_predict(search: Callable[[Task], None], predict: Callable[[Task], None]) -> None:
    """The command line of a rival's script."""
    parser = argparse.ArgumentParser()
    parser.add_argument("task", type=Task.load)
    parser.add_argument("--predict", action="store_true", help="the test images, with the search's winner")
    args = parser.parse_args()
    (predict if args.predict else search)(args.task)
