"""A worker that reports made-up curves, for tests in which the scores must be just so."""

import time

import numpy as np

from orchestrator.metrics import SELECTING, Predictions
from orchestrator.training.job import Epoch, Outcome, Update


def made_up_epoch(number, score, loss=1.0, seconds=1.0, ended=None, validated=True):
    return Epoch(
        epoch=number,
        train_loss=1.0,
        train_accuracy=score,
        validation=dict.fromkeys(SELECTING, score) | {"loss": loss} if validated else {},
        lr=1e-3,
        seconds=seconds,
        ended=ended or time.time(),
    )


def scripted(validation, test=lambda job: 1.0, loss=lambda job: 1.0):
    """`validation(job, epoch)` gives an accuracy, or None to fail there. `test(job)` gives a share to get right."""

    def worker(job):
        done, last = int(job.checkpoint or 0), job.recipe.epochs
        for number in range(done + 1, last + 1):
            if (score := validation(job, number)) is None:
                yield Update(outcome=Outcome("failed", "diverged as scripted"))
                return
            epoch = made_up_epoch(number, score, loss(job), validated=len(job.validation))
            if number < last:
                yield Update([epoch], len(job.train), 1.0, checkpoint=b"%d" % number)
            else:
                yield Update([epoch], len(job.train), 1.0, outcome=_outcome(job, epoch, test))

    return worker


def _outcome(job, last, test):
    predictions = {}
    for name, rows in ({} if job.test is None else {"test": job.test} | job.external).items():
        truth, wrong = job.labels[rows], np.arange(len(rows)) >= test(job) * len(rows)
        logits = np.eye(job.classes)[(truth + wrong) % job.classes]
        predictions[name] = Predictions.from_logits(rows, truth, logits)
    wanted = job.send_model_above is not None and last.selection_key(job.metric) > job.send_model_above
    return Outcome(
        "complete", parameters=1, predictions=predictions, model=b"%d" % job.seed if wanted else None
    )


by_dropout = scripted(lambda job, epoch: job.recipe.dropout)
