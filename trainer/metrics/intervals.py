"""95% intervals that count a group of samples, such as a patient's images, once.

A figure's variance comes from leaving out one group at a time (the jackknife), in closed form where computing
the figure again would be slow. It gives the number of independent samples that the data is worth, and so
Wilson's interval (Korn and Graubard 1998).
"""

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace

import numpy as np

from conceptry.trainer.metrics.concepts import ConceptColumn
from conceptry.trainer.metrics.statistics import Array, seeded_order
from conceptry.trainer.metrics.table import METRICS, Figures, Mean, Metric, Predictions

Interval = tuple[float, float]
NORMAL_QUANTILE = 1.959963984540054
MOST_BLOCKS = 100  # more groups than this are left out several at a time
UNBOUNDED = (-math.inf, math.inf)
_OF_ANSWERS = ("balanced_accuracy", "task_f1", "task_kappa")  # these read no probability and no concept


def intervals(predictions: Predictions, figures: Figures) -> dict[str, Interval]:
    """Around each of these figures of `METRICS` that is defined."""
    found = {}
    for name, value in figures.items():
        if value is not None and METRICS[name].direction:
            bounds = _metric_interval(METRICS[name], value, predictions)
            if all(map(math.isfinite, bounds)):
                found[name] = bounds
    return found


def mean_interval(values: Array, weights: Array, group: Array | None, limits: Interval) -> Interval:
    """Of the sum of `values` over that of `weights`. A sample with neither does not count."""
    mean, counted = values.sum(dtype=float) / weights.sum(dtype=float), (weights != 0) | (values != 0)
    parts = by_group((values - mean * weights)[counted], None if group is None else group[counted])
    return _interval(mean, parts / weights.sum(dtype=float), int(counted.sum()), len(parts), limits)


def by_group(values: Array, group: Array | None) -> Array:
    """The sum for each group that occurs."""
    return values if group is None else np.bincount(group, values)[np.bincount(group) > 0]


def class_sizes(label: Array, group: Array | None) -> Array:
    """For each class that occurs, its number of groups, or of samples if there are none."""
    if group is not None:
        label = np.unique(label * (groups := group.max() + 1) + group) // groups
    return np.unique(label, return_counts=True)[1]


def _metric_interval(metric: Metric, value: float, predictions: Predictions) -> Interval:
    label, group = predictions.label, predictions.group
    if isinstance(metric.compute, Mean) and (terms := metric.compute.terms(predictions)):
        return mean_interval(*terms, group, metric.limits)
    if influence := _INFLUENCES.get(metric.name):
        parts = by_group(influence(predictions), group)
    else:
        parts = _jackknife(metric, predictions)
    if metric.counted:  # a score of the concepts, which the classes do not divide
        return _interval(value, parts, len(label), len(parts), metric.limits)
    # A rare class whose few samples all agree shows no variance, yet it leaves the figure uncertain.
    least = value * (1 - value) / _evenly(class_sizes(label, None))
    floor = least if metric.name == "balanced_accuracy" else 0
    return _interval(value, parts, len(label), _evenly(class_sizes(label, group)), metric.limits, floor)


def _evenly(sizes: Array) -> float:
    """The number of samples that a mean over classes of these sizes is worth."""
    return len(sizes) ** 2 / float((1 / sizes).sum())


def _interval(
    value: float, parts: Array, samples: int, trials: float, limits: Interval, least_variance: float = 0
) -> Interval:
    """`parts` are what independent groups add to the error of `value`. Where they all agree, the interval
    allows for as large a share of exceptions as so many `trials` could have missed."""
    from scipy.special import stdtrit  # `predict` and most ranks need not spend time on SciPy

    (low, high), groups = limits, len(parts)
    variance = max(float(np.square(parts).sum()), least_variance)
    if groups < 2 or variance < 1e-20:
        margin = NORMAL_QUANTILE**2 / (trials + NORMAL_QUANTILE**2)
        return float(max(value - margin, low)), float(min(value + margin, high))
    # Few groups make the variance itself uncertain. With a group for each sample, this changes nothing.
    quantile = NORMAL_QUANTILE * stdtrit(groups - 1, 0.975) / stdtrit(samples - 1, 0.975)
    squared_margin = quantile**2 * variance * groups / (groups - 1) * (samples - 1) / samples
    if math.isinf(high - low) or not low < value < high:
        return float(max(value - squared_margin**0.5, low)), float(min(value + squared_margin**0.5, high))
    pull = squared_margin / ((value - low) * (high - value))
    centre = (value + pull * (low + high) / 2) / (1 + pull)
    margin = math.sqrt(squared_margin + (pull * (high - low) / 2) ** 2) / (1 + pull)
    return float(centre - margin), float(centre + margin)


