"""MixCEM (Espinosa Zarlenga et al. 2025): a CEM whose embeddings are a learned vector and a residual, which
fades as the concept grows uncertain."""

import math

import torch
from pydantic import Field
from torch import Tensor, nn
from torch.nn import functional

from conceptry.shards.loading.batch import Batch
from conceptry.trainer.models.cem import CEM, CEMConfig
from conceptry.trainer.parts.annotations import Annotations
from conceptry.trainer.parts.contract import Encoding, Step
from conceptry.trainer.parts.criterion import Criterion
from conceptry.trainer.parts.dense_head import minimise
from conceptry.trainer.parts.global_batch import global_batch
from conceptry.trainer.parts.task import Task


class MixCEMConfig(CEMConfig):
    """The keys of `model.name=mixcem`."""

    lambda_prior: float = Field(
        1.0, ge=0, description="Weight of the label loss on the learned vectors alone."
    )
    residual_dropout: float = Field(0.5, ge=0, le=1, description="Share of the concepts' residuals dropped.")
    calibrate: bool = Field(
        True,
        description="At the end, fit a scale and a bias for each concept's logit, on half of the validation "
        "split. Only the other half is scored.",
    )

    @property
    def calibrates_on_validation(self) -> bool:
        return self.calibrate


class MixCEM(CEM):
    """The side channel is the residuals, already faded, so a correction cannot bring them back."""

    Config = MixCEMConfig
    own_rows_only = True
    CALIBRATION_STEPS, CALIBRATION_PENALTY = 100, 0.5
    calibration: Tensor  # (2, K) scales and biases

    def __init__(self, config: MixCEMConfig, task: Task, width: int) -> None:
        super().__init__(config, task, width)
        self.task, self.kept = task, 1 - config.residual_dropout
        self.vectors = nn.Parameter(torch.randn(math.prod(self.layout)))
        self.register_buffer("calibration", torch.tensor([[1.0], [0.0]]).repeat(1, self.concepts.count))
        self.loss_weights["prior"] = config.lambda_prior

    def encode(self, features: Tensor) -> Encoding:
        residuals = functional.leaky_relu(self.embedding_layer(features))
        logits = self.scorer((self.vectors + residuals).unflatten(1, self.layout).flatten(2)).squeeze(2)
        if not self.training:
            logits = logits * self.calibration[0] + self.calibration[1]
        present = self.concepts.activate(logits).clamp(1e-6, 1 - 1e-6)
        entropy = -(present * present.log2() + (1 - present) * (1 - present).log2()) * self.concepts.binary
        # The head is linear, so in inference the share that is kept is the mean over all masks.
        kept = global_batch().rand_like(logits) < self.kept if self.training else self.kept
        return Encoding(
            logits,
            (residuals.unflatten(1, self.layout) * (kept * (1 - entropy))[:, :, None, None]).flatten(1),
        )

    def mixed(self, embeddings: Tensor, activations: Tensor) -> Tensor:
        return super().mixed(self.vectors + embeddings, activations)

    def losses(self, batch: Batch, step: Step) -> dict[str, Tensor]:
        encoding = self.encode(batch.inputs)
        output = self.predict(encoding, self._random_intervention(batch, self.intervention_rate))
        alone = super().mixed(self.vectors[None], self.true_activations(encoding.concept_logits, batch))
        return {
            "concept": step.criterion.concepts(encoding.concept_logits, batch),
            "label": step.criterion.label(output.label_logits, batch),
            "prior": step.criterion.label(self.head(alone.flatten(1)), batch),
        }

    @torch.enable_grad()
    def calibrate(self, encoding: Encoding, annotations: Annotations) -> None:
        """Platt scaling. A slight pull towards no change keeps a concept that is never wrong finite."""
        logits, start = encoding.concept_logits.double(), self.calibration.double()
        batch = Batch(
            logits, annotations.concepts.double(), annotations.known, annotations.label, annotations.label
        )
        change, criterion = torch.zeros_like(start, requires_grad=True), Criterion(self.task)

        def loss() -> Tensor:
            cells = criterion.concept_cells(logits * (1 + change[0]) + change[1], batch)
            return (cells.sum() + self.CALIBRATION_PENALTY * change.square().sum()) / len(logits)

        minimise(loss, [change], self.CALIBRATION_STEPS)
        self.calibration.copy_(
            start * (1 + change[0].detach()) + change.detach() * start.new_tensor([[0], [1]])
        )
