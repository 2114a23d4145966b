"""A running average of the weights, which is what gets validated and saved."""

import copy

import numpy as np
import torch
from torch import nn
from torch.optim.swa_utils import update_bn

from orchestrator.training.inputs import Inputs, chunks

# The average leans on about the last sixth of the steps so far, however long the trial is.
RECENCY = 6
# Batch-norm statistics come from a tenth of the training images, within these bounds.
FEWEST_IMAGES, MOST_IMAGES = 64, 512


class Average:
    def __init__(self, trained: nn.Module) -> None:
        self.network = copy.deepcopy(trained).requires_grad_(False)
        self.sources, self.targets = tuple(trained.parameters()), tuple(self.network.parameters())

    @torch.no_grad()
    def update(self, step: int) -> None:
        torch._foreach_lerp_(self.targets, self.sources, RECENCY / (step + RECENCY))

    def settled(self, inputs: Inputs, shuffled: np.ndarray, piece: int) -> nn.Module:
        """The averaged network, with batch-norm statistics of its own from plain training images."""
        count = min(max(len(shuffled) // 10, FEWEST_IMAGES), MOST_IMAGES)
        parts = chunks(shuffled[:count], min(piece, 64))
        update_bn((inputs.batch(part) for part in parts), self.network)
        return self.network
