"""EE-CBM: concept probabilities from energies trained with Langevin samples, gating concept features.

Equation numbers are those of the paper. docs/models.md lists our choices where it is silent.
"""

from typing import Literal

import torch
from pydantic import Field
from torch import Tensor, nn
from torch.nn import functional

from conceptry.shards.loading.batch import Batch
from conceptry.trainer.kernels import BackendUnavailable, ChainSettings, EnergyWeights, Sampler
from conceptry.trainer.parts.annotations import Annotations
from conceptry.trainer.parts.contract import ConceptModel, Encoding, Intervention, ModelConfig, Output, Step
from conceptry.trainer.parts.criterion import Criterion
from conceptry.trainer.parts.disentanglers import RESIDUAL_FLOOR, DisentanglerConfig, build_disentangler
from conceptry.trainer.parts.fitted_head import FITTED_HEAD, HEAD_PENALTY, FittedHead
from conceptry.trainer.parts.gates import GateKind, Gates
from conceptry.trainer.parts.global_batch import global_batch
from conceptry.trainer.parts.idle import NO_FITTED_HEAD, Conditions, Idle, all_idle
from conceptry.trainer.parts.layers import MOST_UNITS, GroupedReadout, standardize
from conceptry.trainer.parts.task import Task
from conceptry.utils.errors import UserError
from conceptry.utils.frozen import Frozen


class LangevinConfig(Frozen):
    """The keys under `model.langevin`: the chain that draws the energy loss's samples."""

    steps: int = Field(10, ge=1, le=10_000, description="Steps of the chain, T.")
    step_size: float = Field(0.01, gt=0, description="Step size λ, on standardised features.")
    noise_scale: float = Field(1.0, ge=0, description="Factor on the noise's √λ.")
    clip: float | None = Field(None, gt=0, description="Bound on each element of the energy's gradient.")
    backend: Literal["auto", "reference", "cpu", "cuda"] = Field(
        "auto",
        description="The code that runs the chain. `auto` takes the fastest that works. If you name one "
        "that cannot run, that is an error.",
    )
    form: Literal["auto", "direct", "hidden"] = Field(
        "auto",
        description="Run the chain on the features (`direct`) or on the hidden units (`hidden`). `auto` "
        "chooses by their sizes.",
    )
    precision: Literal["fp32", "bf16"] = Field(
        "fp32", description="The precision of the chain's matrix products on a GPU."
    )


class EECBMConfig(ModelConfig):
    """The keys of `model.name=eecbm`."""

    lambda_e: float = Field(0.1, ge=0, description="Weight of the energy loss; 0 also skips the chain.")
    lambda_mmd: float = Field(0.1, ge=0, description="Weight of the MMD loss.")
    feature_size: int = Field(16, ge=1, le=MOST_UNITS, description="Dimensions of each concept's feature, u.")
    energy_size: int = Field(16, ge=1, le=MOST_UNITS, description="Hidden units of each concept's energy, h.")
    energy_penalty: float = Field(0.1, ge=0, description="Weight of the squared energies in the energy loss.")
    probability_branch: bool = Field(
        True,
        description="False drops the energies, and reads each logit linearly from the concept's feature.",
    )
    gate: GateKind = Field(
        "thresholds",
        description="The gates of a graded concept. `thresholds` gives it one for each step of its scale, "
        "and `grades` one for each grade. `value` gives it a single gate, which is its z-score.",
    )
    context: bool = Field(
        True, description="Add the context z·W_z, a linear map of the features, to every concept."
    )
    intervention_rate: float = Field(
        0.0, ge=0, le=1, description="Share of concepts replaced by their true values in training."
    )
    unknown_hsic: float = Field(
        0.0,
        ge=0,
        description="Adds an `hsic` penalty where concept labels are missing. Its weight is this number "
        "times the ratio of unknown to known cells, which counts up to 30.",
    )
    fitted_head: bool = Field(False, description=FITTED_HEAD)
    head_penalty: float = Field(0.003, gt=0, description=HEAD_PENALTY)
    langevin: LangevinConfig = LangevinConfig()
    disentangler: DisentanglerConfig = DisentanglerConfig()

    def idle_keys(self, conditions: Conditions) -> dict[str, Idle]:
        idle = super().idle_keys(conditions) | self.disentangler.idle_keys()
        if not conditions.on_gpu or self.langevin.backend in ("reference", "cpu"):
            idle["model.langevin.precision"] = Idle("only the chain on CUDA has another precision")
        if not self.probability_branch:
            no_energies = Idle("there are no energies", "set model.probability_branch=true")
            idle |= all_idle("model.langevin", LangevinConfig, no_energies)
            idle |= {f"model.{key}": no_energies for key in ("lambda_e", "energy_size", "energy_penalty")}
        elif self.lambda_e == 0:
            no_chain = Idle("there is no energy loss, and so no chain", "set model.lambda_e above 0")
            idle |= all_idle("model.langevin", LangevinConfig, no_chain) | {"model.energy_penalty": no_chain}
        if self.disentangler.name not in ("none", "hsic"):
            idle["model.unknown_hsic"] = Idle(
                f"the disentangler is {self.disentangler.name}", "set model.disentangler.name to none or hsic"
            )
        if conditions.task and all(concept.kind != "graded" for concept in conditions.task.concepts):
            idle["model.gate"] = Idle("no concept is graded", accepted=())
        if not self.fitted_head:
            idle["model.head_penalty"] = NO_FITTED_HEAD
        return idle


