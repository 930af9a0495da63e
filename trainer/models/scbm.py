"""The stochastic CBM of Vandenhirtz et al. (2024): Gaussian concept logits, so that a correction moves the
concepts that covary with it."""

import math
from typing import Literal

import torch
from pydantic import Field
from torch import Tensor, nn
from torch.nn import functional

from conceptry.shards.loading.batch import Batch
from conceptry.trainer.parts.contract import (
    ConceptModel,
    Encoding,
    HeadMixture,
    Intervention,
    ModelConfig,
    Output,
    Step,
)
from conceptry.trainer.parts.layers import MOST_UNITS, mlp
from conceptry.trainer.parts.task import Task


class SCBMConfig(ModelConfig):
    """The keys of `model.name=scbm`."""

    covariance: Literal["amortized", "global"] = Field(
        "amortized",
        description="`amortized` predicts a covariance for each input. `global` learns one for all inputs, "
        "which suits many concepts.",
    )
    lambda_precision: float = Field(1.0, ge=0, description="Weight of the precision's off-diagonal entries.")
    samples: int = Field(100, ge=1, le=10_000, description="Monte Carlo draws of the concepts.")
    hidden_size: int = Field(
        0, ge=0, le=MOST_UNITS, description="Hidden units before the means; 0 is a linear map."
    )
    confidence: float = Field(
        0.99, gt=0, lt=1, description="The level of the confidence region in which corrected logits stay."
    )


