"""Every metric's name, meaning, direction and format.

`metrics.json`, the terminal, the report, TensorBoard, `train.monitor` and searches all read `METRICS`, so a
new headline metric is one entry and one function.
"""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Literal, NamedTuple

import numpy as np

from conceptry.trainer.metrics.clinical import average_precision, quadratic_kappa, roc_points
from conceptry.trainer.metrics.concepts import ConceptColumn, ConceptCounts
from conceptry.trainer.metrics.statistics import Array, auroc, defined, macro_f1, nanmean, ratio, recalls

NO_ANSWER = -1
Figures = Mapping[str, float | None]  # by a metric's name; None where it is undefined
Terms = tuple[Array, Array]  # what each sample adds to a mean's numerator, and to its denominator


class Swap(NamedTuple):
    """The (N,) answers that the verdict compares. Each sample has a donor of another class."""

    unchanged: Array
    with_donor: Array  # from the donor's concepts and the sample's own side channel
    of_donor: Array  # from the donor's concepts and the donor's side channel
    concepts_alone: Array  # beside a random sample's side channel
    corrected: Array
    levelled: bool  # whether the logits were shifted first, because the model leans too far to some classes
    log_odds: tuple[Array, Array, Array] | None  # of two classes: behind the first three, of the second class


@dataclass(frozen=True)
class Predictions:
    """A model's answers on a split, or the trivial baseline's, beside the truth."""

    label: Array  # (N,)
    log_probabilities: Array  # (classes, N)
    # (N,) labels under each of `CONDITIONS`, with NO_ANSWER where a sample has no donor. One is absent if
    # no sample has, or if there is no side channel to swap. Where concepts are missing, there is also
    # `true_concepts_complete`, with an answer for the samples that lack none.
    predicted: Mapping[str, Array]
    concepts: Callable[[], Iterable[ConceptColumn]]  # one at a time, so that none is kept
    # (N,) whether a sample's true concepts are a vector of the model's book; NO_ANSWER if none is known.
    in_book: Array | None = None
    ordered: bool = False  # whether the classes are
    positive: int | None = None  # the positive one of two classes
    threshold: float | None = None  # on its probability, by which `predicted` was decided
    corrected_threshold: float | None = None  # the same with every concept corrected, if that has its own
    group: Array | None = None  # (N,) equal for the samples of one person, if the data says
    swap: Swap | None = None

    def take(self, rows: Array | slice) -> "Predictions":
        def concepts() -> Iterator[ConceptColumn]:
            for column in self.concepts():
                arrays = ("values", "ranking", "truth", "known")
                yield replace(column, **{name: getattr(column, name)[rows] for name in arrays})

        return replace(
            self,
            label=self.label[rows],
            log_probabilities=self.log_probabilities[:, rows],
            predicted={name: labels[rows] for name, labels in self.predicted.items()},
            concepts=concepts,
            in_book=None if self.in_book is None else self.in_book[rows],
            group=None if self.group is None else self.group[rows],
            swap=None,
        )

    def answers(self, condition: str) -> tuple[Array, Array]:
        """The predicted and the true labels of the samples that have an answer."""
        answered = self.predicted[condition] != NO_ANSWER
        return self.predicted[condition][answered], self.label[answered]

    def ranked(self) -> tuple[Array, Array]:
        """Of two classes: each sample's log-odds of the positive one, and whether that is its label."""
        assert self.positive is not None
        log_odds = self.log_probabilities[self.positive] - self.log_probabilities[1 - self.positive]
        return log_odds, self.label == self.positive

    def rankings(self) -> Iterator[tuple[Array, Array]]:
        """For each class: scores that order the samples, and which of them have it. Of two classes the
        log-odds serve for both, since a probability near 1 rounds to it."""
        rows = self.log_probabilities
        if len(rows) == 2:
            return iter([(rows[1] - rows[0], self.label == 1)])
        return ((scores, self.label == label) for label, scores in enumerate(rows))

    def roc(self) -> list[tuple[float, float]] | None:
        return None if self.positive is None else roc_points(*self.ranked())

    @cached_property
    def concept_counts(self) -> ConceptCounts:
        return ConceptCounts(len(self.label), self.concepts())


@dataclass(frozen=True)
class Metric:
    """A headline figure: its key in `metrics.json`, its words in tables, and how it is computed."""

    name: str
    title: str  # a table's heading
    meaning: str  # the same in a sentence
    direction: Literal["max", "min"] | None  # which end is better; None for a setting, which is no score
    compute: Callable[[Predictions], float]  # NaN where it is undefined
    format: str = ".3f"
    in_report: bool = True
    limits: tuple[float, float] = (0, 1)  # of its values, and so of its interval
    counted: Callable[[Predictions], Array] | None = None  # for each sample, unless all or a `Mean` says

    def samples(self, predictions: Predictions) -> int:
        """How many are behind the figure."""
        if isinstance(self.compute, Mean) and (terms := self.compute.terms(predictions)):
            return int(np.count_nonzero(terms[1]))
        return int(np.count_nonzero(self.counted(predictions))) if self.counted else len(predictions.label)


