"""Studies entered in a ledger with generated numbers, so that reports can be tested without training."""

import itertools
from dataclasses import dataclass, field

import numpy as np
from orchestrator.training.metrics import scores
from PIL import Image

from orchestrator.hashing import key_of
from orchestrator.ledger.records import ArmRecord, DataRecord, ImageRecords, Trial
from orchestrator.ledger.store import open_ledger
from orchestrator.study.recipe import Recipe, shown
from orchestrator.training.job import Epoch, Predictions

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
        images = self._images(folder.with_name("photos"), arms)
        data = DataRecord(
            "made-up leaves", True, "Drawn by a test.", images.classes, self.images, 1.0, [], "f"
        )
        settings = {"sampler": "tpe", "pruner": "halving", "seed": 0, "train": self.train}
        settings |= {name: getattr(self, name) for name in ("name", "metric", "repeats", "compare")}
        with open_ledger(folder, create=True) as ledger:
            known = ledger.arms()
            ledger.describe(settings, {"cpus": 2, "gpus": [], "libraries": LIBRARIES}, data, images, arms)
            labels, tests = (
                np.array(images.labels),
                {k: np.array(v) == "test" for k, v in images.parts.items()},
            )
            for arm in arms:
                if arm.id not in known:
                    self._run(ledger, arm, labels, np.flatnonzero(tests[arm.cohort]))
        return folder

    def _arm(self, compared):
        recipe = Recipe(
            **{"image_size": 64, "epochs": self.epochs, "micro_batch": 32} | self.train | compared
        )
        search = self.search if self.trials else {}
        fixed = recipe.with_default_rates(True).model_dump(mode="json", exclude=set(search))
        name = ", ".join(f"{key}={shown(value)}" for key, value in compared.items()) or "default"
        return ArmRecord(
            key_of(compared), name, compared, fixed, search, self.trials, recipe.cohort.label, 32, {}
        )

    def _images(self, folder, arms):
        """Three photos to a leaf, and test sets that nest."""
        groups = np.arange(self.images) // 3
        labels, place = groups % len(self.classes), groups // len(self.classes) % 10 / 10
        folder.mkdir(exist_ok=True)
        for label in range(len(self.classes)):
            Image.new("RGB", (32, 32), (40, 220 - 5 * label, 60)).save(folder / f"{label}.png")
        parts = {}
        for arm in arms:
            tested = place < Recipe(split=arm.fixed["split"]).cohort.shares[-1]
            parts[arm.cohort] = np.select([tested, place >= 0.8], ["test", "validation"], "train").tolist()
        paths = [f"{self.classes[label]}/photo_{row:05}.jpg" for row, label in enumerate(labels)]
        files = [str(folder / f"{label}.png") for label in labels]
        excluded = [[f"{self.classes[0]}/half.jpg", self.classes[0], "unreadable: truncated"]]
        return ImageRecords(
            list(self.classes), paths, files, labels.tolist(), groups.tolist(), parts, excluded, paths
        )

    def _run(self, ledger, arm, labels, test):
        random, point = np.random.default_rng(int(arm.id, 16)), {}
        for stage, count in (("search", self.trials), ("repeat", self.repeats)):
            for number in range(count):
                if not (status := self.fate(arm.compared, stage, number)):
                    continue
                # The first search trial is the best, so its recipe is the one repeated.
                drawn = {name: _draw(span, random) for name, span in arm.search.items()}
                point = point or drawn
                own = drawn if stage == "search" else point
                trial = Trial(arm.id, stage, number, number, own, arm.fixed | own, 0.0, status=status)
                level = self.accuracy(arm.compared, "validation") - (
                    0.01 * number if stage == "search" else 0
                )
                self._train(trial, level, random)
                tested = stage == "repeat" and status == "complete"
                said = self._test(trial, arm, labels, test, random) if tested else None
                ledger.save(trial, len(trial.epochs), said)

    def _train(self, trial, level, random):
        run = self.epochs if trial.status == "complete" else max(self.epochs // 4, 1)
        pace = 1 + random.random()
        for epoch in range(1, run + 1):
            score = level * (1 - 0.5 * (1 - epoch / self.epochs) ** (2 * pace))
            trial.epochs.append(Epoch(epoch, 1 - score, score, 1.1 - score, score, score, 1e-3, pace, epoch))
        trial.best_epoch, trial.parameters = run, 100_000 * len(trial.recipe["model"])
        trial.ended = None if trial.status == "running" else float(run)
        trial.error = "diverged: the loss is not finite" if trial.status == "failed" else ""

    def _test(self, trial, arm, labels, rows, random):
        count, truth = len(self.classes), labels[rows]
        wrong = random.random(len(rows)) > self.accuracy(arm.compared, "test")
        predicted = (truth + wrong * np.minimum(random.geometric(0.5, len(rows)), count - 1)) % count
        confidence = random.uniform(0.4, 1, len(rows)).astype(np.float32)
        loss = -np.log(np.where(wrong, (1 - confidence) / 2 + 1e-6, confidence))
        trial.test = scores(truth, predicted, count) | {"loss": float(loss.mean())}
        return Predictions(rows.astype(np.int32), predicted.astype(np.int32), confidence, loss)


def _draw(span, random):
    return (
        span[random.integers(len(span))]
        if isinstance(span, list)
        else random.uniform(span["low"], span["high"])
    )
