"""What the reader hands to a model."""

from typing import NamedTuple

import torch
from torch import Tensor


class Batch(NamedTuple):
    """B samples with K concepts each.

    Attributes:
        inputs: A concept model gets (B, d) float32 features. A backbone gets (B, 3, S, S) pixels, which are
            uint8, or float32 with 1.0 as white.
        concepts: (B, K) float32, in the data's units, and 0 where a concept is unknown.
        known: (B, K) bool. It is False where a concept is unknown.
        label: (B,) int64. It is -1 for a sample with no label.
        sample_id: (B,) int64. Each sample's position in its split.
    """

    inputs: Tensor
    concepts: Tensor
    known: Tensor
    label: Tensor
    sample_id: Tensor

    def to(self, device: torch.device) -> "Batch":
        return Batch(*(tensor.to(device, non_blocking=True) for tensor in self))
