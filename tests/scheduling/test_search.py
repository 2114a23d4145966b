"""What the sampler learns from the trials before."""

import math

from tests.scripted import scripted
from tests.toys import sweep_here, toy_study


def test_tpe_keeps_away_from_rates_that_diverged(toy_images, tmp_path):
    diverging = scripted(
        lambda job, epoch: None if job.recipe.lr > 1e-3 else 0.9 - abs(math.log10(job.recipe.lr) + 4) / 10
    )
    search = {"lr": {"low": 1e-5, "high": 1.0, "log": True}}
    study = toy_study(toy_images, search=search, trials=40, repeats=0, pruner="none")
    results, _ = sweep_here(study, tmp_path, diverging)
    assert (
        results.trials.status[20:] == "failed"
    ).mean() < 0.5  # At random it is 0.6, and unaware of them 1.