@dataclass(frozen=True)
class Mean:
    """Computes a metric that is a mean over samples or cells. `terms` is None where it does not apply."""

    terms: Callable[[Predictions], Terms | None]

    def __call__(self, predictions: Predictions) -> float:
        terms = self.terms(predictions)
        return math.nan if terms is None else ratio(*(part.sum(dtype=float) for part in terms))


def _of_each(values: Array) -> Terms:
    return values, np.ones(len(values))


def _accuracy(condition: str) -> Mean:
    def terms(predictions: Predictions) -> Terms | None:
        predicted = predictions.predicted.get(condition)
        return None if predicted is None else (predicted == predictions.label, predicted != NO_ANSWER)

    return Mean(terms)


def _gain(condition: str) -> Mean:
    """The accuracy under a condition, less the plain one of the same samples."""

    def terms(predictions: Predictions) -> Terms | None:
        if (corrected := _accuracy(condition).terms(predictions)) is None:
            return None
        right, answered = corrected
        before = answered & (predictions.predicted["task_accuracy"] == predictions.label)
        return right.astype(float) - before, answered

    return Mean(terms)


def _balanced_accuracy(predictions: Predictions) -> float:
    classes = len(predictions.log_probabilities)
    return nanmean(recalls(predictions.predicted["task_accuracy"], predictions.label, classes))


@Mean
def _top5_accuracy(predictions: Predictions) -> Terms | None:
    """Ties count against the true class."""
    if len(predictions.log_probabilities) <= 5:
        return None
    of_true_class = predictions.log_probabilities[predictions.label, np.arange(len(predictions.label))]
    rank = sum(~(row < of_true_class) for row in predictions.log_probabilities)
    return _of_each(np.asarray(rank) <= 5)


def _task_auroc(predictions: Predictions) -> float:
    return nanmean(auroc(*ranking) for ranking in predictions.rankings())


def _task_f1(predictions: Predictions) -> float:
    classes = len(predictions.log_probabilities)
    return macro_f1(predictions.predicted["task_accuracy"], predictions.label, classes)


@Mean
def _task_loss(predictions: Predictions) -> Terms:
    of_true_class = predictions.log_probabilities[predictions.label, np.arange(len(predictions.label))]
    return _of_each(-of_true_class.astype(float))


@Mean
def _task_mae(predictions: Predictions) -> Terms | None:
    """In steps from one class to the next."""
    if not predictions.ordered:
        return None
    return _of_each(np.abs(predictions.predicted["task_accuracy"] - predictions.label))


def _task_kappa(predictions: Predictions) -> float:
    if not predictions.ordered:
        return math.nan
    return quadratic_kappa(predictions.predicted["task_accuracy"], predictions.label)


def _task_auprc(predictions: Predictions) -> float:
    return math.nan if predictions.positive is None else average_precision(*predictions.ranked())


def _recall(*, of_positive: bool) -> Mean:
    def terms(predictions: Predictions) -> Terms | None:
        if predictions.positive is None:
            return None
        of_class = (predictions.label == predictions.positive) == of_positive
        return of_class & (predictions.predicted["task_accuracy"] == predictions.label), of_class

    return Mean(terms)


def _corrected_threshold(predictions: Predictions) -> float:
    return predictions.corrected_threshold or math.nan


def _threshold(predictions: Predictions) -> float:
    return predictions.threshold or math.nan


@Mean
def _concept_accuracy(predictions: Predictions) -> Terms:
    counts = predictions.concept_counts
    return counts.judged - counts.wrong, counts.judged


def _judged(predictions: Predictions) -> Array:
    return predictions.concept_counts.judged


def _concept_auroc(predictions: Predictions) -> float:
    return nanmean(predictions.concept_counts.aurocs)


def _concept_f1(predictions: Predictions) -> float:
    return nanmean(predictions.concept_counts.f1s)


def _attribute_f1(predictions: Predictions) -> float:
    counts = predictions.concept_counts
    return nanmean(counts.macro_f1s) if counts.has_categorical else math.nan


@Mean
def _book_coverage(predictions: Predictions) -> Terms | None:
    in_book = predictions.in_book
    return None if in_book is None else (in_book == 1, in_book != NO_ANSWER)


def _concept_rmse(predictions: Predictions) -> float:
    return ratio(predictions.concept_counts.squared_error.sum(), _measured(predictions).sum()) ** 0.5


def _measured(predictions: Predictions) -> Array:
    return predictions.concept_counts.measured


@Mean
def _all_concepts_right(predictions: Predictions) -> Terms:
    judged = _judged(predictions) > 0
    return judged & (predictions.concept_counts.wrong == 0), judged


