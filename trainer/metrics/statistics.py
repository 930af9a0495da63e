"""Metrics of one column at a time. An undefined value is NaN here, and None once it leaves the package.

scikit-learn's spend about a millisecond a call on checks, which over hundreds of columns would cost more
than an epoch on cached features; the tests compare with them.
"""

import base64
import math
import operator
from collections.abc import Iterable, Mapping
from typing import Any, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

Array = NDArray[Any]
Key = TypeVar("Key")
CALIBRATION_BINS = 10


def auroc(scores: Array, positive: Array) -> float:
    """The chance that a positive outranks a negative, with ties as a half."""
    hits, others = scores[positive], np.sort(scores[~positive])
    outranked = np.searchsorted(others, hits).sum() + np.searchsorted(others, hits, side="right").sum()
    return ratio(outranked, 2 * len(hits) * len(others))


def f1(predicted: Array, positive: Array) -> float:
    claims = np.count_nonzero(predicted) + np.count_nonzero(positive)
    return ratio(2 * np.count_nonzero(predicted & positive), claims)


def macro_f1(predicted: Array, label: Array, classes: int) -> float:
    """Over the classes that occur or are predicted."""
    hits = np.bincount(label[predicted == label], minlength=classes)
    claims = np.bincount(predicted, minlength=classes) + np.bincount(label, minlength=classes)
    return float(np.mean(2 * hits[claims > 0] / claims[claims > 0]))


def recalls(predicted: Array, label: Array, classes: int) -> Array:
    """NaN for a class that does not occur."""
    counts = np.bincount(label, minlength=classes)
    hits = np.bincount(label[predicted == label], minlength=classes)
    return hits / np.where(counts, counts, np.nan)


def calibration_error(probabilities: Array, truth: Array) -> float:
    """The gap between mean probability and mean truth in equal-width bins, weighted by their counts."""
    bins = np.digitize(probabilities, np.linspace(0, 1, CALIBRATION_BINS + 1)[1:-1], right=True)
    return ratio(np.abs(np.bincount(bins, weights=probabilities - truth)).sum(), len(truth))


def ratio(numerator: Any, denominator: Any) -> float:
    return float(numerator) / float(denominator) if denominator else math.nan


def defined(value: Any) -> float | None:
    """As JSON can hold it."""
    return float(value) if math.isfinite(value) else None


def nanmean(values: Iterable[float]) -> float:
    """The mean of the values that are defined."""
    kept = [value for value in values if not math.isnan(value)]
    return ratio(math.fsum(kept), len(kept))


def seeded_order(count: int, seed: int = 0) -> Tensor:
    """A shuffle of 0 .. count - 1. The legacy generator's stream never changes."""
    return torch.from_numpy(np.random.RandomState(seed).permutation(count))


def seeded_rows(count: int, limit: int) -> Tensor:
    """At most `limit` rows of a split, the same for every model; a smaller draw lies inside a larger one."""
    return seeded_order(count, seed=1)[:limit]


def halves(count: int, group: Tensor | None) -> Tensor:
    """(count,) True for a seeded half of the groups; or of the samples, if there are no two groups."""
    numbers = torch.arange(count)
    if group is not None and len(group.unique()) > 1:
        numbers = group.unique(return_inverse=True)[1]
    return (seeded_order(len(numbers.unique())) % 2 == 0)[numbers]


def derangement(count: int, seed: int = 0) -> Tensor:
    """A donor for each of at least two samples: every sample gives once, and never to itself."""
    order = seeded_order(count, seed)
    donors = torch.empty_like(order)
    donors[order] = order.roll(1)
    return donors


def packed(bits: Array) -> str:
    return base64.b64encode(np.packbits(bits).tobytes()).decode()


def unpacked(text: str, count: int) -> Array:
    return np.unpackbits(np.frombuffer(base64.b64decode(text), np.uint8), count=count)


def pareto_front(gains: Mapping[Key, tuple[float, ...]]) -> list[Key]:
    """Those that no other beats on one gain without losing on another, in the given order."""
    front: list[tuple[float, ...]] = []
    for point in sorted(set(gains.values()), reverse=True):  # whatever beats a point comes before it
        if not any(all(map(operator.ge, other, point)) for other in front):
            front.append(point)
    return [key for key, point in gains.items() if point in front]