def _jackknife(metric: Metric, predictions: Predictions) -> Array:
    label, group = predictions.label, predictions.group
    numbers = np.arange(len(label)) if group is None else np.unique(group, return_inverse=True)[1]
    blocks = (seeded_order(int(numbers.max()) + 1).numpy() % MOST_BLOCKS)[numbers]
    if (count := int(blocks.max()) + 1) < 2:
        return np.zeros(1)

    def without(block: int) -> Predictions:
        rows = blocks != block
        if metric.name not in _OF_ANSWERS:
            return predictions.take(rows)
        answers = {"task_accuracy": predictions.predicted["task_accuracy"][rows]}
        return replace(predictions, label=label[rows], predicted=answers)

    values = np.array([metric.compute(without(block)) for block in range(count)])
    return (values.mean() - values) * (count - 1) / count


def placements(scores: Array, positive: Array) -> Array:
    """For each sample, the share of the other class that it is rightly ranked against (DeLong's placement).

    The mean over either class is the AUROC.
    """
    shares = np.empty(len(scores))
    for rows, sign in ((positive, 1), (~positive, -1)):
        ranked, others = sign * scores[rows], np.sort(sign * scores[~rows])
        shares[rows] = (others.searchsorted(ranked) + others.searchsorted(ranked, "right")) / (
            2 * len(others)
        )
    return shares


def _auroc_influence(scores: Array, positive: Array) -> Array | None:
    if positive.all() or not positive.any():
        return None
    shares = placements(scores, positive)
    return (shares - shares[positive].mean()) / np.where(positive, positive.sum(), (~positive).sum())


def _f1_influence(predicted: Array, positive: Array) -> Array | None:
    hits, claims = 2.0 * (predicted & positive), predicted.astype(float) + positive
    return (hits - hits.sum() / claims.sum() * claims) / claims.sum() if claims.any() else None


def _of_mean(influences: Iterable[Array | None]) -> Array | None:
    """The influence on the mean of those figures that are defined."""
    total, count = np.zeros(1), 0
    for influence in influences:
        if influence is not None:
            total, count = total + influence, count + 1
    return total / count if count else None


def _task_auroc(predictions: Predictions) -> Array:
    influence = _of_mean(_auroc_influence(*ranking) for ranking in predictions.rankings())
    assert influence is not None
    return influence


def _over_concepts(
    of_values: Callable[[ConceptColumn], Iterator[Array | None]],
) -> Callable[[Predictions], Array]:
    """For a mean over the binary and categorical concepts, each of which is a mean over its values."""

    def of_concept(column: ConceptColumn) -> Array | None:
        if column.kind not in ("binary", "categorical") or (judged := _of_mean(of_values(column))) is None:
            return None
        influence = np.zeros(len(column.known))
        influence[column.judged] = judged
        return influence

    def of_all(predictions: Predictions) -> Array:
        influence = _of_mean(map(of_concept, predictions.concepts()))
        assert influence is not None
        return influence

    return of_all


def _aurocs(column: ConceptColumn) -> Iterator[Array | None]:
    return (_auroc_influence(ranking, true) for ranking, _, true in column.questions())


def _f1s(column: ConceptColumn) -> Iterator[Array | None]:
    return (_f1_influence(predicted, true) for _, predicted, true in column.questions())


def _f1s_of_yes_and_no(column: ConceptColumn) -> Iterator[Array | None]:
    yield from _f1s(column)
    if column.kind == "binary":
        yield from (_f1_influence(~predicted, ~true) for _, predicted, true in column.questions())


def _concept_rmse(predictions: Predictions) -> Array:
    errors, cells = predictions.concept_counts.squared_error, predictions.concept_counts.measured
    mean = errors.sum() / cells.sum()
    return (errors - mean * cells) / cells.sum() / (2 * math.sqrt(mean) or 1)


# Each sample's first-order part in a figure's error. Any other metric is computed again without each group.
_INFLUENCES: dict[str, Callable[[Predictions], Array]] = {
    "task_auroc": _task_auroc,
    "concept_auroc": _over_concepts(_aurocs),
    "concept_f1": _over_concepts(_f1s),
    "attribute_f1": _over_concepts(_f1s_of_yes_and_no),
    "concept_rmse": _concept_rmse,
}