class Energies(nn.Module):
    """E_k(z) = a_k · silu(W_k z + b_k) + c_k for all concepts at once (eq. 6)."""

    def __init__(self, width: int, count: int, size: int) -> None:
        super().__init__()
        self.hidden = nn.Linear(width, count * size)
        self.readout = GroupedReadout(count, size)

    def forward(self, features: Tensor) -> Tensor:
        return self.readout(functional.silu(self.hidden(features)))

    def chain_weights(self) -> EnergyWeights:
        scale = self.readout.weight.detach()
        return EnergyWeights(
            self.hidden.weight.detach(), self.hidden.bias.detach(), scale.flatten(), len(scale)
        )


def spread_anchors(count: int, size: int) -> Tensor:
    """Fixed unit vectors: orthonormal if they fit, and otherwise a random start made into a tight frame."""
    vectors = torch.randn(count, size, generator=torch.Generator().manual_seed(0), dtype=torch.float64)
    for _ in range(0 if vectors.is_meta else 20):
        left, _, right = torch.linalg.svd(vectors, full_matrices=False)
        vectors = functional.normalize(left @ right, dim=1)
    return vectors.float()


def _disentangler(config: EECBMConfig, task: Task, size: int) -> DisentanglerConfig:
    """Where a concept is unknown its gate gets the prediction, and the head leans on the features."""
    chosen, known = config.disentangler, max(task.known_share, 1 / 31)
    if chosen.name not in ("none", "hsic") or not (more := config.unknown_hsic * (1 - known) / known):
        return chosen
    return DisentanglerConfig(name="hsic", weight=more + chosen.weight_for(size) * (chosen.name == "hsic"))


