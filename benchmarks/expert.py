"""The stock sweep as a careful engineer would tune it from the same libraries' documentation.

    python benchmarks/expert.py TASK [--allocator] [--float32] [--predict]

Images are decoded once, at reduced size, and shared through Ray's object store. Actors are reused, tensors are
channels-last and in bfloat16 where the processor has it, the optimiser is fused, ASHA prunes where that is allowed,
and the driver never imports torch.
"""

import argparse
import os
from concurrent.futures import ThreadPoolExecutor
from functools import partial

os.environ.update(MLFLOW_DISABLE_TELEMETRY="true", HF_HUB_OFFLINE="1")

from orchestrator.runtime.local_ray import local_ray  # isort: skip

import numpy as np
from PIL import Image
from ray import tune
from ray.air.integrations.mlflow import MLflowLoggerCallback
from ray.tune.schedulers import ASHAScheduler
from ray.tune.search.optuna import OptunaSearch
from vegetation import ngbvi
from workloads import DROPOUT, LR, Row, Task

from orchestrator.training.allocator import keep_freed_pages


def resized(row: Row, file: str) -> np.ndarray:
    size = (row.image_size, row.image_size)
    with Image.open(file) as image:
        image.draft("RGB", size)
        small = image.convert("RGB").resize(size, Image.Resampling.BILINEAR)
    return np.asarray(ngbvi(small) if row.preprocess == "ngbvi" else small)


def trial(
    config: dict[str, float], task: Task, pixels: dict[str, np.ndarray], allocator: bool, float32: bool
) -> None:
    if allocator:
        keep_freed_pages()
    from expert_training import train

    for scores in train(config, task, pixels, task.out / f"{tune.get_context().get_trial_id()}.pt", float32):
        tune.report(scores)


def search(task: Task, **options: bool) -> None:
    row, cores = task.row, os.cpu_count() or 1
    task.out.mkdir()
    pool, decode = ThreadPoolExecutor(cores), partial(resized, row)
    decoding = {part: pool.map(decode, task.files[part]) for part in ("train", "validation")}
    asha = ASHAScheduler(max_t=row.epochs, grace_period=max(1, row.epochs // 5), reduction_factor=3)
    mlflow_logger = MLflowLoggerCallback(f"sqlite:///{task.out / 'mlflow.db'}", experiment_name="expert")
    with pool, local_ray(cpus=cores, gpus=0):
        pixels = {part: np.stack(list(images)) for part, images in decoding.items()}
        trainable = tune.with_parameters(trial, task=task, pixels=pixels, **options)
        results = tune.Tuner(
            tune.with_resources(trainable, {"cpu": 1}),
            param_space={"lr": tune.loguniform(*LR), "dropout": tune.uniform(*DROPOUT)},
            tune_config=tune.TuneConfig(
                metric="val_accuracy",
                mode="max",
                search_alg=OptunaSearch(seed=task.seed),
                scheduler=asha if row.prune else None,
                num_samples=row.trials,
                max_concurrent_trials=cores,
                reuse_actors=True,
            ),
            run_config=tune.RunConfig(storage_path=str(task.out), callbacks=[mlflow_logger], verbose=0),
        ).fit()
    if results.errors:
        raise SystemExit(f"{len(results.errors)} trials failed: {results.errors[0]}")
    lasts = [result.metrics for result in results]
    task.report_trials((last["training_iteration"], last["best_accuracy"]) for last in lasts)
    whole = [last for last in lasts if last["training_iteration"] == row.epochs]
    winner = max(whole, key=lambda last: (last["best_accuracy"], -last["best_loss"]))
    (task.out / f"{winner['trial_id']}.pt").rename(task.out / "winner.pt")


def predict(task: Task) -> None:
    from expert_training import predicted

    pixels = np.stack([resized(task.row, file) for file in task.files["test"]])
    task.report_predictions(predicted(task, pixels, task.out / "winner.pt"))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("task", type=Task.load)
    parser.add_argument("--allocator", action="store_true", help="with orchestrate's allocator settings")
    parser.add_argument("--float32", action="store_true", help="without mixed precision")
    parser.add_argument(
        "--predict", action="store_true", help="the test images, with the finished search's winner"
    )
    args = parser.parse_args()
    if args.predict:
        predict(args.task)
    else:
        search(args.task, allocator=args.allocator, float32=args.float32)


if __name__ == "__main__":
    main()
