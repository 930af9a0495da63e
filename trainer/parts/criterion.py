"""The two supervised losses that every model shares."""

from collections.abc import Sequence
from typing import Literal

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from conceptry.shards.format.source import UNLABELLED
from conceptry.shards.loading.batch import Batch
from conceptry.trainer.parts.task import ConceptSpace, Task
from conceptry.utils.errors import UserError

Weighting = Literal["none", "balanced"] | tuple[float, ...]


def all_known_on_cpu(batch: Batch) -> bool:
    """Whether masking can be skipped. On a GPU, finding out would cost more than it saves."""
    known = batch.known
    return known.is_cpu and np.count_nonzero(known.numpy()) == known.numel()  # quicker than `all`


class Criterion(nn.Module):
    """Cross-entropy on labels and on binary and categorical concepts; squared error of z-scores on others.

    Both divide by the number of cells, not by the weights or known cells that a batch happens to hold,
    so the mean over equal micro-batches is the whole batch's loss.
    """

    class_weights: Tensor | None
    concept_weights: Tensor | None
    positive_weights: Tensor | None

    def __init__(
        self, task: Task, class_weights: Weighting = "none", concept_weights: Weighting = "none"
    ) -> None:
        super().__init__()
        self.space = ConceptSpace(task)
        self.plain = self.space.all_binary and concept_weights == "none" and not task.categorical
        per_class = _listed(class_weights, task.classes, "train.class_weights")
        if class_weights == "balanced":
            counts = torch.tensor(task.class_counts, dtype=torch.float32)
            per_class = counts.sum() / (counts.count_nonzero() * counts.clamp(min=1))
        positive = None
        if concept_weights == "balanced":
            rate = torch.tensor(task.concept_mean)
            positive = torch.where(self.space.binary & (rate > 0) & (rate < 1), (1 - rate) / rate, 1.0)
            for columns in task.categorical_columns:
                positive[columns] = (1 / (len(columns) * rate[columns])).nan_to_num(posinf=1)
        per_concept = _listed(concept_weights, task.concepts, "train.concept_weights")
        self.register_buffer("class_weights", per_class, persistent=False)
        self.register_buffer("concept_weights", per_concept, persistent=False)
        self.register_buffer("positive_weights", positive, persistent=False)

    def label(self, logits: Tensor, batch: Batch) -> Tensor:
        """An unlabelled sample adds nothing."""
        total = functional.cross_entropy(
            logits, batch.label, self.class_weights, ignore_index=UNLABELLED, reduction="sum"
        )
        return total / logits.shape[0]

    def concepts(self, logits: Tensor, batch: Batch) -> Tensor:
        if self.plain and all_known_on_cpu(batch):
            return functional.binary_cross_entropy_with_logits(logits, batch.concepts)
        weights, targets = self._cell_weights(logits, batch), self.space.from_data(batch.concepts)
        if self.space.all_binary and not self.space.has_categorical:
            return functional.binary_cross_entropy_with_logits(
                logits, targets, weights, pos_weight=self.positive_weights
            )
        return self.concept_cells(logits, batch).mean()

    def _cell_weights(self, logits: Tensor, batch: Batch) -> Tensor:
        weights = batch.known.to(logits.dtype)
        return weights if self.concept_weights is None else weights * self.concept_weights

    def concept_cells(self, logits: Tensor, batch: Batch) -> Tensor:
        """Each cell's loss, for logits of (..., B, K)."""
        weights, targets = (
            self._cell_weights(logits, batch),
            self.space.from_data(batch.concepts).expand_as(logits),
        )
        cross_entropy = functional.binary_cross_entropy_with_logits(
            logits, targets, pos_weight=self.positive_weights, reduction="none"
        )
        if self.space.has_categorical:
            chosen = targets if self.positive_weights is None else targets * self.positive_weights
            cross_entropy = (-chosen * self.space.comparable(logits)).where(
                self.space.categorical, cross_entropy
            )
        return weights * torch.where(self.space.binary, cross_entropy, (logits - targets).square())


def _listed(weighting: Weighting, items: Sequence[object], key: str) -> Tensor | None:
    if isinstance(weighting, str):
        return None
    if len(weighting) != len(items) or min(weighting) < 0:
        raise UserError(
            f"{key} needs {len(items)} weights of 0 or more for this data, not {list(weighting)}."
        )
    return torch.tensor(weighting)
