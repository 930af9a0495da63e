"""Scores of ordered classes and of two classes. An undefined value is NaN."""

import math
from typing import NamedTuple

import numpy as np

from conceptry.trainer.metrics.statistics import Array, ratio

CURVE_STEPS = 200  # a stored ROC curve has a point at each such step of its length


def quadratic_kappa(predicted: Array, label: Array) -> float:
    """Cohen's kappa, with the squared distance between two classes' places as the weight of an error."""
    by_chance = predicted.var() + label.var() + (predicted.mean() - label.mean()) ** 2
    return 1 - ratio(np.square(predicted - label).mean(), by_chance)


class Cuts(NamedTuple):
    """For each distinct score, from the highest down, how many samples of each class reach it."""

    scores: Array
    positives: Array
    negatives: Array

    @classmethod
    def of(cls, scores: Array, positive: Array) -> "Cuts":
        order = np.argsort(-scores)
        ends = np.flatnonzero(np.append(np.diff(scores[order]) != 0, True))
        positives = positive[order].cumsum()[ends]
        return cls(scores[order[ends]], positives, ends + 1 - positives)


def has_both(positive: Array) -> bool:
    return 0 < int(np.count_nonzero(positive)) < len(positive)


def average_precision(scores: Array, positive: Array) -> float:
    """The area under the precision-recall curve, as a sum of steps with no interpolation."""
    if not has_both(positive):
        return math.nan
    _, positives, negatives = Cuts.of(scores, positive)
    return ratio(np.diff(positives, prepend=0) @ (positives / (positives + negatives)), positives[-1])


def roc_points(scores: Array, positive: Array) -> list[tuple[float, float]] | None:
    """(1 - specificity, sensitivity), from (0, 0) to (1, 1). None unless both classes occur."""
    if not has_both(positive):
        return None
    _, positives, negatives = Cuts.of(scores, positive)
    points = np.pad(np.stack([negatives / negatives[-1], positives / positives[-1]], 1), [(1, 0), (0, 0)])
    # Both ends of a long step stay, so that the line between two points never leaves the curve by much.
    crossing = np.flatnonzero(np.diff(np.floor(points.mean(1) * CURVE_STEPS)))
    kept = points[np.unique([0, *crossing, *(crossing + 1)])]
    return [(across, up) for across, up in kept.round(4).tolist()]
