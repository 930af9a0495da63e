"""A classifier with no bottleneck: the accuracy that a concept model is measured against."""

from typing import ClassVar

from pydantic import Field
from torch import Tensor, nn

from conceptry.shards.loading.batch import Batch
from conceptry.trainer.parts.contract import ConceptModel, Encoding, Intervention, ModelConfig, Output, Step
from conceptry.trainer.parts.layers import MOST_UNITS, mlp
from conceptry.trainer.parts.task import Task


class BlackBoxConfig(ModelConfig):
    """The keys of `model.name=blackbox`."""

    has_bottleneck: ClassVar[bool] = False

    hidden_size: int = Field(
        0, ge=0, le=MOST_UNITS, description="Hidden units before the label; 0 is a linear map."
    )
    dropout: float = Field(0.0, ge=0, lt=1, description="Share of the features dropped in training.")


class BlackBox(ConceptModel):
    """The side channel is the features. Concepts come from a linear probe that the label never sees."""

    Config = BlackBoxConfig
    own_rows_only = True

    def __init__(self, config: BlackBoxConfig, task: Task, width: int) -> None:
        super().__init__(config, task, width)
        self.dropout = nn.Dropout(config.dropout)
        self.head = mlp(width, config.hidden_size, len(task.classes))
        self.probe = nn.Linear(width, self.concepts.count)

    def encode(self, features: Tensor) -> Encoding:
        return Encoding(self.probe(features.detach() if self.training else features), self.dropout(features))

    def predict(self, encoding: Encoding, intervention: Intervention | None = None) -> Output:
        activations = self.activations(encoding.concept_logits, intervention)
        return Output(self.head(encoding.side), self.concepts.to_data(activations))

    def losses(self, batch: Batch, step: Step) -> dict[str, Tensor]:
        logits, features = self.encode(batch.inputs)
        return {
            "concept": step.criterion.concepts(logits, batch),
            "label": step.criterion.label(self.head(features), batch),
        }
