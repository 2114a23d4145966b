"""Studies entered in a ledger with generated numbers, so that reports can be tested without training."""

import itertools
from dataclasses import dataclass, field

import numpy as np
from PIL import Image

from orchestrator.data.splits import Split, SplitKey
from orchestrator.hashing import key_of
from orchestrator.ledger.records import ArmRecord, DataRecord, Description, ImageRecords, Trial
from orchestrator.ledger.stages import STAGES
from orchestrator.ledger.store import open_ledger
from orchestrator.metrics import Predictions, measurable, scores
from orchestrator.study.defaults import Defaults
from orchestrator.study.recipe import Recipe, ResolvedRecipe, shown
from orchestrator.study.schema import Study
from tests.scripted import made_up_epoch

SEARCH = {"lr": {"low": 1e-4, "high": 1e-2, "log": True}, "dropout": {"low": 0.2, "high": 0.8}}
LIBRARIES = dict.fromkeys(("orchestrate", "torch", "timm", "optuna", "ray"), "1.0")


@dataclass
class MadeUp:
    compare: dict = field(default_factory=dict)
    classes: tuple = ("blight", "healthy", "rust")
    images: int = 360
    trials: int = 0
    repeats: int = 3
    epochs: int = 4
    metric: str = "accuracy"
    name: str = "toy"
    smoke: bool = False
    final_fit: bool = False
    sampler: object = lambda number: "tpe"
    external: tuple = ()
    """Names of external sets, on which `accuracy` is asked under that name."""
    labels: object = None
    """Each leaf's class, from its number and its place from 0 to 1. The lowest places are tested on."""
    says: object = None
    """Changes a trial's predicted classes."""
    train: dict = field(default_factory=lambda: {"augment": "none"})
    search: dict = field(default_factory=lambda: SEARCH)
    accuracy: object = lambda arm, part: 0.8
    """Of an arm's compared settings, on `validation` or `test`."""
    fate: object = lambda arm, stage, number: "pruned" if stage == "search" and number % 2 else "complete"
    """A trial's status, or None if it has not begun."""

    def write(self, folder):
        """The photos go in a folder beside the study's. Returns the study's."""
        folder.mkdir(parents=True, exist_ok=True)
        arms = [
            self._arm(dict(zip(self.compare, v, strict=True)))
            for v in itertools.product(*self.compare.values())
        ]
        images, splits = self._images(folder.with_name("photos"), arms)
        data = DataRecord(
            "made-up leaves", True, "Drawn by a test.", images.classes, self.images, 1.0, [], "f"
        )
        settings = {
            "sampler": "tpe",
            "pruner": "halving",
            "seed": 0,
            "final_fit": self.final_fit,
            "data": "photos",
            "train": self.train,
        }
        settings |= {name: getattr(self, name) for name in ("name", "metric", "repeats", "compare")}
        with open_ledger(folder, create=True) as ledger:
            known = ledger.arms()
            machine = {"cpus": 2, "gpus": [], "libraries": LIBRARIES}
            machine |= {"python": "3.14.0", "system": "Linux x86_64", "nodes": 1, "memory_gb": 8.0}
            study = Description(Study(**settings), str(settings), None, self.smoke, machine, data)
            ledger.describe(study, Defaults(), arms, images, splits)
            for arm in arms:
                if arm.id not in known:
                    self._run(ledger, arm, np.array(images.labels), splits[SplitKey(arm.recipe.cohort)].test)
        return folder

    def _arm(self, compared):
        recipe = Recipe(
            **{"image_size": 64, "epochs": self.epochs, "micro_batch": 32} | self.train | compared
        )
        search = self.search if self.trials else {}
        fixed = Defaults().fill(recipe, batch_norm=True)
        name = ", ".join(f"{key}={shown(value)}" for key, value in compared.items()) or "default"
        return ArmRecord(
            key_of(compared), name, compared, fixed, search, self.trials, recipe.cohort.label, 32, {}
        )

    def _images(self, folder, arms):
        """Three photos to a leaf, and test sets that nest."""
        groups = np.arange(self.images) // 3
        labels, place = groups % len(self.classes), groups // len(self.classes) % 10 / 10
        labels = self.labels(groups, place) if self.labels else labels
        folder.mkdir(exist_ok=True)
        for label in range(len(self.classes)):
            Image.new("RGB", (32, 32), (40, 220 - 5 * label, 60)).save(folder / f"{label}.png")
        parts = {}
        for arm in arms:
            tested = place < arm.recipe.cohort.shares[-1]
            parts[SplitKey(arm.recipe.cohort)] = Split(
                np.select([tested, place >= 0.8], [2, 1], 0).astype(np.int8)
            )
        paths = [f"{self.classes[label]}/photo_{row:05}.jpg" for row, label in enumerate(labels)]
        files = [str(folder / f"{label}.png") for label in labels]
        excluded = [[f"{self.classes[0]}/half.jpg", self.classes[0], "unreadable: truncated"]]
        return ImageRecords(
            list(self.classes), paths, files, labels.tolist(), groups.tolist(), excluded, paths, "f"
        ), parts

    def _run(self, ledger, arm, labels, test):
        random, point = np.random.default_rng(int(arm.id, 16)), {}
        for stage, count in (("search", self.trials), ("repeat", self.repeats), ("final", self.final_fit)):
            for number in range(count):
                if not (status := self.fate(arm.compared, stage, number)):
                    continue
                # The first search trial is the best, so its recipe is the one repeated.
                drawn = {name: _draw(span, random) for name, span in arm.search.items()}
                point = point or drawn
                own = drawn if stage == "search" else point
                trial = Trial(
                    arm.id,
                    STAGES[stage],
                    number,
                    number,
                    own,
                    ResolvedRecipe(**arm.fixed | own),
                    0.0,
                    self.sampler(number) * (stage == "search"),
                    status=status,
                )
                level = self.accuracy(arm.compared, "validation") - (
                    0.01 * number if stage == "search" else 0
                )
                self._train(trial, level, random)
                tested = trial.has_model = stage != "search" and status == "complete"
                said = {"test": self._test(trial, arm, labels, test, random)} if tested else None
                ledger.save(trial, len(trial.epochs), said)

    def _train(self, trial, level, random):
        run = self.epochs if trial.status == "complete" else max(self.epochs // 4, 1)
        pace = 1 + random.random()
        for epoch in range(1, run + 1):
            score = level * (1 - 0.5 * (1 - epoch / self.epochs) ** (2 * pace))
            trial.epochs.append(made_up_epoch(epoch, score, 1.1 - score, pace, epoch))
        trial.best_epoch, trial.parameters = run, 100_000 * len(trial.recipe.model)
        trial.ended = None if trial.status == "running" else float(run)
        trial.error = "diverged: the loss is not finite" if trial.status == "failed" else ""

    def _test(self, trial, arm, labels, rows, random):
        count, truth = len(self.classes), labels[rows]
        wrong = random.random(len(rows)) > self.accuracy(arm.compared, "test")
        predicted = (truth + wrong * np.minimum(random.geometric(0.5, len(rows)), count - 1)) % count
        predicted = self.says(trial, predicted) if self.says else predicted
        logits = np.eye(count)[predicted] * random.uniform(1, 6, (len(rows), 1)) + random.random(
            (len(rows), count)
        )
        said = Predictions.from_logits(rows, truth, logits)
        trial.scores = {"test": scores(truth, said, measurable(truth, said))}
        for name in self.external:
            trial.scores[f"external_{name}"] = {
                "accuracy": self.accuracy(arm.compared, name) + trial.number / 100
            }
        return said


def _draw(span, random):
    return (
        span[random.integers(len(span))]
        if isinstance(span, list)
        else random.uniform(span["low"], span["high"])
    )
