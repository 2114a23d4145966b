import numpy as np
import pytest
import torch
from sklearn.linear_model import Ridge
from torch import nn

from orchestrator.study.recipe import RIDGE_PENALTY
from orchestrator.training.inputs import Columns, Features
from orchestrator.training.ridge import Standardize, fit_head
from tests.toys import CPU, finish, toy_job


@pytest.mark.parametrize(("width", "views"), [(8, 0), (200, 0), (8, 2), (200, 2)])
@pytest.mark.parametrize("weights", [[1.0, 1, 1], [0.5, 1, 4]])
def test_it_is_scikit_learns_ridge_regression(tmp_path, width, views, weights):
    random, rows = np.random.default_rng(0), np.arange(40)
    labels, plain = random.integers(0, 3, 40), random.normal(3, 2, (50, width)).astype(np.float32)
    np.save(file := tmp_path / "plain.npy", plain)
    head = nn.Sequential(Standardize(width), nn.Dropout(), nn.Linear(width, 3)).eval()
    # Views that equal the plain one must change nothing.
    fit_head(head, Features(Columns(file), [Columns(file)] * views, CPU), rows, labels, torch.tensor(weights))
    standard, each = head[0](torch.from_numpy(plain)).numpy(), np.array(weights)[labels]
    assert standard[rows].std(0) == pytest.approx(1, abs=0.03)
    theirs = Ridge(RIDGE_PENALTY * width).fit(standard[rows], np.eye(3)[labels], each / each.mean())
    ours = head(torch.from_numpy(plain)).detach().numpy() / (6 + np.log(3))
    np.testing.assert_allclose(ours, theirs.predict(standard), atol=1e-4)


@pytest.mark.parametrize(
    ("model", "freeze"), [("test_resnet", True), ("test_resnet", False), ("test_vit", False)]
)
def test_a_multiscale_head_learns(tmp_path, toy_weights, model, freeze):
    settings = {
        "model": model,
        "head": "multiscale",
        "freeze": freeze,
        "epochs": 1 if freeze else 8,
        "views": 2,
    }
    job = toy_job(
        tmp_path, settings, count=120, **{"weights": (toy_weights,), "weights_key": "toy"} if freeze else {}
    )
    assert np.mean(finish(job)[1].predictions["test"].predicted == job.labels[job.test]) > 0.85
