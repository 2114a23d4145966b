"""What planning needs to know about a network."""

from dataclasses import dataclass


@dataclass(frozen=True)
class ModelInfo:
    image_size: int
    parameters: int
    """Like the sizes below, with a head of two classes."""
    trained_parameters: int
    activation_bytes: int
    """What one image leaves in memory for the backward pass, in float32."""
    feature_values: int
    batch_norm: bool
    hub_id: str | None
    url: str | None
    has_head: bool = True
    """Whether it ends in a linear layer. A user's network may not."""
    has_stages: bool = True
