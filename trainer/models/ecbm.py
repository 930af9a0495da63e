"""The energy-based concept bottleneck model of Xu et al. (2024), as in its authors' code.

Every energy is w·relu(a ⊙ (1 + u)), with u of unit length. Since 1 + u is never negative, that is
(w ⊙ relu(a))·u and a part that no label or concept changes, which is left out here.
"""

import torch
from pydantic import Field
from torch import Tensor, nn
from torch.nn import functional

from conceptry.shards.loading.batch import Batch
from conceptry.trainer.parts.contract import ConceptModel, Encoding, Intervention, ModelConfig, Output, Step
from conceptry.trainer.parts.idle import NO_HEAD_RATE, Conditions, Idle
from conceptry.trainer.parts.layers import MOST_UNITS
from conceptry.trainer.parts.task import Task


class ECBMConfig(ModelConfig):
    """The keys of `model.name=ecbm`."""

    lambda_y: float = Field(3.0, ge=0, description="Weight of the class energy's loss.")
    lambda_g: float = Field(1.0, ge=0, description="Weight of the global energy's loss.")
    embedding_size: int = Field(
        512, ge=1, le=MOST_UNITS, description="Dimensions of the concept and class embeddings."
    )
    global_weight: float = Field(0.01, ge=0, description="Weight of the global energy in inference.")
    inference_steps: int = Field(60, ge=1, le=10_000, description="Gradient steps of inference.")

    def idle_keys(self, conditions: Conditions) -> dict[str, Idle]:
        return super().idle_keys(conditions) | {"train.head_lr": NO_HEAD_RATE}


class ECBM(ConceptModel):
    """The side channel is each class's energy. After any correction the label no longer reads it."""

    Config = ECBMConfig
    own_rows_only = True
    DROPOUT, FLIPPED, CORRECTED_WEIGHT = 0.2, 0.2, 3.0
    RATE, BETAS, EPSILON = 0.1, (0.9, 0.999), 1e-8  # of Adam in inference

    def __init__(self, config: ECBMConfig, task: Task, width: int) -> None:
        super().__init__(config, task, width)
        count, size = self.concepts.count, config.embedding_size
        self.global_weight, self.inference_steps = config.global_weight, config.inference_steps
        self.class_embeddings = nn.Parameter(torch.randn(len(task.classes), size))
        self.concept_embeddings = nn.Parameter(torch.randn(2, count, size))  # absent first
        self.class_network, self.concept_network = (
            nn.Sequential(nn.Linear(width, size), nn.Dropout(self.DROPOUT), nn.ReLU()) for _ in range(2)
        )
        self.global_network = nn.Linear(count * size, size)
        self.class_readout, self.global_readout, self.concept_readouts = (
            nn.Parameter(torch.empty(rows, size).uniform_(-1, 1) / size**0.5) for rows in (1, 1, count)
        )
        self.loss_weights["global"] = config.lambda_g

    def encode(self, features: Tensor) -> Encoding:
        absent, present = functional.normalize(self.concept_embeddings, dim=2)
        return Encoding(
            self.concept_network(features) @ (self.concept_readouts * (absent - present)).T,
            (self.class_network(features) * self.class_readout) @ self._classes().T,
        )

    def predict(self, encoding: Encoding, intervention: Intervention | None = None) -> Output:
        """The global energy reads rounded concepts and sends them no gradient. So descent would leave each
        concept on the side of its lower energy, and only the label needs it."""
        activations = self.activations(encoding.concept_logits, intervention)
        joint = self._global_energies(self.concepts.hardened(activations))
        energies = encoding.side + self.global_weight * joint
        if intervention is not None:
            energies = (self.CORRECTED_WEIGHT * joint).where(intervention.mask.any(1, keepdim=True), energies)
        return Output(self._descend(energies), self.concepts.to_data(activations))

    def losses(self, batch: Batch, step: Step) -> dict[str, Tensor]:
        logits, energies = self.encode(batch.inputs)
        truth = self.concepts.hardened(self.true_activations(logits, batch))
        rows, cells = (step.global_batch.rand_like(part) < self.FLIPPED for part in (truth[:, :1], truth))
        noisy = (1 - truth).where(rows & cells & self.concepts.binary, truth)
        return {
            "concept": step.criterion.concepts(logits, batch),
            "label": step.criterion.label(-energies, batch),
            "global": step.criterion.label(-self._global_energies(noisy), batch),
        }

    def _classes(self) -> Tensor:
        return functional.normalize(self.class_embeddings, dim=1)

    def _global_energies(self, concepts: Tensor) -> Tensor:
        """(B, classes). The network on the chosen embeddings is affine in the concepts."""
        absent, present = self.concept_embeddings
        slopes = (self.global_network.weight.unflatten(1, absent.shape) * (present - absent)).sum(2)
        hidden = torch.addmm(self.global_network(absent.flatten()), concepts, slopes.T)
        return (hidden.relu() * self.global_readout) @ self._classes().T

    def _descend(self, energies: Tensor) -> Tensor:
        """Adam on the label's logits, whose embedding is the classes' weighted mean at unit length.

        The gradient is in closed form and the steps are fixed, so no row depends on another.
        """
        classes, (first, second) = self._classes(), self.BETAS
        cosines = classes @ classes.T
        logits = mean = square = torch.zeros_like(energies)
        for step in range(1, self.inference_steps + 1):
            label = logits.softmax(1)
            overlaps = label @ cosines
            length = (label * overlaps).sum(1, keepdim=True)
            # The energy does not change with the scale of `label`, so the softmax adds no further term.
            gradient = label * (energies - (label * energies).sum(1, keepdim=True) / length * overlaps)
            gradient = gradient * length.rsqrt()
            mean, square = mean.lerp(gradient, 1 - first), square.lerp(gradient.square(), 1 - second)
            spread = (square / (1 - second**step)).sqrt() + self.EPSILON
            logits = logits.addcdiv(mean, spread, value=-self.RATE / (1 - first**step))
        return logits
