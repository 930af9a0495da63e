"""The trivial baseline: for each score, the best that one answer for all the scored samples achieves."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from itertools import zip_longest

import numpy as np

from conceptry.trainer.metrics.concepts import ConceptColumn
from conceptry.trainer.metrics.statistics import Array, defined
from conceptry.trainer.metrics.table import METRICS, NO_ANSWER, Figures, Predictions

Constant = Callable[[ConceptColumn], ConceptColumn]
_OF_PROBABILITIES = ("task_auroc", "task_auprc", "task_loss", "top5_accuracy")


def baselines(predictions: Predictions, figures: Figures) -> dict[str, float | None]:
    """Of the metrics that `figures` define. The constant may be another for each."""
    constants = list(_constant_predictions(predictions))
    best: dict[str, float | None] = {}
    for name, metric in METRICS.items():
        if figures[name] is not None and metric.direction:
            tried = constants[:1] if name in _OF_PROBABILITIES else constants  # they share the probabilities
            values = [value for constant in tried if (value := defined(metric.compute(constant))) is not None]
            is_error = metric.direction == "min" and name not in predictions.predicted
            best[name] = (min if is_error else max)(values, default=None)
    return best


def _constant_predictions(predictions: Predictions) -> Iterator[Predictions]:
    label, shape = predictions.label, predictions.log_probabilities.shape
    counts = np.bincount(label, minlength=shape[0]) + 1e-9 * np.arange(shape[0], 0, -1)  # no two are equal
    probabilities = np.broadcast_to(np.log(counts / counts.sum())[:, None], shape)
    for answer, constant in zip_longest(_classes(predictions), _concept_constants(predictions)):
        answer = counts.argmax() if answer is None else answer
        yield replace(
            predictions,
            log_probabilities=probabilities,
            predicted={
                name: np.where(labels == NO_ANSWER, NO_ANSWER, answer)
                for name, labels in predictions.predicted.items()
            },
            concepts=lambda constant=constant: map(constant, predictions.concepts()) if constant else (),  # type: ignore[misc]
            in_book=None,
        )


def _classes(predictions: Predictions) -> list[int]:
    """The commonest under each condition, the median of ordered classes, and either of two."""
    classes = [int(np.bincount(predictions.answers(name)[1]).argmax()) for name in predictions.predicted]
    if predictions.ordered:
        classes.append(int(np.quantile(predictions.label, 0.5, method="lower")))
    if predictions.positive is not None:
        classes += [0, 1]
    return list(dict.fromkeys(classes))


def _concept_constants(predictions: Predictions) -> list[Constant]:
    """The best for accuracy; for F1 and RMSE; and for having all concepts right."""
    typical = _commonest_vector(predictions)

    def like_typical(column: ConceptColumn) -> ConceptColumn:
        return column.always(column.truth[typical]) if column.judged[typical] else column.trivial()

    def yes_or_mean(column: ConceptColumn) -> ConceptColumn:
        if column.kind == "categorical":
            return column.trivial()
        return column.always(1 if column.kind == "binary" else column.mean())

    return [lambda column: column.trivial(), yes_or_mean, like_typical]


def _commonest_vector(predictions: Predictions) -> int:
    """A sample that has it, among those with a known concept."""
    hashes: Array = np.zeros(len(predictions.label), np.uint64)
    for column in predictions.concepts():
        values = column.truth.argmax(1) if column.kind == "categorical" else column.truth.round()
        codes = np.where(column.judged, values, -(2**20)).astype(np.int64).view(np.uint64)
        hashes = hashes * np.uint64(0x9E3779B97F4A7C15) + codes
    _, firsts, counts = np.unique(hashes, return_index=True, return_counts=True)
    return int(firsts[(counts * (predictions.concept_counts.judged[firsts] > 0)).argmax()])
