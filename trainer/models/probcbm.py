"""ProbCBM (Kim et al. 2023): each concept is a Gaussian embedding, judged by its distance to two anchors."""

import math
from typing import ClassVar

import torch
from pydantic import Field
from torch import Tensor, nn
from torch.nn import functional

from conceptry.shards.loading.batch import Batch
from conceptry.trainer.parts.contract import ConceptModel, Encoding, Intervention, ModelConfig, Output, Step
from conceptry.trainer.parts.layers import MOST_UNITS, mlp
from conceptry.trainer.parts.task import Task


class ProbCBMConfig(ModelConfig):
    """The keys of `model.name=probcbm`."""

    lambda_kl: float = Field(5e-5, ge=0, description="Weight of the embeddings' divergence from N(0, I).")
    embedding_size: int = Field(
        16, ge=2, le=MOST_UNITS, description="Dimensions of each concept's embedding."
    )
    class_embedding_size: int = Field(
        128, ge=1, le=MOST_UNITS, description="Dimensions of the classes' space."
    )
    hidden_size: int = Field(
        256, ge=0, le=MOST_UNITS, description="Hidden units before the embeddings; 0 is a linear map."
    )
    samples: int = Field(50, ge=1, le=10_000, description="Monte Carlo draws of each embedding.")
    intervention_rate: float = Field(
        0.5, ge=0, le=1, description="Share of draws in which the head learns from the true anchors."
    )
    concept_epochs: int | None = Field(
        None,
        ge=0,
        description="How many of `train.epochs` train the concepts first. Null means five sevenths of them, "
        "and 0 trains the head together with the concepts.",
    )


class ClassAnchors(nn.Module):
    """Label logits that fall with the distance from the projected embeddings to each class's anchor."""

    def __init__(self, inputs: int, size: int, classes: int) -> None:
        super().__init__()
        self.projection = nn.Linear(inputs, size, bias=False)  # a bias would only shift every anchor
        self.anchors = nn.Parameter(torch.randn(classes, size))
        # 5 times the root mean square distance.
        self.log_scale = nn.Parameter(torch.full((1,), math.log(5 / math.sqrt(size))))

    def forward(self, embeddings: Tensor) -> Tensor:
        points = self.projection(embeddings.flatten(-2))
        lengths = points.square().sum(-1, keepdim=True) + self.anchors.square().sum(1)
        return -self.log_scale.exp() * (lengths - 2 * points @ self.anchors.T).clamp(min=1e-6).sqrt()


class ProbCBM(ConceptModel):
    """The head reads embeddings, not probabilities. Each is split into the point between its anchors that
    the concept's value names, and the rest, which is the side channel. An intervention drops the rest.

    Outside training, concepts and head read the means. The side channel ends with each concept's mean log
    variance, which only orders corrections.
    """

    Config: ClassVar[type[ModelConfig]] = ProbCBMConfig
    own_rows_only = True
    concept_blocks: ClassVar = {"embedding_layer": 2}  # the means, and then the log variances

    def __init__(self, config: ProbCBMConfig, task: Task, width: int) -> None:
        super().__init__(config, task, width)
        count, size = self.concepts.count, config.embedding_size
        self.intervention_rate = config.intervention_rate
        self.encoder_epochs = config.concept_epochs or 0
        self.encoder_share = 5 / 7 if config.concept_epochs is None else 0
        self.layout = (count, size)
        self.embedding_layer = mlp(width, config.hidden_size, 2 * count * size)
        self.anchors = nn.Parameter(torch.randn(2, count, size) / math.sqrt(size))  # absent, present
        self.log_scale = nn.Parameter(torch.full((1,), math.log(5)))
        self.head = ClassAnchors(count * size, config.class_embedding_size, len(task.classes))
        self.samples = config.samples
        self.loss_weights["kl"] = config.lambda_kl

    def encode(self, features: Tensor) -> Encoding:
        mean, log_variance = self._gaussians(features)
        logits = self._concept_logits(mean[None])
        rest = (mean - self._between_anchors(self.activations(logits))).flatten(1)
        return Encoding(logits, torch.cat([rest, log_variance.mean(2)], 1))

    def correction_priorities(self, encoding: Encoding, done: Intervention) -> Tensor | None:
        return encoding.side[:, -self.concepts.count :].exp()

    def predict(self, encoding: Encoding, intervention: Intervention | None = None) -> Output:
        activations = self.activations(encoding.concept_logits, intervention)
        rest = encoding.side[:, : math.prod(self.layout)].unflatten(1, self.layout)
        if intervention is not None:
            rest = rest * ~self.concepts.touched(intervention.mask)[..., None]
        label_logits = self.head(self._between_anchors(activations) + rest)
        return Output(label_logits, self.concepts.to_data(activations))

    def losses(self, batch: Batch, step: Step) -> dict[str, Tensor]:
        mean, log_variance = self._gaussians(batch.inputs)
        noise = step.global_batch.draw(Tensor.normal_, mean.expand(self.samples, -1, -1, -1), dim=1)
        draws = mean + (log_variance / 2).exp() * noise
        seen = self._with_true_anchors(draws, batch, step)
        # The log of the summed probabilities; the criterion's softmax makes the sum a mean.
        label_logits = self.head(seen.detach()).log_softmax(2).logsumexp(0)
        return {
            "concept": step.criterion.concepts(self._concept_logits(draws), batch),
            "label": step.criterion.label(label_logits, batch),
            "kl": (mean.square() + log_variance.exp() - log_variance - 1).sum((1, 2)).mean() / 2,
        }

    def _with_true_anchors(self, draws: Tensor, batch: Batch, step: Step) -> Tensor:
        """What the head learns from: in some draws, the anchors of all known concepts."""
        chosen = step.global_batch.draw(Tensor.uniform_, draws[:, :, :1, :1], dim=1) < self.intervention_rate
        anchors = self._between_anchors(self.concepts.from_data(batch.concepts))
        return torch.where(chosen & batch.known[:, :, None], anchors, draws)

    def _gaussians(self, features: Tensor) -> tuple[Tensor, Tensor]:
        """Means on the unit sphere and log variances, each (B, K, D)."""
        mean, log_variance = self.embedding_layer(features).unflatten(1, (2, *self.layout)).unbind(1)
        log_variance = log_variance.clamp(max=20)  # at high rates its exponential would overflow
        # Draws start about half a radius from their mean; at unit variance they would drown it.
        return functional.normalize(mean, dim=2), log_variance - math.log(4 * self.layout[1])

    def _between_anchors(self, activations: Tensor) -> Tensor:
        absent, present = functional.normalize(self.anchors, dim=2)
        return absent + activations[:, :, None] * (present - absent)

    def _concept_logits(self, draws: Tensor) -> Tensor:
        """(S, B, K, D) to the logit of the mean probability, or a graded concept's mean score."""
        absent, present = functional.normalize(self.anchors, dim=2)
        scores = self.log_scale.exp() * ((draws - absent).norm(dim=3) - (draws - present).norm(dim=3))
        logits = functional.logsigmoid(scores).logsumexp(0) - functional.logsigmoid(-scores).logsumexp(0)
        return logits if self.concepts.all_binary else logits.where(self.concepts.binary, scores.mean(0))
