"""The task as a Ludwig user would write it. Runs in Ludwig's own environment.

    python benchmarks/rival_ludwig.py TASK [--predict]

Its timm encoder has no dropout to tune, so it searches the learning rate alone.
"""

import os

from orchestrator.runtime.local_ray import local_ray  # isort: skip

import pandas as pd
from ludwig.api import LudwigModel
from ludwig.hyperopt.run import hyperopt
from workloads import BATCH_SIZE, LR, Task, search_or_predict

# Ludwig's plain `accuracy` is a mean over classes.
METRIC = "accuracy_micro"


def frame(task: Task, part: str) -> pd.DataFrame:
    return pd.DataFrame({"image": task.files[part], "label": [task.classes[n] for n in task.labels[part]]})


def config(task: Task) -> dict[str, object]:
    row = task.row
    size = {"height": row.image_size, "width": row.image_size, "num_channels": 3}
    image = {
        "name": "image",
        "type": "image",
        "encoder": {"type": "timm", "model_name": row.model, "use_pretrained": True, "trainable": True},
        "preprocessing": size | {"standardize_image": "imagenet1k", "mode": "eager"},
    }
    return {
        "input_features": [image],
        "output_features": [{"name": "label", "type": "category"}],
        "combiner": {"type": "concat"},
        "trainer": {
            "epochs": row.epochs,
            "batch_size": BATCH_SIZE,
            "eval_batch_size": BATCH_SIZE,
            "optimizer": {"type": "adamw"},
            "early_stop": -1,
            "validation_field": "label",
            "validation_metric": METRIC,
        },
        "hyperopt": {
            "goal": "maximize",
            "output_feature": "label",
            "metric": METRIC,
            "parameters": {"trainer.learning_rate": {"space": "loguniform", "lower": LR[0], "upper": LR[1]}},
            "search_alg": {"type": "hyperopt", "random_state_seed": task.seed},
            "executor": {
                "type": "ray",
                "num_samples": row.trials,
                "cpu_resources_per_trial": 1,
                "scheduler": {"type": "fifo"},
            },
        },
    }


def search(task: Task) -> None:
    with local_ray(cpus=os.cpu_count() or 1, gpus=0):
        results = hyperopt(
            config(task),
            training_set=frame(task, "train"),
            validation_set=frame(task, "validation"),
            output_directory=str(task.out),
            backend="local",
            random_seed=task.seed,
        )
    curves = [trial.training_stats["validation"]["label"][METRIC] for trial in results.ordered_trials]
    task.report_trials((len(curve), max(curve)) for curve in curves)
    (task.out / "winner").symlink_to(results.experiment_analysis.best_trial.path)


def predict(task: Task) -> None:
    (saved,) = (task.out / "winner").glob("hyperopt_*/model")
    predictions, _ = LudwigModel.load(str(saved), backend="local").predict(frame(task, "test"))
    task.report_predictions(map(task.classes.index, predictions["label_predictions"]))


if __name__ == "__main__":
    search_or_predict(search, predict)
