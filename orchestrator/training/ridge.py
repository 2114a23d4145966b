"""A linear head fitted in closed form to stored features, which is where a frozen multiscale head starts.

On a few thousand images it makes fewer errors than gradient descent on the same features, in less time.
"""

import math

import numpy as np
import torch
from torch import Tensor, nn

from orchestrator.study.recipe import RIDGE_PENALTY
from orchestrator.training.inputs import Features, slices

ROWS_AT_ONCE = 4096


class Standardize(nn.Module):
    """Gives each feature a mean of 0 and a variance of 1 over the training images."""

    mean: Tensor
    std: Tensor

    def __init__(self, width: int) -> None:
        super().__init__()
        self.register_buffer("mean", torch.zeros(width))
        self.register_buffer("std", torch.ones(width))

    def forward(self, features: Tensor) -> Tensor:
        return (features - self.mean) / self.std


@torch.no_grad()
def fit_head(
    head: nn.Sequential, inputs: Features, rows: np.ndarray, labels: np.ndarray, weights: Tensor
) -> None:
    """Fit a head that starts with `Standardize` and ends in a linear layer, by ridge regression on one-hot labels.

    `labels` are those of `rows`, and `weights` is for each class. Augmented views count as further images.
    """
    standardize, linear = head[0], head[-1]
    assert isinstance(standardize, Standardize) and isinstance(linear, nn.Linear)
    views = [inputs.plain, *inputs.views]
    plain, targets = torch.from_numpy(inputs.plain[rows]), torch.eye(linear.out_features)[labels]
    spread = plain.std(0)
    standardize.mean.copy_(plain.mean(0))
    standardize.std.copy_(spread + 1e-3 * spread.mean() + 1e-12)
    share = weights[labels, None] / weights[labels].sum()
    centre, root = standardize(share.T @ plain), (share * len(rows) / len(views)).sqrt()
    del plain
    prior = share.T @ targets
    wanted, parts = root * (targets - prior), slices(len(rows), ROWS_AT_ONCE)
    pairs = (
        (root[part] * (standardize(torch.from_numpy(view[rows[part]]).float()) - centre), wanted[part])
        for view in views
        for part in parts
    )
    width = linear.in_features
    if len(views) * len(rows) < width:  # The same answer, from the smaller of two square matrices.
        seen, answers = map(torch.cat, zip(*pairs, strict=True))
        solution = seen.T @ _solved(seen @ seen.T, answers, RIDGE_PENALTY * width)
    else:
        gram, products = torch.zeros(width, width), torch.zeros_like(linear.weight.T)
        for seen, answers in pairs:
            gram.addmm_(seen.T, seen)
            products.addmm_(seen.T, answers)
        solution = _solved(gram, products, RIDGE_PENALTY * width)
    # Scores lie between 0 and 1. This makes logits of about the right confidence, which calibration then refines.
    scale = 6 + math.log(linear.out_features)
    linear.weight.copy_(scale * solution.T)
    linear.bias.copy_(scale * (prior - centre @ solution)[0])


def _solved(gram: Tensor, right: Tensor, penalty: float) -> Tensor:
    gram.diagonal().add_(penalty)
    return torch.cholesky_solve(right, torch.linalg.cholesky(gram))
