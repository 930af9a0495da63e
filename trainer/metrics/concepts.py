"""How well each concept is predicted. Unknown cells count nowhere.

A soft label counts as the nearer of 0 and 1, and one of exactly 0.5 is left out, except in calibration.
"""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
from torch import Tensor

from conceptry.trainer.metrics.statistics import Array, auroc, calibration_error, f1, macro_f1, nanmean, ratio
from conceptry.trainer.parts.task import Task


@dataclass(frozen=True)
class ConceptColumn:
    """One concept over N samples."""

    kind: str
    values: Array  # predicted, in the data's units
    ranking: Array  # logits, which still order the samples where probabilities have rounded to 0 or 1
    truth: Array
    known: Array

    @cached_property
    def judged(self) -> Array:
        """Where a prediction is either right or wrong."""
        if self.kind == "binary":
            return self.known & (self.truth != 0.5)
        return self.known & (self.kind == "graded")

    @cached_property
    def wrong(self) -> Array:
        if self.kind == "binary":
            return self.judged & ((self.values > 0.5) != (self.truth > 0.5))
        return self.judged & (self.values.round() != self.truth.round())

    def accuracy(self) -> float:
        judged = np.count_nonzero(self.judged)
        return ratio(judged - np.count_nonzero(self.wrong), judged)

    def auroc(self) -> float:
        if self.kind != "binary":
            return math.nan
        return auroc(self.ranking[self.judged], self.truth[self.judged] > 0.5)

    def f1(self) -> float:
        if self.kind != "binary":
            return math.nan
        return f1(self.values[self.judged] > 0.5, self.truth[self.judged] > 0.5)

    def macro_f1(self) -> float:
        """The mean of the F1 of yes and that of no."""
        if self.kind != "binary":
            return math.nan
        predicted, true = self.values[self.judged] > 0.5, self.truth[self.judged] > 0.5
        return nanmean([f1(predicted, true), f1(~predicted, ~true)])

    def calibration_error(self) -> float:
        if self.kind != "binary":
            return math.nan
        return calibration_error(self.values[self.known], self.truth[self.known])

    def squared_errors(self) -> Array:
        """Of a graded or continuous concept's known cells."""
        if self.kind == "binary":
            return np.empty(0)
        return np.square(self.values[self.known] - self.truth[self.known], dtype=np.float64)

    def mean(self) -> float:
        return ratio(self.truth[self.known].sum(dtype=float), self.known.sum())

    def positives(self) -> int | None:
        """The samples that have the concept, or a grade of it above 0."""
        if self.kind not in ("binary", "graded"):
            return None
        return int(np.count_nonzero(self.known & (self.truth > (0.5 if self.kind == "binary" else 0))))

    def questions(self) -> Iterator[tuple[Array, Array, Array]]:
        """Over the judged samples, for each value that is there or not: ranking, prediction and truth."""
        yield self.ranking[self.judged], self.values[self.judged] > 0.5, self.truth[self.judged] > 0.5

    def always(self, value: Array | float) -> "ConceptColumn":
        """The same cells, all given one answer."""
        constant = np.full_like(self.values, value)
        return replace(self, values=constant, ranking=constant)

    def trivial(self) -> "ConceptColumn":
        """The same cells, all given their commonest value; or their mean, if none is right or wrong."""
        values, counts = np.unique(self.truth[self.judged].round(), return_counts=True)
        return self.always(values[counts.argmax()] if len(values) else self.mean())


class CategoricalColumn(ConceptColumn):
    """Its arrays, but for `known`, have a column for each value. It is right if its likeliest value is."""

    @cached_property
    def judged(self) -> Array:
        return self.known

    @cached_property
    def wrong(self) -> Array:
        return self.known & (self.values.argmax(1) != self.truth.argmax(1))

    def auroc(self) -> float:
        return nanmean(auroc(scores, true) for scores, _, true in self.questions())

    def f1(self) -> float:
        predicted, true = (array[self.known].argmax(1) for array in (self.values, self.truth))
        return macro_f1(predicted, true, self.values.shape[1]) if len(true) else math.nan

    macro_f1 = f1

    def calibration_error(self) -> float:
        return calibration_error(self.values[self.known].max(1), ~self.wrong[self.known])

    def squared_errors(self) -> Array:
        return np.empty(0)

    def mean(self) -> float:
        return math.nan

    def questions(self) -> Iterator[tuple[Array, Array, Array]]:
        predicted, true = (array[self.known].argmax(1) for array in (self.values, self.truth))
        for value, scores in enumerate(self.ranking[self.known].T):
            yield scores, predicted == value, true == value

    def trivial(self) -> ConceptColumn:
        counts = np.bincount(self.truth[self.known].argmax(1), minlength=self.truth.shape[1])
        return self.always(np.arange(len(counts)) == counts.argmax())


def columns(
    task: Task, values: Tensor, ranking: Tensor, truth: Tensor, known: Tensor
) -> Iterator[ConceptColumn]:
    """From (N, K) tensors, one concept at a time, so that no temporary is as large as they are."""
    arrays = [tensor.numpy() for tensor in (values, ranking, truth)]
    for attribute in task.attributes:
        place = attribute.columns if attribute.values else attribute.columns[0]
        predicted, ranked, true = (np.ascontiguousarray(array[:, place]) for array in arrays)
        given: Any = known.numpy()[:, attribute.columns].all(1)
        column_type = CategoricalColumn if attribute.values else ConceptColumn
        yield column_type(attribute.kind, predicted, ranked, true, given)


class ConceptCounts:
    """One pass over the concepts. Errors are counted by sample, and AUROC and F1 kept by concept."""

    def __init__(self, samples: int, concepts: Iterable[ConceptColumn]) -> None:
        self.judged, self.wrong = np.zeros(samples, np.int64), np.zeros(samples, np.int64)
        self.aurocs: list[float] = []
        self.f1s: list[float] = []
        self.macro_f1s: list[float] = []
        self.has_categorical = False
        self.squared_error, self.measured = np.zeros(samples), np.zeros(samples, np.int64)
        for column in concepts:
            self.judged += column.judged
            self.wrong += column.wrong
            self.aurocs.append(column.auroc())
            self.f1s.append(column.f1())
            self.macro_f1s.append(column.macro_f1())
            self.has_categorical |= column.kind == "categorical"
            if len(errors := column.squared_errors()):
                self.squared_error[column.known] += errors
                self.measured += column.known
