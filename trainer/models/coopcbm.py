"""Coop-CBM (Sheth and Ebrahimi Kahou 2023): a logit CBM with an auxiliary label and an orthogonal loss."""

import torch
from pydantic import Field
from torch import Tensor, nn
from torch.nn import functional

from conceptry.shards.loading.batch import Batch
from conceptry.trainer.models.logitcbm import LogitCBM, LogitCBMConfig
from conceptry.trainer.parts.contract import Encoding, Step
from conceptry.trainer.parts.global_batch import global_batch
from conceptry.trainer.parts.layers import MOST_UNITS
from conceptry.trainer.parts.task import Task

NO_PAIRS = 1e-6  # a count of pairs below this is rounding


class CoopCBMConfig(LogitCBMConfig):
    """The keys of `model.name=coopcbm`."""

    lambda_aux: float = Field(1.0, ge=0, description="Weight of the auxiliary label loss.")
    lambda_col: float = Field(
        1.0, ge=0, description="Weight of the orthogonal loss, which pairs the samples by their classes."
    )
    lambda_concept_col: float = Field(
        0.0,
        ge=0,
        description="Weight of the orthogonal loss that pairs the samples by each concept. The authors use "
        "0.001.",
    )
    hidden_size: int = Field(
        256,
        ge=1,
        le=MOST_UNITS,
        description="Units of the layer that the concepts and the auxiliary label share.",
    )


class CoopCBM(LogitCBM):
    """The auxiliary label only shapes the shared layer, so there is no side channel. That layer is ours:
    the paper shares the backbone's last one, which may be frozen here."""

    Config = CoopCBMConfig
    own_rows_only = True

    def __init__(self, config: CoopCBMConfig, task: Task, width: int) -> None:
        super().__init__(config, task, config.hidden_size)
        self.shared = nn.Sequential(nn.Linear(width, config.hidden_size), nn.SiLU())
        self.auxiliary = nn.Linear(config.hidden_size, len(task.classes))
        self.loss_weights |= {"auxiliary": config.lambda_aux, "orthogonal": config.lambda_col}
        if config.lambda_concept_col:
            self.loss_weights["concept_orthogonal"] = config.lambda_concept_col

    def encode(self, features: Tensor) -> Encoding:
        return super().encode(self.shared(features))

    def losses(self, batch: Batch, step: Step) -> dict[str, Tensor]:
        shared = self.shared(batch.inputs)
        logits = self.concept_layer(shared)
        classes = batch.label[:, None] == torch.arange(self.head.out_features, device=logits.device)
        terms = {
            "concept": step.criterion.concepts(logits, batch),
            "label": step.criterion.label(self.head(logits), batch),
            "auxiliary": step.criterion.label(self.auxiliary(shared), batch),
            "orthogonal": orthogonal_loss(shared, classes[:, None]),
        }
        if "concept_orthogonal" in self.loss_weights:
            # A graded concept counts as present above its training mean.
            present = self.concepts.from_data(batch.concepts) > 0.5 * self.concepts.binary
            sides = torch.stack([present, ~present], 2) & batch.known[:, :, None]
            terms["concept_orthogonal"] = orthogonal_loss(shared, sides)
        return terms


def orthogonal_loss(features: Tensor, members: Tensor) -> Tensor:
    """The sum over G labellings of 1 − s + o/2, where s is the mean cosine of distinct samples with equal
    labels, and o that of the others. `members` (B, G, labels) marks each sample's label, if it has one.

    A sum over pairs is a product of sums, less each sample's pair with itself: O(B), not O(B²).
    """
    # The column of ones counts the pairs. Float64, because the subtraction below cancels digits.
    directions = functional.pad(functional.normalize(features, dim=1).double(), (1, 0), value=1.0)
    by_label = (members.flatten(1).double().T @ directions).unflatten(0, members.shape[1:])
    with_itself = members.any(2).double().T @ directions.square()
    sums = global_batch().sum_over_ranks(torch.cat([by_label, with_itself[:, None]], 1))
    alike = sums[:, :-1].square().sum(1)
    pairs = torch.stack([alike - sums[:, -1], sums[:, :-1].sum(1).square() - alike])
    counts, cosines = pairs[..., 0], pairs[..., 1:].sum(2)
    gaps = torch.stack([counts[0] - cosines[0], cosines[1] / 2])
    return (gaps * (counts > NO_PAIRS) / counts.clamp(min=NO_PAIRS)).sum().to(features.dtype)
