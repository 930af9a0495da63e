"""The interface between a concept model and the training loop and evaluator."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple, Self

import torch
from pydantic import Field, model_validator
from torch import Tensor, nn

from conceptry.shards.loading.batch import Batch
from conceptry.trainer.parts.annotations import Annotations
from conceptry.trainer.parts.criterion import Criterion, all_known_on_cpu
from conceptry.trainer.parts.fitted_head import FittedHead
from conceptry.trainer.parts.global_batch import GlobalBatch, global_batch
from conceptry.trainer.parts.idle import Conditions, Idle
from conceptry.trainer.parts.layers import MOST_UNITS
from conceptry.trainer.parts.sparse_head import Sparsity
from conceptry.trainer.parts.task import ConceptSpace, Task
from conceptry.utils.frozen import Frozen

CALIBRATION_SPLIT = "calibration"  # the half of `val` that no score includes


class Encoding(NamedTuple):
    """What `encode` makes of B samples' features, for K concepts. `predict` reads nothing else of them.

    Attributes:
        concept_logits: (B, K). For a graded or continuous concept, this is its z-score.
        side: (B, S). The side channel, which is all that reaches the label without passing through a
            concept's value. S may be 0.
    """

    concept_logits: Tensor
    side: Tensor


class Intervention(NamedTuple):
    """Corrections: values that take the place of some predicted concepts.

    Attributes:
        mask: (B, K) bool. It marks the concepts to replace.
        values: (B, K), in the data's units and never logits. They are ignored outside the mask.
    """

    mask: Tensor
    values: Tensor


class Output(NamedTuple):
    """What `predict` answers.

    Attributes:
        label_logits: (B, classes).
        concepts: (B, K), in the data's units, after the intervention.
    """

    label_logits: Tensor
    concepts: Tensor


class HeadMixture(NamedTuple):
    """A label whose probabilities are a weighted mean of one linear head's, on M vectors of concepts."""

    weights: Tensor  # (B, M)
    activations: Tensor  # (B, M, K) in a head's units
    slopes: Tensor  # (classes, K)
    offsets: Tensor  # (B, classes) the head's bias, and what the side channel adds


@dataclass(frozen=True, slots=True)
class Step:
    """What the loop tells a model about the current training step.

    Attributes:
        criterion: The losses `label(logits, batch)` and `concepts(logits, batch)`, with the run's weights.
            They leave out unknown concepts and missing labels.
        seed: The run's seed.
        index: How many steps came before this one.
        progress: The share of the run's schedule that is done.
    """

    criterion: Criterion
    seed: int = 0
    index: int = 0
    progress: float = 0.0

    @property
    def global_batch(self) -> GlobalBatch:
        """Statistics and random draws over all ranks' rows, for a model with `own_rows_only`."""
        return global_batch()


class ModelConfig(Frozen):
    """The `model.*` keys that every model has. A model adds its own as the fields of a subclass.

    Attributes:
        name: Which model to train.
        lambda_c: The weight of the mean concept loss. None means the number of concepts.
        lambda_y: The weight of the label loss.
        has_bottleneck: No key, but a class attribute. It is False for a baseline whose label ignores the
            concepts. Reports compare the other models with that one.
    """

    has_bottleneck: ClassVar[bool] = True

    name: str = Field(description="Which model to train.")
    lambda_c: float | None = Field(
        None, ge=0, description="Weight of the mean concept loss. Null means the number of concepts."
    )
    lambda_y: float = Field(1.0, ge=0, description="Weight of the label loss.")

    @property
    def calibrates_on_validation(self) -> bool:
        """If so, `calibrate` sees half of the validation split, and only the other half is scored."""
        return False

    def idle_keys(self, conditions: Conditions) -> dict[str, Idle]:
        """The keys, of any section, that would do nothing beside these values. A user who sets one is
        refused."""
        if self.lambda_c == 0:
            return {"train.concept_weights": Idle("model.lambda_c=0 turns the concept loss off")}
        return {}


class SparseHeadConfig(ModelConfig):
    """The keys of a model whose head can be fitted with few concepts for each class."""

    head_concepts: int | None = Field(
        None,
        ge=1,
        le=MOST_UNITS,
        description="Fit a sparse head, in which a class uses this many concepts on average. Null lets "
        "every class use them all.",
    )
    head_exchanges: bool = Field(
        False,
        description="Swap a sparse head's concepts for others while that fits better. The new ones may be "
        "harder to interpret.",
    )

    @model_validator(mode="after")
    def _exchanges_need_a_sparse_head(self) -> Self:
        if self.head_exchanges and not self.head_concepts:
            raise ValueError("head_exchanges needs head_concepts")
        return self

    @property
    def head_sparsity(self) -> Sparsity | None:
        return Sparsity(self.head_concepts, self.head_exchanges) if self.head_concepts else None


