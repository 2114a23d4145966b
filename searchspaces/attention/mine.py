"""A timm backbone with attention after it, and a loss to try with it."""

import timm
from blocks import ChannelAttention, SpatialAttention
from torch import Tensor, nn
from torch.nn import functional


def net(
    classes: int, pretrained: bool, backbone: str = "resnet18", attention: str = "none", reduction: int = 16
) -> nn.Module:
    """`cbam` is channel attention and then spatial attention (Woo et al., 2018)."""
    body = timm.create_model(backbone, pretrained=pretrained, features_only=True, out_indices=[-1])
    channels = body.feature_info.channels()[-1]
    blocks = {
        "none": [],
        "channel": [ChannelAttention(channels, reduction)],
        "cbam": [ChannelAttention(channels, reduction), SpatialAttention()],
    }
    return Network(body, nn.Sequential(*blocks[attention]), nn.Linear(channels, classes))


class Network(nn.Module):
    def __init__(self, body: nn.Module, attention: nn.Module, classifier: nn.Module) -> None:
        super().__init__()
        self.body, self.attention, self.classifier = body, attention, classifier

    def forward(self, images: Tensor) -> Tensor:
        return self.classifier(self.attention(self.body(images)[-1]).mean((2, 3)))


def poly(logits: Tensor, labels: Tensor, scale: float = 1.0, label_smoothing: float = 0.0) -> Tensor:
    """Cross-entropy, plus `scale` times the probability that the right class lacks (Leng et al., 2022)."""
    right = logits.softmax(1).gather(1, labels[:, None])[:, 0]
    each = functional.cross_entropy(logits, labels, reduction="none", label_smoothing=label_smoothing)
    return each + scale * (1 - right)