class SCBM(ConceptModel):
    """The concept logits are the means. An amortized covariance is a side channel, since it shapes the draws.

    Outside training the draws are fixed, and stored with the weights.
    """

    Config = SCBMConfig
    own_rows_only = True
    LAST_TEMPERATURE, SEARCH_STEPS = 0.5, 50
    normal: Tensor  # (M, 1, K)
    uniform: Tensor  # (2, M, 1, K)
    radii: Tensor  # (K + 1,) of the confidence region, by the number of corrected concepts
    places: Tensor  # (K, K) each entry's place in the triangle, counted from 1; 0 above the diagonal

    def __init__(self, config: SCBMConfig, task: Task, width: int) -> None:
        from scipy.special import chdtri

        super().__init__(config, task, width)
        count = self.concepts.count
        entries = count * (count + 1) // 2
        self.concept_layer = mlp(width, config.hidden_size, count)
        self.factor_layer = nn.Linear(width, entries) if config.covariance == "amortized" else None
        self.factor = nn.Parameter(torch.zeros(1, entries)) if self.factor_layer is None else None
        self.head = nn.Linear(count, len(task.classes))
        rows = torch.arange(count)
        self.register_buffer(
            "places", ((rows * (rows + 1) // 2)[:, None] + rows + 1).tril(), persistent=False
        )
        radii = [0, *(math.sqrt(chdtri(size, 1 - config.confidence)) for size in range(1, count + 1))]
        self.register_buffer("radii", torch.tensor(radii), persistent=False)
        self.register_buffer("normal", torch.randn(config.samples, 1, count))
        self.register_buffer("uniform", torch.rand(2, config.samples, 1, count))
        self.loss_weights["precision"] = config.lambda_precision

    def encode(self, features: Tensor) -> Encoding:
        # The authors scale the initial weights. Scaling the output also slows it, or the precision explodes.
        side = features[:, :0] if self.factor_layer is None else 0.01 * self.factor_layer(features)
        return Encoding(self.concept_layer(features), side)

    def predict(self, encoding: Encoding, intervention: Intervention | None = None) -> Output:
        draws, activations = self._draws(encoding, intervention)
        labels = self.head(draws).log_softmax(2).logsumexp(0) - math.log(len(self.normal))
        return Output(labels, self.concepts.to_data(activations))

    def head_mixture(self, encoding: Encoding, intervention: Intervention | None) -> HeadMixture:
        draws = self._draws(encoding, intervention)[0].transpose(0, 1)
        weights = draws.new_full(draws.shape[:2], 1 / len(self.normal))
        return HeadMixture(weights, draws, self.head.weight, self.head.bias.expand(len(draws), -1))

    def _draws(self, encoding: Encoding, intervention: Intervention | None) -> tuple[Tensor, Tensor]:
        """In a head's units: the (M, B, K) hard vectors that it reads, and the (B, K) concepts."""
        space, mean, factor = self.concepts, encoding.concept_logits, self.cholesky(encoding.side)
        logits = mean + _times(factor, self.normal.expand(-1, *mean.shape))
        mask, given = torch.zeros_like(mean, dtype=torch.bool), mean
        if intervention is not None:
            mask, given = space.touched(intervention.mask), self.activations(mean, intervention)
            covariance = factor @ factor.mT
            precision = _precision(covariance, mask)
            binary = precision if space.all_binary else _precision(covariance, mask & space.binary)
            target = self.corrected_logits(mean, binary, mask & space.binary, given).where(
                space.binary, given
            )
            # Matheron's rule turns each draw into one of the conditional Gaussian.
            gain = covariance @ precision
            logits, mean = (draws + _times(gain, (target - draws) * mask) for draws in (logits, mean[None]))
            mean = mean[0]
        hard = space.hardened(space.activate(logits + self._noise(self.uniform)))
        return given.where(mask, hard), given.where(mask, space.activate(mean))

    def losses(self, batch: Batch, step: Step) -> dict[str, Tensor]:
        space, (mean, side), draw = self.concepts, self.encode(batch.inputs), step.global_batch.draw
        factor, like = self.cholesky(side), mean.expand(len(self.normal), -1, -1)
        logits = mean + _times(factor, draw(Tensor.normal_, like, dim=1))
        noisy = logits + self._noise(draw(Tensor.uniform_, like.expand(2, -1, -1, -1), dim=2))
        soft = space.activate((noisy / self.LAST_TEMPERATURE**step.progress).where(space.binary, noisy))
        hard = soft + (space.hardened(soft) - soft).detach()
        fits = -step.criterion.concept_cells(logits, batch).sum(2)
        identity = torch.eye(space.count, dtype=mean.dtype, device=mean.device)
        inverse = torch.linalg.solve_triangular(factor, identity.expand_as(factor), upper=False)
        pairs = max(1, space.count * (space.count - 1))
        return {
            "concept": (math.log(len(fits)) - fits.logsumexp(0)).mean() / space.count,
            "label": step.criterion.label(self.head(hard).log_softmax(2).logsumexp(0), batch),
            "precision": ((inverse.mT @ inverse).abs() * (1 - identity)).sum((1, 2)).mean() / pairs,
        }

    def cholesky(self, side: Tensor) -> Tensor:
        """(B or 1, K, K) lower triangles with a positive diagonal."""
        entries = functional.pad(side if self.factor is None else self.factor, (1, 0))[:, self.places]
        diagonal = entries.diagonal(dim1=1, dim2=2)
        return entries.diagonal_scatter(functional.softplus(diagonal) + 1e-6, dim1=1, dim2=2)

    def corrected_logits(self, mean: Tensor, precision: Tensor, mask: Tensor, values: Tensor) -> Tensor:
        """The logits under `mask` that fit `values` best, within the confidence region and moving only
        towards them.

        They lie on the region's edge, so Adam searches the directions, in logarithms and for fixed steps.
        A soft value then stops its logit from going past it.
        """
        goals = values.clamp(1e-30, 1).log() - (1 - values).clamp(1e-30, 1).log()
        signs, radius = (goals - mean).sign() * mask, self.radii[mask.sum(1, keepdim=True)]

        def on_edge(sizes: Tensor) -> tuple[Tensor, Tensor]:
            moves = signs * sizes.softmax(1)
            pulls = _times(precision, moves[None])[0]
            length = (moves * pulls).sum(1, keepdim=True).clamp(min=1e-30)
            return moves * radius * length.rsqrt(), moves * pulls / length

        sizes = momentum = square = torch.zeros_like(mean)
        for step in range(1, self.SEARCH_STEPS + 1):
            moves, costs = on_edge(sizes)
            # The share of the loss's fall that each move gives, against its share of the distance.
            gains = (
                functional.logsigmoid(-signs * (mean + moves)) + moves.abs().clamp(min=1e-30).log()
            ).softmax(1)
            ascent = (gains - costs) * mask
            momentum, square = momentum.lerp(ascent, 0.5), square.lerp(ascent.square(), max(1 / step, 0.3))
            sizes = sizes + (1 - step / self.SEARCH_STEPS) * momentum / (square.sqrt() + 1e-3)
        return mean + signs * on_edge(sizes)[0].abs().minimum((goals - mean).abs())

    def _noise(self, uniform: Tensor) -> Tensor:
        """Gumbel noise for a categorical concept's values, and logistic for a yes or no."""
        first, second = -(-uniform.clamp(1e-20, 1 - 1e-7).log()).log()
        return first * self.concepts.binary - second * self.concepts.yes_or_no


def _times(matrices: Tensor, draws: Tensor) -> Tensor:
    """(B or 1, K, K) on each of (M, B, K)."""
    return (draws.transpose(0, 1) @ matrices.mT).transpose(0, 1)


def _precision(covariance: Tensor, mask: Tensor) -> Tensor:
    """(B, K, K): the inverse of each row's block under `mask`, and 0 elsewhere."""
    block = mask[:, :, None] & mask[:, None]
    padded = covariance.double() * block + torch.diag_embed(~mask)
    return torch.linalg.inv_ex(padded).inverse.to(covariance.dtype) * block
