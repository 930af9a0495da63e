"""The simplified ECBM, Coop-CBM and ProbCBM of format 1. They serve the runs that began with them."""

import math
from collections.abc import Mapping
from typing import Any, Literal

import torch
from pydantic import Field
from torch import Tensor, nn
from torch.nn import functional

from conceptry.shards.format.source import UNLABELLED
from conceptry.shards.loading.batch import Batch
from conceptry.trainer.migrations.config import built_in_name
from conceptry.trainer.models.coopcbm import NO_PAIRS, CoopCBMConfig
from conceptry.trainer.models.ecbm import ECBMConfig
from conceptry.trainer.models.probcbm import ProbCBM, ProbCBMConfig
from conceptry.trainer.parts.contract import ConceptModel, Encoding, Intervention, Output, Step
from conceptry.trainer.parts.global_batch import global_batch
from conceptry.trainer.parts.layers import MOST_UNITS, mlp
from conceptry.trainer.parts.task import Task


def simplified_class(model_keys: Mapping[str, Any]) -> type[ConceptModel] | None:
    """The class for a config's `model` section, if that asks for a simplified baseline."""
    classes: dict[str, type[ConceptModel]] = {
        "ecbm": SimplifiedECBM,
        "coopcbm": SimplifiedCoopCBM,
        "probcbm": SimplifiedProbCBM,
    }
    return classes.get(built_in_name(model_keys["name"])) if model_keys.get("form") == "simplified" else None


class SimplifiedECBMConfig(ECBMConfig):
    """With the defaults of format 1, and the hidden units that read the input."""

    form: Literal["simplified"]
    lambda_y: float = Field(1.0, ge=0)
    embedding_size: int = Field(64, ge=1, le=MOST_UNITS)
    hidden_size: int = Field(256, ge=0, le=MOST_UNITS)
    global_weight: float = Field(1.0, ge=0)
    inference_steps: int = Field(10, ge=1, le=10_000)


class SimplifiedCoopCBMConfig(CoopCBMConfig):
    """`correction` and `lambda_concept_col` do nothing in this form."""

    form: Literal["simplified"]


class SimplifiedProbCBMConfig(ProbCBMConfig):
    """As in format 1, the head trains alongside the concepts by default."""

    form: Literal["simplified"]
    concept_epochs: int | None = Field(0, ge=0)


class SimplifiedECBM(ConceptModel):
    """The concept logits are those of the concept energy alone, and the side channel is minus each class's
    energy. `predict` refines both together, so correcting one concept also moves the others."""

    Config = SimplifiedECBMConfig
    own_rows_only = True
    STEP_SIZE = 0.5

    def __init__(self, config: SimplifiedECBMConfig, task: Task, width: int) -> None:
        super().__init__(config, task, width)
        count, size = self.concepts.count, config.embedding_size
        self.global_weight, self.inference_steps = config.global_weight, config.inference_steps
        self.class_embeddings = nn.Parameter(torch.randn(len(task.classes), size) / math.sqrt(size))
        self.concept_embeddings = nn.Parameter(torch.randn(2, count, size) / math.sqrt(size))  # absent first
        self.class_network = mlp(width, config.hidden_size, size)
        self.concept_network = mlp(width, config.hidden_size, size)
        self.global_network = nn.Linear(count * size, size)
        self.loss_weights["global"] = config.lambda_g

    def encode(self, features: Tensor) -> Encoding:
        absent, present = self.concept_embeddings
        return Encoding(
            self.concept_network(features) @ (present - absent).T,
            self.class_network(features) @ self.class_embeddings.T,
        )

    def predict(self, encoding: Encoding, intervention: Intervention | None = None) -> Output:
        """Mirror descent on the joint energy less the entropy. Each row takes the same number of steps,
        with gradients in closed form, so no row depends on another and no autograd is needed."""
        slopes, offset = self._global_layer()
        classes = self.global_weight * self.class_embeddings
        # Graded concepts stay put: nothing bounds them, so the global energy would drag them far away.
        movable = (slopes * self.concepts.binary[:, None]).T
        concept_logits, label_logits = encoding
        for _ in range(self.inference_steps):
            hidden = torch.addmm(offset, self.activations(concept_logits, intervention), slopes)
            gate = hidden.sigmoid()
            silu = hidden * gate
            concept_pull = ((label_logits.softmax(1) @ classes) * (gate + silu * (1 - gate))) @ movable
            concept_logits = concept_logits.lerp(encoding.concept_logits + concept_pull, self.STEP_SIZE)
            label_logits = label_logits.lerp(torch.addmm(encoding.side, silu, classes.T), self.STEP_SIZE)
        return Output(label_logits, self.concepts.to_data(self.activations(concept_logits, intervention)))

    def losses(self, batch: Batch, step: Step) -> dict[str, Tensor]:
        logits, class_logits = self.encode(batch.inputs)
        return {
            "concept": step.criterion.concepts(logits, batch),
            "label": step.criterion.label(class_logits, batch),
            "global": self._global_loss(self.true_activations(logits, batch), batch.label),
        }

    def _global_layer(self) -> tuple[Tensor, Tensor]:
        """The global network on mixed embeddings is affine in the concepts: its (K, D) slopes and offset."""
        absent, present = self.concept_embeddings
        weight = self.global_network.weight.unflatten(1, absent.shape)
        return (weight * (present - absent)).sum(2).T, self.global_network(absent.flatten())

    def _global_loss(self, truth: Tensor, label: Tensor) -> Tensor:
        """−log p(c, y), normalised over every class and a sample of concept vectors: the batch's own, and
        as many in which each concept comes from a random row. An unlabelled sample gives −log p(c)."""
        batch = global_batch()
        every, keys = batch.gather(torch.cat([truth, self.concepts.shared(batch.rand_like(truth))], 1)).chunk(
            2, 1
        )
        shuffled = every.gather(0, keys.argsort(dim=0, stable=True)[batch.own])
        slopes, offset = self._global_layer()
        hidden = torch.addmm(offset, torch.cat([truth, shuffled]), slopes)
        scores = (functional.silu(hidden) @ self.class_embeddings.T).unflatten(0, (2, -1))
        by_row = scores.logsumexp((0, 2)) - math.log(2)
        largest = batch.gather(by_row).max()
        normaliser = batch.mean((by_row - largest).exp()).log() + largest
        labelled = scores[0].gather(1, label.clamp(min=0)[:, None])[:, 0]
        return normaliser - torch.where(label == UNLABELLED, scores[0].logsumexp(1), labelled).mean()


