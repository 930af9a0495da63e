"""The concept-residual bottleneck model (Zabounidis et al. 2023): ŷ = f(g(x), r(x)), eq. 2."""

from typing import Self

from pydantic import Field, model_validator
from torch import Tensor, nn

from conceptry.shards.loading.batch import Batch
from conceptry.trainer.parts.annotations import Annotations
from conceptry.trainer.parts.contract import (
    ConceptModel,
    Encoding,
    Intervention,
    Output,
    SparseHeadConfig,
    Step,
)
from conceptry.trainer.parts.criterion import Criterion
from conceptry.trainer.parts.disentanglers import RESIDUAL_FLOOR, DisentanglerConfig, build_disentangler
from conceptry.trainer.parts.fitted_head import FITTED_HEAD, HEAD_PENALTY, FittedHead
from conceptry.trainer.parts.idle import (
    NO_FITTED_HEAD,
    NO_HEAD_LAYER,
    SPARSE_PENALTY,
    Conditions,
    Idle,
    all_idle,
)
from conceptry.trainer.parts.layers import MOST_UNITS, Standardizer, mlp, standardize
from conceptry.trainer.parts.task import Task


class CRBMConfig(SparseHeadConfig):
    """The keys of `model.name=crbm`."""

    residual_size: int = Field(
        32, ge=0, le=MOST_UNITS, description="Dimensions of the residual; 0 is a plain CBM."
    )
    hidden_size: int = Field(
        256, ge=0, le=MOST_UNITS, description="Hidden units in each branch; 0 is a linear map."
    )
    head_layers: int = Field(1, ge=1, le=100, description="Linear layers in the label head.")
    head_size: int = Field(50, ge=1, le=MOST_UNITS, description="Hidden units in a head of several layers.")
    dropout: float = Field(0.0, ge=0, lt=1, description="Share of the features dropped in training.")
    concept_scale: float = Field(
        1.0,
        gt=0,
        description="Multiplies the concepts before the head reads them. Above 1, the head learns to use "
        "them before the residual can take their place.",
    )
    joint_unknowns: bool = Field(
        False, description="Where a concept is unknown, let the label's loss train its prediction."
    )
    fitted_head: bool = Field(False, description=FITTED_HEAD)
    head_penalty: float = Field(0.003, gt=0, description=HEAD_PENALTY)
    disentangler: DisentanglerConfig = DisentanglerConfig()

    @model_validator(mode="after")
    def _sparse_reads_concepts_once(self) -> Self:
        if self.head_concepts and self.disentangler.name == "iternorm":
            raise ValueError("head_concepts needs another disentangler: iternorm mixes all concepts")
        return self

    def idle_keys(self, conditions: Conditions) -> dict[str, Idle]:
        idle = super().idle_keys(conditions) | self.disentangler.idle_keys()
        if self.residual_size == 0:
            no_residual = Idle("there is no residual to disentangle", "set model.residual_size above 0")
            idle |= all_idle("model.disentangler", DisentanglerConfig, no_residual)
        if conditions.all_known:
            idle["model.joint_unknowns"] = Idle("no concept is unknown in training")
        if self.head_layers == 1:
            idle["model.head_size"] = NO_HEAD_LAYER
        if self.head_concepts:
            idle["model.head_penalty"] = SPARSE_PENALTY
            idle["model.concept_scale"] = Idle("the sparse head alone reads the concepts")
            idle["model.fitted_head"] = Idle("a sparse head is always fitted", accepted=(True,))
        elif not self.fitted_head:
            idle["model.head_penalty"] = NO_FITTED_HEAD
        return idle


class CRBM(ConceptModel):
    """Training is semi-independent: the head and the disentangler get the true concepts, so no label
    gradient reaches the concept layer. Standardising the residual, dropout, `concept_scale` and
    `joint_unknowns` are ours."""

    Config = CRBMConfig
    own_rows_only = True

    def __init__(self, config: CRBMConfig, task: Task, width: int) -> None:
        super().__init__(config, task, width)
        count, size = self.concepts.count, config.residual_size
        self.sparse = bool(config.head_concepts)
        self.concept_scale = 0.0 if self.sparse else config.concept_scale  # only the sparse head reads them
        self.joint_unknowns = config.joint_unknowns
        self.dropout = nn.Dropout(config.dropout)
        self.concept_layer = mlp(width, config.hidden_size, count)
        self.residual_layer = None
        if size:
            # A bias before the standardiser would get only rounding noise as its gradient.
            self.residual_layer = nn.Sequential(
                mlp(width, config.hidden_size, size, bias=False), Standardizer(size, floor=RESIDUAL_FLOOR)
            )
        self.head = mlp(count + size, config.head_size, len(task.classes), layers=config.head_layers)
        self.fitted_head = None
        if config.fitted_head or self.sparse:
            self.fitted_head = FittedHead(task, config.head_penalty, config.head_sparsity)
        self.disentangler = build_disentangler(config.disentangler, self.concepts, size)
        self.loss_weights |= self.disentangler.loss_weights
        # HSIC's noise keeps a backbone from learning the concepts, and a fitted head seals without it there.
        self.penalty_spares_backbone = config.fitted_head and "hsic" in self.loss_weights

    def fit_annotations(self, training: Annotations, criterion: Criterion) -> None:
        if self.fitted_head is not None:
            self.fitted_head.fit(self.concepts, training, criterion.class_weights)

    def concept_head(self) -> FittedHead | None:
        return self.fitted_head if self.sparse else None

    def encode(self, features: Tensor) -> Encoding:
        features = self.dropout(features)
        residual = features[:, :0] if self.residual_layer is None else self.residual_layer(features)
        return Encoding(self.concept_layer(features), residual)

    def predict(self, encoding: Encoding, intervention: Intervention | None = None) -> Output:
        activations = self.activations(encoding.concept_logits, intervention)
        return Output(self._label_logits(activations, encoding.side), self.concepts.to_data(activations))

    def losses(self, batch: Batch, step: Step) -> dict[str, Tensor]:
        logits, residual = self.encode(batch.inputs)
        truth = self.true_activations(logits, batch, joint=self.joint_unknowns)
        return {
            "concept": step.criterion.concepts(logits, batch),
            "label": step.criterion.label(self._label_logits(truth, residual), batch),
            **self.disentangler.penalties(truth.detach(), self._penalised(residual, batch.inputs)),
        }

    def _penalised(self, residual: Tensor, features: Tensor) -> Tensor:
        """The residual as the penalty gets it."""
        if not (self.penalty_spares_backbone and features.requires_grad):
            return residual
        assert self.residual_layer is not None
        # Not through the standardiser, which would count the batch twice in its running statistics.
        return standardize(self.residual_layer[0](features.detach()), RESIDUAL_FLOOR)

    def _label_logits(self, activations: Tensor, residual: Tensor) -> Tensor:
        logits = self.head(self.disentangler.mix(activations * self.concept_scale, residual))
        return logits if self.fitted_head is None else logits + self.fitted_head(activations)