class ConceptModel(nn.Module, ABC):
    """A model from standardised features to concepts and a label.

    A subclass writes `encode`, `predict` and `losses`. The other methods are hooks, whose defaults suit a
    plain model, and helpers. Code outside a model learns what it needs from these, never from the class.

    By default `losses` sees the whole global batch, with torch's random generator seeded by the step, so
    batch statistics and random draws need no care for ranks. Every parameter must take part in every step.
    Parameters under a submodule named `head` or `critic` learn at `train.head_lr`.

    Args:
        config: The run's `model.*` keys, as an instance of `Config`.
        task: The concepts and classes to predict.
        width: How many features the backbone gives for each image.

    Attributes:
        Config: The subclass of `ModelConfig` whose fields are this model's keys.
        own_rows_only: If set, `losses` gets one rank's rows. Each term must then be a mean over those rows,
            or the same on all ranks, and `step.global_batch` gives statistics and random draws. Each subclass
            must set it for itself.
        sized_by_annotations: The names of tensors whose size `fit_annotations` decides, so that
            `train.init_from` cannot match their entries.
        concept_blocks: The submodules whose outputs list all the concepts several times over, such as means
            and then variances, and how many times. `train.init_from` matches the concepts within each block.
        concepts: Converts between logits, the data's units, and the units that a label head reads.
        loss_weights: The weight of each term of `losses`. The total is their weighted sum. A term with no
            weight must be detached, and is only logged.
        encoder_epochs: If above 0, all but the head trains for this many epochs, and then the head alone.
        encoder_share: The same, as a share of the run's epochs.
        calibration_split: If set, `calibrate` sees samples of this split once the weights are chosen.
    """

    Config: ClassVar[type[ModelConfig]] = ModelConfig
    own_rows_only: ClassVar[bool] = False
    sized_by_annotations: ClassVar[tuple[str, ...]] = ()
    concept_blocks: ClassVar[Mapping[str, int]] = {}

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        cls.own_rows_only = vars(cls).get("own_rows_only", False)  # a subclass may add batch statistics

    def __init__(self, config: ModelConfig, task: Task, width: int) -> None:
        super().__init__()
        self.concepts = ConceptSpace(task)
        lambda_c = self.concepts.count if config.lambda_c is None else config.lambda_c
        self.loss_weights: dict[str, float] = {"concept": lambda_c, "label": config.lambda_y}
        self.encoder_epochs = 0
        self.encoder_share = 0.0
        self.calibration_split = CALIBRATION_SPLIT if config.calibrates_on_validation else None

    @abstractmethod
    def encode(self, features: Tensor) -> Encoding:
        """From (B, width) features. The audit encodes once, and then calls `predict` many times."""

    @abstractmethod
    def predict(self, encoding: Encoding, intervention: Intervention | None = None) -> Output:
        """The label, with the intervention's values in place of the concepts that it names."""

    @abstractmethod
    def losses(self, batch: Batch, step: Step) -> dict[str, Tensor]:
        """Named scalar terms, unweighted. `batch.inputs` holds the features."""

    def forward(self, batch: Batch, step: Step) -> dict[str, Tensor]:
        # ZeRO-3 gathers a module's weights only around its forward.
        return self.losses(batch, step)

    def fit_annotations(self, training: Annotations, criterion: Criterion) -> None:
        """Called once, before a run's first step, with training samples in random order."""

    def calibrate(self, encoding: Encoding, annotations: Annotations) -> None:
        """Called on the CPU, in evaluation mode, before the final model is stored."""

    def correction_priorities(self, encoding: Encoding, done: Intervention) -> Tensor | None:
        """(B, K) for a model with its own order of correction: which concepts to ask for after `done`."""
        return None

    def concept_head(self) -> nn.Linear | FittedHead | None:
        """If concepts reach the label through this linear map alone, the audit counts its weights."""
        return None

    def head_mixture(self, encoding: Encoding, intervention: Intervention | None) -> HeadMixture | None:
        """If `predict` averages a linear head over vectors of concepts, contributions follow that form."""
        return None

    def typical_mixture(self, typical: Encoding) -> HeadMixture | None:
        """The mixture for an image of which nothing is known. `typical` has the concepts' training means."""
        return self.head_mixture(typical, None)

    def logits_for(self, values: Tensor) -> Tensor:
        """The concept logits that stand for these values, which are in the data's units."""
        space, shares = self.concepts, values.clamp(1e-7, 1 - 1e-7)
        others = shares.log().where(space.binary, space.from_data(values))
        return shares.logit().where(space.yes_or_no, others)

    def marginal_logits(self, logits: Tensor) -> Tensor:
        """Of each concept on its own, for a model whose concepts depend on each other."""
        return logits

    def concept_values(self, logits: Tensor) -> Tensor:
        """What the model says of each concept, in the data's units."""
        return self.concepts.values(self.marginal_logits(logits))

    def in_book(self, concepts: Tensor, known: Tensor) -> Tensor | None:
        """(B,) for a model with a book of concept vectors: whether one agrees with a row's known cells."""
        return None

    def prepare_kernels(self, device: torch.device) -> str | None:
        """Called once before training; returns the name of the kernel back end, if the model has one."""
        return None

    def activations(self, logits: Tensor, intervention: Intervention | None = None) -> Tensor:
        """The concepts as a head reads them: predicted, except where the intervention replaces them."""
        if intervention is None:
            return self.concepts.activate(logits)
        return self.concepts.corrected(logits, *intervention)

    def true_activations(self, logits: Tensor, batch: Batch, *, joint: bool = False) -> Tensor:
        """The true concepts, with the prediction where one is unknown. No gradient reaches `logits`, unless
        `joint` is set."""
        if all_known_on_cpu(batch):
            return self.concepts.from_data(batch.concepts)
        predicted = logits if joint else logits.detach()
        return self.activations(predicted, Intervention(batch.known, batch.concepts))

    def _random_intervention(self, batch: Batch, rate: float) -> Intervention | None:
        """Corrects each known concept with probability `rate`."""
        if rate == 0:
            return None
        draws = self.concepts.shared(global_batch().rand_like(batch.concepts))
        return Intervention(batch.known & (draws < rate), batch.concepts)


def sparsity_of(model: ConceptModel) -> Sparsity | None:
    """Of its `concept_head`, if that is sparse."""
    head = model.concept_head()
    return head.sparsity if isinstance(head, FittedHead) else None
