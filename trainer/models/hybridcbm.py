"""The Hybrid CBM of Espinosa Zarlenga et al. (2022): a joint CBM beside units that no concept supervises."""

from typing import Literal

from pydantic import Field
from torch import Tensor, nn
from torch.nn import functional

from conceptry.trainer.models.logitcbm import LogitCBM, LogitCBMConfig
from conceptry.trainer.parts.contract import ConceptModel, Encoding, Intervention, Output
from conceptry.trainer.parts.idle import Conditions, Idle
from conceptry.trainer.parts.task import Task


class HybridCBMConfig(LogitCBMConfig):
    """The keys of `model.name=hybridcbm`."""

    extra_units: int = Field(15, ge=1, le=1024, description="Unsupervised units for each concept.")
    reads: Literal["logits", "probabilities"] = Field(
        "logits",
        description="What the head reads of the concepts. With `probabilities`, the unsupervised units pass "
        "through a leaky ReLU.",
    )

    def idle_keys(self, conditions: Conditions) -> dict[str, Idle]:
        idle = super().idle_keys(conditions)
        if self.reads == "probabilities":
            idle["model.correction"] = Idle("a correction writes a probability", "set model.reads=logits")
        return idle


class HybridCBM(LogitCBM):
    """The side channel is the unsupervised units."""

    Config = HybridCBMConfig
    own_rows_only = True

    def __init__(self, config: HybridCBMConfig, task: Task, width: int) -> None:
        super().__init__(config, task, width)
        self.reads_logits = config.reads == "logits"
        self.calibration_split = "train" if self.reads_logits else None
        self.extra_layer = nn.Linear(width, config.extra_units * self.concepts.count)
        self.extra = nn.ModuleDict(
            {"head": nn.Linear(self.extra_layer.out_features, len(task.classes), False)}
        )

    def encode(self, features: Tensor) -> Encoding:
        units = self.extra_layer(features)
        return Encoding(
            self.concept_layer(features), units if self.reads_logits else functional.leaky_relu(units)
        )

    def predict(self, encoding: Encoding, intervention: Intervention | None = None) -> Output:
        logits, concepts = super().predict(encoding, intervention)
        if not self.reads_logits:
            logits = self.head(self.activations(encoding.concept_logits, intervention))
        return Output(logits + self.extra["head"](encoding.side), concepts)

    def logits_for(self, values: Tensor) -> Tensor:
        return super().logits_for(values) if self.reads_logits else ConceptModel.logits_for(self, values)
