"""What the backbones that `model: auto` screens here are worth, alone and joined: their cross-validated errors.

    python benchmarks/features.py DATA [--label-column NAME]

The folds keep groups whole, and leave out the images that a sweep would test on.
"""

import argparse
from dataclasses import replace

import numpy as np
from field import DEVICE, job_for
from sklearn.model_selection import StratifiedGroupKFold

from orchestrator.data.catalogue import Catalogue, catalogue
from orchestrator.runtime.machine import this_machine
from orchestrator.study.backbones import IMAGE_SIZE, affordable, probe_of
from orchestrator.study.recipe import JOIN, Recipe
from orchestrator.study.source import DataSpec
from orchestrator.training.allocator import keep_freed_pages
from orchestrator.training.trial import run_trial

FOLDS, DRAWS = 5, 2


def error(images: Catalogue, model: str) -> float:
    job = job_for(images, probe_of(Recipe(model=model, image_size=IMAGE_SIZE)))
    rows, wrong = np.union1d(job.train, job.validation), []
    for draw in range(DRAWS):
        folds = StratifiedGroupKFold(FOLDS, shuffle=True, random_state=draw)
        for train, held_out in folds.split(rows, job.labels[rows], images.groups[rows]):
            fold = replace(
                job, train=rows[train], validation=rows[held_out], test=None, send_model_above=None
            )
            *_, last = run_trial(fold, DEVICE)
            wrong.append(last.outcome.predictions["validation"].predicted != job.labels[fold.validation])
    return np.concatenate(wrong).mean()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("data", help="a folder of classes, or a table of labels")
    parser.add_argument("--label-column")
    args = parser.parse_args()
    keep_freed_pages()
    images = catalogue(DataSpec(source=args.data, label_column=args.label_column))
    names = affordable(len(images), this_machine().cpus, gpus=0, time_limit=None)
    for model in dict.fromkeys([*names, JOIN.join(names)]):
        print(f"{error(images, model):6.1%}  {model}", flush=True)


if __name__ == "__main__":
    main()
