"""EE-CBM's gates. A binary concept has one, its probability; a graded one may have one for each step."""

from collections.abc import Sequence
from typing import Literal

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from conceptry.shards.format.source import Concept

GateKind = Literal["thresholds", "grades", "value"]
MOST_STEPS = 10  # a longer scale is cut into so many equal ones


class Gates(nn.Module):
    """From K concepts to (B, K, `count`) gates, of which a concept's spare ones stay shut.

    A threshold's gate opens as the grade climbs that step. A grade's own gate is open at that grade, and
    shuts towards its neighbours. Any other concept's first gate is its value in a head's units.
    """

    stepped: Tensor  # (K, 1) bool
    starts: Tensor  # (K, steps) in the data's units
    slopes: Tensor  # (K, steps) 0 for a spare step

    def __init__(self, concepts: Sequence[Concept], kind: GateKind) -> None:
        super().__init__()
        scales = [_scale(concept) if kind != "value" else [] for concept in concepts]
        steps = max(0, *(len(scale) - 1 for scale in scales))
        self.by_grade = kind == "grades"
        self.count = steps + self.by_grade if steps else 1
        self.any_stepped = steps > 0
        starts, slopes = np.zeros((2, len(scales), steps), np.float32)
        for row, scale in enumerate(scales):
            starts[row, : len(scale[1:])], slopes[row, : len(scale[1:])] = scale[:-1], 1 / np.diff(scale)
        for name, values in (
            ("stepped", slopes.any(1, keepdims=True)),
            ("starts", starts),
            ("slopes", slopes),
        ):
            self.register_buffer(name, torch.tensor(values), persistent=False)

    def forward(self, activations: Tensor, values: Tensor) -> Tensor:
        """The same (B, K) concepts in a head's units, and in the data's."""
        single = activations[:, :, None]
        if not self.any_stepped:
            return single
        gates = ((values[:, :, None] - self.starts) * self.slopes).clamp(0, 1)
        if self.by_grade:
            gates = functional.pad(gates, (1, 0), value=1.0) - functional.pad(gates, (0, 1))
        return gates.where(self.stepped, functional.pad(single, (0, self.count - 1)))


def _scale(concept: Concept) -> list[float]:
    levels = list(concept.levels or ())
    return (
        levels if len(levels) <= MOST_STEPS + 1 else list(np.linspace(levels[0], levels[-1], MOST_STEPS + 1))
    )
