"""Measure `familiar`, `audit --labels`, int8 export and preprocessing in the graph on real photos.

python benchmarks/field.py familiar FOLDER
python benchmarks/field.py labels FOLDER
python benchmarks/field.py int8 FOLDER [--set beans] [--model mobilenetv2_100] [--fine-tune EPOCHS]
python benchmarks/field.py graph FOLDER [--set beans]

FOLDER holds `beans/` in its official parts, `chilli/` in class folders, and `coffee/dataset.csv` with its images.
"""

import argparse
import tempfile
import time
from dataclasses import replace
from functools import cache
from pathlib import Path

import numpy as np
import torch
from sklearn.metrics import roc_auc_score

from orchestrator.cache import cached
from orchestrator.data.catalogue import catalogue
from orchestrator.data.pixels import pixels
from orchestrator.data.splits import split
from orchestrator.inference.export import export_onnx
from orchestrator.inference.graph_preprocess import OPERATIONS
from orchestrator.inference.int8 import Comparison, measured
from orchestrator.inference.label_audit import PROBE, probe_features, suspects
from orchestrator.inference.locate import Labelled
from orchestrator.inference.model import Model
from orchestrator.inference.predictor import Predictor
from orchestrator.inference.saved import read_model
from orchestrator.ledger.models import ModelCard, write_model
from orchestrator.study.cohort import Cohort
from orchestrator.study.defaults import Defaults
from orchestrator.study.recipe import Recipe
from orchestrator.study.source import DataSpec
from orchestrator.training.allocator import keep_freed_pages
from orchestrator.training.augment import as_input
from orchestrator.training.descriptors import describe_training_images
from orchestrator.training.familiarity import evenly, fit_familiarity
from orchestrator.training.job import ANY_SCORE, Job
from orchestrator.training.model_spec import model_spec
from orchestrator.training.pretrained import fetch
from orchestrator.training.trial import DESCRIBED, run_trial, start

SETS = {
    "beans": {"source": "beans"},
    "chilli": {"source": "chilli"},
    "coffee": {"source": "coffee/dataset.csv", "label_column": "predominant_stress"},
}
DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
SWAPPED, DRAWS = 0.03, 5


@cache
def images_of(folder, name, per_class=None):
    images = catalogue(DataSpec(**SETS[name]).anchored(folder))
    return images.sample(per_class) if per_class else images


def job_for(images, recipe):
    spec = model_spec(recipe)
    recipe = Defaults().resolve(spec.recipe, spec.info.batch_norm, micro_batch=32)
    parts = split(images, Cohort("80/20" if images.given is None else "given"), seed=0, draw=0)
    return Job(
        recipe,
        0,
        len(images.classes),
        images.labels.astype(np.int64),
        pixels(images, recipe.image_size, recipe.preprocess),
        parts.train,
        parts.validation,
        parts.test,
        weights=tuple(fetch(part.recipe.model, part.info) for part in spec.backbones),
        weights_key=spec.weights_key,
        send_model_above=ANY_SCORE,
    )


def trained(images, job, folder):
    *_, last = run_trial(job, DEVICE)
    done = last.outcome
    assert done.status == "complete", done.details
    about = {"arm": "benchmark", "trial": 0, "stage": "repeat", "data": images.name}
    card = ModelCard(classes=images.classes, recipe=job.recipe, temperature=done.temperature, **about)
    write_model(
        folder,
        card,
        done.model,
        fit_familiarity(done.trained_on.descriptors, images.groups[done.trained_on.rows]),
    )
    return read_model(folder)


def photos_of(job, rows):
    return Labelled(np.load(job.pixels, mmap_mode="r")[rows], job.labels[rows])


def familiar(args, work):
    """As a final fit learns it: from training and validation images. Frozen, so one pass describes every photo."""
    jobs, described = {name: job_for(images_of(args.folder, name), args.recipe) for name in SETS}, {}
    for name, job in jobs.items():
        model, trainer = start(job, DEVICE)
        every = replace(job, train=np.arange(len(job.labels)))
        _, described[name] = describe_training_images(
            every, model.backbone, trainer.inputs, len(job.labels), DEVICE, cached
        )
    for name, job in jobs.items():
        own, groups = described[name], images_of(args.folder, name).groups
        rows = evenly(np.union1d(job.train, job.validation), DESCRIBED)
        novelty = fit_familiarity(own[rows], groups[rows]).novelty
        tested = novelty(own[job.test])
        print(f"{name}: {np.mean(tested <= 1):.1%} of {len(tested)} test photos are familiar")
        for other in [other for other in SETS if other != name]:
            theirs = novelty(described[other])
            area = roc_auc_score([0] * len(tested) + [1] * len(theirs), [*tested, *theirs])
            print(f"  {other}: {np.mean(theirs <= 1):.1%} of {len(theirs)}, AUROC {area:.4f}")
        areas, passed = [], []
        for label in range(job.classes):
            known, unknown = rows[job.labels[rows] != label], job.labels[job.test] == label
            found = fit_familiarity(own[known], groups[known]).novelty(own[job.test])
            areas.append(roc_auc_score(unknown, found))
            passed.append(np.mean(found[unknown] <= 1))
        print(
            f"  a held-out class: {np.mean(passed):.0%}, "
            f"AUROC {np.mean(areas):.2f} ({min(areas):.2f} to {max(areas):.2f})"
        )
    _cost(
        trained(images_of(args.folder, "chilli"), jobs["chilli"], work), photos_of(jobs["chilli"], range(4))
    )


