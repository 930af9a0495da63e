"""What the reader hands to a model."""

from typing import NamedTuple

import torch
from torch import Tensor


class Batch(NamedTuple):
    """B samples with K concepts each."""

    inputs: Tensor  # (B, 3, S, S) uint8, or float32 with 1.0 as white; or (B, d) float32 features
    concepts: Tensor  # (B, K) float32 in the data's units; 0 where unknown
    known: Tensor  # (B, K) bool
    label: Tensor  # (B,) int64
    sample_id: Tensor  # (B,) int64, the sample's position in its split

    def to(self, device: torch.device) -> "Batch":
        return Batch(*(tensor.to(device, non_blocking=True) for tensor in self))
