"""Ways to keep concepts (B, K) out of a standardised residual (B, m).

Equation numbers are those of the CRBM paper. Each penalty is scaled so that a weight of 1 is a sound start.
"""

from typing import Literal

import torch
from pydantic import Field
from torch import Tensor, nn
from torch.nn import functional

from conceptry.trainer.parts.global_batch import global_batch
from conceptry.trainer.parts.idle import Idle
from conceptry.trainer.parts.layers import MOMENTUM, MOST_UNITS, VARIANCE_FLOOR, mlp, standardize
from conceptry.trainer.parts.task import ConceptSpace
from conceptry.utils.errors import UserError
from conceptry.utils.frozen import Frozen

# Low enough that a residual shrunk a thousandfold is still standardised, and so cannot hide from a penalty.
RESIDUAL_FLOOR = 1e-10


class DisentanglerConfig(Frozen):
    """The keys under `model.disentangler`."""

    name: Literal["none", "iternorm", "decorrelation", "club", "hsic"] = Field(
        "none", description="How concepts are kept out of the side channel."
    )
    weight: float | None = Field(
        None,
        ge=0,
        description="Weight of the penalty. Null means 1, or less for `hsic` on fewer than 16 dimensions.",
    )
    iterations: int = Field(5, ge=1, le=12, description="Newton steps of `iternorm`.")
    critic: Literal["gaussian", "bernoulli"] = Field(
        "gaussian",
        description="What `club`'s critic predicts: the residual from the concepts (`gaussian`), or the "
        "concepts from the residual (`bernoulli`).",
    )
    critic_size: int = Field(128, ge=0, le=MOST_UNITS, description="Hidden units of `club`'s critic.")

    def idle_keys(self) -> dict[str, Idle]:
        takers = {
            "weight": ("decorrelation", "club", "hsic"),
            "iterations": ("iternorm",),
            "critic": ("club",),
            "critic_size": ("club",),
        }
        return {
            f"model.disentangler.{key}": Idle(
                f"the disentangler is {self.name}", f"set model.disentangler.name to {' or '.join(names)}"
            )
            for key, names in takers.items()
            if self.name not in names
        }

    def weight_for(self, size: int) -> float:
        """HSIC's kernel is sharper on few dimensions, and its floor from a finite batch higher."""
        if self.weight is not None:
            return self.weight
        return min(1.0, size / 16) ** 2 if self.name == "hsic" else 1.0


class Disentangler(nn.Module):
    """Does nothing: the paper's "latent" model, and the base of the others."""

    def __init__(self, config: DisentanglerConfig, concepts: ConceptSpace, size: int) -> None:
        super().__init__()
        self.loss_weights: dict[str, float] = {}

    def mix(self, concepts: Tensor, residual: Tensor) -> Tensor:
        """The (B, K + m) input of a label head."""
        return torch.cat([concepts, residual], dim=1)

    def penalties(self, concepts: Tensor, residual: Tensor) -> dict[str, Tensor]:
        return {}


class IterNorm(Disentangler):
    """ZCA whitening of concepts and residual together, by Newton's iteration (eq. 3)."""

    mean: Tensor
    whitening: Tensor

    def __init__(self, config: DisentanglerConfig, concepts: ConceptSpace, size: int) -> None:
        super().__init__(config, concepts, size)
        self.iterations = config.iterations
        self.register_buffer("mean", torch.zeros(concepts.count + size))
        self.register_buffer("whitening", torch.eye(concepts.count + size))

    def mix(self, concepts: Tensor, residual: Tensor) -> Tensor:
        joined = super().mix(concepts, residual)
        if not self.training:
            return (joined - self.mean) @ self.whitening
        batch = global_batch()
        mean = batch.mean(joined)
        centred = joined - mean
        whitening = self._inverse_root(batch.sum_over_ranks(centred.T @ centred) / batch.count(centred))
        self.mean.lerp_(mean.detach(), MOMENTUM)
        self.whitening.lerp_(whitening.detach(), MOMENTUM)
        return centred @ whitening

    def _inverse_root(self, covariance: Tensor) -> Tensor:
        # The coupled form gives the same iterates as P ← (3P − P³Σ)/2 without amplifying rounding errors.
        identity = torch.eye(len(covariance), dtype=covariance.dtype, device=covariance.device)
        covariance = covariance + VARIANCE_FLOOR * identity
        trace = covariance.trace()
        root, inverse_root = covariance / trace, identity
        for _ in range(self.iterations):
            correction = 1.5 * identity - 0.5 * inverse_root @ root
            root, inverse_root = root @ correction, correction @ inverse_root
        return inverse_root * trace.rsqrt()


class Decorrelation(Disentangler):
    """The summed squares of the cross-correlation (eq. 4, 5).

    The matrix is K × m, so every entry counts: the paper's "off-diagonal" would leave pairs unpenalised.
    """

    def __init__(self, config: DisentanglerConfig, concepts: ConceptSpace, size: int) -> None:
        super().__init__(config, concepts, size)
        self.loss_weights = {"decorrelation": config.weight_for(size)}

    def penalties(self, concepts: Tensor, residual: Tensor) -> dict[str, Tensor]:
        batch = global_batch()
        correlation = batch.sum_over_ranks(standardize(concepts).T @ residual) / batch.count(residual)
        return {"decorrelation": correlation.square().sum()}


