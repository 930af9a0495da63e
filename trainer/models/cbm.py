"""The concept bottleneck model of Koh et al. (2020): the label is predicted from the concepts alone."""

from typing import Literal, Self

import torch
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
from conceptry.trainer.parts.fitted_head import FittedHead
from conceptry.trainer.parts.idle import NO_HEAD_LAYER, NO_HEAD_RATE, Conditions, Idle
from conceptry.trainer.parts.layers import MOST_UNITS, mlp
from conceptry.trainer.parts.task import Task


class CBMConfig(SparseHeadConfig):
    """The keys of `model.name=cbm`."""

    mode: Literal["independent", "sequential", "joint"] = Field(
        "independent",
        description="The head learns from true concepts (`independent`), from the finished concept layer's "
        "predictions (`sequential`), or together with that layer (`joint`).",
    )
    hard: bool = Field(
        False, description="The head reads binary concepts as 0 or 1. With `joint`, this is Bool-CBM."
    )
    concept_epochs: int = Field(
        10, ge=1, description="In `sequential` mode, how many of `train.epochs` train the concepts first."
    )
    hidden_size: int = Field(
        0, ge=0, le=MOST_UNITS, description="Hidden units before the concepts; 0 is a linear map."
    )
    head_layers: int = Field(1, ge=1, le=100, description="Linear layers in the label head.")
    head_size: int = Field(50, ge=1, le=MOST_UNITS, description="Hidden units in a head of several layers.")

    @model_validator(mode="after")
    def _sparse_is_linear(self) -> Self:
        if self.head_concepts and (self.mode == "joint" or self.head_layers > 1):
            raise ValueError("head_concepts needs head_layers=1, and the mode independent or sequential")
        return self

    def idle_keys(self, conditions: Conditions) -> dict[str, Idle]:
        idle = super().idle_keys(conditions)
        if self.mode != "sequential":
            idle["model.concept_epochs"] = Idle(
                f"the mode {self.mode} has a single stage", "set model.mode=sequential"
            )
        if self.head_layers == 1:
            idle["model.head_size"] = NO_HEAD_LAYER
        if self.head_concepts:
            fitted = Idle("a sparse head is fitted, and not trained", "set model.head_concepts=null")
            idle |= {"model.concept_epochs": fitted, "model.lambda_y": fitted, "train.head_lr": NO_HEAD_RATE}
        return idle


class CBM(ConceptModel):
    """The head reads probabilities in every mode, where Koh et al.'s joint model reads logits, so an
    intervention needs no percentile of the logits. `joint` mode is thus Fuzzy-CBM."""

    Config = CBMConfig
    own_rows_only = True
    class_weights: Tensor  # only beside a sparse head

    def __init__(self, config: CBMConfig, task: Task, width: int) -> None:
        super().__init__(config, task, width)
        self.mode, self.hard = config.mode, config.hard
        self.concept_layer = mlp(width, config.hidden_size, self.concepts.count)
        self.head: nn.Module
        if config.head_concepts:
            self.head = FittedHead(task, 0, config.head_sparsity)
            self.register_buffer("class_weights", torch.ones(len(task.classes)))
            self.calibration_split = "train" if config.mode == "sequential" else None
        else:
            self.head = mlp(
                self.concepts.count, config.head_size, len(task.classes), layers=config.head_layers
            )
            self.encoder_epochs = config.concept_epochs if config.mode == "sequential" else 0

    def fit_annotations(self, training: Annotations, criterion: Criterion) -> None:
        if isinstance(self.head, FittedHead):
            if criterion.class_weights is not None:
                self.class_weights.copy_(criterion.class_weights)
            self._fit_head(self.concepts.from_data(training.concepts), training)

    def calibrate(self, encoding: Encoding, annotations: Annotations) -> None:
        """A sequential sparse head is fitted again, on the finished layer's predictions."""
        all_known = annotations._replace(known=torch.ones_like(annotations.known))
        self._fit_head(self.activations(encoding.concept_logits), all_known)

    def _fit_head(self, activations: Tensor, annotations: Annotations) -> None:
        assert isinstance(self.head, FittedHead)
        values = self.concepts.to_data(self.concepts.hardened(activations) if self.hard else activations)
        self.head.fit(self.concepts, annotations._replace(concepts=values), self.class_weights)

    def concept_head(self) -> nn.Linear | FittedHead | None:
        return self.head if isinstance(self.head, nn.Linear | FittedHead) else None

    def encode(self, features: Tensor) -> Encoding:
        return Encoding(self.concept_layer(features), features[:, :0])

    def predict(self, encoding: Encoding, intervention: Intervention | None = None) -> Output:
        activations = self.activations(encoding.concept_logits, intervention)
        return Output(self._label_logits(activations), self.concepts.to_data(activations))

    def losses(self, batch: Batch, step: Step) -> dict[str, Tensor]:
        logits = self.concept_layer(batch.inputs)
        if self.mode == "independent":
            activations = self.true_activations(logits, batch)
        else:
            activations = self.activations(logits if self.mode == "joint" else logits.detach())
        return {
            "concept": step.criterion.concepts(logits, batch),
            "label": step.criterion.label(self._label_logits(activations), batch),
        }

    def _label_logits(self, activations: Tensor) -> Tensor:
        return self.head(self.concepts.hardened(activations) if self.hard else activations)
