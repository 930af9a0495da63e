"""Whether the pattern of unknown concepts gives the label away, as when only sick knees are read in full."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from conceptry.shards.format.source import UNLABELLED
from conceptry.shards.reader import Split

_LEAST_GROUPS = 4  # of a class that is judged
_STANDARD_ERRORS = 3
_LEAST_GAIN = 1.04  # times chance; a large data set would otherwise show a signal that is of no use
_ROWS_AT_ONCE = 4096


class GapSignal(NamedTuple):
    """How well a rule that sees only which cells are unknown tells the class of samples new to it."""

    balanced_accuracy: float
    chance: float
    samples: int

    @property
    def statement(self) -> str:
        return (
            "The gaps in the concepts predict the label: knowing only which cells are unknown gives a "
            f"balanced accuracy of {self.balanced_accuracy:.3f}, where chance is {self.chance:.3f} "
            f"({self.samples:,} samples)."
        )


def gap_signal(
    known: NDArray[np.bool_], labels: NDArray[np.int64], groups: NDArray[np.int64] | None = None
) -> GapSignal | None:
    """None unless the rule beats chance clearly. `known` is (N, K). Unlabelled samples are left out.

    The rule is naive Bayes with equal priors. It is fitted on each half of the groups, and scored on the
    other.
    """
    varies = known.any(0) & ~known.all(0)
    if not varies.any():
        return None
    groups = np.arange(len(labels)) if groups is None else np.unique(groups, return_inverse=True)[1]
    labelled = labels != UNLABELLED
    units = np.unique(labels[labelled] * len(labels) + groups[labelled])  # a group within a class
    group_counts = np.bincount(units // len(labels))
    classes = np.flatnonzero(group_counts >= _LEAST_GROUPS)
    if len(classes) < 2:
        return None
    rows = np.flatnonzero(np.isin(labels, classes))
    gaps, truth = ~known[rows][:, varies], np.searchsorted(classes, labels[rows])
    first_half = (np.random.RandomState(0).permutation(groups.max() + 1) % 2 == 0)[groups[rows]]
    guesses = np.empty_like(truth)
    for half in first_half, ~first_half:
        guesses[~half] = _guesses(gaps[half], truth[half], len(classes), gaps[~half])
    score = float(np.mean(np.bincount(truth, guesses == truth) / np.bincount(truth)))
    # With no signal, a class is recalled as often as it is guessed. The halves' errors are not independent.
    guessed = np.bincount(guesses, minlength=len(classes)) / len(guesses)
    error = np.sqrt(2 * np.sum(guessed * (1 - guessed) / group_counts[classes])) / len(classes)
    chance = 1 / len(classes)
    clear = score > max(chance + _STANDARD_ERRORS * error, _LEAST_GAIN * chance)
    return GapSignal(score, chance, len(rows)) if clear else None


def gap_signal_of(split: Split) -> GapSignal | None:
    return None if split.known.all() else gap_signal(split.known, split.labels, split.group_numbers())


def _guesses(
    gaps: NDArray[np.bool_], labels: NDArray[np.int64], classes: int, new: NDArray[np.bool_]
) -> NDArray[np.int64]:
    order, sizes = np.argsort(labels), np.bincount(labels, minlength=classes)
    counts = np.array([rows.sum(0) for rows in np.split(gaps[order], np.cumsum(sizes)[:-1])])
    overall = (counts.sum(0) + 1) / (len(labels) + 2)
    rates = (counts + 2 * overall) / (sizes[:, None] + 2)  # a small class is drawn towards the others
    weights, biases = np.log(rates / (1 - rates)).T.astype(np.float32), np.log1p(-rates).sum(1, np.float32)
    blocks = np.array_split(new, len(new) // _ROWS_AT_ONCE + 1)
    return np.concatenate([(block.astype(np.float32) @ weights + biases).argmax(1) for block in blocks])
