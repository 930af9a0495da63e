"""The joint CBM of Koh et al. (2020) whose head reads logits."""

from typing import Literal

import torch
from pydantic import Field
from torch import Tensor, nn

from conceptry.shards.loading.batch import Batch
from conceptry.trainer.parts.annotations import Annotations
from conceptry.trainer.parts.contract import ConceptModel, Encoding, Intervention, ModelConfig, Output, Step
from conceptry.trainer.parts.task import Task


class LogitCBMConfig(ModelConfig):
    """The keys of `model.name=logitcbm`."""

    correction: Literal["percentile", "median"] = Field(
        "percentile",
        description="The logit that a correction writes. `percentile` takes the 5th or 95th percentile of "
        "the concept's training logits. `median` takes their median among the samples that lack it or have "
        "it, which suits concepts rarer than 5%.",
    )


class LogitCBM(ConceptModel):
    """A correction writes a logit that is typical of the value, which `calibrate` finds after training."""

    Config = LogitCBMConfig
    own_rows_only = True
    ends: Tensor  # (2, K) the logits that stand for absent and present

    def __init__(self, config: LogitCBMConfig, task: Task, width: int) -> None:
        super().__init__(config, task, width)
        self.correction, self.calibration_split = config.correction, "train"
        self.concept_layer = nn.Linear(width, self.concepts.count)
        self.head = nn.Linear(self.concepts.count, len(task.classes))
        self.register_buffer("ends", torch.tensor([[-5.0], [5.0]]).repeat(1, self.concepts.count))

    def calibrate(self, encoding: Encoding, annotations: Annotations) -> None:
        for column, logits in enumerate(encoding.concept_logits.T):
            self.ends[:, column] = logits.quantile(logits.new_tensor([0.05, 0.95]))
            for present in (0, 1) if self.correction == "median" else ():
                rows = annotations.known[:, column] & ((annotations.concepts[:, column] > 0.5) == present)
                if rows.any():
                    self.ends[present, column] = logits[rows].quantile(0.5)

    def encode(self, features: Tensor) -> Encoding:
        return Encoding(self.concept_layer(features), features[:, :0])

    def predict(self, encoding: Encoding, intervention: Intervention | None = None) -> Output:
        logits, activations = encoding.concept_logits, self.activations(encoding.concept_logits, intervention)
        if intervention is not None:
            logits = self._written(activations).where(self.concepts.touched(intervention.mask), logits)
        return Output(self.head(logits), self.concepts.to_data(activations))

    def logits_for(self, values: Tensor) -> Tensor:
        return self._written(self.concepts.from_data(values))

    def _written(self, activations: Tensor) -> Tensor:
        return self.ends[0].lerp(self.ends[1], activations).where(self.concepts.binary, activations)

    def losses(self, batch: Batch, step: Step) -> dict[str, Tensor]:
        encoding = self.encode(batch.inputs)
        return {
            "concept": step.criterion.concepts(encoding.concept_logits, batch),
            "label": step.criterion.label(self.predict(encoding).label_logits, batch),
        }
