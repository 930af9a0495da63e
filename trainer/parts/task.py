"""What a model predicts: the concepts and classes, and how concept logits become values."""

import torch
from torch import Tensor, nn

from conceptry.shards.format.attributes import Attribute, attributes
from conceptry.shards.format.source import Concept
from conceptry.trainer.parts.positive import presumed_positive
from conceptry.utils.frozen import Frozen

_NEVER = -1e30  # a logit; minus infinity would give NaN where a concept has no other


class Task(Frozen):
    """The K concepts and the classes that a model predicts, in the order of its outputs.

    A model takes its sizes from them. The statistics are the training split's; scaling, loss weights and
    trivial baselines need them.

    Attributes:
        concepts: The concepts. Each value of a categorical concept counts as one.
        classes: The names of the classes.
        concept_mean: Each concept's mean over its known values. For a binary concept, that is its positive
            rate.
        concept_std: Each concept's standard deviation over its known values.
        class_counts: How many samples each class has.
        known_share: The share of the concept labels that are known.
        recurring_share: The share of the annotated samples whose concept vector at least five samples have.
        categorical: The groups of `concepts` whose members are the exclusive values of one concept.
        labelled_by: The model that scored the concepts, if they are phrases.
        scoring_recipe: Identifies that scoring, whose training split set the scores' scale.
        ordered: Whether the classes rise in order, as grades do.
        positive_class: The name of the positive one of two classes. If it is None, their names and counts
            decide.
    """

    concepts: tuple[Concept, ...]
    classes: tuple[str, ...]
    concept_mean: tuple[float, ...]
    concept_std: tuple[float, ...]
    class_counts: tuple[int, ...]
    known_share: float = 1.0
    recurring_share: float = 1.0
    categorical: tuple[str, ...] = ()
    labelled_by: str | None = None
    scoring_recipe: str | None = None
    ordered: bool = False
    positive_class: str | None = None

    @property
    def positive(self) -> int | None:
        """The place of the class that sensitivity and a threshold are about; None unless there are two."""
        if len(self.classes) != 2:
            return None
        if self.positive_class is None:
            return presumed_positive(self.classes, self.class_counts, ordered=self.ordered)
        return self.classes.index(self.positive_class)

    @property
    def attributes(self) -> list[Attribute]:
        """The concepts, with each categorical one as one."""
        return attributes(self.concepts, self.categorical)

    @property
    def categorical_columns(self) -> list[list[int]]:
        """For each categorical concept, the places of its values among `concepts`."""
        return [attribute.columns for attribute in self.attributes if attribute.values]


