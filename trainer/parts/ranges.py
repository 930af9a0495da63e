"""Which values each concept can take."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from conceptry.shards.format.source import Concept


def bounds(concept: Concept) -> tuple[float, float]:
    """A measurement has none, and nor has a graded concept whose levels are unknown."""
    if concept.kind == "binary":
        return 0, 1
    return (concept.levels[0], concept.levels[-1]) if concept.levels else (-math.inf, math.inf)


class ValueRange(nn.Module):
    """The bounds of K concepts, in the data's units. A value may lie between two grades, as a probability
    lies between no and yes."""

    lowest: Tensor  # (K,)
    highest: Tensor  # (K,)

    def __init__(self, concepts: Sequence[Concept]) -> None:
        super().__init__()
        for name, ends in zip(("lowest", "highest"), zip(*map(bounds, concepts), strict=True), strict=True):
            self.register_buffer(name, torch.tensor(ends, dtype=torch.float32), persistent=False)

    def allows(self, values: Tensor) -> Tensor:
        """(..., K) whether a correction may have this value."""
        return values.isfinite() & (values >= self.lowest) & (values <= self.highest)

    def clamped(self, values: Tensor) -> Tensor:
        """As they are shown. A grade is predicted by regression, which can overshoot the scale."""
        return values.maximum(self.lowest).minimum(self.highest)
