"""IntCEM (Espinosa Zarlenga et al. 2023): a CEM that is trained on corrections, and learns their order."""

import math
import random
from itertools import pairwise

import torch
from pydantic import Field
from torch import Tensor, nn
from torch.nn import functional

from conceptry.shards.format.source import UNLABELLED
from conceptry.shards.loading.batch import Batch
from conceptry.trainer.models.cem import CEM, CEMConfig
from conceptry.trainer.parts.contract import Encoding, Intervention, Step
from conceptry.trainer.parts.layers import GroupedReadout, Standardizer
from conceptry.trainer.parts.task import Task

_NEVER = -1e4  # a score


class IntCEMConfig(CEMConfig):
    """The keys of `model.name=intcem`."""

    lambda_policy: float = Field(1.0, ge=0, description="Weight of the policy's loss, λ_ψ.")
    discount: float = Field(
        1.1, gt=0, le=100, description="The discount γ. The loss after T corrections has the weight γ^T."
    )
    max_rollout: int = Field(
        6, ge=2, le=100, description="In a training step, the policy makes fewer corrections than this."
    )


class _BatchNorm(Standardizer):
    """Over the global batch."""

    def __init__(self, width: int) -> None:
        super().__init__(width)
        self.weight, self.bias = nn.Parameter(torch.ones(width)), nn.Parameter(torch.zeros(width))

    def forward(self, values: Tensor) -> Tensor:
        return torch.addcmul(self.bias, super().forward(values), self.weight)


class IntCEM(CEM):
    """Each step corrects some groups of concepts at random, and then some that its policy chooses. The policy
    learns to choose the group that helps the label most."""

    Config = IntCEMConfig
    own_rows_only = True
    POLICY_UNITS, FIRST_LIMIT, GROWTH = (128, 128, 64, 64), 2, 1.005
    members: Tensor  # (K, G) each concept's group

    def __init__(self, config: IntCEMConfig, task: Task, width: int) -> None:
        super().__init__(config, task, width)
        count, size, self.config = self.concepts.count, config.embedding_size, config
        groups = [concept.group for concept in task.concepts]
        places = {group: place for place, group in enumerate(dict.fromkeys(groups))}
        members = torch.tensor([places[group] for group in groups])[:, None] == torch.arange(len(places))
        self.register_buffer("members", members.float(), persistent=False)
        self.scorer = GroupedReadout(count, 2 * size)  # type: ignore[assignment]
        self.policy = nn.Sequential()
        for before, after in pairwise([count * (size + 1), *self.POLICY_UNITS]):
            self.policy.extend([nn.Linear(before, after, bias=False), _BatchNorm(after), nn.LeakyReLU()])
        self.policy.append(nn.Linear(self.POLICY_UNITS[-1], len(places)))
        self.loss_weights["policy"] = config.lambda_policy

    def encode(self, features: Tensor) -> Encoding:
        embeddings = functional.leaky_relu(self.embedding_layer(features))
        return Encoding(self.scorer(embeddings), embeddings)

    def correction_priorities(self, encoding: Encoding, done: Intervention) -> Tensor:
        mixed = self.mixed(encoding.side, self.activations(encoding.concept_logits, done))
        return self._group_scores(mixed, done.mask.to(mixed.dtype)) @ self.members.T

    def losses(self, batch: Batch, step: Step) -> dict[str, Tensor]:
        logits, embeddings = self.encode(batch.inputs)
        predicted, draws = self.concepts.activate(logits), step.global_batch
        errors = (self.concepts.from_data(batch.concepts) - predicted) * batch.known
        earlier, rollout = self._lengths(step)
        gains = self.gains(embeddings, errors, batch.label).detach()
        askable = batch.known.to(gains.dtype) @ self.members > 0
        done = draws.rand_like(gains) < self.intervention_rate
        ranks = draws.rand_like(gains).masked_fill(done, 2).argsort(1).argsort(1)
        chosen = (done | (ranks < earlier)).to(gains.dtype)

        def state() -> tuple[Tensor, Tensor]:
            mask = chosen @ self.members.T * batch.known
            return self.mixed(embeddings, predicted + mask * errors), mask

        before, policy = step.criterion.label(self.head(state()[0].flatten(1)), batch), []
        for turn in range(max(rollout, 1)):  # at least once, since DDP needs every parameter in every step
            left = askable & (chosen.detach() < 0.5)
            scores = self._group_scores(*state()).masked_fill(~left, _NEVER)
            best = gains.masked_fill(~left, -math.inf).argmax(1)
            counted = left.any(1) & (batch.label != UNLABELLED)
            policy.append((functional.cross_entropy(scores, best, reduction="none") * counted).mean())
            if turn < rollout:
                soft = (scores - (-draws.rand_like(scores).clamp(min=1e-20).log()).log()).softmax(1)
                hard = soft.argmax(1, keepdim=True) == torch.arange(soft.shape[1], device=soft.device)
                chosen = chosen + (hard + soft - soft.detach()) * left
        after, weight = (
            step.criterion.label(self.head(state()[0].flatten(1)), batch),
            self.config.discount**rollout,
        )
        return {
            "concept": step.criterion.concepts(logits, batch),
            "label": (before + weight * after) / (1 + weight),
            "policy": torch.stack(policy).mean(),
        }

    def gains(self, embeddings: Tensor, errors: Tensor, label: Tensor) -> Tensor:
        """(B, G) what correcting each group adds to the true class's logit. The head is linear."""
        present, absent = embeddings.unflatten(1, self.layout).unbind(2)
        return (
            errors * (self.head.weight[label].view_as(present) * (present - absent)).sum(2)
        ) @ self.members

    def _lengths(self, step: Step) -> tuple[int, int]:
        """How many groups are corrected at random, and then by the policy: the same on every rank."""
        groups, generator = self.members.shape[1], random.Random(f"{step.seed} {step.index}")
        limit = int(min(self.FIRST_LIMIT * self.GROWTH ** min(step.index, 10_000), groups + 1))
        earlier = generator.randrange(limit)
        longest = min(limit, self.config.max_rollout, groups - earlier) - 1
        return earlier, generator.randint(1, longest) if longest > 0 else 0

    def _group_scores(self, mixed: Tensor, mask: Tensor) -> Tensor:
        return self.policy(torch.cat([mixed, mask[:, :, None]], 2).flatten(1))