_SIZE, _SIGNED = (0, math.inf), (-1, 1)
# fmt: off
METRICS = {metric.name: metric for metric in (
    Metric("task_accuracy", "Task accuracy", "task accuracy", "max", _accuracy("task_accuracy")),
    Metric("balanced_accuracy", "Balanced accuracy", "balanced accuracy", "max", _balanced_accuracy),
    Metric("top5_accuracy", "Top-5 accuracy", "top-5 accuracy", "max", _top5_accuracy),
    Metric("task_auroc", "Task AUROC", "task AUROC", "max", _task_auroc),
    Metric("task_f1", "Task F1", "task F1", "max", _task_f1),
    Metric("task_auprc", "Task AUPRC", "task AUPRC", "max", _task_auprc),
    Metric("sensitivity", "Sensitivity", "sensitivity", "max", _recall(of_positive=True)),
    Metric("specificity", "Specificity", "specificity", "max", _recall(of_positive=False)),
    Metric("threshold", "Threshold", "threshold", None, _threshold, "#.3g"),
    Metric("corrected_threshold", "Corrected threshold", "threshold with the true concepts", None,
           _corrected_threshold, "#.3g", in_report=False),
    Metric("task_mae", "Task MAE", "mean absolute error", "min", _task_mae, limits=_SIZE),
    Metric("task_kappa", "Quadratic kappa", "quadratic kappa", "max", _task_kappa, limits=_SIGNED),
    Metric("task_loss", "Task loss", "task loss", "min", _task_loss, in_report=False, limits=_SIZE),
    Metric("concept_accuracy", "Concept accuracy", "concept accuracy", "max", _concept_accuracy),
    Metric("concept_auroc", "Concept AUROC", "concept AUROC", "max", _concept_auroc, counted=_judged),
    Metric("concept_f1", "Concept F1", "concept F1", "max", _concept_f1, counted=_judged),
    Metric("attribute_f1", "Attribute F1", "attribute F1", "max", _attribute_f1, counted=_judged),
    Metric("concept_rmse", "Concept RMSE", "concept RMSE", "min", _concept_rmse, limits=_SIZE,
           counted=_measured),
    Metric("all_concepts_right", "All concepts right", "all concepts right", "max", _all_concepts_right),
    Metric("book_coverage", "In the book", "concept vectors in the book", "max", _book_coverage),
    Metric("true_concepts", "True concepts", "accuracy with the true concepts", "max",
           _accuracy("true_concepts")),
    Metric("correction_gain", "Gain from corrections", "gain from corrections", "max",
           _gain("true_concepts"), "+.3f", limits=_SIGNED),
    Metric("true_concepts_complete", "True concepts, all known",
           "accuracy with the true concepts, if all known", "max", _accuracy("true_concepts_complete")),
    Metric("correction_gain_complete", "Gain, all known", "gain from corrections, if all known", "max",
           _gain("true_concepts_complete"), "+.3f", limits=_SIGNED),
    Metric("wrong_concepts", "Wrong concepts", "accuracy with concepts that rule the label out", "min",
           _accuracy("wrong_concepts")),
    Metric("random_concepts", "Random concepts", "accuracy with another sample's concepts", "min",
           _accuracy("random_concepts")),
    Metric("random_residual", "Random side channel", "accuracy with another sample's side channel", "max",
           _accuracy("random_residual")),
)}
# fmt: on
# The metrics that are the label's accuracy, as it is and under each intervention.
CONDITIONS = ("task_accuracy", "true_concepts", "wrong_concepts", "random_concepts", "random_residual")

# The headings of the audit's further figures.
LEAKAGE = {
    "cross_correlation": "Cross-correlation",
    "largest_correlation": "Largest correlation",
    "club": "CLUB (nats)",
    "probe_auroc": "Probe AUROC",
    "probe_r2": "Probe R²",
}
PER_CONCEPT = {
    "mean": "Mean value",
    "accuracy": "Accuracy",
    "baseline_accuracy": "Trivial accuracy",
    "auroc": "AUROC",
    "f1": "F1",
    "macro_f1": "Macro F1",
    "calibration_error": "Calibration error",
    "rmse": "RMSE",
    "causal_effect": "Causal effect",
    "changes_label": "Changes the label",
    "gain": "Gain if corrected",
}
PER_CLASS = {"recall": "Recall", "precision": "Precision", "f1": "F1"}
CONCEPT_LEAKAGE = {
    "ctl": "Label in the concepts (CTL)",
    "icl": "Concepts in each other (ICL)",
    "ois": "Oracle impurity (OIS)",
    "nis": "Niche impurity (NIS)",
}
PER_SUBGROUP = (
    "task_accuracy",
    "balanced_accuracy",
    "task_auroc",
    "task_auprc",
    "sensitivity",
    "specificity",
    "task_mae",
    "task_kappa",
    "true_concepts",
    "concept_accuracy",
    "attribute_f1",
)


def measure(predictions: Predictions) -> dict[str, float | None]:
    return {name: defined(metric.compute(predictions)) for name, metric in METRICS.items()}
