"""The task as a user of AutoGluon MultiModal would write it. Runs in AutoGluon's own environment.

    python benchmarks/rival_autogluon.py TASK [--predict]

Its timm model has no dropout to tune, so it searches the learning rate alone.
"""

import os
import sys
from unittest import mock

os.environ["PL_DISABLE_FORK"] = "1"  # As AutoGluon does when it starts Ray itself.

from orchestrator.runtime.local_ray import local_ray  # isort: skip

import pandas as pd
from autogluon.core.hpo import ray_hpo
from autogluon.multimodal import MultiModalPredictor
from ray import tune
from workloads import BATCH_SIZE, LR, Task, search_or_predict


def frame(task: Task, part: str) -> pd.DataFrame:
    return pd.DataFrame({"image": task.files[part], "label": task.labels[part]})


def hyperparameters(task: Task) -> dict[str, object]:
    return {
        "model.names": ["timm_image"],
        "model.timm_image.checkpoint_name": task.row.model,
        "model.timm_image.image_size": task.row.image_size,
        "model.timm_image.train_transforms": ["resize_to_square"],
        "model.timm_image.val_transforms": ["resize_to_square"],
        "optim.lr": tune.loguniform(*LR),
        "optim.max_epochs": task.row.epochs,
        "optim.patience": task.row.epochs,
        "optim.val_check_interval": 1.0,
        "env.batch_size": BATCH_SIZE,
        "env.per_gpu_batch_size": BATCH_SIZE,
    }


def fit_preset(task: Task) -> None:
    predictor = MultiModalPredictor("label", "multiclass", presets=task.row.preset, path=str(task.out))
    predictor.fit(
        frame(task, "train"),
        tuning_data=frame(task, "validation"),
        time_limit=task.row.time_limit,
        seed=task.seed,
    )


def search(task: Task) -> None:
    if task.row.preset:
        return fit_preset(task)
    run, trials = ray_hpo.run, []

    def recorded(**arguments: object) -> tune.ExperimentAnalysis:
        """AutoGluon returns no record of its trials, and deletes the losers' folders."""
        analysis = run(**arguments)
        trials.extend(analysis.trials)
        return analysis

    predictor = MultiModalPredictor("label", "multiclass", eval_metric="accuracy", path=str(task.out))
    with local_ray(cpus=os.cpu_count() or 1, gpus=0), mock.patch.object(ray_hpo, "run", recorded):
        predictor.fit(
            frame(task, "train"),
            tuning_data=frame(task, "validation"),
            hyperparameters=hyperparameters(task),
            hyperparameter_tune_kwargs={
                # Its `bayes` garbles the lists of transforms, and draws its first 20 trials at random too.
                "searcher": "random",
                "searcher_init_args": {"random_state": task.seed},
                "scheduler": "FIFO",
                "num_trials": task.row.trials,
            },
            seed=task.seed,
        )
    if failed := [trial.trial_id for trial in trials if trial.status != "TERMINATED"]:
        sys.exit(f"These trials failed: {failed}")
    task.report_trials(
        (trial.last_result["training_iteration"], trial.metric_analysis["val_accuracy"]["max"])
        for trial in trials
    )


def predict(task: Task) -> None:
    task.report_predictions(MultiModalPredictor.load(str(task.out)).predict(frame(task, "test")[["image"]]))


if __name__ == "__main__":
    search_or_predict(search, predict)
