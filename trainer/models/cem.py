"""The concept embedding model of Espinosa Zarlenga et al. (2022)."""

from pydantic import Field
from torch import Tensor, nn
from torch.nn import functional

from conceptry.shards.loading.batch import Batch
from conceptry.trainer.parts.contract import ConceptModel, Encoding, Intervention, ModelConfig, Output, Step
from conceptry.trainer.parts.layers import MOST_UNITS
from conceptry.trainer.parts.task import Task


class CEMConfig(ModelConfig):
    """The keys of `model.name=cem`."""

    embedding_size: int = Field(
        16, ge=1, le=MOST_UNITS, description="Dimensions of each concept's two embeddings."
    )
    intervention_rate: float = Field(
        0.25, ge=0, le=1, description="Share of concepts replaced by their true values in training."
    )


class CEM(ConceptModel):
    """A concept's value mixes two embeddings of the input, for present and absent. The side channel is
    all the embeddings."""

    Config = CEMConfig
    own_rows_only = True

    def __init__(self, config: CEMConfig, task: Task, width: int) -> None:
        super().__init__(config, task, width)
        count, size = self.concepts.count, config.embedding_size
        self.intervention_rate = config.intervention_rate
        self.layout = (count, 2, size)
        self.embedding_layer = nn.Linear(width, count * 2 * size)
        self.scorer = nn.Linear(2 * size, 1)  # one for all concepts
        self.head = nn.Linear(count * size, len(task.classes))

    def encode(self, features: Tensor) -> Encoding:
        embeddings = functional.leaky_relu(self.embedding_layer(features))
        return Encoding(self.scorer(embeddings.unflatten(1, self.layout).flatten(2)).squeeze(2), embeddings)

    def predict(self, encoding: Encoding, intervention: Intervention | None = None) -> Output:
        activations = self.activations(encoding.concept_logits, intervention)
        mixed = self.mixed(encoding.side, activations)
        return Output(self.head(mixed.flatten(1)), self.concepts.to_data(activations))

    def mixed(self, embeddings: Tensor, activations: Tensor) -> Tensor:
        """(B, K, size)."""
        present, absent = embeddings.unflatten(1, self.layout).unbind(2)
        return absent + activations[:, :, None] * (present - absent)

    def losses(self, batch: Batch, step: Step) -> dict[str, Tensor]:
        encoding = self.encode(batch.inputs)
        output = self.predict(encoding, self._random_intervention(batch, self.intervention_rate))
        return {
            "concept": step.criterion.concepts(encoding.concept_logits, batch),
            "label": step.criterion.label(output.label_logits, batch),
        }