class EECBM(ConceptModel):
    """The side channel is every concept's feature c′, followed by z·W_z."""

    Config = EECBMConfig
    own_rows_only = True
    anchors: Tensor

    def __init__(self, config: EECBMConfig, task: Task, width: int) -> None:
        super().__init__(config, task, width)
        count, size = self.concepts.count, config.feature_size
        self.config = config
        self.feature_width = count * size
        side_width = self.feature_width + (size if config.context else 0)
        self.side_layer = nn.Linear(width, side_width)  # eq. 5, and W_z
        self.energies = Energies(width, count, config.energy_size) if config.probability_branch else None
        self.readout = GroupedReadout(count, size) if self.energies is None else None
        self.gate_scale = nn.Parameter(torch.ones(1))  # w_p
        self.gate_mix = nn.Linear(size, size, bias=False)  # W_c
        self.gates = Gates(task.concepts, config.gate)
        self.head = nn.Linear(self.feature_width * self.gates.count, len(task.classes))
        self.fitted_head = FittedHead(task, config.head_penalty) if config.fitted_head else None
        self.disentangler = build_disentangler(
            _disentangler(config, task, side_width), self.concepts, side_width
        )
        self.register_buffer("anchors", spread_anchors(count, size))
        self.loss_weights |= {"energy": config.lambda_e, "mmd": config.lambda_mmd}
        self.loss_weights |= self.disentangler.loss_weights
        self.sampler: Sampler | None = None

    def fit_annotations(self, training: Annotations, criterion: Criterion) -> None:
        if self.fitted_head is not None:
            self.fitted_head.fit(self.concepts, training, criterion.class_weights)

    def prepare_kernels(self, device: torch.device) -> str | None:
        if self.energies is None or self.config.lambda_e == 0:
            return None
        langevin = self.config.langevin
        try:
            settings = ChainSettings(**langevin.model_dump(exclude={"backend"}))
            settings.form_for(self.energies.hidden.out_features, self.energies.hidden.in_features)
            self.sampler = Sampler(settings, langevin.backend, device)
        except ValueError as error:
            raise UserError(f"model.langevin: {error}") from error
        except BackendUnavailable as error:
            raise UserError(
                f"model.langevin.backend={langevin.backend} cannot run: {error}\nSet it to auto."
            ) from error
        return self.sampler.backend

    def encode(self, features: Tensor) -> Encoding:
        side = self.side_layer(features)
        if self.energies is not None:
            return Encoding(self.energies(features), side)
        assert self.readout is not None
        return Encoding(self.readout(side[:, : self.feature_width]), side)

    def predict(self, encoding: Encoding, intervention: Intervention | None = None) -> Output:
        activations = self.activations(encoding.concept_logits, intervention)
        side = encoding.side
        if self.config.disentangler.name == "iternorm":
            side = self.disentangler.mix(activations, side)[:, self.concepts.count :]
        values = self.concepts.to_data(activations)
        gates = self.gates(activations, values) * self.gate_scale
        gated = gates[:, :, :, None] * self.gate_mix(self._features(side))[:, :, None]  # eq. 8
        if self.config.context:
            gated = gated + side[:, None, None, self.feature_width :]
        logits = self.head(gated.flatten(1))
        if self.fitted_head is not None:
            logits = logits + self.fitted_head(activations)
        return Output(logits, values)

    def losses(self, batch: Batch, step: Step) -> dict[str, Tensor]:
        encoding = self.encode(batch.inputs)
        output = self.predict(encoding, self._random_intervention(batch, self.config.intervention_rate))
        terms = {
            "concept": step.criterion.concepts(encoding.concept_logits, batch),
            "label": step.criterion.label(output.label_logits, batch),
        }
        if self.energies is not None and self.config.lambda_e > 0:
            terms |= self._energy_terms(self.energies, encoding.concept_logits, batch, step)
        if self.config.lambda_mmd > 0:
            terms["mmd"] = self._mmd(self._features(encoding.side), batch)
        if self.disentangler.loss_weights:
            truth = self.true_activations(encoding.concept_logits, batch)
            side = encoding.side
            if self.config.disentangler.name == "none":
                # Only `unknown_hsic` is at work. Its noise would keep a backbone from learning the concepts.
                side = self.side_layer(batch.inputs.detach())
            terms |= self.disentangler.penalties(truth, standardize(side, RESIDUAL_FLOOR))
        return terms

    def _features(self, side: Tensor) -> Tensor:
        return side[:, : self.feature_width].unflatten(1, self.anchors.shape)

    def _energy_terms(
        self, energies: Energies, logits: Tensor, batch: Batch, step: Step
    ) -> dict[str, Tensor]:
        """Eq. 7, with our penalty on the energies' size, without which they drift from being logits."""
        if self.sampler is None:
            self.prepare_kernels(logits.device)
        sampler, weights = self.sampler, energies.chain_weights()
        assert sampler is not None
        start = batch.inputs.detach()
        samples = sampler(start, weights, seed=step.seed, step=step.index, sample_ids=batch.sample_id)
        of_data, of_samples = logits.mean(1), energies(samples).mean(1)
        size = of_data.square() + of_samples.square()
        return {
            "energy": (of_data - of_samples + self.config.energy_penalty * size).mean(),
            "energy/data": of_data.detach().mean(),
            "energy/samples": of_samples.detach().mean(),
        }

    def _mmd(self, features: Tensor, batch: Batch) -> Tensor:
        """Eq. 10 on normalised means. A graded concept counts as present above its training mean."""
        presence = self.concepts.from_data(batch.concepts)
        if not self.concepts.all_binary:
            presence = torch.where(self.concepts.binary, presence, presence > 0)
        presence = presence * batch.known
        sums = torch.cat([(presence[:, :, None] * features).sum(0), presence.sum(0)[:, None]], 1)
        sums = global_batch().sum_over_ranks(sums)
        directions, present = functional.normalize(sums[:, :-1], dim=1), sums[:, -1] > 0
        return ((directions - self.anchors).square().sum(1) * present).sum() / present.sum().clamp(min=1)