class ConceptSpace(nn.Module):
    """Converts between logits, the data's units, and the units that a label head reads.

    A binary concept's logit goes through a sigmoid, and heads read the probability. A graded or
    continuous concept's "logit" is its z-score, and heads read that. The values of a categorical concept
    count as binary, but their logits go through one softmax.
    """

    binary: Tensor  # (K,) bool
    yes_or_no: Tensor  # (K,) binary, and no value of a categorical concept
    graded: Tensor  # (K,) bool
    continuous: Tensor  # (K,) bool
    offset: Tensor  # (K,)
    scale: Tensor  # (K,)
    # Only where there are G categorical concepts, the widest of which has V values:
    categorical: Tensor  # (K,) bool
    members: Tensor  # (G, V) their columns
    padding: Tensor  # (G, V) bool
    places: Tensor  # (K,) each column's place in the flattened `members`

    def __init__(self, task: Task) -> None:
        super().__init__()
        binary = torch.tensor([concept.kind == "binary" for concept in task.concepts])
        mean, std = torch.tensor(task.concept_mean), torch.tensor(task.concept_std)
        self.count = len(task.concepts)
        self.all_binary = all(concept.kind == "binary" for concept in task.concepts)
        self.has_categorical = bool(task.categorical)
        self.has_graded = any(concept.kind == "graded" for concept in task.concepts)
        self.register_buffer("binary", binary, persistent=False)
        exclusive = torch.tensor([concept.group in task.categorical for concept in task.concepts])
        self.register_buffer("yes_or_no", binary & ~exclusive, persistent=False)
        for kind in ("graded", "continuous"):
            self.register_buffer(
                kind, torch.tensor([concept.kind == kind for concept in task.concepts]), persistent=False
            )
        self.register_buffer("offset", torch.where(binary, 0.0, mean), persistent=False)
        self.register_buffer("scale", torch.where(binary | (std == 0), 1.0, std), persistent=False)
        if groups := task.categorical_columns:
            widest = max(map(len, groups))
            places = {
                column: row * widest + place
                for row, columns in enumerate(groups)
                for place, column in enumerate(columns)
            }
            layout = {
                "categorical": [column in places for column in range(self.count)],
                "members": [columns + columns[:1] * (widest - len(columns)) for columns in groups],
                "padding": [[place >= len(columns) for place in range(widest)] for columns in groups],
                "places": [places.get(column, 0) for column in range(self.count)],
            }
            for name, values in layout.items():
                self.register_buffer(name, torch.tensor(values), persistent=False)

    def grouped(self, columns: Tensor, fill: float) -> Tensor:
        """(B, K) to the categorical concepts' (B, G, V)."""
        if columns.dtype == torch.bool:  # onnxruntime cannot fill those
            return self.grouped(columns.float(), fill) > 0
        return columns[..., self.members].masked_fill(self.padding, fill)

    def ungrouped(self, grouped: Tensor, others: Tensor) -> Tensor:
        """Back to (B, K), with `others` in the remaining columns."""
        if others.dtype == torch.bool:
            return self.ungrouped(grouped.float(), others.float()) > 0
        return torch.where(self.categorical, grouped.flatten(-2)[..., self.places], others)

    def activate(self, logits: Tensor) -> Tensor:
        """Logits to a head's units."""
        each = logits.sigmoid() if self.all_binary else torch.where(self.binary, logits.sigmoid(), logits)
        return (
            self.ungrouped(self.grouped(logits, _NEVER).softmax(-1), each) if self.has_categorical else each
        )

    def comparable(self, logits: Tensor) -> Tensor:
        """Logits that order samples as their values do: a categorical concept's become log-probabilities."""
        if not self.has_categorical:
            return logits
        return self.ungrouped(self.grouped(logits, _NEVER).log_softmax(-1), logits)

    def corrected(self, logits: Tensor, mask: Tensor, values: Tensor) -> Tensor:
        """A head's units, with `values` where `mask` is set.

        A categorical concept still sums to 1: its other values share what is left as the model would have
        them. Values that are all set, or that exceed 1, are scaled; if they are all 0, the prediction stays.
        """
        predicted = self.activate(logits)
        each = torch.where(mask, self.from_data(values), predicted)
        if not self.has_categorical:
            return each
        free = self.grouped(~mask, False)
        given = self.grouped(each, 0).clamp(min=0).masked_fill(free, 0)
        taken = given.sum(-1, keepdim=True)
        shares = self.grouped(logits, _NEVER).masked_fill(~free, _NEVER).softmax(-1) * free
        total = torch.where(free.any(-1, keepdim=True), taken.clamp(min=1), taken)
        scaled = (given + shares * (1 - taken).clamp(min=0)) / total.clamp(min=1e-30)
        return self.ungrouped(torch.where(total > 0, scaled, self.grouped(predicted, 0)), each)

    def touched(self, mask: Tensor) -> Tensor:
        """`mask`, widened to all the values of a categorical concept that it meets."""
        if not self.has_categorical:
            return mask
        grouped = self.grouped(mask, False)
        return self.ungrouped(grouped.any(-1, keepdim=True).expand_as(grouped), mask)

    def shared(self, draws: Tensor) -> Tensor:
        """Random numbers, the same for all the values of a categorical concept."""
        if not self.has_categorical:
            return draws
        grouped = self.grouped(draws, 0)
        return self.ungrouped(grouped[..., :1].expand_as(grouped), draws)

    def hardened(self, activations: Tensor) -> Tensor:
        """Binary concepts as 0 or 1, and categorical ones as their likeliest value."""
        each = torch.where(self.binary, activations > 0.5, activations)
        if not self.has_categorical:
            return each
        grouped = self.grouped(activations, -1)
        positions = torch.arange(grouped.shape[-1], device=grouped.device)
        return self.ungrouped(grouped.argmax(-1, keepdim=True) == positions, each)

    def rounded(self, activations: Tensor) -> Tensor:
        """Hardened, and with whole grades."""
        hard = self.hardened(activations)
        return (
            self.from_data(self.to_data(hard).round()).where(self.graded, hard) if self.has_graded else hard
        )

    def from_data(self, values: Tensor) -> Tensor:
        """The data's units to a head's."""
        return values if self.all_binary else (values - self.offset) / self.scale

    def to_data(self, activations: Tensor) -> Tensor:
        """A head's units to the data's."""
        return activations if self.all_binary else activations * self.scale + self.offset

    def values(self, logits: Tensor) -> Tensor:
        """Logits to the data's units: a probability, a grade or a measurement."""
        return self.to_data(self.activate(logits))
