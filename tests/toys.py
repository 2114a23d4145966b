"""Toy-sized data, studies and jobs."""

import contextlib
import subprocess
import sys
from unittest import mock

import numpy as np
import torch
from PIL import Image

import orchestrator
from orchestrator.study.defaults import Defaults
from orchestrator.study.recipe import Recipe
from orchestrator.study.writer import as_yaml
from orchestrator.training.job import Job
from orchestrator.training.trial import run_trial

CPU = torch.device("cpu")
TINY = {"model": "test_resnet", "init": "scratch", "image_size": 32, "epochs": 2, "batch_size": 16}


def picture(label, random):
    """Coarse noise, tinted by class."""
    noise = np.kron(random.integers(0, 170, (8, 8, 3)), np.ones((4, 4, 1)))
    return (noise + 40 * (np.arange(3) == label % 3)).astype(np.uint8)


def write_images(folder, classes=("blight", "healthy", "rust"), per_class=20):
    random = np.random.default_rng(0)
    for label, name in enumerate(classes):
        (folder / name).mkdir(parents=True)
        for number in range(per_class):
            Image.fromarray(picture(label, random)).save(folder / name / f"leaf{number // 2}_{number}.png")
    return folder


def toy_study(data, train=(), **keys):
    study = {
        "name": "toy",
        "data": data if isinstance(data, dict) else str(data),
        "repeats": 1,
        "final_fit": False,
    } | keys
    varied = keys.get("compare", {}) | keys.get("search", {})
    return study | {"train": {key: value for key, value in (TINY | dict(train)).items() if key not in varied}}


def resolved(**settings):
    return Defaults().resolve(Recipe(**{"micro_batch": 64} | settings), batch_norm=True)


def toy_job(folder, settings=(), count=48, **fields):
    random, labels = np.random.default_rng(0), np.arange(count) % 3
    pixels = folder / f"{folder.name}-{count}.npy"
    np.save(pixels, np.stack([picture(label, random) for label in labels]))
    recipe = resolved(**TINY | dict(settings))
    rows = np.arange(count)
    return Job(recipe, 1, 3, labels, pixels, rows[:-18], rows[-18:-9], **{"test": rows[-9:]} | fields)


def finish(job, **options):
    """A job's epochs and its outcome."""
    updates = list(run_trial(job, CPU, **options))
    return [epoch for update in updates for epoch in update.epochs], updates[-1].outcome


def numbers(epochs):
    return [
        (epoch.train_loss, epoch.validation["loss"], epoch.validation["accuracy"], epoch.lr)
        for epoch in epochs
    ]


def sweep_here(study, out, worker=lambda job: run_trial(job, CPU), scheduler=None, **options):
    """A sweep with one worker in this process, in place of Ray, and without MLflow or the report."""
    jobs = []

    def run_trials(controller, *_):
        while started := controller.start():
            trial, job = started
            jobs.append((trial, job))
            for update in worker(job):
                if not controller.hear(trial, update):
                    break

    with (
        mock.patch("orchestrator.driver.sweep.local_ray", lambda *_: contextlib.nullcontext(out or "runs")),
        mock.patch("orchestrator.driver.sweep.Mirror"),
        mock.patch("orchestrator.driver.sweep.write_report"),
        mock.patch("orchestrator.runtime.tune_adapter.run_trials", scheduler or run_trials),
    ):
        return orchestrator.sweep(study, out=out, **options), jobs


def command(study, folder, *arguments):
    (folder / "toy.yaml").write_text(as_yaml(study))
    return [
        sys.executable,
        "-m",
        "orchestrator",
        "sweep",
        folder / "toy.yaml",
        "--out",
        folder / "out",
        *arguments,
    ]


def run(arguments, **options):
    return subprocess.run(arguments, capture_output=True, text=True, timeout=400, **options)
