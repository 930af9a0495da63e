"""Every metric's name, meaning, direction and format.

`metrics.json`, the terminal, the report, TensorBoard, `train.monitor` and searches all read `METRICS`, so a
new headline metric is one entry and one function.
"""

import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Literal

import numpy as np

from conceptry.trainer.metrics.clinical import average_precision, quadratic_kappa, roc_points
from conceptry.trainer.metrics.concepts import ConceptColumn, ConceptCounts
from conceptry.trainer.metrics.statistics import Array, auroc, defined, macro_f1, nanmean, ratio, recalls

NO_ANSWER = -1
Figures = Mapping[str, float | None]  # by a metric's name; None where it is undefined


@dataclass(frozen=True)
class Predictions:
    """A model's answers on a split, or the trivial baseline's, beside the truth."""

    label: Array  # (N,)
    log_probabilities: Array  # (classes, N)
    # (N,) labels under each of `CONDITIONS`, with NO_ANSWER where a sample has no donor. One is absent if
    # no sample has, or if there is no side channel to swap.
    predicted: Mapping[str, Array]
    concepts: Callable[[], Iterable[ConceptColumn]]  # one at a time, so that none is kept
    in_book: Array | None = None  # (N,) whether a sample's true concepts are a vector of the model's book
    ordered: bool = False  # whether the classes are
    positive: int | None = None  # the positive one of two classes
    threshold: float | None = None  # on its probability, by which `predicted` was decided

    def answers(self, condition: str) -> tuple[Array, Array]:
        """The predicted and the true labels of the samples that have an answer."""
        answered = self.predicted[condition] != NO_ANSWER
        return self.predicted[condition][answered], self.label[answered]

    def ranked(self) -> tuple[Array, Array]:
        """Of two classes: each sample's log-odds of the positive one, and whether that is its label."""
        assert self.positive is not None
        log_odds = self.log_probabilities[self.positive] - self.log_probabilities[1 - self.positive]
        return log_odds, self.label == self.positive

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


def _accuracy(condition: str) -> Callable[[Predictions], float]:
    def compute(predictions: Predictions) -> float:
        if condition not in predictions.predicted:
            return math.nan
        predicted, true = predictions.answers(condition)
        return float(np.mean(predicted == true))

    return compute


def _balanced_accuracy(predictions: Predictions) -> float:
    classes = len(predictions.log_probabilities)
    return nanmean(recalls(predictions.predicted["task_accuracy"], predictions.label, classes))


def _top5_accuracy(predictions: Predictions) -> float:
    """Ties count against the true class."""
    if len(predictions.log_probabilities) <= 5:
        return math.nan
    of_true_class = predictions.log_probabilities[predictions.label, np.arange(len(predictions.label))]
    rank = sum(~(row < of_true_class) for row in predictions.log_probabilities)
    return float(np.mean(rank <= 5))


def _task_auroc(predictions: Predictions) -> float:
    by_class = enumerate(predictions.log_probabilities)
    return nanmean(auroc(scores, predictions.label == label) for label, scores in by_class)


def _task_f1(predictions: Predictions) -> float:
    classes = len(predictions.log_probabilities)
    return macro_f1(predictions.predicted["task_accuracy"], predictions.label, classes)


def _task_loss(predictions: Predictions) -> float:
    of_true_class = predictions.log_probabilities[predictions.label, np.arange(len(predictions.label))]
    return -of_true_class.mean(dtype=np.float64)


def _task_mae(predictions: Predictions) -> float:
    """In steps from one class to the next."""
    if not predictions.ordered:
        return math.nan
    return float(np.abs(predictions.predicted["task_accuracy"] - predictions.label).mean())


def _task_kappa(predictions: Predictions) -> float:
    if not predictions.ordered:
        return math.nan
    return quadratic_kappa(predictions.predicted["task_accuracy"], predictions.label)


def _task_auprc(predictions: Predictions) -> float:
    return math.nan if predictions.positive is None else average_precision(*predictions.ranked())


def _recall(*, of_positive: bool) -> Callable[[Predictions], float]:
    def compute(predictions: Predictions) -> float:
        if (positive := predictions.positive) is None:
            return math.nan
        by_class = recalls(predictions.predicted["task_accuracy"], predictions.label, 2)
        return float(by_class[positive if of_positive else 1 - positive])

    return compute


def _threshold(predictions: Predictions) -> float:
    return predictions.threshold or math.nan


def _concept_accuracy(predictions: Predictions) -> float:
    judged, wrong = predictions.concept_counts.judged.sum(), predictions.concept_counts.wrong.sum()
    return ratio(judged - wrong, judged)


def _concept_auroc(predictions: Predictions) -> float:
    return nanmean(predictions.concept_counts.aurocs)


def _concept_f1(predictions: Predictions) -> float:
    return nanmean(predictions.concept_counts.f1s)


def _attribute_f1(predictions: Predictions) -> float:
    counts = predictions.concept_counts
    return nanmean(counts.macro_f1s) if counts.has_categorical else math.nan


def _book_coverage(predictions: Predictions) -> float:
    in_book = predictions.in_book
    return math.nan if in_book is None else ratio(in_book.sum(), len(in_book))


def _concept_rmse(predictions: Predictions) -> float:
    return ratio(predictions.concept_counts.squared_error, predictions.concept_counts.measured) ** 0.5


def _all_concepts_right(predictions: Predictions) -> float:
    flawless = predictions.concept_counts.wrong[predictions.concept_counts.judged > 0] == 0
    return ratio(flawless.sum(), len(flawless))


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
    Metric("task_mae", "Task MAE", "mean absolute error", "min", _task_mae),
    Metric("task_kappa", "Quadratic kappa", "quadratic kappa", "max", _task_kappa),
    Metric("task_loss", "Task loss", "task loss", "min", _task_loss, in_report=False),
    Metric("concept_accuracy", "Concept accuracy", "concept accuracy", "max", _concept_accuracy),
    Metric("concept_auroc", "Concept AUROC", "concept AUROC", "max", _concept_auroc),
    Metric("concept_f1", "Concept F1", "concept F1", "max", _concept_f1),
    Metric("attribute_f1", "Attribute F1", "attribute F1", "max", _attribute_f1),
    Metric("concept_rmse", "Concept RMSE", "concept RMSE", "min", _concept_rmse),
    Metric("all_concepts_right", "All concepts right", "all concepts right", "max", _all_concepts_right),
    Metric("book_coverage", "In the book", "concept vectors in the book", "max", _book_coverage),
    Metric("true_concepts", "True concepts", "accuracy with the true concepts", "max",
           _accuracy("true_concepts")),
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
