"""The least time that a task can take: orchestrate's own training and validation steps, and nothing else.

    python benchmarks/limit.py TASK STUDY

One single-thread process per core times a sample of warm steps on batches that are already in memory. There is no
start-up, decoding, augmentation or weight averaging, and the work is taken to divide evenly among the cores.
"""

import argparse
import copy
import json
import multiprocessing
import os
import time
from concurrent.futures import ProcessPoolExecutor
from threading import Barrier

import numpy as np
import torch
from workloads import Task

from orchestrator.data.catalogue import catalogue
from orchestrator.data.splits import split
from orchestrator.driver.inputs import decode_pixels, fetch_weights
from orchestrator.driver.plan import make_plan
from orchestrator.training.allocator import keep_freed_pages
from orchestrator.training.inputs import chunks
from orchestrator.training.job import Epoch, Job
from orchestrator.training.trial import start

SAMPLE_BATCHES = 8
# Enough for a whole validation set, or what each validation costs once would be scaled up with it.
SAMPLE_VALIDATION = 640
TIMED_EPOCHS = 3


def sample_job(study: str) -> Job:
    """A trial of the study, cut down to a few batches of the same size, with one epoch to warm up."""
    plan = make_plan(study)
    images, (net,) = catalogue(plan.study.data), plan.specs
    parts = split(images, net.recipe.cohort, plan.study.seed, draw=0)
    recipe = net.recipe
    piece = min(plan.capacity.micro_batch([net]), recipe.batch_size)
    (pixels,) = decode_pixels(images, [net]).values()
    return Job(
        recipe=plan.defaults.resolve(
            recipe, net.info.batch_norm, micro_batch=piece, average=False, epochs=1 + TIMED_EPOCHS
        ),
        seed=plan.study.seed,
        classes=len(images.classes),
        labels=images.labels.astype(np.int64),
        pixels=pixels,
        train=np.concatenate(chunks(parts.train, recipe.batch_size)[:SAMPLE_BATCHES]),
        validation=parts.validation[:SAMPLE_VALIDATION],
        weights=tuple(fetch_weights(plan.study, [net]).values()),
        weights_key=net.weights_key,
    )


def rates(job: Job, everyone_warm: Barrier) -> tuple[float, float]:
    """Training and validation images per second, on one core."""
    keep_freed_pages()
    torch.set_num_threads(1)
    _, trainer = start(job, torch.device("cpu"))
    load, ready = copy.copy(trainer.inputs).batch, {}

    def in_memory(rows: np.ndarray, random: object = None) -> list[torch.Tensor]:
        if len(rows) not in ready:
            ready[len(rows)] = [load(rows)]
        return ready[len(rows)]

    trainer.inputs.fetch, trainer.inputs.prepare = in_memory, lambda images: images
    events = trainer.run()
    next(event for event in events if isinstance(event, Epoch))
    everyone_warm.wait(timeout=600)
    training = validating = 0.0
    before = time.perf_counter()
    for event in events:
        now = time.perf_counter()
        if isinstance(event, Epoch):
            validating += now - before
        else:
            training += now - before
        before = now
    return TIMED_EPOCHS * len(job.train) / training, TIMED_EPOCHS * len(job.validation) / validating


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("task", type=Task.load)
    parser.add_argument("study")
    args = parser.parse_args()
    task, job, cores = args.task, sample_job(args.study), os.cpu_count() or 1
    context = multiprocessing.get_context("spawn")
    with multiprocessing.Manager() as manager, ProcessPoolExecutor(cores, context) as pool:
        each = list(pool.map(rates, [job] * cores, [manager.Barrier(cores)] * cores))
    training, validation = np.sum(each, axis=0).tolist()
    epoch = len(task.files["train"]) / training + len(task.files["validation"]) / validation
    found = {
        "seconds": task.row.trials * task.row.epochs * epoch,
        "training": training,
        "validation": validation,
    }
    (task.folder / "limit.json").write_text(json.dumps(found))


if __name__ == "__main__":
    main()
