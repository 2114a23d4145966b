"""A saved model as one module, which `predict` runs and `export` writes."""

import torch
from torch import Tensor, nn

from orchestrator.inference.saved import SavedModel
from orchestrator.training.descriptors import Describing
from orchestrator.training.familiarity import Familiarity


class Predictor(nn.Module):
    def __init__(self, saved: SavedModel) -> None:
        super().__init__()
        network = saved.network()
        self.backbone, self.head = Describing(network.backbone, saved.size), network.head
        self.temperature, self.familiarity = saved.card.temperature, nn.Module()
        self.knows_familiar = saved.card.knows_familiar
        if self.knows_familiar:
            width = self.backbone(torch.zeros(1, 3, saved.size, saved.size))[1].shape[1]
            for name, tensor in saved.familiarity(width)._asdict().items():
                self.familiarity.register_buffer(name, tensor)

    def forward(self, images: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Calibrated probabilities, logits and novelty. That is at most 1 for a familiar image, or NaN if unknown."""
        features, descriptors = self.backbone(images)
        logits = self.head(features)
        if self.knows_familiar:
            novelty = Familiarity(**dict(self.familiarity.named_buffers())).novelty(descriptors)
        else:
            novelty = torch.full_like(logits[:, 0], torch.nan)
        return (logits / self.temperature).softmax(1), logits, novelty