def _cost(saved, photos):
    images, predictor = as_input(torch.from_numpy(photos.pixels)), Predictor(saved)
    plain = torch.nn.Sequential(predictor.backbone.backbone, predictor.head)
    seconds = np.zeros((20, 2))
    for turn, which in np.ndindex(seconds.shape):
        before = time.process_time()
        (plain, predictor)[which](images)
        seconds[turn, which] = time.process_time() - before
    print(f"It adds {np.median(seconds[:, 1] / seconds[:, 0]) - 1:.1%} to the network's CPU time")


def labels(args, _):
    for name in SETS:
        images = images_of(args.folder, name)
        described, classes, found = probe_features(images), len(images.classes), []
        for random in map(np.random.default_rng, range(100, 100 + DRAWS)):
            given = images.labels.astype(int)
            swapped = random.choice(len(given), round(SWAPPED * len(given)), replace=False)
            given[swapped] = (given[swapped] + random.integers(1, classes, len(swapped))) % classes
            listed = np.isin([each.row for each in suspects(described, given, images.groups)], swapped)
            found.append((listed.sum() / len(swapped), listed.mean(), listed[: len(swapped)].mean()))
        (caught, share, leading), least = np.mean(found, 0), np.min(found, 0)[0]
        print(
            f"{name}: {caught:.0%} of {len(swapped)} swaps are listed (at least {least:.0%}). "
            f"They are {share:.0%} of the "
            f"list, and {leading:.0%} of its first {len(swapped)}. "
            f"Without swaps it holds {len(suspects(described, images.labels, images.groups))}."
        )


def int8(args, work):
    images = images_of(args.folder, args.set, args.per_class)
    job = job_for(images, args.recipe)
    saved, test = trained(images, job, work), photos_of(job, job.test)
    export_onnx(saved, work / "float.onnx")
    found = export_onnx(
        saved, work / "int8.onnx", (photos_of(job, evenly(job.train, 100)), photos_of(job, job.validation))
    ).int8
    print(
        f"int8 {found.quantised}, {found.before.size / found.after.size:.2f} times smaller\n{found.table()}"
    )
    tested = Comparison("", measured(work / "float.onnx", test), measured(work / "int8.onnx", test))
    print(
        f"On {len(job.test)} test photos: {tested.before.accuracy:.1%} and {tested.after.accuracy:.1%}, "
        f"with {tested.same_label:.1%} of labels and {tested.same_familiar:.1%} of familiar the same"
    )


def graph(args, work):
    images = images_of(args.folder, args.set, args.per_class)
    photos = photos_of(job_for(images, args.recipe), np.arange(len(images)))
    for name in OPERATIONS:
        saved = trained(images, job_for(images, args.recipe.replace(preprocess=name)), work / name)
        export_onnx(saved, work / "model.onnx")
        theirs = measured(work / "model.onnx", photos).probabilities
        ours = Model(saved).probabilities(images.files).to_numpy()
        same = np.sum(theirs.argmax(1) == ours.argmax(1))
        print(
            f"{name}: {same} of {len(ours)} labels agree; probabilities within {np.abs(theirs - ours).max():.0e}"
        )


def main():
    measures = {measure.__name__: measure for measure in (familiar, labels, int8, graph)}
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("measure", choices=measures)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--set", choices=SETS, default="beans")
    parser.add_argument("--per-class", type=int, help="a sample of the set, for int8 and graph")
    parser.add_argument("--model", default=PROBE.model)
    parser.add_argument("--size", type=int, default=PROBE.image_size)
    parser.add_argument(
        "--fine-tune", type=int, metavar="EPOCHS", help="for int8 and graph, in place of a frozen backbone"
    )
    args = parser.parse_args()
    recipe = Recipe(epochs=args.fine_tune) if args.fine_tune else PROBE
    args.recipe = recipe.replace(model=args.model, image_size=args.size)
    keep_freed_pages()
    with tempfile.TemporaryDirectory() as work:
        measures[args.measure](args, Path(work))


if __name__ == "__main__":
    main()
