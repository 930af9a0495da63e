"""Samples' concepts and labels without their images, and the distinct rows among them."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from conceptry.shards.format.source import UNLABELLED

LEAST_DRAWN = 10  # of each class, before any class gets its proportional share
_CHUNK_ROWS = 1024


class Annotations(NamedTuple):
    """The concepts and labels of N samples, to which heads and books are fitted."""

    concepts: Tensor  # (N, K) in the data's units, 0 where unknown
    known: Tensor  # (N, K)
    label: Tensor  # (N,)
    group: Tensor | None = None  # (N,) equal for the samples of one person, if the data says

    def take(self, rows: Tensor | slice) -> "Annotations":
        group = None if self.group is None else self.group[rows]
        return Annotations(self.concepts[rows], self.known[rows], self.label[rows], group)

    def drawn(self, most: int) -> "Annotations":
        """At most so many rows, with every class among them. `weights` restores the classes' shares."""
        return self.take(stratified_rows(self.label, most))

    def weights(self, class_counts: Sequence[int]) -> Tensor:
        """(N,) a row counts by the share of its concepts that is known. Each class then gets the share that
        it has of `class_counts`, so that neither gaps nor a draw make a class look rarer than it is."""
        weights, labelled = self.known.double().mean(1), self.label != UNLABELLED
        label = self.label[labelled]
        sums = label.bincount(weights[labelled], len(class_counts))
        counts = torch.tensor(class_counts, dtype=torch.float64) * (sums > 0)
        weights[labelled] *= (counts / sums * (sums.sum() / counts.sum())).nan_to_num()[label]
        return weights

    def completed(self) -> "Annotations":
        """The rows with any known concept. A gap takes the value of the class's nearest row that has one,
        which is a random one if the rows are in random order. `known` stays as it was."""
        kept = self.take(self.known.any(1))
        if kept.known.all():
            return kept
        concepts, known, label, _ = kept = kept.take(kept.label.argsort(stable=True))
        places = torch.arange(len(label))[:, None]
        before = places.where(known, -1).cummax(0).values
        after = places.where(known, len(label)).flip(0).cummin(0).values.flip(0)
        earlier = (before >= 0) & ((label[before] == label[:, None]) | (after == len(label)))
        donors = before.where(earlier, after.clamp(max=len(label) - 1))
        return kept._replace(concepts=concepts.gather(0, donors))


def stratified_rows(label: Tensor, most: int) -> Tensor:
    """At most so many places, ascending: the first few of every class, and the rest in proportion.

    The draw is random if the labels are in random order.
    """
    if len(label) <= most:
        return torch.arange(len(label))
    _, classes, sizes = label.unique(return_inverse=True, return_counts=True)
    ranks = classes.argsort(stable=True).argsort() - (sizes.cumsum(0) - sizes)[classes]
    turns = torch.where(ranks < LEAST_DRAWN, ranks - LEAST_DRAWN, ranks.double() / sizes[classes])
    return turns.argsort(stable=True)[:most].sort().values


def row_hashes(rows: Tensor) -> np.ndarray:
    """(N,) numbers that are equal for equal rows of float32. NaN equals NaN."""
    weights = np.random.RandomState(0).randint(2**62, size=rows.shape[1], dtype=np.uint64)
    hashes = np.empty(len(rows), np.uint64)
    for start in range(0, len(hashes), _CHUNK_ROWS):
        part = slice(start, start + _CHUNK_ROWS)
        bits = (rows[part].float() + 0.0).numpy().view(np.uint32).astype(np.uint64)  # -0.0 becomes 0.0
        hashes[part] = (bits ^ (bits >> 23)) @ weights  # the shift fills the low bits, which 1.0 leaves empty
    return hashes


def distinct_rows(rows: Tensor, weights: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The place of each distinct row and the sum of its copies' weights, the heaviest first; and for every
    row, which of those it is."""
    _, firsts, numbers = np.unique(row_hashes(rows), return_index=True, return_inverse=True)
    totals = torch.from_numpy(np.bincount(numbers, weights.double().numpy(), len(firsts)).astype(float))
    order = totals.argsort(descending=True, stable=True)
    return torch.from_numpy(firsts)[order], totals[order], order.argsort()[torch.from_numpy(numbers)]
