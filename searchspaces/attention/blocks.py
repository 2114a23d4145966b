"""Attention blocks. Each takes a feature map and returns it reweighted."""

import torch
from torch import Tensor, nn


class ChannelAttention(nn.Module):
    """Weighs each channel by its mean and its maximum over the image."""

    def __init__(self, channels: int, reduction: int) -> None:
        super().__init__()
        hidden = max(channels // reduction, 4)
        self.gate = nn.Sequential(nn.Conv2d(channels, hidden, 1), nn.ReLU(), nn.Conv2d(hidden, channels, 1))

    def forward(self, maps: Tensor) -> Tensor:
        mean, peak = maps.mean((2, 3), keepdim=True), maps.amax((2, 3), keepdim=True)
        return maps * (self.gate(mean) + self.gate(peak)).sigmoid()


class SpatialAttention(nn.Module):
    """Weighs each place by the mean and the maximum of the channels around it."""

    def __init__(self) -> None:
        super().__init__()
        self.gate = nn.Conv2d(2, 1, 7, padding=3)

    def forward(self, maps: Tensor) -> Tensor:
        summary = torch.cat([maps.mean(1, keepdim=True), maps.amax(1, keepdim=True)], 1)
        return maps * self.gate(summary).sigmoid()