class HSIC(Disentangler):
    """Ours: HSIC between a mixture of RBF kernels on the residual and a linear kernel on the concepts."""

    WEIGHT_PER_CONCEPT = 60

    def __init__(self, config: DisentanglerConfig, concepts: ConceptSpace, size: int) -> None:
        super().__init__(config, concepts, size)
        self.loss_weights = {"hsic": config.weight_for(size) * self.WEIGHT_PER_CONCEPT * concepts.count}

    def penalties(self, concepts: Tensor, residual: Tensor) -> dict[str, Tensor]:
        """A rank takes its own rows of the kernel matrix, against all columns. Concepts get no gradient."""
        batch, size = global_batch(), residual.shape[1]
        columns, centred = batch.gather(torch.cat([residual, concepts], 1)).tensor_split([size], 1)
        # Centring the concepts centres their kernel, which is all the centring that HSIC needs.
        centred = centred - centred.mean(0)
        norms = residual.square().sum(1, keepdim=True) + columns.square().sum(1)
        distances = torch.addmm(norms, residual, columns.T, alpha=-2)
        narrow, middle, wide = (torch.exp(distances / -width) for width in (size / 4, size, 4 * size))
        kernel = narrow + middle + wide
        hsic = (centred[batch.own] * (kernel @ centred)).sum() / (3 * kernel.numel())
        # By symmetry a sample's column has the gradient of its row, so no gradient need cross ranks.
        return {"hsic": 2 * hsic - hsic.detach()}


class CLUB(Disentangler):
    """The CLUB bound on mutual information (eq. 7, 8), in O(B) through the batch's moments.

    The critic learns from detached inputs and the bound uses detached weights, so one optimiser and one
    backward pass serve both.
    """

    LOG_VARIANCE_BOUND = 2.0  # wider lets an overconfident critic's bound swamp the task loss
    BERNOULLI_WEIGHT = 0.2  # that critic's logits are unbounded, and so is its estimate

    def __init__(self, config: DisentanglerConfig, concepts: ConceptSpace, size: int) -> None:
        super().__init__(config, concepts, size)
        self.gaussian = config.critic == "gaussian"
        if not (self.gaussian or concepts.all_binary):
            raise UserError(
                "A Bernoulli critic needs binary concepts, and this data has graded or continuous ones. "
                "Set model.disentangler.critic=gaussian."
            )
        inputs, outputs = (concepts.count, 2 * size) if self.gaussian else (size, concepts.count)
        self.critic = mlp(inputs, config.critic_size, outputs)
        scale = 1 if self.gaussian else self.BERNOULLI_WEIGHT
        self.loss_weights = {"club": config.weight_for(size) * scale, "critic": 1.0}

    def penalties(self, concepts: Tensor, residual: Tensor) -> dict[str, Tensor]:
        given, target = (concepts, residual) if self.gaussian else (residual, concepts)
        return {
            "club": self.bound(self._fixed_critic(given), target),
            "critic": self.critic_loss(self.critic(given.detach()), target.detach()),
        }

    def critic_loss(self, prediction: Tensor, target: Tensor) -> Tensor:
        """The mean negative log-likelihood, less its constant."""
        if not self.gaussian:
            total = functional.binary_cross_entropy_with_logits(prediction, target, reduction="sum")
            return total / len(target)
        mean, log_variance = self._gaussian(prediction)
        return 0.5 * ((target - mean).square() * torch.exp(-log_variance) + log_variance).sum(1).mean()

    def bound(self, prediction: Tensor, target: Tensor) -> Tensor:
        """The mean log-likelihood of matched pairs, less that of all pairs, in nats."""
        target_mean, target_variance = global_batch().moments(target)
        if not self.gaussian:
            return ((target - target_mean) * prediction).sum(1).mean()
        mean, log_variance = self._gaussian(prediction)
        all_pairs = target_variance + (target_mean - mean).square()
        return 0.5 * ((all_pairs - (target - mean).square()) * torch.exp(-log_variance)).sum(1).mean()

    def _fixed_critic(self, values: Tensor) -> Tensor:
        # By hand, because torch.func.functional_call's stand-in weights break ZeRO-3's hooks.
        for layer in self.critic if isinstance(self.critic, nn.Sequential) else [self.critic]:
            if isinstance(layer, nn.Linear):
                values = functional.linear(values, layer.weight.detach(), layer.bias.detach())
            else:
                values = layer(values)
        return values

    def _gaussian(self, prediction: Tensor) -> tuple[Tensor, Tensor]:
        mean, unbounded = prediction.chunk(2, dim=1)
        return mean, self.LOG_VARIANCE_BOUND * unbounded.tanh()


_BY_NAME = {
    "none": Disentangler,
    "iternorm": IterNorm,
    "decorrelation": Decorrelation,
    "club": CLUB,
    "hsic": HSIC,
}


def build_disentangler(config: DisentanglerConfig, concepts: ConceptSpace, size: int) -> Disentangler:
    """With no residual there is nothing to disentangle, whatever the name."""
    return _BY_NAME[config.name if size else "none"](config, concepts, size)
