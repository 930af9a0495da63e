"""The scores of `metrics.json` and the full audit, as they are stored."""

from typing import Literal

from pydantic import BaseModel, computed_field

from conceptry.trainer.metrics.statistics import Array, unpacked
from conceptry.trainer.metrics.table import METRICS, Figures


class Verdict(BaseModel):
    """Whether the label follows the concepts, in a word and in a sentence."""

    kind: Literal["uses", "partly_bypasses", "bypasses", "hides", "chance", "undecided"]
    sentence: str
    rests_on: str | None = None  # `wrong_concepts`, or where that is undefined `random_concepts`
    kept: float | None = None  # the share of the model's skill that survives those concepts
    kept_interval: tuple[float, float] | None = None
    beats_majority: bool | None = None  # whether its accuracy is clearly above that of the commonest class
    poor_threshold: bool = False  # whether its answers hide much of the skill that its ranking has
    caveat: str | None = None  # those two in words, with which `sentence` ends

    @computed_field  # type: ignore[prop-decorator]
    @property
    def flagged(self) -> bool:
        return self.kind in ("bypasses", "partly_bypasses", "hides")


class WithFigures(BaseModel, extra="allow"):
    """Beside its fields it has a figure for each entry of a table in `trainer.metrics.table`."""

    __pydantic_extra__: dict[str, float | None]

    @property
    def metrics(self) -> Figures:
        return self.__pydantic_extra__

    def __getitem__(self, name: str) -> float | None:
        """None also for a metric that is newer than the stored file."""
        return self.metrics.get(name)


class Scores(WithFigures):
    """Figures of `METRICS`."""

    samples: int
    baselines: dict[str, float | None]  # the best that one answer for all these samples scores
    groups: int | None = None  # such as patients, if the shards have them
    counts: dict[str, int] = {}  # by metric, the samples behind it
    chose_weights: bool = False  # whether this is the validation split that chose the model's weights
    gaps: str | None = None  # a sentence, if the missing cells predict the label
    verdict: Verdict | None = None
    labelled_by: str | None = None  # the model that labelled the concepts which this one learnt
    positive_class: str | None = None  # of two: the one that sensitivity, AUPRC and the threshold are about
    left_out: int = 0  # images of the split that the model has trained on; `samples` does not count them
    training_images_known: bool = True  # otherwise some of `samples` may have been trained on

    @property
    def overlap_sentence(self) -> str | None:
        """What a reader must know of this split and the training images."""
        sentences = []
        if self.left_out:
            sentences.append(
                f"{self.left_out:,} of {self.left_out + self.samples:,} images are left out of these scores, "
                "because the model or the run that it started from trained on identical ones."
            )
        if not self.training_images_known:
            sentences.append(
                "The model's training images are not all on record, so these scores may include some."
            )
        return " ".join(sentences) or None

    @property
    def remarks(self) -> list[str]:
        """All that a reader must know of this split before trusting its scores."""
        chosen = self.chose_weights and "Validation chose the weights, so its scores flatter the model."
        return [sentence for sentence in (chosen, self.overlap_sentence, self.gaps) if sentence]

    def baseline(self, name: str) -> float | None:
        return self.baselines.get(name)


class Leakage(WithFigures):
    """Figures of `LEAKAGE`."""

    samples: int
    shuffled: dict[str, float | None]


class ConceptScores(WithFigures):
    """Figures of `PER_CONCEPT`."""

    name: str
    group: str
    kind: str
    known: int
    positives: int | None = None  # of the known samples, those that have it, or a grade of it above 0


class ConceptLeakage(WithFigures):
    """Figures of `CONCEPT_LEAKAGE`."""

    samples: int


class ClassScores(WithFigures):
    """Figures of `PER_CLASS`."""

    name: str
    samples: int
    predicted_as: dict[str, int]  # its row of the confusion matrix, without the zeros


class Subgroup(WithFigures):
    """Figures of `PER_SUBGROUP`."""

    value: str
    samples: int
    interval: tuple[float, float]  # of its task accuracy
    intervals: dict[str, tuple[float, float]] = {}  # by metric; of every one, if it is ranked
    ranked: bool = False  # whether it is large enough to be compared with the others
    individuals: int | None = None  # how many groups of the shards, such as patients, it holds
    roc: list[tuple[float, float]] | None = None  # as an audit's


class Subgroups(BaseModel):
    """The scores for each value of one column or concept."""

    groups: list[Subgroup]
    ranked_by: str = "task_accuracy"
    worst: str | None  # the ranked value with the lowest such score; None unless two are ranked

    @property
    def sentence(self) -> str:
        score = METRICS[self.ranked_by].meaning
        if self.worst is None:
            return f"No group is called worst: fewer than two have enough samples to compare by {score}."
        (worst,) = (group for group in self.groups if group.value == self.worst)
        return f"The worst group by {score} is {worst.value}, at {worst[self.ranked_by]:.3f}."