class SimplifiedCoopCBM(ConceptModel):
    """The auxiliary label only shapes the shared layer, so there is no side channel. That layer is ours:
    the paper shares the backbone's last one, which may be frozen here."""

    Config = SimplifiedCoopCBMConfig
    own_rows_only = True
    SEPARATION = 0.5  # the weight of disagreeing pairs in the orthogonal loss, beside 1 for agreeing ones

    def __init__(self, config: SimplifiedCoopCBMConfig, task: Task, width: int) -> None:
        super().__init__(config, task, width)
        self.shared = nn.Sequential(nn.Linear(width, config.hidden_size), nn.SiLU())
        self.concept_layer = nn.Linear(config.hidden_size, self.concepts.count)
        self.auxiliary = nn.Linear(config.hidden_size, len(task.classes))
        self.head = nn.Linear(self.concepts.count, len(task.classes))
        self.loss_weights |= {"auxiliary": config.lambda_aux, "orthogonal": config.lambda_col}

    def encode(self, features: Tensor) -> Encoding:
        return Encoding(self.concept_layer(self.shared(features)), features[:, :0])

    def predict(self, encoding: Encoding, intervention: Intervention | None = None) -> Output:
        activations = self.activations(encoding.concept_logits, intervention)
        return Output(self.head(activations), self.concepts.to_data(activations))

    def losses(self, batch: Batch, step: Step) -> dict[str, Tensor]:
        shared = self.shared(batch.inputs)
        logits = self.concept_layer(shared)
        return {
            "concept": step.criterion.concepts(logits, batch),
            "label": step.criterion.label(self.head(self.activations(logits)), batch),
            "auxiliary": step.criterion.label(self.auxiliary(shared), batch),
            "orthogonal": self._orthogonal_loss(shared, batch),
        }

    def _orthogonal_loss(self, shared: Tensor, batch: Batch) -> Tensor:
        """Two samples' features should be parallel for each concept they agree on, and orthogonal for each
        other. A graded concept counts as present above its training mean.

        A sum over pairs is a product of sums, less each sample's pair with itself: O(B), not O(B²).
        """
        values = self.concepts.from_data(batch.concepts)
        presence = torch.where(self.concepts.binary, values, values > 0)
        sides = (torch.stack([presence, 1 - presence], 1) * batch.known[:, None]).double()  # (B, 2, K)
        # The column of ones counts the pairs. Float64, because the subtraction below cancels digits.
        directions = functional.pad(functional.normalize(shared, dim=1).double(), (1, 0), value=1.0)
        present, absent = sides.unbind(1)
        with_itself = torch.stack([sides.square().sum((1, 2)), 2 * (present * absent).sum(1)], 1)
        sums = torch.cat([sides.flatten(1).T @ directions, with_itself.T @ directions.square()])
        sums = global_batch().sum_over_ranks(sums)
        having, lacking = sums[:-2].chunk(2)
        pairs = torch.stack([sums[:-2].square().sum(0), 2 * (having * lacking).sum(0)]) - sums[-2:]
        counts, cosines = pairs[:, 0], pairs[:, 1:].sum(1)  # of the agreeing pairs, and of the others
        gaps = torch.stack([counts[0] - cosines[0], self.SEPARATION * cosines[1].abs()])
        return (gaps * (counts > NO_PAIRS) / counts.clamp(min=NO_PAIRS)).sum().to(shared.dtype)


class SimplifiedProbCBM(ProbCBM):
    """Training replaces single concepts, class distances are Euclidean, and inference averages stored draws.
    The side channel has no variances, so the model has no order of correction."""

    Config = SimplifiedProbCBMConfig
    own_rows_only = True
    fixed_noise: Tensor

    def __init__(self, config: SimplifiedProbCBMConfig, task: Task, width: int) -> None:
        super().__init__(config, task, width)
        with torch.no_grad():
            self.head.anchors.div_(math.sqrt(config.class_embedding_size))
            self.head.log_scale.fill_(math.log(10))
        self.register_buffer("fixed_noise", torch.randn(config.samples, 1, *self.layout))

    def encode(self, features: Tensor) -> Encoding:
        mean, log_variance = self._gaussians(features)
        logits = self._concept_logits(mean + (log_variance / 2).exp() * self.fixed_noise)
        return Encoding(logits, (mean - self._between_anchors(self.activations(logits))).flatten(1))

    def correction_priorities(self, encoding: Encoding, done: Intervention) -> None:
        return None

    def _with_true_anchors(self, draws: Tensor, batch: Batch, step: Step) -> Tensor:
        if (truth := self._random_intervention(batch, self.intervention_rate)) is None:
            return draws
        anchors = self._between_anchors(self.concepts.from_data(truth.values))
        return torch.where(truth.mask[:, :, None], anchors, draws)
