"""A worker that reports made-up curves, for tests in which the scores must be just so."""

import time

import numpy as np

from orchestrator.training.job import Epoch, Outcome, Predictions, Update


def scripted(validation, test=lambda job: 1.0, loss=lambda job: 1.0):
    """`validation(job, epoch)` gives an accuracy, or None to fail there. `test(job)` gives a share to get right."""

    def worker(job):
        done, last = int(job.checkpoint or 0), job.recipe.epochs
        for number in range(done + 1, last + 1):
            if (score := validation(job, number)) is None:
                yield Update(outcome=Outcome("failed", "diverged as scripted"))
                return
            epoch = Epoch(number, 1.0, score, loss(job), score, score, job.recipe.lr, 1.0, time.time())
            if number < last:
                yield Update([epoch], len(job.train), 1.0, checkpoint=b"%d" % number)
            else:
                yield Update([epoch], len(job.train), 1.0, outcome=_outcome(job, epoch, test))

    return worker


def _outcome(job, last, test):
    predictions = None
    if job.test is not None:
        wrong = np.arange(len(job.test)) >= test(job) * len(job.test)
        ones = np.ones(len(job.test), np.float32)
        predictions = Predictions(job.test, (job.labels[job.test] + wrong) % job.classes, ones, ones)
    wanted = job.send_model_above is not None and last.selection_key(job.metric) > job.send_model_above
    return Outcome(
        "complete", parameters=1, predictions=predictions, model=b"%d" % job.seed if wanted else None
    )


by_dropout = scripted(lambda job, epoch: job.recipe.dropout)