class ConceptClassifier(BaseModel):
    """A classifier that reads the true concepts alone. A model with a side channel may beat it."""

    accuracy: float
    fitted_on: str | None  # None if that is unknown
    samples: int | None  # that it was fitted on
    scored: int | None = None  # the samples behind `accuracy`

    @property
    def title(self) -> str:
        if self.samples is None:
            return "classifier on true concepts"
        return f"classifier on true concepts, fitted on {self.samples:,} samples of {self.fitted_on}"


class RandomControl(BaseModel):
    """The same kind of head on random directions of the backbone's features."""

    accuracy: float
    directions: int
    effective_concepts: float
    samples: int  # that it was fitted on
    lead: float  # of the concepts over it
    lead_interval: tuple[float, float]

    @computed_field  # type: ignore[prop-decorator]
    @property
    def beaten(self) -> bool:
        return self.lead_interval[0] > 0


class ConceptHead(BaseModel):
    """A linear head on the concepts, without whatever a side channel adds."""

    effective_concepts: float
    accuracy: float
    sparse: bool
    control: RandomControl | None
    weights: dict[str, dict[str, float]]  # by class and concept, largest first; ten of a dense head's

    @property
    def sentence(self) -> str:
        uses = f"The head uses {self.effective_concepts:,.1f} concepts for each class"
        if (control := self.control) is None:
            return f"{uses}."
        both = (
            f"{uses} and scores {self.accuracy:.3f}; such a head on {control.directions:,} random "
            f"directions scores {control.accuracy:.3f}."
        )
        if control.beaten:
            return f"The concepts beat random ones. {both}"
        remedy = "Lower" if self.sparse else "Set"
        return (
            f"The concepts do no better than random ones, so this accuracy says nothing of their meaning. "
            f"{both} {remedy} model.head_concepts for a test that they can pass."
        )


class Curves(BaseModel):
    """Under `shares` the shares corrected, and under each policy and `bayes_control` the accuracies there."""

    samples: int
    cells: int | None = None  # samples times concepts
    correctable: int | None = None  # the cells with an annotation, which are all that a share of 1 corrects
    singly: dict[str, list[float]]
    by_group: dict[str, list[float]] | None


class Cost(BaseModel):
    """A model's size and the work of one prediction, with the machine that timed it."""

    parameters: int
    model_parameters: int
    flops: int
    latency_ms: float
    includes_backbone: bool
    hardware: str
    threads: int


class Audit(Scores):
    """All that `conceptry evaluate` measures. `subgroups` and `corrupted` are measured only on request."""

    intervals: dict[str, tuple[float, float]]  # by metric; a group of samples counts once
    chance: dict[str, float]  # by condition
    side_width: int
    leakage: Leakage | None
    curves: Curves
    concepts: list[ConceptScores]
    cost: Cost
    concept_classifier: ConceptClassifier | None
    concept_leakage: ConceptLeakage | None
    concept_head: ConceptHead | None
    classes: list[ClassScores]
    effect_samples: int | None  # behind each concept's effects and gain
    right_answers: dict[str, str]  # by condition, a bit for each sample in base64, to pair two runs
    group_starts: str | None = None  # the samples of those bits go group by group, and this marks each first
    roc: list[tuple[float, float]] | None = None  # of two classes: (1 - specificity, sensitivity)
    subgroups: dict[str, Subgroups] = {}  # by column
    corrupted: dict[str, Curves] = {}  # by level

    def group_numbers(self) -> Array | None:
        """For each bit of `right_answers`, its sample's group, from 0."""
        if self.group_starts is None:
            return None
        return unpacked(self.group_starts, self.samples).cumsum(dtype=int) - 1


class AuditedData(BaseModel):
    """The shards that an audit scored. For cached features, also what they were made from."""

    location: str
    source: str
    fingerprint: str
    features: str | None = None
    images_fingerprint: str | None = None
    seen_in_training: int | None = None  # how many were left out for that; None if it is unknown
    renamed: dict[str, str] = {}  # the model's name for one of theirs
    lacking_concepts: list[str] = []  # of the model; they count as unknown
    spare_concepts: list[str] = []  # theirs that matched none, if any of the model's is lacking

    @property
    def lacking_sentence(self) -> str | None:
        if not self.lacking_concepts:
            return None
        lacking, spare = (
            ", ".join(names[:20]) + ", ..." * (len(names) > 20)
            for names in (self.lacking_concepts, self.spare_concepts)
        )
        return (
            f"These data lack {len(self.lacking_concepts):,} of the model's concepts, which count as "
            f"unknown, and are neither scored nor corrected: {lacking}."
        ) + (f" If one of these is the same, pass --rename THEIRS=OURS: {spare}." if spare else "")


class RunAudit(Audit):
    """An audit of a run's stored model."""

    format_version: int
    split: str
    data: AuditedData
    model_sha256: str
